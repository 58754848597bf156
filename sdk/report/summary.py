"""Reports on a trajectory file, and compares two files on the tasks that they share.

An episode that ended in `error` enters no mean, but widens its interval. Intervals treat tasks as the independent unit.
"""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

import msgspec
from msgspec import Struct

from tokengym.errors import UsageError, unknown_name
from tokengym.sdk.records.credit import grouped
from tokengym.sdk.records.files import FilePath, encode, read_lines
from tokengym.sdk.records.search import decode_messages
from tokengym.sdk.records.trajectory import Trajectory
from tokengym.sdk.report.behaviour import Behaviour, compare_behaviour, sample_to_read
from tokengym.sdk.report.digest import Digest, digests
from tokengym.sdk.report.scores import Bounds, Estimate, Scores, bounds_of, filled, mean_gain, mean_score, pass_at_k

FORMAT = 1
WIN_METRICS = ("won", "success", "exact", "correct")
_LISTED = 5
_SETTINGS_OF_A_SCORE = ("sampling", "max_tokens", "max_context", "max_steps", "thinking", "env_options", "agent")

Scorer = Callable[[Iterable[Digest]], Scores]
Source = FilePath | Sequence[Trajectory]


class Tokens(Struct):
    total: int
    sampled: int
    sampled_per_episode: float
    cached: int
    cache_hit_rate: float | None
    """Cached tokens, out of the prompt tokens of the turns for which the engine reported them."""


class Seconds(Struct):
    """The time that episodes waited. It is summed over episodes, so it can exceed the length of the run."""

    engine: float
    environment: float


class Report(Struct, kw_only=True):
    """What a set of episodes says about a model.

    Means are over the scored episodes. An `Estimate` has a `mean`, and a 95% interval from `low` to `high` that allows
    the episodes with no score to have had any. A value that is not known is None.
    """

    format: int = FORMAT
    """The version of this report's layout, for programs that read it as JSON."""
    envs: list[str]
    """The names of the environments that were played."""
    models: list[str]
    """The names of the models that played."""
    episodes: int
    """How many episodes there are."""
    scored: int
    """How many of them have a reward."""
    errors: int
    """How many ended in an error, and so have no reward."""
    error_causes: dict[str, int]
    """The five commonest error messages, with their counts."""
    groups: int
    """How many groups there are."""
    tasks: int
    """How many different tasks were played."""
    reward: Estimate | None
    """The mean reward."""
    win_metric: str | None
    """The metric that marks a win. Unless you name one, it is the first of `won`, `success`, `exact` and `correct` that
    the episodes have. In a mix, each environment is judged by the first of these that it has."""
    win_rate: Estimate | None
    """The share of episodes whose `win_metric` is at least 1."""
    pass_at_k: dict[int, Estimate]
    """For each k, the chance that k episodes drawn from a group include a win. It uses the groups with at least k
    scored episodes. k is each power of two, and the group size. With no `win_metric`, a reward of 1 is a win if every
    reward is 0 or 1."""
    guesses: dict[str, int]
    """Wordle's wins by number of guesses, and `lost`."""
    stop_reasons: dict[str, int]
    """How many episodes ended for each reason."""
    metrics: dict[str, float]
    """The mean of each metric."""
    turns_per_episode: float | None
    """The mean number of model turns."""
    calls: int
    """How many tool calls were parsed, in the scored episodes."""
    malformed_calls: int
    """How many attempts at a call could not be parsed, in the scored episodes."""
    malformed_call_rate: float | None
    """The share of attempted calls that were malformed. Example turns in the opening do not count."""
    no_gradient_share: float | None
    """The share of scored groups whose rewards are all equal, so that every advantage is 0."""
    tokens: Tokens
    """Token counts: `total`, `sampled`, `sampled_per_episode`, `cached` and `cache_hit_rate`."""
    seconds: Seconds
    """The time spent waiting for the `engine` and for the `environment`, summed over the episodes."""
    call_share: float | None = None
    """The share of turns that made at least one tool call."""
    prefixes_lost: int = 0
    """How many turns could not continue from the earlier tokens, because the agent had edited its history."""
    prefixes_lost_at: dict[int, int] = {}
    """The same count, by the index of the first edited message. Only the five commonest are listed."""
    seats: "dict[str, Report]" = {}
    """A report for each other seat. All the other fields are about the main seat."""


