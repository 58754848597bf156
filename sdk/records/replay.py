"""Reads from a record what its environment was sent, so that the episode can be scored again.

For a plain episode, that follows from the turns. A record holds a `replay` only where it does not, as with an agent.
"""

from collections.abc import Iterable

from tokengym.environments.core.messages import Ending, Message, Reply, Step
from tokengym.sdk.records.branches import branch_to, with_tree
from tokengym.sdk.records.trajectory import Replay, SavedStep, Trajectory, Turn


def replay_of(record: Trajectory) -> Replay | None:
    """Return what the environment was sent and what it answered. None if an error stopped the play itself."""
    if record.replay or record.stop_reason == "error":
        return record.replay
    record = with_tree(record)
    branch = branch_to(record, record.final)
    turns = [record.turns[number] for number in branch]
    answers = [turn.messages[:-1] for turn in turns[1:]]
    answers.append(record.messages[sum(len(turn.messages) for turn in turns) :])
    steps = [
        SavedStep(_reply(turn, said), Step(said, turn.reward), number)
        for number, turn, said in zip(branch, turns, answers, strict=False)
    ]
    unsent = None
    if steps and record.stop_reason == "done":
        steps[-1].step.done = True
    elif steps and not answers[-1] and turns[-1].finish_reason == "length":
        steps, unsent = steps[:-1], turns[-1].messages[-1]
    assert record.stop_reason != "error"
    ending = Ending(record.stop_reason, len(record.turns), *_token_counts(record, turns))
    decoded = [turn.decoded or {} for turn in turns]
    opening = turns[0].messages[:-1] if turns else record.messages
    return Replay(ending, opening, steps, unsent, decoded if any(decoded) else [])


def keep_replay(record: Trajectory, replay: Replay) -> None:
    """Put `replay` in a scored record, unless the record's turns say the same."""
    record.replay = None
    if record.run.agent or replay_of(record) != replay:
        record.replay = replay


def fail_scoring(records: Iterable[Trajectory], error: str) -> None:
    """Mark as errors some episodes that were played to their end but could not be scored. They can be scored later."""
    for record in records:
        record.replay = replay_of(record)
        record.reward, record.stop_reason, record.error = None, "error", error


def _reply(turn: Turn, answers: list[Message]) -> Reply:
    reply = Reply.from_message(turn.messages[-1])
    reply.cut_off = turn.finish_reason == "length"
    if turn.malformed_calls:  # only the environment's answer still says what was wrong
        lead = Reply(errors=[""]).error_messages()[0]["content"]
        told = [text for message in answers if (text := str(message.get("content"))).startswith(lead)]
        reply.errors = [told[-1].removeprefix(lead) if told else "It is malformed."]
    return reply


def _token_counts(record: Trajectory, branch: list[Turn]) -> tuple[int | None, int | None]:
    """Return how many tokens were sampled, and how many the last turn's prompt and reply take."""
    if not record.on_policy:
        return None, None
    sampled = sum(span.end - span.start for turn in record.turns for span in turn.spans)
    ends = [span.end for turn in branch[-1:] for span in turn.spans + turn.untrained_spans]
    return sampled + sum(turn.untrained_tokens for turn in record.turns), max(ends, default=None)
