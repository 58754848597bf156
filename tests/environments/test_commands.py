import json

import pytest
from typer.testing import CliRunner

from tokengym.cli.main import app
from tokengym.environments.registry import load
from tokengym.environments.tasks import check_rows, read_tasks
from tokengym.errors import UsageError


def run(*arguments, **keywords):
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False, **keywords)
    assert result.exit_code == 0, result.output
    return result.stdout


def rows(*arguments):
    return [json.loads(line) for line in run("tasks", *arguments).splitlines()]


def test_tasks_are_those_of_the_seed():
    assert rows("-n", 1, "--seed", 5) == [next(load("wordle").make_tasks("train", 5))]
    words = [row["custom_target"] for row in rows("--tasks", "all", "--split", "validation")]
    assert sorted(words) == sorted(load("wordle").options.lexicon(5).split("validation", 0.15))
    assert rows("-n", 1, "--env-option", "word_length=6")[0]["word_length"] == 6


@pytest.mark.parametrize("env", ["wordle", "function_calling", "helpdesk"])
async def test_nemo_gym_rows_play_as_the_plain_ones(start, env, tmp_path):
    path = tmp_path / "rows.jsonl.gz"
    run("tasks", env, "-n", 3, "--format", "nemo-gym", "--out", path)
    for row, plain in zip(check_rows(load(env), read_tasks(path)), rows(env, "-n", 3), strict=True):
        assert row["agent_ref"]["name"] == f"{env}_gymnasium_agent"
        game = await start(env, row)
        assert game.opening == (await start(env, plain)).opening and (await game.solve()).reward > 0


def test_a_file_is_replaced_only_on_request_and_only_by_a_whole_one(tmp_path):
    path = tmp_path / "tasks.jsonl"
    path.write_text("mine")
    with pytest.raises(UsageError, match="--overwrite"):
        run("tasks", "--out", path)
    with pytest.raises(UsageError, match="Did you mean 'train'"):
        run("tasks", "--out", path, "--overwrite", "--split", "trian")
    assert path.read_text() == "mine" and list(tmp_path.iterdir()) == [path]
    run("tasks", "--out", path, "--overwrite")
    assert len(read_tasks(path)) == 100


def test_a_mixed_file_is_tidied(tmp_path):
    (tmp_path / "a.csv").write_text(
        "Env;Custom Target;Request;Tools;Expected calls\n;CHUMP\nfunction_calling;;Hi;[];[]\n"
    )
    assert rows("--tasks", tmp_path / "a.csv") == [
        {"custom_target": "chump"},
        {"env": "function_calling", "request": "Hi", "tools": [], "expected_calls": []},
    ]


def test_play():
    shown = run(
        "play",
        "--target",
        "chump",
        input="zzzzz\ncrane\n?\nchump\n",
        env={"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": None},
    )
    assert "\x1b[30;42m C " in shown and "G____" in shown and "Try " in shown and "won on guess 2" in shown
    assert "You lost. The word was CHUMP" in run("play", "--target", "chump", input="crane\n")


def test_an_option_may_carry_its_environments_name(tmp_path):
    assert rows("-n", 1, "--env-option", "wordle.max_turns=3")[0]["max_turns"] == 3
    (tmp_path / "a.jsonl").write_text('{"env": "wordle", "custom_target": "zzzzz"}')
    mixed = rows("helpdesk", "--tasks", tmp_path / "a.jsonl", "--env-option", 'wordle.targets=["zzzzz"]')
    assert mixed == [{"env": "wordle", "custom_target": "zzzzz"}]
    with pytest.raises(UsageError, match="'helpdesk', and no task names"):
        run("tasks", "--env-option", "helpdesk.level=hard")
