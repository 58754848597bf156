import gzip
import json

import pytest

from tests.report.records import HOSTILE, played, record, write, write_rewards
from tests.support.processes import tokengym
from tokengym.errors import UsageError
from tokengym.sdk.records.trajectory import RunSettings, Turn
from tokengym.sdk.report import compare, report
from tokengym.sdk.types import Span


def test_scores_leave_errors_out(tmp_path):
    result = report(write_rewards(tmp_path / "a", [[1, 1, None, 1], [0, 0, 0, 1.6], [0, 0, 0, 0], [None, None]]))
    assert (result.episodes, result.scored, result.errors, result.groups) == (14, 11, 3, 4)
    assert result.reward.mean == pytest.approx(4.6 / 11)
    assert result.win_rate.mean == pytest.approx(4 / 11)
    assert {k: value.mean for k, value in result.pass_at_k.items()} == pytest.approx({1: 1.25 / 3, 2: 0.5, 4: 0.5})
    assert result.no_gradient_share == pytest.approx(2 / 3)
    assert result.stop_reasons == {"done": 11, "error": 3}
    assert result.error_causes == {"The engine is down.": 3}


def test_counts_agree_with_real_episodes(tmp_path):
    batch = played(tmp_path)
    result = report(write(tmp_path / "a", batch))
    turns = sum(len(episode.turns) for episode in batch)
    assert result.malformed_call_rate == 12 / turns  # The opening's example calls are not the model's.
    assert result.tokens.sampled == sum(sum(episode.segments[0].loss_mask) for episode in batch)
    assert result.tokens.total == sum(len(episode.segments[0].token_ids) for episode in batch)
    assert result.guesses["lost"] == sum(not episode.metrics["won"] for episode in batch) < 12
    assert result.guesses["3"] == sum(episode.metrics["turns_if_won"] == 3 for episode in batch)
    assert sum(result.guesses.values()) == 12


def test_cache_hits_count_only_turns_that_report_them(tmp_path):
    turns = [
        Turn([Span(0, 100, 110)], cached_tokens=0, engine_seconds=1.0, env_seconds=0.25),
        Turn([Span(0, 200, 210)], cached_tokens=96, engine_seconds=2.0),
        Turn([Span(0, 300, 310)]),
    ]
    result = report(write(tmp_path / "a", [record(0, 0, 1, turns=turns)]))
    assert (result.tokens.cache_hit_rate, result.seconds.engine, result.seconds.environment) == (0.32, 3.0, 0.25)


def test_groups_of_two_runs_stay_apart(tmp_path):
    episodes = [record(0, sample, reward, run_id=f"r{reward}") for reward in (0, 1) for sample in (0, 1)]
    result = report(write(tmp_path / "a", episodes))
    assert (result.groups, result.no_gradient_share) == (2, 1.0)


def test_the_win_metric_can_be_named(tmp_path):
    path = write(tmp_path / "a", [record(group, 0, 0.5, metrics={"solved": group}) for group in (0, 1)])
    assert report(path).win_rate is None
    assert report(path, win_metric="solved").win_rate.mean == 0.5
    with pytest.raises(UsageError, match="Did you mean 'solved'"):
        report(path, win_metric="solve")


def test_a_comparison_uses_only_shared_tasks(tmp_path):
    first = write_rewards(tmp_path / "a", [[0, 0], [1, 0], [1, 1], [5, 5], [7]])
    second = write_rewards(tmp_path / "b", [[1], [0, 0, 0], [1, None], [None]])
    result = compare(first, second)
    assert (result.shared_tasks, result.better, result.worse, result.tied, result.undecided) == (4, 1, 1, 0, 2)
    assert (result.reward.first, result.reward.difference.mean) == pytest.approx((0.5, 0.5 / 3))
    assert [change.task for change in result.largest_losses] == [{"n": 1}]
    with pytest.raises(UsageError, match="share no scored task"):
        compare(first, write(tmp_path / "c", [record(9, 0, 1)]))


def test_errors_that_hide_a_fall_give_no_verdict(tmp_path):
    first = write_rewards(tmp_path / "a", [[1, 1, 0, 0]] * 40)
    second = write_rewards(tmp_path / "b", [[1, None, None, None]] * 40)  # the judge failed on each wrong reply
    result = compare(first, second)
    for change in (result.reward, result.win_rate):
        assert change.difference.low < -0.25 < change.difference.high
    for alone in (result.second.reward, result.second.win_rate, result.second.pass_at_k[1]):
        assert alone.low < 0.25 and alone.left_out == 120
    assert (result.better, result.undecided, result.largest_gains) == (0, 40, [])
    text = tokengym("report", first, second).stdout
    assert "50.0% -> 100.0% (120 not scored)" in text and "no verdict" in text and "is higher" not in text


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([[1]] * 20 + [[0]] * 20 + [[1]] * 60, [[1]] * 40 + [[None]] * 60),  # whole tasks failed
        ([[0, None, None, None]] * 40, [[1, 1, 0, 0]] * 40),  # the first's errors may have been wins
        ([[0.7, 0.7]] * 40, [[0.9, None]] * 40),  # no reward as low as an error's was seen
    ],
)
def test_no_kind_of_error_makes_a_gain(tmp_path, first, second):
    gain = compare(write_rewards(tmp_path / "a", first), write_rewards(tmp_path / "b", second)).reward.difference
    assert gain.low < 0 < gain.mean


