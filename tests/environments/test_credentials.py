"""No credential among an environment's options reaches a record, a log or an error."""

import dataclasses

import pytest

from tokengym import sdk
from tokengym.environments import ToolCall, ToolEnvironment, ToolError, tool
from tokengym.environments.core.credentials import Credentials
from tokengym.testing import ScriptedEngine

KEY, PASSWORD = "k3y-0f-the-judge", "pa55-w0rd"
OPTIONS = {"judge_api_key": KEY, "database": f"postgresql://app:{PASSWORD}@db/app", "secret": "crane"}


class Leaky(ToolEnvironment):
    @dataclasses.dataclass
    class Options:
        judge_api_key: str = ""
        database: str = ""
        secret: str = ""

    options: Options

    def prompt(self):
        return "Go."

    @tool
    def query(self) -> str:
        """Ask the database."""
        raise ToolError(f"Cannot reach {self.options.database}.")

    def reward(self, transcript):
        if self.task["fails"]:
            raise ConnectionError(f"Cannot reach {self.options.database} with {self.options.judge_api_key}.")
        self.add_note("used", self.options.database)
        return float(self.options.judge_api_key == KEY)


def play(out, options, **more):
    tasks = [{"fails": False}, {"fails": True}]
    return sdk.rollout(
        Leaky, ScriptedEngine([ToolCall("query"), "Hi."]).policy(), tasks, env_options=options, out=out, **more
    )


def test_the_environment_gets_its_credentials_and_nothing_else_does(tmp_path, caplog):
    scored, failed = play(tmp_path / "run.jsonl", OPTIONS)
    assert scored.reward == 1 and "Cannot reach postgresql://app:***@db/app with ***" in failed.error
    assert scored.run.env_options == {
        "judge_api_key": "***",
        "database": "postgresql://app:***@db/app",
        "secret": "crane",
    }
    for text in (tmp_path / "run.jsonl").read_text(), caplog.text:
        assert "Cannot reach" in text and KEY not in text and PASSWORD not in text


@pytest.mark.parametrize("change", [{"secret": "slate"}, {"database": f"postgresql://app:{PASSWORD}@other/app"}])
def test_resuming_still_notices_a_changed_option(tmp_path, change):
    play(tmp_path / "run.jsonl", OPTIONS)
    with pytest.raises(sdk.UsageError, match="env_options was") as refusal:
        play(tmp_path / "run.jsonl", OPTIONS | change, resume=True)
    assert KEY not in str(refusal.value) and PASSWORD not in str(refusal.value)


def test_a_wrong_option_does_not_show_its_credential():
    with pytest.raises(sdk.UsageError) as refusal:
        play(None, {"judge_api_key": [KEY]})
    assert "judge_api_key" in str(refusal.value) and KEY not in str(refusal.value)


@pytest.mark.parametrize(
    "options",
    [
        {"token": KEY},
        {"judge": {"headers": {"X-Own": KEY}}},
        {"openaiApiKey": KEY},
        {"db_password": KEY},
        {"url": f"https://host/v1?api_key={KEY}&page=2"},
        {"dsn": f"host=db password={KEY} user=app"},
        {"command": ["server", "--api-key", KEY]},
        {"command": f"server --token={KEY}"},
        {"search_key": KEY},
        {"PGPASSWORD": KEY},
        {"password2": KEY},
        {"api_key_judge": KEY},
        {"judge_api_key_2": KEY},
        {"judge_keys": [KEY]},
        {"db_pass": KEY},
        {"dsn": f"app:{KEY}@tcp(db)/app"},
    ],
)
def test_a_credential_is_known_by_its_name_or_its_form(options):
    credentials = Credentials(options)
    assert KEY not in repr(credentials.options) and credentials.hide(f"Bad: {KEY}") == "Bad: ***"


def test_ordinary_options_are_kept():
    options = {
        "secret": "crane",
        "answer_key": "solution1",
        "stop_token": "###",
        "password_length": 8,
        "max_tokens": 5,
        "eos_token": "<|end|>",
        "url": "http://a:80/b@c",
    }
    assert Credentials(options).options == options