class Difference(Struct):
    """Two means over the shared tasks, each of which counts once. `difference` is the second minus the first."""

    first: float
    second: float
    difference: Estimate
    left_out: tuple[int, int] = (0, 0)
    """The episodes of shared tasks that have no score, in the first file and in the second."""
    verdict: str = ""
    """What the interval allows one to say, in words."""


class TaskChange(Struct):
    task_id: str
    task: dict[str, Any]
    first: float
    second: float


class Comparison(Struct, kw_only=True):
    """How two sets of episodes differ. Rewards and wins are compared task by task."""

    format: int = FORMAT
    """The version of this comparison's layout, for programs that read it as JSON."""
    first: Report
    """The report on all the episodes of the first set."""
    second: Report
    """The report on all the episodes of the second set."""
    shared_tasks: int
    """How many tasks both played."""
    reward: Difference | None
    """The `first` and `second` mean rewards on the shared tasks, their `difference` with its interval, and a `verdict`
    in words. None if the two share no scored task."""
    win_rate: Difference | None
    """The same for the win rate. None if there is no metric that marks a win."""
    better: int
    """On how many shared tasks the second set has the higher mean reward."""
    worse: int
    """On how many it has the lower one."""
    tied: int
    """On how many the means are equal."""
    undecided: int = 0
    """On how many the result depends on what the episodes that failed would have scored."""
    largest_gains: list[TaskChange]
    """Every task that got better, with the largest gain first. Each has `task_id`, `task`, `first` and `second`."""
    largest_losses: list[TaskChange]
    """Every task that got worse, with the largest loss first."""
    behaviour: Behaviour = msgspec.field(default_factory=Behaviour)
    """The tools, arguments and phrases whose share of episodes moved most."""
    different_settings: list[str] = []
    """The names of the settings that affect a score and are not the same in both, such as `max_tokens`."""


def report(path: Source, *, win_metric: str | None = None) -> Report:
    """Return the rewards, win rates, faults and costs of a trajectory file or a batch.

    An episode is won if its `win_metric` is at least 1. By default that is the first of `won`, `success`, `exact` and
    `correct` that the episodes have.
    """
    return summarize(_read(path), win_metric)


def compare(first: Source, second: Source, *, win_metric: str | None = None) -> Comparison:
    """Compare two files or batches. Rewards are paired by task, so differences in difficulty add no noise."""
    before, after = _read(first), _read(second)
    behaviour = compare_behaviour(_sample(first, before), _sample(second, after))
    return compare_episodes(before, after, win_metric, behaviour)


def compare_episodes(
    first: Sequence[Digest], second: Sequence[Digest], win_metric: str | None = None, behaviour: Behaviour | None = None
) -> Comparison:
    played = _by_shared_task(first, second)
    rewards = [(_rewards(ours), _rewards(theirs)) for ours, theirs in played]
    if not (reward := _difference(rewards)) and not (behaviour and all(behaviour.episodes)):
        raise UsageError(
            "The two files share no scored task. Play both with the same environment, tasks, split and seed."
        )
    reports = [summarize(episodes, win_metric) for episodes in (first, second)]
    wins_of = _winning(win_metric, [episode for episode in (*first, *second) if episode.seat is None])
    bounds = bounds_of(score for pair in rewards for side in pair for score in side)
    changes = [
        TaskChange(ours[0].task_id, ours[0].task, fmean(filled(before)), fmean(filled(after)))
        for (ours, _), (before, after) in zip(played, rewards, strict=True)
        if _is_decided(before, after, bounds)
    ]
    gains = [change for change in changes if _sign(change.first, change.second) > 0]
    losses = [change for change in changes if _sign(change.first, change.second) < 0]
    return Comparison(
        first=reports[0],
        second=reports[1],
        shared_tasks=len(played),
        reward=reward,
        win_rate=_difference([(wins_of(ours), wins_of(theirs)) for ours, theirs in played], share=True),
        better=len(gains),
        worse=len(losses),
        tied=len(changes) - len(gains) - len(losses),
        undecided=len(played) - len(changes),
        largest_gains=sorted(gains, key=lambda change: change.first - change.second),
        largest_losses=sorted(losses, key=lambda change: change.second - change.first),
        behaviour=behaviour or Behaviour(),
        different_settings=_different_settings(first, second),
    )


