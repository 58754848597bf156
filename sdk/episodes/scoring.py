"""Scores an episode that has been played, and makes a record for each of its seats."""

import asyncio
import traceback
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from tokengym.environments.core.messages import FinalScore
from tokengym.environments.core.scores import checked_reward
from tokengym.errors import LimitReached, SetupError, TokengymError, UsageError
from tokengym.sdk import pacing
from tokengym.sdk.episodes.state import EpisodeState
from tokengym.sdk.episodes.tree import Node, Tree, ending_of, fill
from tokengym.sdk.records.replay import fail_scoring, keep_replay
from tokengym.sdk.records.trajectory import Replay, Trajectory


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


def add_outcome(record: Trajectory, outcome: FinalScore) -> None:
    """Add the environment's score to a record that holds the agent's."""
    total = (record.agent_reward or 0.0) + outcome.reward
    record.reward = checked_reward(total, "The sum of the agent's reward and the environment's")
    record.metrics, record.notes = outcome.metrics | record.metrics, outcome.notes | record.notes
    record.unscored_by = tuple(scorer for scorer in record.unscored_by if scorer == "agent")
    if outcome.unscored:
        record.unscored_by += ("environment",)


class _Draft(NamedTuple):
    """A seat's record before it is scored."""

    record: Trajectory
    final: Node | None
    is_answered: bool
    """Whether the environment has answered the final turn."""


async def score_episode(state: EpisodeState, limit: LimitReached | None) -> Played:
    """Give each seat its record and reward. `limit` is the one that stopped the agent, if any did.

    An outage that the agent swallowed is still an error, and is raised here.
    """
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
        if state.has_agent or ending.stop_reason != "done" or state.main.has_malformed_calls:
            keep_replay(record, replay)
    elif record.run.score_group and record.agent_reward is None:
        # This tells it from an earlier release's record, which may have had a reward of the agent's and not saved it.
        record.replay = Replay(ending, agent_metrics=record.metrics, agent_notes=record.notes)
    return Played(records)


def unscored_records(state: EpisodeState) -> list[Trajectory]:
    """Return the records of an episode that failed, with the turns that it had so far."""
    return [_draft(state, tree, cut_short=True).record for tree in _main_last(state)]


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
