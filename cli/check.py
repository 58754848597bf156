"""`tokengym check`: tests an environment and its reward with no model, and exits 1 on a fault."""

from typing import Annotated

import typer

from tokengym.cli.doctor import print_findings
from tokengym.cli.flags import EnvOption, env_options
from tokengym.errors import UsageError
from tokengym.sdk.doctor.environment import CheckSettings, examine_environment

_SAMPLE = 50


def check(
    env: Annotated[str, typer.Argument(help="A name such as math, module:Class or SCHEME:ID.", show_default=False)],
    which: Annotated[
        str | None,
        typer.Option("--tasks", metavar="N_OR_FILE", help="A task file, or how many of its own tasks to test."),
    ] = None,
    sample: Annotated[
        int | None, typer.Option(min=1, help="How many rows to draw at random.", show_default=str(_SAMPLE))
    ] = None,
    every_row: Annotated[bool, typer.Option("--all", help="Test every row, and not a sample.")] = False,
    seed: Annotated[int, typer.Option(help="Decides which rows are drawn.")] = 0,
    env_option: EnvOption = None,
    reply_format: Annotated[
        str | None,
        typer.Option(help="A right reply, with {answer} for the row's answer. Default: the usual formats are tried."),
    ] = None,
    max_steps: Annotated[int, typer.Option(min=1, help="The most turns in an episode.")] = 30,
) -> None:
    """Test an environment and its reward with no model: the reference must earn more than wrong replies."""
    count = int(which) if which and which.isdecimal() else None
    if count == 0:
        raise UsageError("There must be at least one task.")
    if sum(map(bool, (count, sample, every_row))) > 1:
        raise UsageError("Give only one of --tasks N, --sample and --all.")
    settings = CheckSettings(None if every_row else count or sample or _SAMPLE, seed, reply_format, max_steps)
    print_findings(examine_environment(env, env_options(env_option), None if count else which, settings))
