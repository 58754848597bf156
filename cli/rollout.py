"""`tokengym rollout`: plays episodes to a file without keeping them in memory, and prints a summary."""

import signal
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from tokengym.cli.flags import EnvOption, env_options, flags_of, with_flags
from tokengym.cli.policy_options import PolicyFlags, with_policy_flags
from tokengym.cli.run_display import RunDisplay
from tokengym.cli.tasks import Limit, Mix, Shuffle, chosen_tasks, count_all
from tokengym.environments.core import background
from tokengym.sdk import Command, UsageError
from tokengym.sdk.keywords import read_options
from tokengym.sdk.options import RolloutOptions, SamplingOptions
from tokengym.sdk.runs.run import Run

_INTERRUPTED = 130
_OF_THE_POLICY = SamplingOptions.__struct_fields__
_ONLY_IN_PYTHON = ("seats", "teacher", "teacher_top_k")
"""These options need whole policies, which a flag cannot describe."""


@with_policy_flags
@with_flags("keywords", flags_of(RolloutOptions, without=[*_OF_THE_POLICY, *_ONLY_IN_PYTHON, "env_options"]))
def rollout(
    flags: PolicyFlags,
    keywords: dict[str, Any],
    env: Annotated[
        str | None, typer.Argument(help="A name such as wordle, module:Class, or a URL. An --agent may need none.")
    ] = None,
    command: Annotated[str | None, typer.Option(help="A program to run as the agent. It may hold {prompt}.")] = None,
    command_timeout: Annotated[float, typer.Option(help="How many seconds --command may take.")] = 1800,
    sandbox: Annotated[
        bool, typer.Option(help="Confine --command. Without it, the model's commands run on this machine.")
    ] = True,
    mount: Annotated[
        list[Path] | None, typer.Option(help="A path that --command may read in its sandbox. Repeatable.")
    ] = None,
    tasks: Annotated[
        str, typer.Option(metavar="N_OR_FILE", help="How many tasks to make, `all` of the split, or a task file.")
    ] = "8",
    shuffle: Shuffle = False,
    limit: Limit = None,
    mix: Mix = None,
    env_option: EnvOption = None,
    show: Annotated[int, typer.Option(metavar="N", help="Print the N best episodes at the end.")] = 0,
) -> None:
    """Play episodes and write them to --out, or to a new file under runs/. Exits 1 if any ends in an error."""
    if command is not None:
        if keywords.get("agent"):
            raise UsageError("Give --agent or --command, not both.")
        keywords["agent"] = Command(command, timeout=command_timeout, sandbox=sandbox, mounts=mount or ())
    keywords["env_options"] = env_options(env_option)
    if not keywords.get("resume"):
        keywords["out"] = keywords.get("out") or _new_file()
    options = read_options(RolloutOptions, keywords)
    if tasks == "all":
        tasks = str(count_all(env, keywords["env_options"] or {}, options.split, options.seed or 0))
    run = Run(env, flags.build(), chosen_tasks(tasks, shuffle, limit, mix), options)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's stop cleans up as Ctrl-C does
    display = RunDisplay(run, str(options.out), show)
    try:
        with display:
            background.run(run.play(display.add))
    except KeyboardInterrupt:
        raise typer.Exit(_INTERRUPTED) from None
    raise typer.Exit(1 if display.errors else 0)


def _new_file() -> Path:
    stem = time.strftime("rollout-%Y%m%d-%H%M%S")
    paths = (Path("runs", f"{stem}{f'-{copy}' if copy else ''}.jsonl") for copy in range(1000))
    return next(path for path in paths if not path.exists())
