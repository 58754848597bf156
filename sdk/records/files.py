"""Reads and encodes trajectory files: JSON Lines, an episode on each line, plain or gzipped.

A line of a newer format is refused, never guessed at. Only a torn last line, which a killed run leaves, is passed over.
A line's turns and segments are encoded and decoded one at a time, since each branch of a tree repeats its trunk.
"""

import gzip
import io
import itertools
import json
import os
import warnings
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec

from tokengym.errors import UsageError
from tokengym.sdk.records.branches import branch_to
from tokengym.sdk.records.segment import PackedSegment, Segment, pack
from tokengym.sdk.records.stored_images import GZIP_START as GZIP_START
from tokengym.sdk.records.stored_images import StoredImages, with_names, with_urls
from tokengym.sdk.records.trajectory import NEWEST_FORMAT, Trajectory, Turn, format_of, held_segments

S = TypeVar("S", bound=msgspec.Struct)
FilePath = str | os.PathLike[str]
_Bytes = bytes | bytearray

_PIECE_BYTES = 1 << 20
_UNREADABLE = (msgspec.MsgspecError, UnicodeError, RecursionError)
_FIELDS = Trajectory.__struct_fields__

_encoder = msgspec.json.Encoder(enc_hook=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))
_turn_decoder, _segment_decoder = msgspec.json.Decoder(Turn), msgspec.json.Decoder(Segment)


class _Version(msgspec.Struct):
    format: int


class _RawRecord(Trajectory, kw_only=True):
    """A record as its line holds it, with the turns and segments not yet decoded."""

    turns: list[msgspec.Raw] = msgspec.field(default_factory=list)  # type: ignore[assignment]
    segments: list[msgspec.Raw] = msgspec.field(default_factory=list)  # type: ignore[assignment]
    image_data: msgspec.Raw = msgspec.Raw()


def read_episodes(path: FilePath, *, together: bool = False) -> Iterator[Trajectory]:
    """Yield a file's episodes, in the file's order. With `together`, the caller means to keep them all."""
    shared: dict[str, Any] = {}
    images = StoredImages(path, hold_all=together)
    for number, _, line in scan(path, _RawRecord, images=images):
        try:
            episode = _episode(line, images)
        except _UNREADABLE as error:
            raise UsageError(f"{path}, line {number} is not a trajectory: {error}") from None
        for name in "run", "tools":  # as a run's own records do, they share what they have in common
            if getattr(episode, name) != shared.get(name):
                shared[name] = getattr(episode, name)
            setattr(episode, name, shared[name])
        yield episode


def decode(line: bytes, images: StoredImages) -> Trajectory:
    """Return the record of one line, from a file that `scan` has been through with these `images`."""
    try:
        return _episode(msgspec.json.decode(line.removeprefix(BOM_UTF8), type=_RawRecord), images)
    except _UNREADABLE as error:
        raise UsageError(f"A line is not a trajectory: {error}") from None


def scan(
    path: FilePath,
    kind: type[S],
    lines: Iterable[_Bytes] | None = None,
    first: int = 1,
    offset: int = 0,
    *,
    images: StoredImages | None = None,
) -> Iterator[tuple[int, range, S]]:
    """Yield each line's number, its range of bytes, and the line decoded as `kind`. Images stay as their names.

    Args:
        path: The file to read, or only its name for errors if `lines` is given.
        kind: A struct with `format` and any other fields of a trajectory. With few fields, it is read much faster.
        lines: The lines to decode, for a caller that follows a growing file.
        first: The number of the first of those lines.
        offset: Where in the file that line starts.
        images: It is told where the file's images are, so that `decode` can restore them later.
    """
    decoder = msgspec.json.Decoder(kind)
    for number, line in enumerate(read_lines(path) if lines is None else lines, first):
        place = range(offset, offset := offset + len(line))
        line = line[len(BOM_UTF8) :] if line.startswith(BOM_UTF8) else line
        if line.isspace() or not line:
            continue
        try:
            episode = decoder.decode(line)
            if (version := episode.format) != 1:  # type: ignore[attr-defined]
                _check_format(version, path, number)
                if images is not None:
                    images.note(line, place.stop - len(line))
        except _UNREADABLE as error:
            if is_torn(line):
                warnings.warn(f"{path}, line {number}: passing over a torn last line.", stacklevel=2)
                return
            _check_format(_version_of(line), path, number)
            raise UsageError(f"{path}, line {number} is not a trajectory: {error}") from None
        yield number, place, episode


def encode(record: msgspec.Struct) -> bytes:
    """Encode an episode as a line that needs no other, with its images in place. It also takes a part of a record."""
    return b"".join(_pieces(record, None)) if isinstance(record, Trajectory) else _json(record) + b"\n"


def encode_all(records: Iterable[Trajectory], stored: set[str] | None = None) -> Iterator[bytes]:
    """Yield the bytes of a file's lines, about a megabyte at a time, with each image once.

    `stored` names the images that the file has already, and the new ones are added to it.
    """
    stored = set() if stored is None else stored
    waiting, size = [], 0
    for piece in (piece for record in records for piece in _pieces(record, stored)):
        waiting.append(piece)
        if (size := size + len(piece)) >= _PIECE_BYTES:
            yield b"".join(waiting)
            waiting, size = [], 0
    yield b"".join(waiting)


