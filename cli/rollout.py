"""`tokengym rollout`: plays episodes to a file, in flat memory, with a progress bar and a closing summary."""

import signal
import time
from pathlib import Path
from typing import Annotated

import typer

from tokengym.cli.pairs import env_options
from tokengym.cli.policy_options import PolicyFlags, with_policy_flags
from tokengym.cli.tasks import Limit, Mix, Shuffle, chosen_tasks

_INTERRUPTED = 130


@with_policy_flags
def rollout(
    flags: PolicyFlags,
    env: Annotated[
        str | None, typer.Argument(help="A name such as wordle, module:Class, or a URL. An --agent may need none.")
    ] = None,
    agent: Annotated[str | None, typer.Option(metavar="MODULE:FUNCTION", help="Your own agent.")] = None,
    command: Annotated[str | None, typer.Option(help="A program to run as the agent. It may hold {prompt}.")] = None,
    command_timeout: Annotated[float, typer.Option(help="Seconds that the program may take.")] = 1800,
    sandbox: Annotated[bool, typer.Option(help="Without one, the model's commands run on this machine.")] = True,
    mount: Annotated[list[Path] | None, typer.Option(help="What the program may read there. Repeatable.")] = None,
    score_group: Annotated[str | None, typer.Option(metavar="MODULE:FUNCTION", help="Scores each group.")] = None,
    tasks: Annotated[str, typer.Option(metavar="N_OR_FILE", help="How many tasks to make, or a task file.")] = "8",
    shuffle: Shuffle = False,
    limit: Limit = None,
    mix: Mix = None,
    split: Annotated[str, typer.Option(help="train or validation, for tasks that are made.")] = "train",
    env_option: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="Repeatable.")] = None,
    env_api_key: Annotated[
        str | None, typer.Option(envvar="TOKENGYM_TOKEN", help="The resource server's token.")
    ] = None,
    env_dialect: Annotated[str | None, typer.Option(help="The server's protocol, where it cannot be told.")] = None,
    env_timeout: Annotated[float, typer.Option(help="Seconds to wait for the environment.")] = 600,
    group_size: Annotated[int, typer.Option(help="Episodes for each task.")] = 1,
    concurrency: Annotated[int, typer.Option(help="The most episodes in play at once.")] = 256,
    max_steps: Annotated[int, typer.Option(help="The most model turns in an episode.")] = 30,
    on_length: Annotated[str, typer.Option(help="stop or continue, after a turn cut off at --max-tokens.")] = "stop",
    seed: Annotated[int | None, typer.Option(help="Picks tasks and samples. Default: a fresh one.")] = None,
    out: Annotated[Path | None, typer.Option(help="The trajectory file. Default: a new one under runs/.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue --out, and play its errors again.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --out if it exists.")] = False,
    workers: Annotated[int | None, typer.Option(help="Processes that play. Default: only this one.")] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Play on a Ray cluster, such as auto.")] = None,
    ray_workers: Annotated[int | None, typer.Option(help="Ray processes. Default: by cluster and load.")] = None,
    show: Annotated[int, typer.Option(metavar="N", help="Print the N best episodes at the end.")] = 0,
) -> None:
    """Play episodes and write them to a trajectory file. Exits 1 if any ends in an error."""
    from tokengym.cli.run_display import RunDisplay
    from tokengym.sdk import Command, UsageError, background
    from tokengym.sdk.keywords import read_options
    from tokengym.sdk.options import RolloutOptions
    from tokengym.sdk.runs.run import Run

    if agent and command is not None:
        raise UsageError("Give --agent or --command, not both.")
    keywords = {
        "agent": agent
        if command is None
        else Command(command, timeout=command_timeout, sandbox=sandbox, mounts=mount or ()),
        "score_group": score_group,
        "split": split,
        "env_options": env_options(env_option),
        "env_api_key": env_api_key,
        "env_dialect": env_dialect,
        "env_timeout": env_timeout,
        "group_size": group_size,
        "concurrency": concurrency,
        "max_steps": max_steps,
        "on_length": on_length,
        "seed": seed,
        "out": out or (None if resume else _new_file()),
        "resume": resume,
        "overwrite": overwrite,
        "workers": workers,
        "ray": ray,
        "ray_workers": ray_workers,
    }
    options = read_options(RolloutOptions, keywords)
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
