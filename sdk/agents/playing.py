"""Runs an agent on one episode, and makes its records. It never raises for a failure of the episode.

An outage that the agent swallowed is still an error. Afterwards none of its tasks runs, and the environment is closed.
"""

import asyncio
import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from tokengym.environments.core.messages import Task
from tokengym.environments.core.session import Session
from tokengym.errors import LimitReached, SetupError, TokengymError, UsageError
from tokengym.sdk import pacing, spawned
from tokengym.sdk.agents.episode import Agent, Episode, default_agent
from tokengym.sdk.episodes.records import ending_of, fill
from tokengym.sdk.episodes.scoring import Played, add_outcome, close_session, is_being_cancelled
from tokengym.sdk.episodes.state import EpisodeState, Players
from tokengym.sdk.episodes.tree import Node, Tree
from tokengym.sdk.records.replay import fail_scoring, keep_replay
from tokengym.sdk.records.trajectory import Replay, Trajectory


class _Draft(NamedTuple):
    """A seat's record before it is scored."""

    record: Trajectory
    final: Node | None
    is_answered: bool
    """Whether the environment has answered the final turn."""


async def play(
    blank: Trajectory,
    players: Players,
    agent: Agent | None,
    open_session: Callable[[Task], Session | None],
    env_timeout: float | None,
) -> Played:
    """Play the episode that `blank` names. `blank` is an error, and so is each record that is not scored."""
    state = None
    try:
        state = EpisodeState(blank, players, open_session(blank.task), env_timeout, has_agent=agent is not None)
        return await _scored(state, await _run(state, agent))
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if isinstance(error, asyncio.CancelledError) and is_being_cancelled():
            raise
        cause, trace = _first_cause(error), "".join(traceback.format_exception(error))
        failure = cause if isinstance(cause, TokengymError) else TokengymError(f"{type(cause).__name__}: {cause}")
        blank.error = str(failure) if failure is cause or agent is None else f"{failure}\n{trace}"
        records = [_draft(state, tree, True).record for tree in _main_last(state)] if state else [blank]
        return Played(records, failure, trace)
    finally:
        if state:
            state.close()
            if state.env:
                await close_session(state.env.session, blank.env, env_timeout)


async def _run(state: EpisodeState, agent: Agent | None) -> LimitReached | None:
    """Run the agent, and return the limit that stopped it, if one did."""
    episode, tasks = Episode(state), set[asyncio.Future[Any]]()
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
        if limit.episode_key not in (None, state.main.key):
            raise TokengymError(f"A call outside the episode reached a limit. {limit}") from error
        return LimitReached(str(limit), limit.stop_reason)
    finally:
        for tree in state.trees:
            tree.is_over = True
        await spawned.cancel(tasks)
    return None


