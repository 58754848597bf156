"""Reads trajectory files: JSON Lines, an episode on each line, plain or gzipped.

A line of a newer format is refused, never guessed at. Only a torn last line, which a killed run leaves, is passed over.
"""

import gzip
import io
import json
import os
import warnings
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec

from tokengym.errors import UsageError
from tokengym.sdk.records.lines import line_to
from tokengym.sdk.records.segment import Segment, pack
from tokengym.sdk.records.trajectory import FORMAT, Trajectory, held_segments

S = TypeVar("S", bound=msgspec.Struct)
FilePath = str | os.PathLike[str]
GZIP_START = b"\x1f\x8b"

_encoder = msgspec.json.Encoder(enc_hook=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))


class _Version(msgspec.Struct):
    format: int


def read_episodes(path: FilePath) -> Iterator[Trajectory]:
    """Yield a file's episodes, in the file's order."""
    shared: dict[str, Any] = {}
    return (_compact(_checked(episode, path, number), shared) for number, _, episode in scan(path, Trajectory))


def scan(
    path: FilePath, kind: type[S], lines: Iterable[bytes] | None = None, first: int = 1, offset: int = 0
) -> Iterator[tuple[int, range, S]]:
    """Each line's number, its bytes' place, and the line as `kind`.

    A `kind` with `format` and only some of a trajectory's other fields is read much faster. A caller that follows a
    growing file brings its `lines`, with the number of the `first` and its `offset`.
    """
    decoder = msgspec.json.Decoder(kind)
    for number, line in enumerate(_lines(path) if lines is None else lines, first):
        place = range(offset, offset := offset + len(line))
        line = line.removeprefix(b"\xef\xbb\xbf")
        if line.isspace() or not line:
            continue
        try:
            episode = decoder.decode(line)
        except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
            if is_torn(line):
                warnings.warn(f"{path}, line {number}: passing over a torn last line.", stacklevel=2)
                return
            _refuse_other_format(line, path, number)
            raise UsageError(f"{path}, line {number} is not a trajectory: {error}") from None
        if episode.format != FORMAT:  # type: ignore[attr-defined]
            _refuse_other_format(line, path, number)
        yield number, place, episode


def encode(record: msgspec.Struct) -> bytes:
    """An episode's line, or a part of an episode as its line would hold it."""
    if isinstance(record, Trajectory):  # so that what is no segment fails here, and not when the file is read
        rows = [Segment(row.token_ids, row.loss_mask, row.logprobs) for row in held_segments(record)]
        record = msgspec.structs.replace(record, segments=rows)
    try:
        return _encoder.encode(record) + b"\n"
    except UnicodeError:  # half a surrogate pair in an environment's text must not cost the episode
        builtins = msgspec.to_builtins(record, enc_hook=_encoder.enc_hook)
        return json.dumps(builtins, ensure_ascii=False).encode(errors="replace") + b"\n"


def _lines(path: FilePath) -> Iterator[bytes]:
    try:
        with io.BufferedReader(io.FileIO(path), 1 << 20) as file:
            yield from gzip.GzipFile(fileobj=file) if file.peek(2).startswith(GZIP_START) else file
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def is_torn(line: bytes) -> bool:
    start = b'{"format":'
    if line.endswith(b"\n") or not start.startswith(line.rstrip(b"\0")[: len(start)]):
        return False
    try:
        msgspec.json.decode(line, type=msgspec.Raw)
    except msgspec.DecodeError:
        return True
    return False


def _refuse_other_format(line: bytes, path: FilePath, number: int) -> None:
    try:
        version = msgspec.json.decode(line, type=_Version).format
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        return
    if version != FORMAT:
        advice = " It was written by a newer tokengym: upgrade to read it." if version > FORMAT else ""
        raise UsageError(f"{path}, line {number} has format {version}, and this release reads {FORMAT}.{advice}")


def _checked(episode: Trajectory, path: FilePath, number: int) -> Trajectory:
    for segment in episode.segments:
        if not len(segment.token_ids) == len(segment.loss_mask) == len(segment.logprobs):
            raise UsageError(f"{path}, line {number}: a segment's token_ids, loss_mask and logprobs differ in length.")
    return episode


def _compact(episode: Trajectory, shared: dict[str, Any]) -> Trajectory:
    """As a run's own records are: tokens in arrays, and one copy of what they have in common."""
    held_segments(episode)[:] = map(pack, episode.segments)
    for name in "run", "tools":
        if getattr(episode, name) != shared.get(name):
            shared[name] = getattr(episode, name)
        setattr(episode, name, shared[name])
    start = 0
    for turn in (episode.turns[number] for number in line_to(episode, episode.final)):
        if (same := episode.messages[start : (start := start + len(turn.messages))]) == turn.messages:
            turn.messages = same
    return episode
