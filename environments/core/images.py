"""Reads and checks images.

Whatever form an image is given in, a message holds it as OpenAI's content part with a data URL. That URL holds an
upright RGB picture, so an engine and a trainer that decode it both see the same pixels.
"""

import base64
import binascii
import contextlib
import hashlib
import io
import re
import threading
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

CHECKED_URL = ("data:image/png;base64,iVBOR", "data:image/jpeg;base64,/9j/")
"""How the URL of an `Image` begins."""

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
"""Pillow reads others too, but runs outside programs for some of them."""
_PART_TYPES = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("image_url", "image", "source", "data", "bytes", "base64", "url", "path")
"""Where the makers' APIs, MCP, transformers and `datasets` keep an image in a dict."""
_ORIENTATION = 0x0112
_LARGE_PHOTO = 2_000_000
_SMALLEST_FRAME = 32

_FILE_START = re.compile(rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0", re.DOTALL)
BASE64_IMAGE = re.compile(
    r"(?<![A-Za-z0-9+/])(?:data:image/[\w.+-]{1,20};base64,)?"
    r"(?=iVBORw0KGgo|/9j/[4-9+/2]|R0lGOD[dl]h|UklGR.{6}XRUJQ)(?=[A-Za-z0-9+/]{40})"
    r"(?:[A-Za-z0-9+/]{76}(?:\n|\\n))*+[A-Za-z0-9+/]*+={0,2}"
)
"""A PNG, JPEG, GIF or WebP file in base64, alone or as a data URL. It may be wrapped into lines."""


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


# Each entry has its size beside it, since its key may be a far larger file than the image's own.
_known: cachetools.LRUCache[str, tuple[Image, int]] = cachetools.LRUCache(256 * 2**20, lambda entry: entry[1])
_known_lock = threading.Lock()


def read_image(source: Any) -> Image:
    """Read and check an image, given as a PIL image, an array of pixels, a file's bytes or a data URL.

    The result's `to_pil()` gives the picture, and its `part()` gives the content part for a message. A path or a web
    address is never opened. A damaged or oversized image raises UsageError.
    """
    if isinstance(source, Image):
        return source
    if isinstance(source, str):
        with _known_lock:
            known = _known.get(source)
        if known:
            return known[0]
    data = _bytes_of(source) if isinstance(source, str) else source
    require_extra("images", "PIL")
    if isinstance(data, bytes | bytearray | memoryview):
        image = _checked(_open(data := bytes(data)), data)
    else:
        image = _checked(_as_pil(source), None)
    with _known_lock:
        image, _ = _known.setdefault(image.url, (image, len(image.url) + 512))
        if isinstance(source, str) and source != image.url:
            _known[source] = image, len(source) + len(image.url)
    return image


def is_picture(value: Any) -> bool:
    """Tell whether a value is a PIL image, an image file's bytes or a frame of pixels. Nothing is imported to tell."""
    if isinstance(value, bytes | bytearray | memoryview):
        return _FILE_START.match(value) is not None
    return isinstance(value, Image) or hasattr(value, "getbands") or is_frame(value)


def is_frame(array: Any) -> bool:
    """Tell whether an array, or a gymnasium space, has rows of RGB or RGBA pixels. A small one is a game's grid."""
    shape: tuple[int, ...] = array.shape if getattr(array, "dtype", None) == "uint8" else ()
    return len(shape) == 3 and shape[2] in (3, 4) and min(shape[:2]) >= _SMALLEST_FRAME


def is_image_text(value: object) -> bool:
    """Tell whether a value is an image's data URL, or an image file in base64."""
    if not (isinstance(value, str) and value.startswith(("data:image/", "iVBOR", "/9j/", "R0lGOD", "UklGR"))):
        return False
    return value.startswith("data:") or BASE64_IMAGE.match(value[:64]) is not None


def is_image_part(part: object) -> bool:
    """Tell whether a part of a message's content is an image, in the shape of any API or in transformers'."""
    return isinstance(part, dict) and part.get("type") in _PART_TYPES


def is_image_place(part: Any) -> bool:
    """Tell whether a part is `{"type": "image"}`, which marks where one of a task's images goes."""
    return is_image_part(part) and part["type"] == "image" and source_of(part) is None


def source_of(part: dict[str, Any]) -> Any:
    """Return what a content part gives as its image, or None."""
    source = next((part[key] for key in _SOURCE_KEYS if part.get(key) is not None), None)
    return source_of(source) if isinstance(source, dict) else source


def image_of(part: dict[str, Any]) -> Image:
    """Read the image that a content part holds."""
    if (source := source_of(part)) is None:
        raise UsageError(f"A part of type {part.get('type')!r} holds no image. Give it the picture itself.")
    holder = part["source"] if isinstance(part.get("source"), dict) else part
    is_base64 = isinstance(source, str) and not source.startswith("data:") and holder.get("data") is source
    return read_image(f"data:;base64,{source}" if is_base64 else source)


def check_image_count(count: int) -> None:
    """Raise UsageError if one prompt cannot hold this many images."""
    if count > MAX_IMAGES:
        raise UsageError(f"There are {count:,} images, and the limit for one prompt is {MAX_IMAGES}.")


def as_part(item: Any) -> Any:
    """Return an item of a message's content as a part. A picture is checked, and a string becomes a text part."""
    if isinstance(item, str):
        return read_image(item).part() if BASE64_IMAGE.fullmatch(item) else {"type": "text", "text": item}
    if is_image_part(item):
        return image_of(item).part()
    return read_image(item).part() if is_picture(item) else item


def _bytes_of(text: str) -> bytes:
    kind, has_data, encoded = text.partition(";base64,")
    if not (has_data and kind.startswith("data:")) and not BASE64_IMAGE.match(encoded := text):
        raise UsageError(
            f"An image must be a PIL image or a data URL in base64, and {text[:60]!r} is neither. "
            "No path or address is opened here, so read the file yourself."
        )
    _check_bytes(len(encoded) * 3 // 4 - 2)
    try:
        return base64.b64decode(encoded + "==")  # some writers leave the padding out
    except (binascii.Error, ValueError) as error:
        raise UsageError(f"An image's base64 is damaged: {error}.") from None


def _open(data: bytes) -> "PIL.Image.Image":
    import PIL.Image

    _check_bytes(len(data))
    try:
        return PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise UsageError(f"An image has more than the limit of {MAX_IMAGE_PIXELS:,} pixels.") from None
    except Exception:  # each format's reader has errors of its own
        raise UsageError(f"An image is damaged, or is none of {', '.join(_FORMATS)}.") from None


def _as_pil(source: Any) -> "PIL.Image.Image":
    import PIL.Image

    if isinstance(source, PIL.Image.Image):
        return source
    if getattr(source, "dtype", None) == "uint8" and getattr(source, "ndim", 0) in (2, 3):
        with contextlib.suppress(TypeError):  # its last axis is not one of colours
            return PIL.Image.fromarray(source[..., 0] if source.shape[2:] == (1,) else source)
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
            is_photo = kind in ("JPEG", "MPO") and picture.width * picture.height > _LARGE_PHOTO
            picture = _as_seen(picture)
            kind, data = _saved(picture, is_photo)
    except Exception as error:
        raise UsageError(f"An image is damaged: {error}.") from None
    _check_bytes(len(data))
    url = f"data:image/{kind.lower()};base64,{base64.b64encode(data).decode()}"
    return Image(url, hashlib.sha256(data).hexdigest(), *picture.size)


def _as_seen(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    """Return a picture as a person sees it: upright, in RGB, and over white where it is transparent."""
    import numpy as np
    import PIL.Image
    import PIL.ImageOps

    picture = PIL.ImageOps.exif_transpose(picture)
    if picture.mode.startswith(("I", "F")):  # converting it as it is would clip nearly all its shades
        shades = np.nan_to_num(np.asarray(picture, np.float32))
        whites = (65_535,) if picture.mode.startswith("I;16") else (1, 255, 65_535)
        white = next((white for white in whites if shades.max() <= white), shades.max())
        picture = PIL.Image.fromarray((shades.clip(0) * (255 / white)).round().astype(np.uint8))
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        from PIL import ImageCms

        with contextlib.suppress(ImageCms.PyCMSError):  # a viewer ignores a damaged profile too
            screen = ImageCms.createProfile("sRGB")
            picture = ImageCms.profileToProfile(picture, io.BytesIO(profile), screen, outputMode="RGB") or picture
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = picture.convert("RGB")
    picture.info = {}
    return picture


def _saved(picture: "PIL.Image.Image", is_photo: bool) -> tuple[str, bytes]:
    """Return a picture's format and file. That is a PNG, but for a large photo, whose PNG is ten times the size."""
    if not is_photo:
        picture.save(file := io.BytesIO(), "PNG", compress_level=1)
        if file.tell() <= MAX_IMAGE_BYTES:
            return "PNG", file.getvalue()
    picture.save(file := io.BytesIO(), "JPEG", quality=95)
    return "JPEG", file.getvalue()


def _check_bytes(count: int) -> None:
    if count > MAX_IMAGE_BYTES:
        raise UsageError(f"An image has {count:,} bytes, and the limit is {MAX_IMAGE_BYTES:,}.")
