"""Plays given replies, or the solver's, on one task, and ends the episode as a rollout would."""

import copy
import re
import zlib
from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from tokengym.environments.core.deadline import Deadline, Late
from tokengym.environments.core.messages import (
    Ending,
    FinalScore,
    Message,
    Opening,
    Reply,
    Step,
    Task,
    as_text,
    text_of,
)
from tokengym.environments.core.session import LocalSession
from tokengym.environments.core.spec import EnvSpec
from tokengym.errors import EnvError

_SECONDS = 600.0


class Play(NamedTuple):
    opening: Opening
    replies: list[Reply]
    """Those that were really played."""
    steps: list[Step]
    outcome: FinalScore
    error: str = ""
    """Why there is no reward. The outcome then means nothing."""

    @property
    def reward(self) -> float:
        return self.outcome.reward


async def play(spec: EnvSpec, task: Task, replies: Sequence[Reply] | None, max_steps: int) -> Play:
    """Play these replies, and then repeat the last until the episode ends. With None, the solver plays.

    A failure of the environment is returned. A UsageError, as from a solver that has no solution, is raised.
    """
    played = Play(Opening([]), [], [], FinalScore(0.0))
    try:
        session = spec.open(copy.deepcopy(task))
        try:
            with Deadline(_SECONDS):
                played = played._replace(opening=await session.start())
                return played._replace(outcome=await _play_out(session, played, replies, max_steps))
        finally:
            await session.close()
    except EnvError as error:
        return played._replace(error=str(error))
    except Late:
        return played._replace(error=f"The episode was not over after {_SECONDS:.0f} s.")


async def _play_out(session: LocalSession, played: Play, replies: Sequence[Reply] | None, max_steps: int) -> FinalScore:
    transcript = played.opening.transcript
    stop_reason: Literal["done", "max_steps", "length"] = "max_steps"
    for turn in range(max_steps):
        # One seed serves every task, so that a solver's replies differ only where the tasks do.
        reply = await session.solve(turn) if replies is None else replies[min(turn, len(replies) - 1)]
        played.replies.append(replace(reply, calls=[replace(call, id="") for call in reply.calls]))
        reply = copy.deepcopy(played.replies[-1])
        if reply.cut_off and not played.opening.steps_on_cut_off:
            transcript.append(reply.to_message())
            stop_reason = "length"
            break
        played.steps.append(step := await session.step(reply))
        transcript += [reply.to_message(), *step.messages]
        if step.done:
            stop_reason = "done"
            break
    return await finish(session, transcript, played.replies, stop_reason)


async def finish(
    session: LocalSession,
    transcript: list[Message],
    replies: Sequence[Reply],
    stop_reason: Literal["done", "max_steps", "length"],
) -> FinalScore:
    """Score an episode that no model played. Words and signs stand in for tokens, so that a length penalty runs."""
    ids = [zlib.crc32(word.encode()) % 50_000 for reply in replies for word in _words(as_written(reply))]
    context = sum(len(_words(text_of(message.get("content")))) for message in transcript)
    vars(session.env)["_tokengym_sampled_ids"] = ids.copy
    return await session.finish(transcript, Ending(stop_reason, len(replies), len(ids), max(context, len(ids))))


def as_written(reply: Reply) -> str:
    """Return a reply's text and calls as one string."""
    return " ".join(filter(None, [reply.content, *(f"{call.name}({as_text(call.arguments)})" for call in reply.calls)]))


def _words(text: str) -> list[str]:
    """Split a text into words and signs, and add the token that ends a turn."""
    return [*re.findall(r"\w+|[^\w\s]", text), "\n"]
