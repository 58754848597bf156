"""Flags come from the structs of options."""

import subprocess
import sys
from typing import Annotated, Literal

import msgspec
import pytest
import typer
from typer.testing import CliRunner

from tokengym.cli.flags import flags_of, with_flags
from tokengym.cli.main import app
from tokengym.sdk import api, options, policy


class Base(msgspec.Struct):
    count: Annotated[int, msgspec.Meta(ge=1)] | None = 3
    """How many
    there are."""


class Derived(Base):
    share: float = 0.5
    way: Literal["up", "down"] = "up"
    loud: bool = False
    thinking: bool | None = None
    hidden: str = ""


def test_a_command_gets_only_the_flags_that_were_given_with_their_fields_types():
    seen, alone = [], typer.Typer()
    alone.command()(with_flags("given", flags_of(Derived, without=["hidden"]))(lambda given: seen.append(given)))
    for line in "", "--count 0 --share 2 --way down --loud --no-thinking", "--hidden a", "--count many":
        CliRunner().invoke(alone, line)
    assert seen == [{}, {"count": 0, "share": 2.0, "way": "down", "loud": True, "thinking": False}]
    assert "How many there are." in CliRunner().invoke(alone, "--help", env={"COLUMNS": "200"}).output


@pytest.mark.parametrize("command", ["rollout", "rescore", "serve"])
def test_every_flag_has_help(command):
    assert [flag.name for flag in typer.main.get_command(app).commands[command].params if not flag.help] == []


@pytest.mark.parametrize(
    ("keywords", "struct"),
    [
        (api.RolloutKeywords, options.RolloutOptions),
        (api.StreamKeywords, options.StreamOptions),
        (policy.TokenKeywords, policy.TokenOptions),
    ],
)
def test_type_checkers_are_told_of_every_option(keywords, struct):
    assert keywords.__optional_keys__ == set(struct.__struct_fields__)


def test_the_resource_servers_command_does_not_load_the_sdk():
    code = "import sys, typer; from tokengym.cli.main import app; typer.main.get_command(app).commands['serve']; "
    subprocess.run([sys.executable, "-c", code + "assert 'tokengym.sdk' not in sys.modules"], check=True)
