"""What the trainers share: tasks as text, and the part of a record that a trainer may take."""

import json
from collections.abc import Mapping
from typing import Any

from tokengym.environments.core import background
from tokengym.errors import UsageError, unknown_name
from tokengym.sdk.options import RolloutOptions, SamplingOptions
from tokengym.sdk.policy import TokenOptions
from tokengym.sdk.records.segment import Segment
from tokengym.sdk.records.trajectory import Trajectory
from tokengym.sdk.runs.sources import EnvLike, Sources
from tokengym.sdk.runs.tasks import TaskList, TasksLike

POLICY_OPTIONS = frozenset(TokenOptions.__struct_fields__) - set(SamplingOptions.__struct_fields__)


def check_names(options: Mapping[str, Any], trainer: str, instead: Mapping[str, str], *more: str) -> None:
    """Refuse an unknown option, or one that the trainer sets in another way, which `instead` names.

    The known options are those of a rollout, those of a policy, and `more`.
    """
    valid = {*POLICY_OPTIONS, *RolloutOptions.__struct_fields__, *more} - instead.keys()
    for name in options:
        if name in instead:
            raise UsageError(f"Under {trainer}, use {instead[name]} in place of `{name}`.")
        if name not in valid:
            raise unknown_name("option", name, valid)


def tasks_as_text(env: EnvLike | None, options: RolloutOptions, tasks: TasksLike, split: str, seed: int) -> list[str]:
    """Return each task as JSON text, since a table's columns would change its keys and types."""

    async def read() -> list[str]:
        listed = await TaskList(Sources(env, options), split, seed).read(tasks, lazily=False)
        return [json.dumps(assignment.task) async for assignment in listed]

    return background.run(read())


def task_of(text: Any, maker: str) -> Any:
    try:
        return json.loads(text)
    except (TypeError, ValueError):
        raise UsageError(f"Make the dataset with {maker}: {text!r:.80} is not a task.") from None


def thinking_of(template_options: Mapping[str, Any] | None, name: str) -> bool | None:
    others = dict(template_options or {})
    thinking: bool | None = others.pop("enable_thinking", None)
    if others:
        raise UsageError(f"Of `{name}` only enable_thinking is used, not {sorted(others)}.")
    return thinking


def trained_segments(record: Trajectory) -> dict[int, Segment]:
    """Return the segments to train by their numbers, with the one that holds the final turn last.

    Each is cut after its last trained token. A failed episode has none.
    """
    if record.reward is None or record.seat in record.run.seats:
        return {}
    if not record.on_policy:
        raise UsageError("A trainer needs exact tokens, which a solver or a hosted model does not give.")
    final = {span.segment for span in record.turns[record.final].spans} if record.final is not None else set()
    found = {}
    for number, segment in sorted(enumerate(record.segments), key=lambda pair: pair[0] in final):
        ids, mask, logprobs = segment.token_ids, segment.loss_mask, segment.logprobs
        if any(mask):
            end = len(mask) - mask[::-1].index(1)
            found[number] = Segment(ids[:end], mask[:end], logprobs[:end])
    return found