def _different_settings(first: Sequence[Digest], second: Sequence[Digest]) -> list[str]:
    def values(episodes: Sequence[Digest], name: str) -> set[bytes]:
        runs = {id(episode.run): episode.run for episode in episodes if episode.run and episode.seat is None}
        return {msgspec.json.encode(getattr(run, name), order="sorted") for run in runs.values()}

    pairs = {name: (values(first, name), values(second, name)) for name in _SETTINGS_OF_A_SCORE}
    return [name for name, (ours, theirs) in pairs.items() if ours and theirs and ours != theirs]


def summarize(episodes: Sequence[Digest], win_metric: str | None = None) -> Report:
    seats = grouped(episodes, lambda episode: episode.seat or "")
    main = _of_one_seat(seats.pop("", []), win_metric)
    for name, own in sorted(seats.items()):
        main.seats[name] = _of_one_seat(own, win_metric if any(win_metric in e.metrics for e in own) else None)
    return main


def _of_one_seat(episodes: Sequence[Digest], win_metric: str | None) -> Report:
    scored = [episode for episode in episodes if episode.reward is not None]
    metrics: dict[str, list[float]] = {}
    for episode in scored:
        for name, value in episode.metrics.items():
            if value is not None:
                metrics.setdefault(name, []).append(value)
    wins_of = _winning(win_metric, episodes)
    if win_metric is None:
        win_metric = next((name for name in WIN_METRICS if name in metrics), None)
    elif scored and win_metric not in metrics:
        raise unknown_name("metric", win_metric, metrics)

    tasks = _by_task(episodes)
    rewards = [[_rewards(group) for group in task] for task in tasks]
    wins = [[wins_of(group) for group in task] for task in tasks]
    is_pass_or_fail = win_metric is None and {episode.reward for episode in scored} <= {0, 1}
    scored_groups = [known for task in rewards for group in task if (known := filled(group))]
    calls = sum(episode.calls for episode in scored)
    malformed = sum(episode.malformed_calls for episode in scored)
    sampled = sum(episode.sampled_tokens for episode in episodes)
    cached = sum(episode.cached_tokens for episode in episodes)
    causes = Counter(episode.error or "" for episode in episodes if episode.reward is None)
    lost_at = Counter(index for episode in episodes for index in episode.prefixes_lost_at)
    return Report(
        envs=sorted({episode.env for episode in episodes}),
        models=sorted({episode.model for episode in episodes} - {""}),
        episodes=len(episodes),
        scored=len(scored),
        errors=len(episodes) - len(scored),
        error_causes=dict(causes.most_common(_LISTED)),
        groups=len({(episode.run_id, episode.group) for episode in episodes}),
        tasks=len({episode.task_id for episode in episodes}),
        reward=mean_score(rewards),
        win_metric=win_metric,
        win_rate=mean_score(wins, share=True),
        pass_at_k=pass_at_k(rewards if is_pass_or_fail else wins),
        guesses=_guesses(scored),
        stop_reasons=dict(Counter[str](episode.stop_reason for episode in episodes).most_common()),
        metrics={name: fmean(values) for name, values in metrics.items()},
        turns_per_episode=_ratio(sum(episode.turns for episode in scored), len(scored)),
        calls=calls,
        call_share=_ratio(sum(episode.turns_with_call for episode in scored), sum(episode.turns for episode in scored)),
        prefixes_lost=lost_at.total(),
        prefixes_lost_at=dict(lost_at.most_common(_LISTED)),
        malformed_calls=malformed,
        malformed_call_rate=_ratio(malformed, calls + malformed),
        no_gradient_share=_ratio(sum(len(set(group)) == 1 for group in scored_groups), len(scored_groups)),
        tokens=Tokens(
            total=sum(episode.tokens for episode in episodes),
            sampled=sampled,
            sampled_per_episode=sampled / max(len(episodes), 1),
            cached=cached,
            cache_hit_rate=_ratio(cached, sum(episode.cache_queries for episode in episodes)),
        ),
        seconds=Seconds(
            engine=sum(episode.engine_seconds for episode in episodes),
            environment=sum(episode.env_seconds for episode in episodes),
        ),
    )


def _read(source: Source) -> list[Digest]:
    if not isinstance(source, str | os.PathLike | Sequence):
        raise UsageError(f"A report is of a trajectory file or a batch, not of {type(source).__name__}.")
    name, lines = (source, None) if isinstance(source, str | os.PathLike) else ("The batch", map(encode, source))
    if episodes := list(digests(name, lines)):
        return episodes
    raise UsageError(f"{name} holds no episodes.")


