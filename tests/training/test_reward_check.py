"""A dry run tests the reward of each environment that the run trains on."""

import json

import pytest
from typer.testing import CliRunner

from tests.support.processes import ROOT
from tests.training.toy import CONFIG, TOKENIZER, toy_config
from tokengym.cli.main import app
from tokengym.training.grpo.reward_check import examine_rewards


@pytest.fixture
def with_reward(tmp_path):
    """The overrides that train on three sums with this reward."""

    def overrides(reward):
        source = f"from tokengym.environments import make_environment\nenv = make_environment(reward={reward})\n"
        (tmp_path / "graded.py").write_text(source)
        rows = [{"prompt": f"What is {n} + {n}?", "answer": str(2 * n)} for n in (3, 7, 8)]
        (file := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return f"env={tmp_path / 'graded.py'}:env", f"task_file={file}", f"validation.tasks={file}"

    return overrides


def statuses(*overrides):
    return {(finding.status, finding.topic) for finding in examine_rewards(toy_config(*overrides))}


def test_a_faulty_reward_fails_the_dry_run(with_reward, tmp_path):
    overrides = TOKENIZER, *with_reward("lambda completion, answer: answer in completion")
    result = CliRunner().invoke(app, ["train", str(CONFIG), *overrides, "--out", str(tmp_path / "run"), "--dry-run"])
    assert result.exit_code == 1 and "fault wrong answer" in " ".join(result.stdout.split())


def test_a_reward_in_an_unknown_format_is_only_a_warning(with_reward):
    found = statuses(*with_reward("lambda completion, answer: completion == f'FINAL({answer})'"))
    assert ("warning", "reward") in found and "fault" not in dict(found)


def test_each_part_of_a_mix_is_checked_with_its_own_options():
    config = toy_config(
        "env=helpdesk", "mix={helpdesk: 1, wordle: 1}", "env_options={level: easy, wordle.word_length: 3}"
    )
    played = [finding.text for finding in examine_rewards(config) if finding.topic == "tasks"]
    assert len(played) == 2 and played[0] == "played 10 from helpdesk"
    assert played[1].endswith("from wordle") and "1,848" not in played[1]


def test_a_served_environment_is_named_as_untested():
    assert statuses("env=http://127.0.0.1:1") == {("warning", "reward")}


def test_a_solver_that_loses_games_does_not_fail_the_dry_run():
    found = statuses(f"env={ROOT / 'examples' / 'safe.py'}:Safe")
    assert ("warning", "reference") in found and "fault" not in dict(found)
