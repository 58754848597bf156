"""The one place where a tree becomes a record.

Each trained turn is trained in exactly one segment, after exactly the tokens that the engine was given. A turn joins
the segment that ends where its prompt begins. Any other starts a segment, in which the shared trunk is masked out.
"""

from msgspec.structs import replace

from tokengym.environments.contract.messages import Ending
from tokengym.sdk.episodes.tree import SampledTurn, Tokens, Tree
from tokengym.sdk.records.segment import PackedSegment
from tokengym.sdk.records.trajectory import Trajectory, held_segments


def fill(record: Trajectory, tree: Tree, turns: list[SampledTurn], final: SampledTurn | None) -> None:
    """`turns` lists each parent before its children. `final` is the one whose line is the record's `messages`."""
    numbers = {turn: number for number, turn in enumerate(turns)}
    if final:
        record.messages, record.tools, record.final = final.messages, final._context.tools, numbers[final]
    for turn in turns:
        parent, tools = turn._context._parent, turn._context.tools
        turn._record.parent = numbers[parent] if parent else None
        turn._record.tools = None if parent or tools == record.tools else tools
    record.run, record.on_policy = tree.settings, tree.actor.exact
    record.segments = []  # the blank's own list is shared by all seats
    held_segments(record).extend(_segment(number, row) for number, row in enumerate(_rows(turns)))
    record.turns = [turn._record if turn._record.train else replace(turn._record, spans=[]) for turn in turns]


def ending_of(tree: Tree, turns: list[SampledTurn], final: SampledTurn | None) -> Ending:
    """A limit is why the episode stopped only if the final turn did not come after it."""
    sampled = sum([len(turn._tokens.logprobs) for turn in turns if turn._tokens]) if tree.actor.exact else None
    counts = len(turns), sampled, final.context_tokens if final else None
    if tree.limit and not (final and final._call > tree.limit[0]):
        return Ending(tree.limit[1].stop_reason, *counts)
    return Ending((final and final._cut) or "done", *counts)


def _rows(turns: list[SampledTurn]) -> list[list[tuple[SampledTurn, Tokens]]]:
    rows: list[list[tuple[SampledTurn, Tokens]]] = []
    row_after: dict[int, list[tuple[SampledTurn, Tokens]]] = {}
    """By the tokens of a turn: the row that holds all of its line that is trained."""
    for turn in turns:
        if (tokens := turn._tokens) is None:
            continue
        row = row_after.get(id(tokens.base), [])
        if turn._record.train:
            if not row or not _is_end_of(row[-1][1], tokens):
                rows.append(row := [])
            row.append((turn, tokens))
        row_after[id(tokens)] = row
    return rows


def _is_end_of(last: Tokens, tokens: Tokens) -> bool:
    """Whether `tokens` begin with `last`, perhaps by way of turns that are not trained."""
    base = tokens.base
    while base and base.length > last.length:
        base = base.base
    return base is last


def _segment(number: int, row: list[tuple[SampledTurn, Tokens]]) -> PackedSegment:
    edges: list[int] = []
    for turn, _ in row:
        for span in turn._record.spans:
            span.segment = number
            edges += span.start, span.end
    return PackedSegment(row[-1][1].chunks(), tuple(edges), b"".join([tokens.logprobs for _, tokens in row]))
