"""Continues a file's run, so that it ends with each episode exactly once. A changed run is refused, untouched.

An episode that was played and could not be scored, as when a judge was down, is scored again and not sampled again.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from tokengym.environments.core.credentials import Credentials
from tokengym.errors import UsageError
from tokengym.sdk.episodes.state import Players
from tokengym.sdk.records.files import encode
from tokengym.sdk.records.output import Line, Output
from tokengym.sdk.records.trajectory import RunSettings, Trajectory
from tokengym.sdk.records.unscored import rank_unscored_last
from tokengym.sdk.runs.rescore import Rescorer, by_episode

_EPISODES_COMPARED = 16
_REPEATS = 3


class SavedTask(NamedTuple):
    task_id: str
    env: str | None
    """Its environment's key in `Sources`. None if that cannot be replayed."""


class Resumed(NamedTuple):
    played: set[tuple[int, int]]
    """The (group, sample) pairs that the file now has."""
    unfinished: dict[int, list[Trajectory]]
    """The records of each group that has episodes left to play."""


async def resume(
    output: Output, run_id: str, players: Players, tasks: Sequence[SavedTask], rescorer: Rescorer
) -> Resumed:
    """Leave in the file the episodes that have a reward, and say which those are."""
    settings = players[None].settings
    lines = _whole_episodes(output, run_id, players, tasks)
    scored = {episode for episode, seats in lines.items() if seats[-1][1].stop_reason != "error"}
    sizes = Counter(group for group, _ in scored)
    await _check_rewards(output, [lines[episode] for episode in sorted(scored)], sizes, tasks, rescorer)

    saved: dict[int, list[Trajectory]] = {}
    for (group, _), seats in lines.items():
        if sizes[group] != settings.group_size:
            saved.setdefault(group, []).extend(output.read(place) for place, _ in seats)
    groups = await asyncio.gather(*(_mended(records, tasks[n].env, rescorer) for n, records in saved.items()))
    kept = [record for records in groups for record in records]
    whole = [episode for episode in scored if episode[0] not in saved]
    places = [place for episode in whole for place, _ in lines[episode]]
    unchanged = {id(record) for records in saved.values() for record in records}
    for record in kept:
        if id(record) in unchanged:
            places += [place for place, line in lines[record.group, record.sample] if line.seat == record.seat]
    output.keep_only(sorted(places, key=lambda place: place.start), [r for r in kept if id(r) not in unchanged])
    played = {*whole, *((record.group, record.sample) for record in kept)}
    return Resumed(played, dict(zip(saved, groups, strict=True)))


_Seats = list[tuple[range, Line]]
"""An episode's lines with their places. The main seat's is the last."""


def _whole_episodes(
    output: Output, run_id: str, players: Players, tasks: Sequence[SavedTask]
) -> Mapping[tuple[int, int], _Seats]:
    # As a file would hold them.
    runs = {seat: msgspec.json.decode(encode(player.settings), type=RunSettings) for seat, player in players.items()}
    episodes: dict[tuple[int, int], dict[str | None, tuple[range, Line]]] = {}
    for place, line in output.episodes():
        if line.main_run_id != run_id:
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
    """Return what to keep of a group that lacks rewards, after scoring again the episodes that can be."""
    run, episodes = records[-1].run, by_episode(records)
    if run.score_group:  # its rewards mean something only beside each other
        if env is None or len(episodes) < (run.group_size or 1):
            return []
        records = await rescorer.group([record for episode in episodes for record in episode], env)
        return records if all(record.reward is not None for record in records) else []

    async def mend(episode: list[Trajectory]) -> list[Trajectory]:
        if episode[-1].reward is None and env is not None:
            episode = (await rescorer.episode(episode, env)).records
        return [] if episode[-1].reward is None else episode

    episodes = [episode for episode in await asyncio.gather(*map(mend, episodes)) if episode]
    if len(episodes) < (run.group_size or 1):  # an unscored episode's reward depends on those still to come
        return [record for episode in episodes if not any(r.unscored_by for r in episode) for record in episode]
    kept = [msgspec.structs.replace(record) for episode in episodes for record in episode]
    rank_unscored_last(kept)
    return kept


async def _check_rewards(
    output: Output, scored: list[_Seats], sizes: Counter[int], tasks: Sequence[SavedTask], rescorer: Rescorer
) -> None:
    """Refuse if the reward function has changed, which shows when some saved episodes are scored again."""
    chosen = _varied([seats[-1] for seats in scored], sizes)
    saved = [
        (record, env)
        for record in map(output.read, chosen)
        if (env := tasks[record.group].env) is not None and not (record.run.score_group or record.unscored_by)
    ]

    async def rewards(episodes: list[tuple[Trajectory, str]]) -> list[float | None]:
        played = await asyncio.gather(*(rescorer.episode([record], env) for record, env in episodes))
        return [each.records[-1].reward for each in played]

    now = await rewards(saved)
    changed = [(record, new) for (record, _), new in zip(saved, now, strict=True) if _differ(record.reward, new)]
    for _ in range(_REPEATS if changed else 0):
        if any(map(_differ, now, await rewards(saved))):
            return  # the reward varies by itself, as a judge's does
    for record, new in changed:
        raise UsageError(
            f"Cannot resume {output.path}: the reward has changed. Group {record.group}, sample {record.sample} had "
            f"{record.reward:g}, and now gets {new:g}. Run `tokengym rescore` on the file, and resume the new one."
        )


def _varied(lines: list[tuple[range, Line]], sizes: Counter[int]) -> list[range]:
    """Choose episodes with as many different rewards as can be, and first those of groups that will grow."""
    seen: Counter[float | None] = Counter()
    ranked = []
    for place, line in sorted(lines, key=lambda pair: sizes[pair[1].group]):
        seen[line.reward] += 1
        ranked.append((seen[line.reward], place))
    return [place for _, place in sorted(ranked, key=lambda pair: pair[0])[:_EPISODES_COMPARED]]


def _differ(one: float | None, other: float | None) -> bool:
    return one is not None and other is not None and not math.isclose(one, other, rel_tol=1e-6, abs_tol=1e-9)


def _changes(old: RunSettings, new: RunSettings) -> str:
    old = msgspec.structs.replace(old, env_options=Credentials(old.env_options).options)  # older files hold them
    return "; ".join(
        f"{name} was {getattr(old, name)!r} and is now {getattr(new, name)!r}"
        for name in new.__struct_fields__
        # An agent's own sampling values may show the engine's mode in one episode and not in the next.
        if getattr(old, name) != getattr(new, name) and not (name == "logprob_mode" and new.agent)
    )


def continue_stream(output: Output, seed: int, handed_out: set[int]) -> None:
    """Leave in a stream's file the groups that its state had handed out. The others are about to be played again."""
    places, run_ids = [], set()
    for place, line in output.episodes():
        run_ids.add(line.main_run_id)
        if line.run.seed != seed or len(run_ids) > 1:
            raise UsageError(f"{output.path} is not the file of the stream that `state` is from. Give another `out`.")
        if line.group in handed_out:
            places.append(place)
    output.keep_only(places)
