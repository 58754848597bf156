"""The intervals cover the truth about 95% of the time. Run with -s to see each rate."""

import numpy as np
import pytest

from tokengym.sdk.report.digest import Digest
from tokengym.sdk.report.scores import Estimate, estimate
from tokengym.sdk.report.summary import compare_episodes, summarize

TRIALS = 500  # A rate's standard error is then one point.


def run(rng, chances, size):
    """Wins pay 1 to 1.6, and a tenth of the episodes are lost to errors."""
    shape = len(chances), size
    won, failed = rng.random(shape) < chances[:, None], rng.random(shape) < 0.1
    rewards = won * rng.uniform(1, 1.6, shape)
    same = {"place": range(0), "run_id": "r", "env": "e", "model": "", "task": {}, "error": None, "stop_reason": "done"}
    return [
        Digest(task_id=str(group), group=group, sample=0, reward=reward, metrics={"won": float(reward > 0)}, **same)
        for group, (row, lost) in enumerate(zip(rewards.tolist(), failed.tolist(), strict=True))
        for reward, is_lost in zip(row, lost, strict=True)
        if not is_lost
    ]


def covers(interval, truth):
    return interval.low <= truth <= interval.high


@pytest.mark.parametrize(
    ("tasks", "size", "a", "b"),
    [(40, 4, 1, 1), (10, 8, 2, 3), (30, 4, 0.3, 0.3), (40, 4, 0.4, 4), (30, 4, 9, 1), (80, 1, 1, 2)],
)
def test_coverage_when_tasks_differ_in_difficulty(tasks, size, a, b):
    rng = np.random.default_rng(0)
    reports = [summarize(run(rng, rng.beta(a, b, tasks), size)) for _ in range(TRIALS)]
    rate = a / (a + b)
    rates = {
        "reward": np.mean([covers(report.reward, 1.3 * rate) for report in reports]),
        "win rate": np.mean([covers(report.win_rate, rate) for report in reports]),
    }
    if size > 1:
        pass_at_2 = 1 - b * (b + 1) / ((a + b) * (a + b + 1))
        rates["pass@2"] = np.mean([covers(report.pass_at_k[2], pass_at_2) for report in reports])
    print(tasks, size, a, b, {name: round(float(value), 3) for name, value in rates.items()})
    assert all(0.925 <= value <= 0.985 for value in rates.values()), rates


def test_ignoring_groups_would_not_cover():
    rng = np.random.default_rng(0)
    runs = [run(rng, rng.beta(0.3, 0.3, 30), 4) for _ in range(TRIALS)]
    assert np.mean([covers(estimate([[each.reward] for each in episodes]), 0.65) for episodes in runs]) < 0.85


def test_coverage_of_a_paired_difference():
    rng = np.random.default_rng(0)
    hits = []
    for _ in range(TRIALS):
        chances = rng.uniform(0, 0.8, 25)
        result = compare_episodes(run(rng, chances, 3), run(rng, chances + 0.1, 3))
        hits.append([covers(result.reward.difference, 0.13), covers(result.win_rate.difference, 0.1)])
    rates = np.mean(hits, axis=0)
    print("paired", rates)
    assert all(0.925 <= value <= 0.975 for value in rates)


def test_known_intervals():
    assert estimate([[1.0], [2.0], [3.0], [4.0], [5.0], [6.0]]).high == pytest.approx(3.5 + 1.9633, abs=2e-3)
    assert estimate([[0.0] * 8] * 10, share=True) == Estimate(0.0, 0.0, pytest.approx(0.2775, abs=1e-4))
    assert estimate([[1.0, 2.0]]) == Estimate(1.5)
    assert estimate([]) is None


def scored(*rewards):
    same = {"place": range(0), "run_id": "r", "env": "e", "model": "", "task": {}, "error": None, "stop_reason": "done"}
    return [
        Digest(task_id=str(group), group=group, sample=0, reward=reward, metrics={"won": float(reward >= 1)}, **same)
        for group, reward in enumerate(rewards)
    ]


