"""Puts the subcommands together. A user's mistake exits 2, and an outage 1, each with a message and no traceback.

Subcommand files import what is heavy inside their function, so that `--help` stays quick.
"""

import importlib
import sys
import warnings

import typer

from tokengym.cli.terminal import print_error, printable
from tokengym.errors import TokengymError, UsageError

COMMANDS = (
    "rollout",
    "tasks",
    "new",
    "check",
    "play",
    "serve",
    "gateway",
    "router",
    "doctor",
    "verify",
    "rescore",
    "train",
    "report",
    "view",
    "nemo_gym",
)

app = typer.Typer(
    help="Multi-turn, tool-calling rollouts with exactly the tokens that the model saw and sampled.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for name in COMMANDS:
    app.command()(getattr(importlib.import_module(f"tokengym.cli.{name}"), name))


def main() -> None:
    warnings.formatwarning = lambda message, *_: f"warning: {printable(str(message))}\n"
    try:
        app(prog_name="tokengym")
    except (TokengymError, OSError) as error:
        print_error(str(error))
        sys.exit(2 if isinstance(error, UsageError) else 1)
