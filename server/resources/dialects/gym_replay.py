"""Gives an environment whole turns, although Gym's tool routes bring it one call at a time and no text.

Only an environment that is deterministic and declares its state is ever played again on a copy.
"""

import contextlib
from collections.abc import AsyncIterator, Iterable

from tokengym.environments.core.messages import FinalScore, Message, Reply, Step, ToolCall
from tokengym.environments.core.session import LocalSession
from tokengym.server.resources.dialects.gym_output import ModelResponse, text_for_gym
from tokengym.server.resources.episode import HostedSession


async def score(episode: HostedSession, opening: list[Message], response: ModelResponse) -> FinalScore:
    """Score the turns as the model took them: with its parallel calls together, and its closing text."""
    session, played = episode.live(), response.messages()
    turns = [Reply.from_message(message) for message in played if message["role"] == "assistant"]
    if turns:
        turns[-1].cut_off = response.is_cut_off
    if not episode.record.calls:
        await _play(session, turns)
    elif _can_replay(episode) and any(len(turn.calls) > 1 or turn.errors for turn in turns):
        async with _copy(episode) as copy:
            await _play(copy, turns)
            return await copy.finish(opening + played, response.ending(len(turns), copy.progress.done))
    elif turns and not turns[-1].calls:
        await _play(session, turns[-1:])
    return await session.finish(opening + played, response.ending(len(turns), session.progress.done))


async def answer_late_call(episode: HostedSession, call: ToolCall) -> str | None:
    """Gym's agent is never told that an episode is over. Answer as if the call were part of the last turn."""
    if not _can_replay(episode):
        return None
    turns = [Reply(calls=[ToolCall(made.name, made.arguments)]) for made in episode.record.calls]
    turns[-1].calls.append(call)
    async with _copy(episode) as copy:
        step = await _play(copy, turns)
    results = [message for message in step.messages if message.get("role") == "tool"]
    return text_for_gym(results[1]) if len(results) > 1 else None


def _can_replay(episode: HostedSession) -> bool:
    return episode.spec.state_type is not None and episode.spec.cls.deterministic


@contextlib.asynccontextmanager
async def _copy(episode: HostedSession) -> AsyncIterator[LocalSession]:
    session = episode.spec.open(episode.record.task)
    try:
        await session.start()
        yield session
    finally:
        await session.close()


async def _play(session: LocalSession, turns: Iterable[Reply]) -> Step:
    step = Step()
    for turn in turns:
        if not session.progress.done:
            step = await session.step(turn)
    return step