def _sample(source: Source, episodes: list[Digest]) -> Iterator[Trajectory]:
    """Read the messages of the episodes whose behaviour is compared."""
    numbers = sample_to_read(episodes)
    if not isinstance(source, str | os.PathLike):
        return (source[number] for number in numbers)
    starts = {episodes[number].place.start for number in numbers}

    def chosen_lines(path: FilePath) -> Iterator[bytes]:
        offset = 0
        for line in read_lines(path) if os.path.isfile(path) else ():  # A pipe cannot be read again.
            if offset in starts:
                yield bytes(line)
            offset += len(line)

    return decode_messages(chosen_lines(source))


def _by_task(episodes: Iterable[Digest]) -> list[list[list[Digest]]]:
    """Return the groups of each task, which is the independent unit.

    If there is only one task, each group is a unit.
    """
    groups = grouped(episodes, lambda episode: (episode.run_id, episode.group)).values()
    tasks = grouped(groups, lambda group: group[0].task_id)
    return list(tasks.values()) if len(tasks) > 1 else [[group] for group in groups]


def _rewards(episodes: Iterable[Digest]) -> Scores:
    return [episode.reward for episode in episodes]


def _winning(named: str | None, episodes: Sequence[Digest]) -> Scorer:
    """Return a function that gives wins as 1 and losses as 0. It passes over environments that have no win metric.

    Unless a metric is named, each environment of a mix has its own.
    """
    known = {(e.env, name) for e in episodes if e.reward is not None for name in WIN_METRICS if name in e.metrics}

    def won(episode: Digest) -> float | None:
        metric = named or next((name for name in WIN_METRICS if (episode.env, name) in known), None)
        value = episode.metrics.get(metric) if metric and episode.reward is not None else None
        return None if value is None else float(value >= 1)

    without = {e.env for e in episodes if e.reward is not None} - {e.env for e in episodes if won(e) is not None}
    return lambda some: [won(episode) for episode in some if episode.env not in without]


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _guesses(scored: list[Digest]) -> dict[str, int]:
    """Count Wordle's wins by the number of guesses that they took, and then the losses."""
    counts = Counter(int(turns) for episode in scored if (turns := episode.metrics.get("turns_if_won")) is not None)
    if not counts:
        return {}
    return {str(turns): counts[turns] for turns in sorted({*range(1, 7), *counts} - {0})} | {"lost": counts[0]}


def _by_shared_task(first: Sequence[Digest], second: Sequence[Digest]) -> list[tuple[list[Digest], list[Digest]]]:
    """Return both files' episodes of the main seat, for each task that both played."""
    ours, theirs = (grouped([e for e in side if e.seat is None], lambda e: e.task_id) for side in (first, second))
    return [(ours[id_], theirs[id_]) for id_ in ours if id_ in theirs]


def _sign(first: float, second: float) -> int:
    return 0 if math.isclose(first, second, abs_tol=1e-12) else 1 if second > first else -1


def _is_decided(first: Scores, second: Scores, bounds: Bounds) -> bool:
    """Tell whether a task is better, worse or tied no matter what its failed episodes would have scored."""
    signs = {_sign(fmean(filled(first, one)), fmean(filled(second, other))) for one, other in (bounds, bounds[::-1])}
    return len(signs) == 1 and bool(filled(first) and filled(second))


def _difference(pairs: list[tuple[Scores, Scores]], share: bool = False) -> Difference | None:
    if not (gain := mean_gain(pairs, share=share)):
        return None
    means = [
        (fmean(filled(first)), fmean(filled(second))) for first, second in pairs if filled(first) and filled(second)
    ]
    left_out = sum(first.count(None) for first, _ in pairs), sum(second.count(None) for _, second in pairs)
    if gain.low is None or gain.high is None:
        verdict = "too few tasks to tell, or all rewards equal"
    elif gain.low > 0 or gain.high < 0:
        verdict = "the second is higher" if gain.low > 0 else "the second is lower"
    else:
        verdict = "no verdict, given the episodes with no score" if any(left_out) else "no clear difference"
    return Difference(fmean(first for first, _ in means), fmean(second for _, second in means), gain, left_out, verdict)