def test_a_few_errors_leave_a_clear_verdict(tmp_path):
    first = write_rewards(tmp_path / "a", [[1, 0, 0, 0], [0, 0, 0, 0]] * 20)
    second = write_rewards(tmp_path / "b", [[1, 1, 1, None]] * 3 + [[1, 1, 1, 0]] * 37)
    result = compare(first, second)
    assert result.win_rate.difference.low > 0.5 and (result.better, result.win_rate.left_out) == (40, (0, 3))


def test_an_episode_without_the_win_metric_is_unknown_unless_its_environment_has_none(tmp_path):
    won = [record(group, 0, 1) for group in range(20)]
    cut_off = [record(group, 1, 0, stop_reason="max_steps", metrics={}) for group in range(20)]
    assert report(write(tmp_path / "a", won + cut_off)).win_rate.low < 0.5
    others = [record(group, 0, 0, env="essay", metrics={}) for group in range(20, 40)]
    assert report(write(tmp_path / "a", won + others)).win_rate == report(write(tmp_path / "b", won)).win_rate


def test_the_command_prints_tables_and_json(tmp_path):
    failed = write(tmp_path / "a", [record(0, 0, 1), record(1, 0, 0), record(2, 0, None, error=HOSTILE)])
    zipped = tmp_path / "b.gz"
    zipped.write_bytes(gzip.compress(write_rewards(tmp_path / "b", [[1], [1]]).read_bytes()))
    text = tokengym("report", failed.name, zipped.name, cwd=tmp_path).stdout  # long paths would wrap the columns
    assert "0.500 -> 1.000" in text and "no clear difference" in text
    assert "[red]" in text and "\x1b" not in text
    result = json.loads(tokengym("report", write_rewards(tmp_path / "c", [[None]]), "--json").stdout)
    assert (result["format"], result["errors"], result["reward"]) == (1, 1, None)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no episodes"),
        ('{"custom_target": "chump"}\n', "line 1 is not a trajectory"),
        ('{"format": 99}\n', "newer"),
    ],
)
def test_other_files_are_refused(tmp_path, content, cause):
    (tmp_path / "a").write_text(content)
    with pytest.raises(UsageError, match=cause):
        report(tmp_path / "a")


def test_rewards_of_0_or_1_give_pass_at_k_without_a_win_metric(tmp_path):
    def pass_at_2(rewards):
        episodes = [record(0, sample, reward, metrics={}) for sample, reward in enumerate(rewards)]
        return report(write(tmp_path / "a", episodes)).pass_at_k.get(2)

    assert pass_at_2([1, 0, 0, 0]).mean == pytest.approx(0.5)
    assert pass_at_2([1, 0.5, 0, 0]) is None


def test_a_comparison_names_the_settings_that_differ(tmp_path):
    def run(name, **settings):
        return write(tmp_path / name, [record(g, 0, g % 2, run=RunSettings(model=name, **settings)) for g in range(4)])

    first = run("a", max_tokens=8, env_options={"x": 1, "y": 2})
    assert compare(first, run("b", max_tokens=8, env_options={"y": 2, "x": 1})).different_settings == []
    assert compare(first, run("c", max_tokens=9)).different_settings == ["max_tokens", "env_options"]
    assert "differ in max_tokens, env_options" in tokengym("report", first, tmp_path / "c").stdout


def test_one_episode_is_no_change_of_behaviour_when_the_tasks_are_few(tmp_path):
    def run(name, sizes, silent):
        tasks = [f"{name}{task}" for task, size in enumerate(sizes) for _ in range(size)]
        episodes = []
        for sample, task in enumerate(tasks):
            reply = {"role": "assistant", "content": "" if sample < silent else "ready"}
            episodes.append(record(0, sample, 1, task_id=task, messages=[reply], turns=[Turn([], messages=[reply])]))
        return write(tmp_path / name, episodes)

    first = run("a", [32, 16, 16], silent=0)
    assert compare(first, run("b", [48, 8, 8], silent=1)).behaviour.changes == []
    assert [change.text for change in compare(first, run("c", [48, 8, 8], silent=56)).behaviour.changes] == ["ready"]


def test_each_environment_of_a_mix_is_won_by_its_own_metric(tmp_path):
    episodes = [record(0, 0, 1), record(1, 0, 0, env="calls", metrics={"exact": 0.0})]
    assert report(write(tmp_path / "a", episodes)).win_rate.mean == 0.5


def test_another_seats_win_metric_does_not_hide_the_main_seats(tmp_path):
    path = write(tmp_path / "a", [record(0, 0, 1, metrics={"success": 1.0}), record(0, 0, 0, seat="rival")])
    assert compare(path, path).win_rate.first == 1
