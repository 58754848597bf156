"""Continues the run in a file, so that the file ends with each episode exactly once.

If the run's settings, tasks or reward have changed, it is refused and the file is not touched. In a group that lacks
some rewards, the saved episodes are scored again. So an episode whose judge was down is not sampled again, and all of a
group's rewards come from one reward function.
"""

import asyncio
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from tokengym.environments.core.credentials import Credentials
from tokengym.errors import UsageError
from tokengym.sdk.episodes.rescoring import ReplayDiffers
from tokengym.sdk.episodes.scoring import Played
from tokengym.sdk.episodes.state import Players
from tokengym.sdk.records.files import encode
from tokengym.sdk.records.output import EpisodeHeader, Output
from tokengym.sdk.records.replay import replay_of
from tokengym.sdk.records.trajectory import RunSettings, Trajectory, main_run_id
from tokengym.sdk.runs.group_scores import finish_group
from tokengym.sdk.runs.rescore import Rescorer, by_episode

_EPISODES_COMPARED = 16
_REPEATS = 3


class SavedTask(NamedTuple):
    task_id: str
    env: str | None
    """Its environment's key in `Sources`. None if that environment's episodes cannot be scored again."""


class Resumed(NamedTuple):
    played: set[tuple[int, int]]
    """The (group, sample) pairs that the file now has."""
    unfinished: dict[int, list[Trajectory]]
    """The records of each group that lacked rewards. Those that still could not be scored are errors."""


async def resume(
    output: Output, run_id: str, players: Players, tasks: Sequence[SavedTask], rescorer: Rescorer
) -> Resumed:
    """Leave in the file the episodes that need not be sampled again, and say which those are."""
    settings, lines = players[None].settings, _whole_episodes(output, run_id, players, tasks)
    scored = {episode: seats for episode, seats in sorted(lines.items()) if seats[-1][1].stop_reason != "error"}
    sizes = Counter(group for group, _ in scored)
    await _check_rewards(output, _to_compare(scored, sizes, settings), tasks, rescorer)

    places: dict[int, list[range]] = {}
    for (group, _), seats in lines.items():
        places.setdefault(group, []).extend(place for place, _ in seats)
    saved = {group: list(map(output.read, places[group])) for group in places if sizes[group] != settings.group_size}
    mended = await asyncio.gather(*(_mended(records, tasks[group].env, rescorer) for group, records in saved.items()))
    unfinished, changed = dict(zip(saved, mended, strict=True)), []
    for group, records in unfinished.items():  # a line that stays as it is costs no room on the disk
        places[group] = [place for place, old in zip(places[group], saved[group], strict=True) if old in records]
        changed += [record for record in records if record not in saved[group]]
    output.keep_only(sorted(itertools.chain(*places.values()), key=lambda place: place.start), changed)
    played = {episode for episode in scored if episode[0] not in saved}
    return Resumed(played | {(record.group, record.sample) for record in itertools.chain(*mended)}, unfinished)


_Seats = list[tuple[range, EpisodeHeader]]
"""The range of bytes and the header of each seat's line of one episode. The main seat's is the last."""


def _whole_episodes(
    output: Output, run_id: str, players: Players, tasks: Sequence[SavedTask]
) -> Mapping[tuple[int, int], _Seats]:
    """Return the file's complete episodes by (group, sample). Refuse a file whose run differs from this one."""
    # They are encoded and decoded, so that they compare equal with those that were read from the file.
    runs = {seat: msgspec.json.decode(encode(player.settings), type=RunSettings) for seat, player in players.items()}
    episodes: dict[tuple[int, int], dict[str | None, tuple[range, EpisodeHeader]]] = {}
    for place, line in output.episodes():
        if main_run_id(line.run_id, line.seat) != run_id:
            raise UsageError(f"Cannot resume {output.path}: it holds more than one run.")
        if line.run != (run := runs.get(line.seat, runs[None])) and (changes := _changes(line.run, run)):
            raise UsageError(f"Cannot resume {output.path} with changed settings: {changes}.")
        if line.group >= len(tasks) or tasks[line.group].task_id != line.task_id:
            raise UsageError(f"Cannot resume {output.path}: task {line.group + 1} or its environment has changed.")
        seats = episodes.setdefault((line.group, line.sample), {})
        if line.seat not in seats or seats[line.seat][1].stop_reason == "error":
            seats[line.seat] = place, line
    return {
        episode: sorted(seats.values(), key=lambda pair: pair[1].seat is None)
        for episode, seats in episodes.items()
        if None in seats  # the main seat is written last
    }


