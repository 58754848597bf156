"""Runs an agent on one episode, and makes its records. It never raises for a failure of the episode.

An outage that the agent swallowed is still an error. Afterwards none of its tasks runs, and the environment is closed.
"""

import asyncio
import contextlib
import inspect
import secrets
import traceback
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from tokengym.environments.contract.messages import Task
from tokengym.environments.runtime.session import Session
from tokengym.errors import LimitReached, SetupError, TokengymError, UsageError
from tokengym.sdk.episodes import spawned
from tokengym.sdk.episodes.decoding import decode_turn
from tokengym.sdk.episodes.episode import Agent, Episode, Players, default_agent
from tokengym.sdk.episodes.records import ending_of, fill
from tokengym.sdk.episodes.scoring import add_outcome
from tokengym.sdk.episodes.seat import Seat
from tokengym.sdk.episodes.tree import SampledTurn
from tokengym.sdk.records.replay import fail_scoring, keep_replay
from tokengym.sdk.records.trajectory import Trajectory

_NOTHING = None, 0, None


class Played(NamedTuple):
    records: list[Trajectory]
    """One for each seat, the main seat's last."""
    failure: TokengymError | None = None
    traceback: str = ""


async def play(
    blank: Trajectory,
    players: Players,
    agent: Agent | None,
    open_session: Callable[[Task], Session | None],
    env_timeout: float | None,
) -> Played:
    """`blank` says which episode this is. It is an error, and so is each record that is not scored."""
    episode, failure = None, None
    try:
        place = blank.run.seed, blank.group, blank.sample
        episode = Episode(players, blank.task, place, secrets.token_hex(16), open_session(blank.task), env_timeout)
        limit = await _run(episode, agent)
        return await _scored(blank, episode, limit, has_agent=agent is not None)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if isinstance(error, asyncio.CancelledError) and is_being_cancelled():
            raise
        cause, trace = _first_cause(error), "".join(traceback.format_exception(error))
        failure = cause if isinstance(cause, TokengymError) else TokengymError(f"{type(cause).__name__}: {cause}")
        blank.error = str(failure) if failure is cause or agent is None else f"{failure}\n{trace}"
        seats = [*episode._seats.values(), episode] if episode else []
        return Played([_record(blank, episode, seat, True)[0] for seat in seats if episode] or [blank], failure, trace)
    finally:
        if episode:
            env = episode._env
            for seat in episode, *episode._seats.values():
                seat._tree.close()
                seat._env = None
            if env:
                await env._close(blank.env)


async def _run(episode: Episode, agent: Agent | None) -> LimitReached | None:
    """The limit that stopped the agent, if one did."""
    tasks: set[asyncio.Future[Any]] = set()
    if episode._env:
        episode._env._replies_are_intact = agent is None
    try:
        with spawned.owning(tasks) if agent else contextlib.nullcontext():
            running = (agent or default_agent)(episode)
            if not inspect.isawaitable(running):
                raise UsageError("An agent must be an async function: `async def agent(episode)`.")
            if (reward := await running) is not None:
                episode.score(reward)
    except (LimitReached, ExceptionGroup) as error:
        if not isinstance(limit := _first_cause(error), LimitReached):
            raise
        if limit.episode_key not in (None, episode._tree.key):
            raise TokengymError(f"A call outside the episode reached a limit. {limit}") from error
        return LimitReached(str(limit), limit.stop_reason)
    finally:
        for seat in episode, *episode._seats.values():
            seat._over = True
        await spawned.cancel(tasks)
    return None


