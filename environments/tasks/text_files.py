"""Reads a user's text file however it was saved: gzipped, with a BOM, in UTF-16, with any line ends."""

import gzip
import json
import os
import zlib
from pathlib import Path

from tokengym.errors import UsageError

MAX_BYTES = 256 * 2**20
MAX_LINES = 2_000_000
_NOT_TEXT = {b"PK\3\4": "a workbook or a zip archive", b"\xd0\xcf\x11\xe0": "an old Excel file", b"PAR1": "Parquet"}


def read_text(path: str | os.PathLike[str], max_bytes: int = MAX_BYTES) -> str:
    """Return a file's text with plain line ends, or raise a UsageError that says why it cannot be read."""
    data = _read_bytes(Path(path).expanduser(), max_bytes)
    if kind := _NOT_TEXT.get(data[:4]):
        raise UsageError(f"{path} is {kind}, not text. Export it as CSV or JSON Lines.")
    text = _decode(data, path).replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise UsageError(f"{path} is not a text file.")
    if text.count("\n") > MAX_LINES:
        raise UsageError(f"{path} has more than the limit of {MAX_LINES:,} lines. Split it.")
    return text.replace("\n\ufeff", "\n").lstrip("\ufeff")  # files that were joined each bring a BOM


def _read_bytes(path: Path, max_bytes: int) -> bytes:
    too_large = UsageError(f"{path} is larger than the limit of {max_bytes / 2**20:g} MiB. Split it.")
    try:
        if path.stat().st_size > max_bytes:
            raise too_large
        with path.open("rb") as file:
            data = (gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file).read(max_bytes + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    if len(data) > max_bytes:
        raise too_large
    return data


def _decode(data: bytes, path: object) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        line = before.replace("\r\n", "\n").replace("\r", "\n").count("\n") + 1
        raise not_text(f"{path}, line {line}", error) from None


def not_text(place: str, error: UnicodeDecodeError) -> UsageError:
    """Return the refusal for bytes that cannot be decoded. Their code page is never guessed, since any would fit."""
    return UsageError(
        f'{place}: this is not valid {error.encoding.upper()}. Save it as UTF-8 text, which Excel calls "CSV UTF-8".'
    )
