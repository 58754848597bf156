"""Puts the subcommands together. A user's mistake exits 2, and an outage 1, each with a message and no traceback.

A subcommand's file is imported only when it is needed, so that a server does not load the SDK in order to start.
"""

import importlib
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import typer
import typer.core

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
    "search",
    "view",
    "nemo-gym",
)


class _Subcommands(Mapping[str, Any]):
    """Maps each subcommand's name to the command, and imports its file only when it is looked up."""

    def __getitem__(self, name: str) -> Any:
        if name not in COMMANDS:
            raise KeyError(name)
        function_name, alone = name.replace("-", "_"), typer.Typer(add_completion=False)
        alone.command()(getattr(importlib.import_module(f"tokengym.cli.{function_name}"), function_name))
        return typer.main.get_command(alone)

    def __iter__(self) -> Iterator[str]:
        return iter(COMMANDS)

    def __len__(self) -> int:
        return len(COMMANDS)


class _LazyGroup(typer.core.TyperGroup):
    def __init__(self, **settings: Any) -> None:
        settings["commands"] = _Subcommands()
        super().__init__(**settings)


app = typer.Typer(
    cls=_LazyGroup,
    callback=lambda: None,  # which makes it a group, though no command is registered
    help="Multi-turn, tool-calling rollouts with exactly the tokens that the model saw and sampled.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def main() -> None:
    warnings.formatwarning = lambda message, *_: f"warning: {printable(str(message))}\n"
    try:
        app(prog_name="tokengym")
    except (TokengymError, OSError) as error:
        print_error(str(error))
        sys.exit(2 if isinstance(error, UsageError) else 1)