async def _scored(blank: Trajectory, episode: Episode, limit: LimitReached | None, has_agent: bool) -> Played:
    env, seats = episode._env, [*episode._seats.values(), episode]
    for failure in env and env._failure, *(outage for seat in seats for outage in seat._tree.outages.values()):
        if failure:
            raise failure
    named = episode._players.keys() - {None}
    if (unused := named - episode._seats.keys()) and (unnamed := episode._seats.keys() - named):
        raise SetupError(
            f"`seats` names {_listed(unused)}, but the agent asked for {_listed(unnamed)}, which the main policy then "
            "played. Correct the name. If that was meant, name the main policy for those seats in `seats` too."
        )
    records: list[Trajectory] = []
    for seat in seats:
        record, final, answered = _record(blank, episode, seat, limit is not None)
        if seat._reward is None:
            trained = any(turn.train for turn in record.turns) and (record.on_policy or seat is episode)
            if seat is not episode and not trained:
                continue
            scored_elsewhere = seat is episode and (env or blank.run.score_group or (records and not trained))
            if not (limit or scored_elsewhere):
                how = (
                    "Return a number, or call score()." if seat is episode else "Call its score(), or use train=False."
                )
                raise UsageError(f"The agent gave {seat} no reward. {how}")
        ending = ending_of(seat._tree, seat._tree.turns, final)
        if limit or (env and env._done):
            ending = replace(ending, stop_reason="done" if (env and env._done) or not limit else limit.stop_reason)
        record.reward, record.stop_reason = seat._reward or 0.0, ending.stop_reason
        record.agent_reward, record.metrics, record.notes = seat._reward, seat._metrics, seat._notes
        if limit and has_agent and seat._reward is None:
            record.unscored_by = ("agent",)
        records.append(record)
    if env:  # the loop has ended on the main seat
        replay = await env._replay(final if not answered and not env._done else None, ending)
        try:
            add_outcome(record, await env._finish(replay))
        except TokengymError as error:
            record.replay, record.metrics = replay, {**error.metrics, **record.metrics}
            fail_scoring(records, str(error))
            return Played(records, error, "".join(traceback.format_exception(error)))
        # The turns of the usual episode are known to say all, and comparing them would slow every one.
        if has_agent or ending.stop_reason != "done" or any(turn.malformed_calls for turn in record.turns):
            keep_replay(record, replay)
    return Played(records)


def _record(
    blank: Trajectory, episode: Episode, seat: Seat, cut_short: bool
) -> tuple[Trajectory, SampledTurn | None, bool]:
    """A seat's record without its score, its final turn, and whether the environment has answered that turn.

    Unless it is named, the final turn is the last to go to the environment, or a later one that the agent ended with.
    """
    record, turns, env = replace(blank), seat._turns(), episode._env
    if seat._name is not None:
        # Under a run ID of its own, a reader that knows of no seats keeps it out of the main seat's baseline.
        record.seat, record.run_id = seat._name, f"{blank.run_id}/{seat._name}"
    elif env and env._opening:
        record.messages, record.tools = list(env._opening.messages), env._opening.tools
    submitted, calls, answers = env._submitted.get(seat._tree, _NOTHING) if env else _NOTHING
    likely = (turn for turn in reversed(turns) if turn._record.train and turn not in seat._asides)
    final = next(likely, turns[-1] if turns else None)
    if submitted and final and (final._call <= calls or cut_short or (env and env._done)):
        final = submitted
    final = seat._final or final
    fill(record, seat._tree, turns, final)
    for saved, turn in zip(record.turns, turns, strict=True) if env else ():
        saved.decoded = decode_turn(turn) or None
    if final is not submitted or answers is None:
        return record, final, False
    record.messages += answers
    return record, final, True


def _listed(seats: Iterable[str | None]) -> str:
    return ", ".join(sorted(map(repr, seats)))


def _first_cause(error: BaseException) -> BaseException:
    """What stopped a task group. A fault comes before a limit, which would let the episode be scored."""
    if isinstance(error, BaseExceptionGroup):
        causes = list(map(_first_cause, error.exceptions))
        return next((cause for cause in causes if not isinstance(cause, LimitReached)), causes[0])
    return error


def is_being_cancelled() -> bool:
    """False when a CancelledError only leaked out of something that the agent or the environment awaited."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