async def _scored(state: EpisodeState, limit: LimitReached | None) -> Played:
    _raise_what_was_swallowed(state)
    _check_seat_names(state)
    env, records = state.env, list[Trajectory]()
    for tree in state.trees if env else ():
        for node in tree.nodes:
            if (tokens := node.completion.tokens) and tokens.length > pacing.LONG:
                await pacing.before_long_work()
                tree.decoded(node)
    for tree in _main_last(state):
        record, final, is_answered = _draft(state, tree, cut_short=limit is not None)
        if tree.score.reward is None:
            is_trained = any(turn.train for turn in record.turns) and (record.on_policy or tree is state.main)
            if tree is not state.main and not is_trained:
                continue
            is_scored_elsewhere = tree is state.main and (env or record.run.score_group or (records and not is_trained))
            if not (limit or is_scored_elsewhere):
                how = "Call its score(), or use train=False." if tree.name else "Return a number, or call score()."
                raise UsageError(f"The agent gave {tree} no reward. {how}")
            record.unscored_by = ("agent",) if limit and state.has_agent else ()
        ending = ending_of(tree, tree.nodes, final)
        if env and env.is_done:
            ending = replace(ending, stop_reason="done")
        elif limit:
            ending = replace(ending, stop_reason=limit.stop_reason)
        record.reward, record.stop_reason = tree.score.reward or 0.0, ending.stop_reason
        record.agent_reward, record.metrics, record.notes = tree.score.reward, tree.score.metrics, tree.score.notes
        records.append(record)
    if env:  # the loop has ended on the main seat
        replay = await env.replay(None if is_answered or env.is_done else final, ending)
        try:
            add_outcome(record, await env.finish(replay))
        except TokengymError as error:
            record.replay, record.metrics = replay, {**error.metrics, **record.metrics}
            fail_scoring(records, str(error))
            return Played(records, error, "".join(traceback.format_exception(error)))
        # The turns of the usual episode are known to say all, and comparing them would slow every one.
        if state.has_agent or ending.stop_reason != "done" or any(turn.malformed_calls for turn in record.turns):
            keep_replay(record, replay)
    elif record.run.score_group and record.agent_reward is None:
        # This tells it from an earlier release's record, which may have had a reward of the agent's and not saved it.
        record.replay = Replay(ending, agent_metrics=record.metrics, agent_notes=record.notes)
    return Played(records)


def _raise_what_was_swallowed(state: EpisodeState) -> None:
    if state.env and state.env.failure:
        raise state.env.failure
    for tree in _main_last(state):
        for outage in tree.outages.values():
            raise outage


def _check_seat_names(state: EpisodeState) -> None:
    named, asked_for = state.players.keys() - {None}, {tree.name for tree in state.trees} - {None}
    if (unused := named - asked_for) and (unnamed := asked_for - named):
        raise SetupError(
            f"`seats` names {_listed(unused)}, but the agent asked for {_listed(unnamed)}, which the main policy then "
            "played. Correct the name. If that was meant, name the main policy for those seats in `seats` too."
        )


def _draft(state: EpisodeState, tree: Tree, cut_short: bool) -> _Draft:
    record, nodes, env = replace(state.blank), tree.in_order(), state.env
    if tree.name is not None:
        # Under a run ID of its own, a reader that knows of no seats keeps it out of the main seat's baseline.
        record.seat, record.run_id = tree.name, f"{record.run_id}/{tree.name}"
    elif env and env.opening:
        record.messages, record.tools = list(env.opening.messages), env.opening.tools
    for node in nodes if env else ():
        tree.decoded(node)  # so that the record has it, for a reward function that scores it later
    final = _final_turn(tree, nodes, has_ended=cut_short or bool(env and env.is_done))
    fill(record, tree, nodes, final)
    if not tree.submitted or final is not tree.submitted.node or tree.submitted.answers is None:
        return _Draft(record, final, False)
    record.messages += tree.submitted.answers
    return _Draft(record, final, True)


def _final_turn(tree: Tree, nodes: list[Node], has_ended: bool) -> Node | None:
    """Return the turn that was named, or else the last to go to the environment, or a later one that the agent chose.

    `has_ended` says that the environment or a limit ended the episode, so the agent did not choose to stop.
    """
    if tree.score.final or not nodes:
        return tree.score.final
    last = next((node for node in reversed(nodes) if node.train and not node.is_aside), nodes[-1])
    return tree.submitted.node if tree.submitted and (has_ended or last.call <= tree.submitted.calls) else last


def _main_last(state: EpisodeState) -> list[Tree]:
    return [*state.trees[1:], state.main]


def _listed(seats: Iterable[str | None]) -> str:
    return ", ".join(sorted(map(repr, seats)))


def _first_cause(error: BaseException) -> BaseException:
    """Return what stopped a task group. A fault comes before a limit, which would let the episode be scored."""
    if isinstance(error, BaseExceptionGroup):
        causes = list(map(_first_cause, error.exceptions))
        return next((cause for cause in causes if not isinstance(cause, LimitReached)), causes[0])
    return error