def test_equal_differences_leave_room_for_tasks_that_differ():
    two_wins = compare_episodes(scored(0.0, 0.0), scored(1.0, 1.0))
    assert two_wins.reward.difference == two_wins.win_rate.difference == Estimate(1, pytest.approx(-0.3152, 1e-3), 1)
    many_wins = compare_episodes(scored(*[0.0] * 40), scored(*[1.0] * 40)).reward.difference
    assert 0.8 < many_wins.low < 0.85
    but_for_rounding = compare_episodes(scored(0.1, 0.2, 0.7), scored(0.2, 0.3, 0.8)).reward.difference
    assert but_for_rounding.low < 0 < 0.1 < but_for_rounding.high
    ties = compare_episodes(scored(0.0, 1.0, 1.0), scored(0.0, 1.0, 1.0)).reward.difference
    assert ties.low == -ties.high < -0.5


def test_no_interval_has_no_width():
    assert estimate([[0.5]] * 5) == Estimate(0.5)
    assert compare_episodes(scored(0.5, 0.5), scored(0.5, 0.5)).reward.difference == Estimate(0.0)
    same_means = estimate([[0.0, 1.0]] * 5)
    assert same_means.low < 0.3 and same_means.high > 0.7


def in_groups(groups):
    same = {"place": range(0), "run_id": "r", "env": "e", "model": "", "task": {}, "error": None, "stop_reason": "done"}
    return [
        Digest(task_id=str(group), group=group, sample=0, reward=reward, metrics={"won": reward}, **same)
        for group, rewards in enumerate(groups)
        for reward in rewards
    ]


def test_pass_at_k_has_a_width_where_all_tasks_agree():
    report = summarize(in_groups([[1.0, 1.0, 0.0, 0.0]] * 10))
    assert report.pass_at_k[1] == report.win_rate
    assert all(each.high - each.low > 0.2 for each in report.pass_at_k.values())


@pytest.mark.parametrize(("tasks", "size", "chance"), [(3, 2, 0.5), (4, 4, 0.5), (10, 4, 0.1)])
def test_coverage_of_pass_at_k_when_tasks_are_alike(tasks, size, chance):
    rng = np.random.default_rng(0)
    reports = [summarize(in_groups((1.0 * (rng.random((tasks, size)) < chance)).tolist())) for _ in range(TRIALS)]
    rates = [np.mean([covers(report.pass_at_k[k], 1 - (1 - chance) ** k) for report in reports]) for k in (1, 2)]
    print("alike", tasks, size, chance, rates)
    assert min(rates) >= 0.925


@pytest.mark.parametrize(
    ("tasks", "size", "before", "after"), [(5, 1, 0.1, 0.9), (10, 4, 0.05, 0.95), (20, 1, 0.02, 0.98), (20, 1, 0, 0.1)]
)
def test_a_gain_near_its_bound_is_covered_and_stays_within_it(tasks, size, before, after):
    rng, hits = np.random.default_rng(0), []
    for _ in range(TRIALS):
        runs = [in_groups((1.0 * (rng.random((tasks, size)) < chance)).tolist()) for chance in (before, after)]
        result = compare_episodes(*runs)
        assert all(-1 <= (each.difference.high or 0) <= 1 for each in (result.reward, result.win_rate))
        hits.append(covers(result.win_rate.difference, after - before))
    print("gain", tasks, size, before, after, np.mean(hits))
    assert np.mean(hits) >= 0.925


def test_a_reward_from_0_to_1_has_its_interval_there():
    reward = summarize(scored(0.1, 0.5, 0.9)).reward
    assert (reward.low, reward.high) == (0, 1)
    assert summarize(scored(1.0, 5.0, 9.0)).reward.high > 9


def test_coverage_when_the_losses_are_what_fails():
    rng, hits = np.random.default_rng(0), []
    for _ in range(TRIALS):
        first, second = (1.0 * (rng.random((25, 3)) < rng.uniform(0, most, (25, 1))) for most in (1.0, 0.5))
        failed = np.where((second == 0) & (rng.random(second.shape) < 0.8), None, second)
        result = compare_episodes(in_groups(first.tolist()), in_groups(failed.tolist()))
        hits.append([covers(result.second.win_rate, 0.25), covers(result.win_rate.difference, -0.25)])
    print("losses fail", np.mean(hits, axis=0))
    assert min(np.mean(hits, axis=0)) >= 0.925
