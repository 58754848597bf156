"""Gives a group the rewards that depend on all its episodes: those of cut-off episodes, and those of `score_group`."""

import asyncio
import inspect
import traceback
from collections.abc import Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tokengym.environments.core.scores import checked_reward
from tokengym.errors import TokengymError, UsageError
from tokengym.sdk.episodes.scoring import Played, is_being_cancelled
from tokengym.sdk.options import GroupScorer
from tokengym.sdk.records.batch import Batch
from tokengym.sdk.records.replay import fail_scoring
from tokengym.sdk.records.trajectory import Trajectory
from tokengym.sdk.records.unscored import rank_unscored_last


async def finish_group(
    group: list[Played], score_group: GroupScorer | None, earlier: Sequence[Trajectory] = ()
) -> list[Played]:
    """Give a group's episodes their final rewards. If `score_group` fails, they all become errors.

    `earlier` are the group's records that a resumed file already has.
    """
    rank_unscored_last([*earlier, *(record for played in group for record in played.records)])
    if score_group is None:
        return group
    episodes = Batch(played.records[-1] for played in group if not played.failure)
    try:
        if episodes:
            for episode, reward in zip(episodes, await _rewards(score_group, episodes), strict=True):
                episode.reward, episode.unscored_by = reward, ()
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if isinstance(error, asyncio.CancelledError) and is_being_cancelled():
            raise
        failure = TokengymError(f"score_group failed with {type(error).__name__}: {error}")
        trace = "".join(traceback.format_exception(error))
        fail_scoring((record for played in group if not played.failure for record in played.records), str(failure))
        return [played if played.failure else Played(played.records, failure, trace) for played in group]
    return group


async def _rewards(score_group: GroupScorer, episodes: Batch) -> list[float]:
    thread = ThreadPoolExecutor(1)  # of its own, since a plain function may wait for a judge, or play a rollout
    try:
        given: Any = await asyncio.wrap_future(thread.submit(score_group, episodes))
    finally:
        thread.shutdown(wait=False)
    given = await given if inspect.isawaitable(given) else given
    if isinstance(given, Mapping | Set):
        raise UsageError(f"It gave a {type(given).__name__}. Give a list, with a reward for each episode in order.")
    rewards = list(given)
    if len(rewards) != len(episodes):
        raise UsageError(f"It gave {len(rewards)} rewards for {len(episodes)} episodes. Give one for each, in order.")
    return [checked_reward(reward, "Each reward") for reward in rewards]
