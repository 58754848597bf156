"""Reads the few numbers of each episode that reports and lists need, without decoding its text or its tokens."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Raw, Struct

from tokengym.sdk.records.files import FilePath, scan
from tokengym.sdk.records.stored_images import StoredImages
from tokengym.sdk.records.trajectory import RunSettings, StopReason
from tokengym.sdk.types import Span


class _MessageOutline(Struct, gc=False):
    role: str = ""
    tool_calls: list[Raw] | None = None


class _TurnOutline(Struct, gc=False):
    spans: list[Span] = []
    messages: list[_MessageOutline] = []
    engine_seconds: float = 0.0
    env_seconds: float = 0.0
    cached_tokens: int | None = None
    malformed_calls: int = 0
    prefix_lost_at: int | None = None


class _SegmentOutline(Struct, gc=False):
    loss_mask: Raw


class _SharedFields(Struct, kw_only=True, gc=False):
    """The fields that a digest takes from its record as they are."""

    run_id: str
    env: str
    task: dict[str, Any]
    task_id: str
    group: int
    sample: int
    reward: float | None
    stop_reason: StopReason
    error: str | None = None
    on_policy: bool = False
    metrics: dict[str, float | None] = {}
    seat: str | None = None
    group_label: str | None = None
    run: RunSettings | None = None


class _RecordOutline(_SharedFields, kw_only=True):
    format: int
    turns: list[_TurnOutline] = []
    messages: list[_MessageOutline] = []
    segments: list[_SegmentOutline] = []


class Digest(_SharedFields, kw_only=True):
    """An episode's identity, reward and counts, without its text or its tokens."""

    place: range
    """The line's bytes in the file, once unzipped."""
    model: str
    turns: int = 0
    calls: int = 0
    turns_with_call: int = 0
    prefixes_lost_at: tuple[int, ...] = ()
    malformed_calls: int = 0
    tokens: int = 0
    sampled_tokens: int = 0
    cached_tokens: int = 0
    cache_queries: int = 0
    """The prompt tokens of those turns for which the engine said how many were cached."""
    engine_seconds: float = 0.0
    env_seconds: float = 0.0


def digests(
    path: FilePath,
    lines: Iterable[bytes] | None = None,
    first: int = 1,
    offset: int = 0,
    images: StoredImages | None = None,
) -> Iterator[Digest]:
    """Yield a digest of each episode in a file, or in some of its `lines`. The arguments are those of `scan`."""
    tasks: dict[str, dict[str, Any]] = {}
    last_run = None
    for _, place, line in scan(path, _RecordOutline, lines, first, offset, images=images):
        if (known := tasks.setdefault(line.task_id, line.task)) == line.task:
            line.task = known  # so that a group shares one copy
        line.run = last_run = last_run if line.run == last_run else line.run  # and a run one copy of its settings
        if line.stop_reason == "error":
            line.reward = None
        replies = [turn.messages[-1] for turn in line.turns if turn.messages]
        if not replies and (line.turns or not line.run):  # as `with_tree` reads an older record
            replies = [message for message in line.messages if message.role == "assistant"][-len(line.turns) :]
        digest = Digest(
            **{name: getattr(line, name) for name in _SharedFields.__struct_fields__},
            place=place,
            model=(line.run.model or line.run.engine) if line.run else "",
            turns=len(line.turns) or len(replies),
            calls=sum([len(reply.tool_calls or ()) for reply in replies]),
            turns_with_call=sum([bool(reply.tool_calls) for reply in replies]),
        )
        for turn in line.turns:
            digest.malformed_calls += turn.malformed_calls
            if turn.prefix_lost_at is not None:
                digest.prefixes_lost_at += (turn.prefix_lost_at,)
            digest.engine_seconds += turn.engine_seconds
            digest.env_seconds += turn.env_seconds
            if turn.cached_tokens is not None and turn.spans:
                digest.cached_tokens += turn.cached_tokens
                digest.cache_queries += turn.spans[0].start
        for segment in line.segments:
            mask = bytes(segment.loss_mask)
            sampled = mask.count(b"1")
            digest.sampled_tokens += sampled
            digest.tokens += sampled + mask.count(b"0")
        yield digest