def is_torn(line: _Bytes) -> bool:
    """Tell whether a line is the unfinished beginning of a record, which a killed run leaves at the end of its file."""
    start = b'{"format":'
    if line.endswith(b"\n") or not start.startswith(line[: len(start)].rstrip(b"\0")):
        return False
    try:
        msgspec.json.decode(line, type=msgspec.Raw)
    except msgspec.DecodeError:
        return True
    return False


def _pieces(record: Trajectory, stored: set[str] | None) -> Iterator[bytes]:
    """Yield a record's line in pieces, so that only one turn or segment is encoded at a time."""
    fields = {name: value for name, value in msgspec.structs.asdict(record).items() if value is not msgspec.UNSET}
    urls: dict[str, str] = {}
    if stored is not None and may_show_images(record):
        fields, urls = with_names(fields)
    fields["format"] = NEWEST_FORMAT if urls else format_of(record)

    def members(after: str | None, before: str | None) -> bytes:
        names = _FIELDS[_FIELDS.index(after) + 1 if after else 0 : _FIELDS.index(before) if before else None]
        return _json({name: fields[name] for name in names if name in fields})[1:-1]

    yield b"{" + members(None, "turns") + b',"turns":['
    yield from _items(map(_json, fields["turns"]))
    yield b"]," + members("turns", "segments") + b',"segments":['
    yield from _items(map(_segment_json, held_segments(record)))
    yield b"]," + members("segments", None)
    if urls and stored is not None:
        yield b',"image_data":' + _json({name: url for name, url in urls.items() if name not in stored})
        stored.update(urls)
    yield b"}\n"


def may_show_images(record: Trajectory) -> bool:
    """Tell quickly whether a record is worth searching for images."""
    messages = itertools.chain(record.messages, *(turn.messages for turn in record.turns))
    return (
        any(record.images)
        or any(isinstance(message.get("content"), list) for message in messages)
        or b'"data:image/' in _json([record.task, record.replay])
    )


def _items(values: Iterable[bytes]) -> Iterator[bytes]:
    return (b"," + value if number else value for number, value in enumerate(values))


def _segment_json(row: Segment | PackedSegment) -> bytes:
    if isinstance(row, PackedSegment):
        return row.json()
    # A new Segment, so that what is no segment fails here, and not when the file is read.
    return _json(Segment(row.token_ids, row.loss_mask, row.logprobs))


def _json(value: object) -> bytes:
    try:
        return _encoder.encode(value)
    except UnicodeError:  # half a surrogate pair in an environment's text must not cost the episode
        builtins = msgspec.to_builtins(value, enc_hook=_encoder.enc_hook)
        return json.dumps(builtins, ensure_ascii=False).encode(errors="replace")


def read_lines(path: FilePath) -> Iterator[_Bytes]:
    """Yield the lines of a plain or a gzipped file."""
    try:
        with io.BufferedReader(io.FileIO(path), _PIECE_BYTES) as plain:
            file = gzip.GzipFile(fileobj=plain) if plain.peek(2).startswith(GZIP_START) else plain
            while piece := file.readline(_PIECE_BYTES):
                if piece.endswith(b"\n"):
                    yield piece
                    continue
                line = bytearray(piece)  # `readline` alone would hold a long line twice
                while not line.endswith(b"\n") and (piece := file.readline(_PIECE_BYTES)):
                    line += piece
                yield line
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _version_of(line: _Bytes) -> int:
    try:
        return msgspec.json.decode(line, type=_Version).format
    except _UNREADABLE:
        return 1


def _check_format(version: int, path: FilePath, number: int) -> None:
    if not 1 <= version <= NEWEST_FORMAT:
        advice = " It was written by a newer tokengym: upgrade to read it." if version > NEWEST_FORMAT else ""
        raise UsageError(f"{path}, line {number} has format {version}, and this release reads 1 and 2.{advice}")


def _episode(line: _RawRecord, images: StoredImages) -> Trajectory:
    """Make a record as compact as a run's own: its tokens are in arrays, and its branches share their trunk."""
    turns, texts = [], dict[str, str]()
    for raw in line.turns:
        turns.append(turn := _turn_decoder.decode(raw))
        for message in turn.messages:
            if isinstance(text := message.get("content"), str):
                message["content"] = texts.setdefault(text, text)
    fields = msgspec.structs.asdict(line) | {"turns": turns, "segments": []}
    episode = Trajectory(**with_urls(fields, images.__getitem__) if fields.pop("image_data") else fields)
    episode.format, chunks = format_of(episode), dict[bytes, bytes]()
    for raw in line.segments:
        segment = _segment_decoder.decode(raw)
        if not len(segment.token_ids) == len(segment.loss_mask) == len(segment.logprobs):
            raise msgspec.ValidationError("a segment's token_ids, loss_mask and logprobs differ in length.")
        held_segments(episode).append(pack(segment, chunks if len(line.segments) > 1 else None))
    start = 0
    for turn in (episode.turns[number] for number in branch_to(episode, episode.final)):
        if (same := episode.messages[start : (start := start + len(turn.messages))]) == turn.messages:
            turn.messages = same
    return episode
