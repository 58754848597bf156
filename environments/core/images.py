"""Images in messages. Whatever form one is given in, a message holds it as OpenAI's content part with a data URL.

That URL holds an upright RGB picture, so an engine and a trainer that decode it both see the same pixels.
"""

import base64
import binascii
import hashlib
import io
import threading
import warnings
from typing import TYPE_CHECKING, Any

import cachetools
from msgspec import Struct

from tokengym.errors import UsageError, require_extra

if TYPE_CHECKING:
    import PIL.Image

MAX_IMAGE_BYTES = 20 * 2**20
MAX_IMAGE_PIXELS = 25_000_000
MAX_IMAGES = 256
"""The most images in one prompt."""

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
"""Pillow reads others too, but runs outside programs for some of them."""
_PART_TYPES = ("image", "image_url", "input_image")
_ORIENTATION = 0x0112


class Image(Struct, frozen=True):
    """A picture that has been checked, and is upright and in RGB."""

    url: str
    """A data URL that holds a PNG or a JPEG."""
    digest: str
    """The SHA-256 of that file, in hexadecimal."""
    width: int
    height: int

    def part(self) -> dict[str, Any]:
        """Return the content part that shows this image in a message."""
        return {"type": "image_url", "image_url": {"url": self.url}}

    def to_pil(self) -> "PIL.Image.Image":
        """Decode the picture."""
        return _open(_bytes_of(self.url))

    def __repr__(self) -> str:
        return f"<Image {self.digest[:8]} of {self.width}x{self.height} pixels>"


_known: cachetools.LRUCache[str, Image] = cachetools.LRUCache(256 * 2**20, getsizeof=lambda image: 2 * len(image.url))
_known_lock = threading.Lock()


def read_image(source: Any) -> Image:
    """Check a PIL image, an array of pixels, a file's bytes or a data URL. A path or an address is never opened."""
    if isinstance(source, Image):
        return source
    if isinstance(source, str):
        with _known_lock:
            known = _known.get(source)
        if known:
            return known
    require_extra("images", "PIL")
    if isinstance(source, str | bytes | bytearray):
        data = _bytes_of(source) if isinstance(source, str) else bytes(source)
        image = _checked(_open(data), data)
    else:
        image = _checked(_as_pil(source), None)
    with _known_lock:
        image = _known.setdefault(image.url, image)
        if isinstance(source, str):
            _known[source] = image
    return image


def is_image_part(part: object) -> bool:
    """Tell whether a part of a message's content is an image, in OpenAI's shape or in transformers'."""
    return isinstance(part, dict) and part.get("type") in _PART_TYPES


def image_of(part: dict[str, Any]) -> Image:
    """Read the image that a content part holds."""
    source = next((part[key] for key in ("image_url", "image", "url", "path") if part.get(key) is not None), None)
    return read_image(source.get("url") if isinstance(source, dict) else source)


def images_in(messages: list[dict[str, Any]]) -> list[Image]:
    """Return the images of some messages, in the order in which a model sees them."""
    contents = [content for message in messages if isinstance(content := message.get("content"), list)]
    return [image_of(part) for content in contents for part in content if is_image_part(part)]


def with_checked_images(message: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a message, with each of its images checked and in the one form that messages hold."""
    if not isinstance(content := message.get("content"), list):
        return dict(message)
    return message | {"content": [image_of(part).part() if is_image_part(part) else part for part in content]}


def _bytes_of(url: str) -> bytes:
    kind, has_data, encoded = url.partition(";base64,")
    if not (has_data and kind.startswith("data:")):
        raise UsageError(
            f"An image in a message must be a PIL image or a data URL in base64, and {url!r:.60} is neither. "
            "No path or address is opened, so read the file yourself."
        )
    _check_bytes(len(encoded) * 3 // 4 - 2)
    try:
        return base64.b64decode(encoded)
    except (binascii.Error, ValueError) as error:
        raise UsageError(f"An image's data URL is damaged: {error}.") from None


def _open(data: bytes) -> "PIL.Image.Image":
    import PIL.Image

    _check_bytes(len(data))
    try:
        with warnings.catch_warnings(action="ignore", category=PIL.Image.DecompressionBombWarning):
            return PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
    except PIL.Image.DecompressionBombError:
        raise UsageError(f"An image has more than the limit of {MAX_IMAGE_PIXELS:,} pixels.") from None
    except (OSError, ValueError):
        raise UsageError(f"An image is damaged, or is none of {', '.join(_FORMATS)}.") from None


def _as_pil(source: Any) -> "PIL.Image.Image":
    import PIL.Image

    if isinstance(source, PIL.Image.Image):
        return source
    if getattr(source, "dtype", None) == "uint8" and getattr(source, "ndim", 0) in (2, 3):
        return PIL.Image.fromarray(source)
    raise UsageError(f"An image is a PIL image, an array of uint8, a file's bytes or a data URL, not {source!r:.40}.")


def _checked(picture: "PIL.Image.Image", data: bytes | None) -> Image:
    """Return a picture as an `Image`. Its file, `data`, is kept as it is where that is upright RGB already."""
    if not 0 < picture.width * picture.height <= MAX_IMAGE_PIXELS:
        size = f"{picture.width:,} by {picture.height:,}"
        raise UsageError(f"An image has {size} pixels, and must have from 1 to {MAX_IMAGE_PIXELS:,}.")
    kind = picture.format
    try:
        picture.load()
        is_plain = picture.mode == "RGB" and not picture.has_transparency_data
        if data is None or kind not in ("PNG", "JPEG") or not is_plain or picture.getexif().get(_ORIENTATION, 1) != 1:
            picture = _as_seen(picture)
            kind, data = _saved(picture)
    except (OSError, ValueError, SyntaxError) as error:
        raise UsageError(f"An image is damaged: {error}.") from None
    _check_bytes(len(data))
    url = f"data:image/{kind.lower()};base64,{base64.b64encode(data).decode()}"
    return Image(url, hashlib.sha256(data).hexdigest(), *picture.size)


def _as_seen(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    """Return a picture as a person sees it: upright, in RGB, and over white where it is transparent."""
    import PIL.Image
    import PIL.ImageOps

    picture = PIL.ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):  # converting it would clip all but the darkest shades to white
        picture = picture.convert("I").point(lambda value: value / 256).convert("L")
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = picture.convert("RGB")
    picture.info = {}
    return picture


def _saved(picture: "PIL.Image.Image") -> tuple[str, bytes]:
    """Return a picture's format and file. That is a PNG, but for a large photo, whose PNG would pass the limit."""
    picture.save(file := io.BytesIO(), "PNG", compress_level=1)
    if file.tell() <= MAX_IMAGE_BYTES:
        return "PNG", file.getvalue()
    picture.save(file := io.BytesIO(), "JPEG", quality=95)
    return "JPEG", file.getvalue()


def _check_bytes(count: int) -> None:
    if count > MAX_IMAGE_BYTES:
        raise UsageError(f"An image has {count / 2**20:.0f} MB, and the limit is {MAX_IMAGE_BYTES // 2**20} MB.")
