"""`tokengym tasks`: writes a task file, from an environment's own tasks or from a file that it checks and tidies."""

import asyncio
import contextlib
import gzip
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer

from tokengym.cli.flags import EnvOption, Overwrite, env_options
from tokengym.environments.core import background
from tokengym.environments.core.messages import as_text
from tokengym.environments.core.responses_api import response_params
from tokengym.environments.integrations.schemes import split_scheme
from tokengym.environments.registry import load, name_of
from tokengym.errors import UsageError, unknown_name
from tokengym.sdk.options import RolloutOptions
from tokengym.sdk.runs.sources import EnvSource, Sources
from tokengym.sdk.runs.tasks import TaskList, Tasks, split_size

_FORMATS = ("jsonl", "nemo-gym")

Shuffle: TypeAlias = Annotated[bool, typer.Option("--shuffle", help="Take a file's tasks in an order set by --seed.")]
Limit: TypeAlias = Annotated[int | None, typer.Option(min=1, help="At most this many tasks. With --shuffle, a sample.")]
Mix: TypeAlias = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PART=WEIGHT",
        help="Mix --tasks N from parts: ENV, FILE or ENV@FILE. Repeatable. One ENV's --env-option is ENV.KEY=VALUE.",
    ),
]


def tasks(
    env: Annotated[str, typer.Argument(help="A name such as wordle, module:Class or SCHEME:ID.")] = "wordle",
    which: Annotated[
        str,
        typer.Option(
            "--tasks", "-n", metavar="N_OR_FILE", help="How many to make, `all` of a split, or a file to tidy."
        ),
    ] = "100",
    split: Annotated[str, typer.Option(help="Which tasks to make: train or validation.")] = "train",
    seed: Annotated[int, typer.Option(help="Picks the tasks, as it does for `tokengym rollout`.")] = 0,
    env_option: EnvOption = None,
    form: Annotated[
        str, typer.Option("--format", help="jsonl, or nemo-gym for rows with prompts and tools.")
    ] = "jsonl",
    agent: Annotated[str | None, typer.Option(help="The agent of nemo-gym rows. Default: ENV_gymnasium_agent.")] = None,
    out: Annotated[Path | None, typer.Option(help="The file to write. Default: standard output.")] = None,
    overwrite: Overwrite = False,
    shuffle: Shuffle = False,
    limit: Limit = None,
    mix: Mix = None,
) -> None:
    """Write a task file as JSON Lines."""
    if form not in _FORMATS:
        raise unknown_name("format", form, _FORMATS)
    if out is not None and out.is_dir():
        raise UsageError(f"{out} is a folder. Name a file, such as {out / 'tasks.jsonl'}.")
    if out is not None and out.is_file() and not overwrite:
        raise UsageError(f"{out} exists. Replace it with --overwrite.")
    prefix = f"{name_of(env)}."
    options = {name.removeprefix(prefix): value for name, value in env_options(env_option).items()}
    if which == "all":
        which = str(count_all(env, options, split, seed))

    async def write() -> None:
        sources = Sources(env, RolloutOptions(env_options=options))
        listed = await TaskList(sources, split, seed).read(chosen_tasks(which, shuffle, limit, mix), lazily=False)
        async with sources.running() if form == "nemo-gym" else contextlib.nullcontext():
            with contextlib.nullcontext(sys.stdout.buffer) if out is None else _written_whole(out) as file:
                async for key, task in listed:
                    row = await _gym_row(await sources.get(key), task, agent) if form == "nemo-gym" else task
                    file.write(f"{as_text(row)}\n".encode())
                    await asyncio.sleep(0)  # so that Ctrl-C gets through

    background.run(write())
    if out is not None:
        print(f"Wrote {out}", file=sys.stderr)


def chosen_tasks(which: str, shuffle: bool, limit: int | None, mix: list[str] | None) -> Tasks:
    """Return the tasks that the flags --tasks, --shuffle, --limit and --mix ask for."""
    count = int(which) if which.removeprefix("-").isdecimal() else None
    if mix and count is None:
        raise UsageError("With --mix, --tasks is the number of tasks in all. Give a file as --mix FILE=WEIGHT.")
    if mix:
        chosen = Tasks.mix(dict(map(_part, mix))).limit(limit or count or 0)
    else:
        chosen = Tasks(which if count is None else min(count, sys.maxsize))
    chosen = chosen.shuffle() if shuffle else chosen
    return chosen.limit(limit) if limit else chosen


def _part(pair: str) -> tuple[Tasks, float]:
    """Read one value of --mix, and return its tasks and its weight."""
    part, _, weight = pair.rpartition("=")
    try:
        share = float(weight if part else "")
    except ValueError:
        raise UsageError(f"--mix takes PART=WEIGHT, such as helpdesk=3, not {pair!r}.") from None
    if os.path.isfile(part) or (("/" in part or "." in part) and ":" not in part and "@" not in part):
        return Tasks(part), share
    env, _, file = part.partition("@")
    if ":" in env and not os.path.exists(file):  # a login or a version, in a scheme's target
        env, file = part, ""
    return Tasks(file or None, env=env), share


def count_all(env: str | None, options: dict[str, Any], split: str, seed: int) -> int:
    """Return how many tasks an environment's split has, for `--tasks all`."""
    if env is None or ("://" in env and not split_scheme(env)):
        raise UsageError("Only an environment that is loaded here can say what `all` is. Give a number or a file.")
    options = {name.removeprefix(f"{name_of(env)}."): value for name, value in options.items()}
    spec = load(env, {name: value for name, value in options.items() if "." not in name}, has_agents=True)
    if (size := split_size(spec, split, seed)) is None:
        raise UsageError(f"{spec.name} makes up its tasks as it goes, so there is no `all`. Give a number.")
    return size


async def _gym_row(source: EnvSource, task: dict[str, Any], agent: str | None) -> dict[str, Any]:
    """Add to a task the prompt, the tools and the agent that NeMo Gym expects in a row."""
    if (session := source.open(task)) is None:
        raise UsageError(f"{source.name} has several players or a loop of its own, so NeMo Gym cannot play it.")
    try:
        opening = await session.start()
    finally:
        await session.close()
    params = (task.get("responses_create_params") or {}) | response_params(opening.messages, opening.tools)
    agent_ref = {"type": "responses_api_agents", "name": agent or f"{source.name}_gymnasium_agent"}
    return task | {"responses_create_params": params, "agent_ref": agent_ref}


@contextlib.contextmanager
def _written_whole(path: Path) -> Iterator[Any]:
    """Write a file that appears complete or not at all, so that a failure spares the one that was there."""
    if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
        with path.open("wb") as stream:
            yield stream
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".tasks-") as folder:
        draft = Path(folder, target.name)
        with (gzip.open if path.suffix == ".gz" else open)(draft, "wb") as file:
            yield file
        os.replace(draft, target)
