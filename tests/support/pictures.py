"""Small pictures for tests, and ways to read back which ones a message shows."""

import base64
import io

import PIL.Image

from tokengym.environments.core.images import image_of, is_image_part

COLOURS = {"red": (255, 0, 0), "green": (0, 128, 0), "blue": (0, 0, 255), "white": (255, 255, 255)}


def picture(colour="red", size=(40, 32)):
    return PIL.Image.new("RGB", size, colour)


def file_of(image, kind="PNG", **options):
    (picture(image) if isinstance(image, str) else image).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def base64_of(image, kind="PNG"):
    return base64.b64encode(file_of(image, kind)).decode()


def url_of(image, kind="PNG"):
    return f"data:image/{kind.lower()};base64,{base64_of(image, kind)}"


def colour_of(image):
    pixel = image.getpixel((0, 0))
    return min(COLOURS, key=lambda name: sum(abs(a - b) for a, b in zip(COLOURS[name], pixel, strict=True)))


def shown(message):
    """Return a message's content as text, with `[red]` for a red image. Each part must be in the one checked form."""
    if isinstance(content := message["content"], str):
        return content
    assert all(part == image_of(part).part() for part in content if is_image_part(part))
    return "".join(f"[{colour_of(image_of(p).to_pil())}]" if is_image_part(p) else p["text"] for p in content)
