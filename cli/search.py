"""`tokengym search`: prints the episodes that hold some text, or for a training run their share at each step."""

import json
from pathlib import Path
from typing import Annotated, cast, get_args

import typer
from rich.console import Console
from rich.text import Text

from tokengym.cli.terminal import printable
from tokengym.errors import UsageError
from tokengym.sdk.records.search import FileSearch, Match, Search, Within
from tokengym.sdk.records.trajectory import Trajectory
from tokengym.sdk.report.steps import StepFile, step_files, unsaved_steps

_BAR = 30
_WITHIN = f"Look only at this part of each episode: {', '.join(get_args(Within))}."


def search(
    path: Annotated[Path, typer.Argument(help="A trajectory file, or a training run's folder.", show_default=False)],
    text: Annotated[str, typer.Argument(help="What to find, in any case.", show_default=False)],
    within: Annotated[str, typer.Option(help=_WITHIN)] = "all",
    limit: Annotated[int, typer.Option(min=0, help="How many episodes to print. All are counted.")] = 20,
    as_json: Annotated[bool, typer.Option("--json", help="Print every matching episode as a line of JSON.")] = False,
) -> None:
    """Find text in what models said, thought and called, and in what they were shown."""
    wanted, console = Search(text, cast(Within, within)), Console(highlight=False, soft_wrap=True)
    steps = step_files(path) if path.is_dir() else []
    if path.is_dir() and not steps:
        raise UsageError(f"{path} holds no steps of a training run. Name a trajectory file, or a run's own folder.")
    if as_json:
        for file, step in [(each.path, {"step": each.step, "phase": each.phase}) for each in steps] or [(path, {})]:
            for episode, match in FileSearch(file, wanted):
                fields = {name: getattr(episode, name) for name in ("run_id", "task_id", "group", "sample", "seat")}
                print(json.dumps({"file": str(file)} | step | fields | {"reward": episode.reward} | match._asdict()))
    elif steps:
        _show_steps(console, steps, wanted, limit)
    else:
        _show_file(console, path, wanted, limit)


def _show_file(console: Console, path: Path, wanted: Search, limit: int) -> None:
    found, count = FileSearch(path, wanted), 0
    for count, (episode, match) in enumerate(found, 1):
        if count <= limit:
            console.print(_match_line(episode, match))
    shown = f" The first {limit:,} are shown." if count > limit > 0 else ""
    console.print(f"{count:,} of {found.searched:,} episodes match ({count / max(found.searched, 1):.1%}).{shown}")


def _show_steps(console: Console, steps: list[StepFile], wanted: Search, limit: int) -> None:
    first = None
    for each in steps:
        found = FileSearch(each.path, wanted)
        count = sum(1 for _ in found)
        share = count / max(found.searched, 1)
        bar = "#" * (max(round(_BAR * share), 1) if count else 0)
        console.print(f"step {each.step:<5} {each.phase:<10} {count:>6,} of {found.searched:<6,} {share:>6.1%} {bar}")
        first = first or (each if count else None)
    if unsaved := unsaved_steps(steps):
        console.print(f"\n{unsaved}")
    if first is None:
        console.print("\nNo saved episode matches.")
        return
    console.print(Text(f"\nFirst found at step {first.step}, in {printable(str(first.path))}:", "bold"))
    _show_file(console, first.path, wanted, limit)


def _match_line(episode: Trajectory, match: Match) -> Text:
    seat = f" seat {episode.seat}" if episode.seat else ""
    reward = "error" if episode.reward is None else f"reward {episode.reward:.4g}"
    turn = "" if match.turn is None else f"turn {match.turn + 1} "
    place = f"group {episode.group} sample {episode.sample}{seat}  {reward}  {turn}{match.place}: "
    pieces = [(place, "dim"), (match.before, ""), (match.text, "bold reverse"), (match.after, "")]
    return Text.assemble(*((printable(piece).replace("\n", "\\n"), style) for piece, style in pieces))
