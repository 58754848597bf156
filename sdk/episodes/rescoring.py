"""Scores one saved episode again. Its replies go to a new session of the environment, and nothing is sampled."""

import asyncio
import copy
import traceback
from collections.abc import Callable

from msgspec.structs import replace

from tokengym.environments.core.messages import FinalScore, Message, Step, Task, text_of
from tokengym.environments.core.session import Session
from tokengym.errors import EnvError, TokengymError
from tokengym.sdk.episodes.environment import close_session, finish_session, in_time
from tokengym.sdk.episodes.scoring import Played, add_outcome, is_being_cancelled
from tokengym.sdk.records.replay import fail_scoring, keep_replay
from tokengym.sdk.records.trajectory import Replay, Trajectory, held_segments


class ReplayDiffers(EnvError):
    """The environment no longer says what it said when the episode was played."""


async def score_again(
    saved: Trajectory, open_session: Callable[[Task], Session | None], env_timeout: float | None
) -> Played:
    """Score a copy of `saved`, a main seat's record with its `replay`. A failure is returned, and not raised."""
    assert saved.replay is not None
    replay, session = copy.deepcopy(saved.replay), None
    record = replace(saved, error=None, metrics=dict(replay.agent_metrics), notes=dict(replay.agent_notes))
    try:
        outcome = FinalScore(0.0)
        if session := open_session(record.task):
            replayed = await _replay(session, replay, env_timeout)
            outcome = await in_time(finish_session(session, replayed, lambda: _sampled(saved)), env_timeout)
        record.stop_reason = replay.ending.stop_reason
        add_outcome(record, outcome)
        pay_turns(record, replay)
        keep_replay(record, replay)
        return Played([record])
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if isinstance(error, asyncio.CancelledError) and is_being_cancelled():
            raise
        failure = error if isinstance(error, TokengymError) else TokengymError(f"{type(error).__name__}: {error}")
        record.replay, record.metrics = saved.replay, {**failure.metrics, **record.metrics}
        fail_scoring([record], str(failure))
        return Played([record], failure, "".join(traceback.format_exception(error)))
    finally:
        if session:
            await close_session(session, record.env, env_timeout)


def pay_turns(record: Trajectory, replay: Replay) -> None:
    """Give the record new turns, whose rewards are those of the replay's steps."""
    record.turns = [replace(turn, reward=0.0) for turn in record.turns]
    for saved in replay.steps:
        if saved.turn is not None and saved.seat == record.seat:
            record.turns[saved.turn].reward += saved.step.reward


async def _replay(session: Session, replay: Replay, timeout: float | None) -> Replay:
    """Send the saved replies, and put the new rewards in `replay`. Return it with the opening as it is now."""
    transcript = (await in_time(session.start(), timeout)).transcript
    # A system prompt is left out, since it says nothing of the episode's state.
    _check_same("opening", *([m for m in each if m["role"] != "system"] for each in (replay.opening, transcript)))
    for number, saved in enumerate(replay.steps, 1):
        step: Step = await in_time(session.step(copy.deepcopy(saved.reply)), timeout)
        _check_same(f"answer to reply {number}", saved.step.messages, step.messages)
        if step.done != saved.step.done:
            did = "ends the episode" if step.done else "goes on"
            raise ReplayDiffers(f"The episode cannot be replayed: after reply {number} the environment now {did}.")
        saved.step.reward = step.reward
    return replace(replay, opening=transcript)


def _check_same(what: str, saved: list[Message], now: list[Message]) -> None:
    before, after = ("\n".join(text_of(message.get("content")) for message in each) for each in (saved, now))
    if before != after:
        same = next((i for i, (a, b) in enumerate(zip(before, after, strict=False)) if a != b), len(min(before, after)))
        start = max(same - 40, 0)
        raise ReplayDiffers(
            f"The episode cannot be replayed: the environment's {what} had {before[start : start + 120]!r}, "
            f"and now has {after[start : start + 120]!r}."
        )


def _sampled(record: Trajectory) -> list[int]:
    ids = [segment.token_ids for segment in held_segments(record)]
    return [id_ for turn in record.turns for span in turn.spans for id_ in ids[span.segment][span.start : span.end]]
