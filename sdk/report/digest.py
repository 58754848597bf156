"""The few numbers of each episode that reports and lists need, read without decoding its text or its tokens."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Raw, Struct

from tokengym.sdk.records.files import FilePath, scan
from tokengym.sdk.records.stored_images import StoredImages
from tokengym.sdk.records.trajectory import StopReason
from tokengym.sdk.types import Span


class _Message(Struct, gc=False):
    role: str = ""
    tool_calls: list[Raw] | None = None


class _Turn(Struct, gc=False):
    spans: list[Span] = []
    messages: list[_Message] = []
    engine_seconds: float = 0.0
    env_seconds: float = 0.0
    cached_tokens: int | None = None
    malformed_calls: int = 0
    prefix_lost_at: int | None = None


class _Segment(Struct, gc=False):
    loss_mask: Raw


class _Run(Struct, gc=False):
    model: str | None = None
    engine: str = ""


class _Line(Struct, kw_only=True, gc=False):
    format: int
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
    run: _Run | None = None
    turns: list[_Turn] = []
    messages: list[_Message] = []
    segments: list[_Segment] = []
    seat: str | None = None
    group_label: str | None = None


class Digest(Struct, kw_only=True, gc=False):
    place: range
    """The line's bytes in the file, once unzipped."""
    run_id: str
    env: str
    model: str
    task: dict[str, Any]
    task_id: str
    group: int
    sample: int
    reward: float | None
    stop_reason: StopReason
    error: str | None
    metrics: dict[str, float | None]
    seat: str | None = None
    group_label: str | None = None
    on_policy: bool = False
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
    """Of the whole file, or of some of its `lines`, as `scan` takes them."""
    tasks: dict[str, dict[str, Any]] = {}
    for _, place, line in scan(path, _Line, lines, first, offset, images=images):
        known = tasks.setdefault(line.task_id, line.task)
        replies = [turn.messages[-1] for turn in line.turns if turn.messages]
        if not replies and (line.turns or not line.run):  # as `with_tree` reads an older record
            replies = [message for message in line.messages if message.role == "assistant"][-len(line.turns) :]
        digest = Digest(
            place=place,
            run_id=line.run_id,
            env=line.env,
            model=(line.run.model or line.run.engine) if line.run else "",
            task=known if known == line.task else line.task,  # A group shares one copy.
            task_id=line.task_id,
            group=line.group,
            sample=line.sample,
            reward=None if line.stop_reason == "error" else line.reward,
            stop_reason=line.stop_reason,
            error=line.error,
            metrics=line.metrics,
            seat=line.seat,
            on_policy=line.on_policy,
            group_label=line.group_label,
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
