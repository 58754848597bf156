"""What playing an episode and scoring it again have in common: the calls to its environment, and the result."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from tokengym.environments.core.deadline import Deadline
from tokengym.environments.core.messages import Outcome
from tokengym.environments.core.scores import checked_reward
from tokengym.environments.core.session import LocalSession, Session
from tokengym.errors import EnvError, TokengymError
from tokengym.sdk.records.trajectory import Replay, Trajectory

T = TypeVar("T")

_CLOSE_SECONDS = 30.0
_log = logging.getLogger("tokengym")


class Played(NamedTuple):
    """How an episode came out."""

    records: list[Trajectory]
    """One for each seat, the main seat's last."""
    failure: TokengymError | None = None
    traceback: str = ""


def is_being_cancelled() -> bool:
    """Tell a real cancellation from a CancelledError that leaked out of something that the user's code awaited."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


async def in_time(call: Awaitable[T], timeout: float | None) -> T:
    """Await a call to an environment, and raise EnvError if it takes longer than `timeout`."""
    try:
        with Deadline(timeout):
            return await call
    except TimeoutError:
        raise EnvError(f"The environment gave no answer in {timeout} s (`env_timeout`).") from None


def finish_session(session: Session, replay: Replay, sampled_ids: Callable[[], list[int]]) -> Awaitable[Outcome]:
    """Ask for the final reward of what `replay` holds. Reward code in this process may read the token IDs too."""
    transcript = list(replay.opening)
    for saved in replay.steps:
        transcript += saved.reply.to_message(), *saved.step.messages
    if isinstance(session, LocalSession) and replay.ending.sampled_tokens is not None:
        vars(session.env)["_tokengym_sampled_ids"] = sampled_ids
    ending = replace(replay.ending, decoded=tuple(replay.decoded))
    return session.finish([*transcript, replay.unsent] if replay.unsent else transcript, ending)


def add_outcome(record: Trajectory, outcome: Outcome) -> None:
    """Add the environment's score to a record that holds the agent's."""
    total = (record.agent_reward or 0.0) + outcome.reward
    record.reward = checked_reward(total, "The sum of the agent's reward and the environment's")
    record.metrics, record.notes = outcome.metrics | record.metrics, outcome.notes | record.notes
    record.unscored_by = tuple(scorer for scorer in record.unscored_by if scorer == "agent")
    if outcome.unscored:
        record.unscored_by += ("environment",)


async def close_session(session: Session, name: str, timeout: float | None) -> None:
    """Close a session. That outlasts a cancellation, and its failure does not undo a scored episode."""

    async def close() -> None:
        try:
            with Deadline(min(timeout or _CLOSE_SECONDS, _CLOSE_SECONDS)):
                await session.close()
        except (Exception, SystemExit) as error:
            _log.warning("Could not close an episode of %s: %r", name, error)

    closing = asyncio.ensure_future(close())
    try:
        await asyncio.shield(closing)
    finally:
        await closing
