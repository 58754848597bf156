"""The one place where a tree becomes a record.

Each trained turn is trained in exactly one segment, after exactly the tokens that the engine was given. A turn joins
the segment that ends where its prompt begins. Any other starts a segment, in which the shared trunk is masked out.
"""

from msgspec.structs import replace

from tokengym.environments.core.messages import Ending
from tokengym.sdk.episodes.tree import Node, Tree
from tokengym.sdk.records.segment import PackedSegment
from tokengym.sdk.records.trajectory import RunSettings, Trajectory, Turn, format_of, held_segments
from tokengym.sdk.types import Prompt, Span

_Row = list[tuple[Node, Prompt]]
"""The trained turns of one segment, each with its tokens."""


def fill(record: Trajectory, tree: Tree, nodes: list[Node], final: Node | None, run: RunSettings | None = None) -> None:
    """Write turns and segments into a record. Its `messages` become the conversation that leads to `final`.

    `nodes` lists each parent before its children. `run` replaces the tree's settings in the record.
    """
    numbers: dict[Node | None, int] = {node: number for number, node in enumerate(nodes)}
    rows = _rows(nodes)
    if final:
        record.messages, record.tools, record.final = final.conversation(), final.query.tools, numbers[final]
    record.run, record.on_policy = run or tree.settings, tree.completer.exact
    record.segments = []  # the blank's own list is shared by all seats
    held_segments(record).extend(map(_segment, rows))
    if vision := next((node.completion.vision for node in nodes if node.completion.vision), None):
        images = [list(row[-1][1].images) for row in rows]
        record.images, record.vision = (images, vision) if any(images) else ([], None)
    segment_of = {node: number for number, row in enumerate(rows) for node, _ in row}
    record.turns = [_turn(node, record, numbers.get(node.parent), segment_of.get(node), rows) for node in nodes]
    record.format = format_of(record)


def ending_of(tree: Tree, nodes: list[Node], final: Node | None) -> Ending:
    """Say why the seat stopped. A limit is the reason only if the final turn did not come after it."""
    sampled = sum([len(node.completion.logprobs) + node.completion.untrained_tokens for node in nodes])
    tokens = final and final.completion.tokens
    counts = len(nodes), sampled if tree.completer.exact else None, tokens.length if tokens else None
    if tree.limit and not (final and final.call > tree.limit.call):
        return Ending(tree.limit.error.stop_reason, *counts)
    return Ending((final and final.completion.cut_off) or "done", *counts)


def _turn(node: Node, record: Trajectory, parent: int | None, segment: int | None, rows: list[_Row]) -> Turn:
    completion, own, run = node.completion, node.settings, record.run
    return Turn(
        spans=[] if segment is None else [replace(span, segment=segment) for span in completion.spans],
        finish_reason="length" if completion.cut_off else "stop",
        reward=node.reward,
        engine_seconds=round(node.engine_seconds, 5),
        env_seconds=round(node.env_seconds, 5),
        cached_tokens=completion.cached_tokens,
        malformed_calls=node.malformed_calls,
        missing_stop_token=completion.missing_stop_token,
        parent=parent,
        messages=node.messages,
        tools=None if node.parent or node.query.tools == record.tools else node.query.tools,
        train=node.train,
        sampling=None if own.sampling == run.sampling else own.sampling,
        max_tokens=None if own.max_tokens == run.max_tokens else own.max_tokens,
        stop=completion.stop,
        prefix_lost_at=node.prefix_lost_at,
        routed_experts=completion.routed_experts,
        decoded=node.decoded or None,
        kept=None if segment is None else completion.kept,
        untrained_tokens=completion.untrained_tokens,
        untrained_spans=_untrained_spans(node, segment, rows) if completion.untrained else [],
        prefill=node.query.prefill,
    )


def _untrained_spans(node: Node, segment: int | None, rows: list[_Row]) -> list[Span]:
    """Return where a turn's untrained tokens are: in its own segment, or else in the first that has it as context."""
    if segment is None and (tokens := node.completion.tokens):
        segment = next((number for number, row in enumerate(rows) if row[-1][1].extends(tokens)), None)
    return [] if segment is None else [replace(span, segment=segment) for span in node.completion.untrained]


def _rows(nodes: list[Node]) -> list[_Row]:
    rows: list[_Row] = []
    row_after: dict[Node | None, _Row] = {}
    """For each turn, the row that holds the latest trained turn of its line."""
    for node in nodes:
        if (tokens := node.completion.tokens) is None:
            continue
        row = row_after.get(node.parent, [])
        if node.train and node.completion.spans:
            if not row or not tokens.extends(row[-1][1]):
                rows.append(row := [])
            row.append((node, tokens))
        row_after[node] = row
    return rows


def _segment(row: _Row) -> PackedSegment:
    edges = tuple(edge for node, _ in row for span in node.completion.spans for edge in (span.start, span.end))
    return PackedSegment(row[-1][1].all_chunks(), edges, b"".join([node.completion.logprobs for node, _ in row]))