async def _mended(records: list[Trajectory], env: str | None, rescorer: Rescorer) -> list[Trajectory]:
    """Score again the saved episodes of a group that lacks rewards, and return the records that can be kept."""
    run, episodes = records[-1].run, [episode for episode in by_episode(records) if replay_of(episode[-1])]
    if env is None:
        group = [Played(episode) for episode in episodes if episode[-1].reward is not None]
    elif run.score_group:
        is_whole = len(episodes) == run.group_size
        group = await rescorer.group(list(itertools.chain(*episodes)), env) if is_whole else []
    else:
        group = await asyncio.gather(*(_scored_again(episode, env, rescorer) for episode in episodes))
    group = [played for played in group if not isinstance(played.failure, ReplayDiffers)]
    if len(group) != run.group_size:  # some rewards depend on the episodes that are still to come
        group = [p for p in group if not (run.score_group or any(record.unscored_by for record in p.records))]
    elif not run.score_group:
        group = await finish_group([Played(list(map(replace, played.records))) for played in group], None)
    return [record for played in group for record in played.records]


async def _scored_again(episode: list[Trajectory], env: str, rescorer: Rescorer) -> Played:
    """Score an episode again. An outage now does not take away the reward that it had."""
    played = await rescorer.episode(episode, env)
    is_outage = played.failure and not isinstance(played.failure, ReplayDiffers)
    return Played(episode) if is_outage and episode[-1].reward is not None else played


def _to_compare(scored: Mapping[tuple[int, int], _Seats], sizes: Counter[int], run: RunSettings) -> list[list[range]]:
    """Choose the saved episodes on which to test the reward, with as many different rewards as possible.

    Under `score_group`, whole groups are chosen.
    """
    if run.score_group:
        whole = [group for group, size in sizes.items() if size == run.group_size]
        chosen = whole[: max(_EPISODES_COMPARED // (run.group_size or 1), 1)]
        return [[seats[-1][0] for (group, _), seats in scored.items() if group == number] for number in chosen]
    seen: Counter[float | None] = Counter()
    ranked = []
    for place, line in (seats[-1] for seats in scored.values()):
        seen[line.reward] += 1
        ranked.append((seen[line.reward], place))
    return [[place] for _, place in sorted(ranked, key=lambda pair: pair[0])[:_EPISODES_COMPARED]]


async def _check_rewards(
    output: Output, chosen: list[list[range]], tasks: Sequence[SavedTask], rescorer: Rescorer
) -> None:
    """Refuse if the reward function has changed, which shows when some saved episodes are scored again."""
    groups = [
        (records, env)
        for records in ([output.read(place) for place in places] for places in chosen)
        if (env := tasks[records[0].group].env) is not None and not records[0].unscored_by
    ]

    async def rewards() -> list[float | None]:
        scored = await asyncio.gather(*(rescorer.group(records, env) for records, env in groups))
        return [played.records[-1].reward for group in scored for played in group]

    saved, now = [record for records, _ in groups for record in records], await rewards()
    changed = [(record, new) for record, new in zip(saved, now, strict=True) if _differ(record.reward, new)]
    for _ in range(_REPEATS if changed else 0):
        if any(map(_differ, now, await rewards())):
            return  # the reward varies by itself, as a judge's does
    for record, new in changed:
        raise UsageError(
            f"Cannot resume {output.path}: the reward has changed. Group {record.group}, sample {record.sample} had "
            f"{record.reward:g}, and now gets {new:g}. Run `tokengym rescore` on the file, and resume the new one."
        )


def _differ(one: float | None, other: float | None) -> bool:
    return one is not None and other is not None and not math.isclose(one, other, rel_tol=1e-6, abs_tol=1e-9)


def _changes(old: RunSettings, new: RunSettings) -> str:
    """Describe the settings that differ between two runs. The text is empty if none does."""
    old = replace(old, env_options=Credentials(old.env_options).options)  # older files hold them
    # An agent's own sampling values may show the engine's mode in one episode and not in the next.
    if new.agent or not (new.sampling and new.sampling.changes_logprobs):
        old = replace(old, logprob_mode=new.logprob_mode)
    return "; ".join(
        f"{name} was {getattr(old, name)!r} and is now {getattr(new, name)!r}"
        for name in new.__struct_fields__
        if getattr(old, name) != getattr(new, name)
    )


def continue_stream(output: Output, run_id: str, handed_out: set[int]) -> None:
    """Leave in a stream's file the groups that its state had handed out. The others are about to be played again."""
    places = []
    for place, line in output.episodes():
        if main_run_id(line.run_id, line.seat) != run_id:
            raise UsageError(f"{output.path} is not the file of the stream that `state` is from. Give another `out`.")
        if line.group in handed_out:
            places.append(place)
    output.keep_only(places)
