"""Shows a run in the terminal: a progress bar, the best episodes, and a closing summary."""

import time
from collections import Counter, defaultdict

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from tokengym.cli.terminal import printable
from tokengym.environments.core.messages import text_of
from tokengym.sdk import Trajectory
from tokengym.sdk.records.branches import opening_length
from tokengym.sdk.runs.run import Run

_ROLE_STYLES = {"assistant": "bold cyan", "tool": "bold green"}
_KINDS_OF_ERROR_KEPT = 100
_KINDS_OF_ERROR_SHOWN = 3


class RunDisplay:
    """Shows the bar inside a `with` block, and the summary after it. It keeps only totals and the episodes to show."""

    def __init__(self, run: Run, path: str, show: int) -> None:
        self._run, self._path, self._show = run, path, show
        self._stop_reasons: Counter[str] = Counter()
        self._causes: Counter[str] = Counter()
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0])
        self._sampled = 0
        self._seed: int | None = None
        self._best: list[Trajectory] = []
        self._started = time.monotonic()
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
        console = Console(stderr=True)
        self._progress = Progress(
            *columns,
            TextColumn("{task.description}"),
            console=console,
            transient=True,
            refresh_per_second=4,
            disable=not console.is_terminal,
        )
        self._bar = self._progress.add_task("waiting for the first episode", total=None)

    @property
    def errors(self) -> int:
        return self._stop_reasons["error"]

    def __enter__(self) -> None:
        self._progress.start()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self._progress.disable:
            self._progress.stop()
        console = Console(highlight=False)
        for episode in self._best:
            console.print(_conversation(episode), "")
        if kind is None or self._stop_reasons:
            self._print_summary(console)
        if kind is not None and self._stop_reasons:
            console.print("Stopped early. Run the same command with --out and --resume to play the rest.")

    def add(self, episode: Trajectory) -> None:
        self._sampled += sum(span.end - span.start for turn in episode.turns for span in turn.spans)
        if episode.seat is not None:
            if episode.reward is not None:
                self._add_up({f"reward of {episode.seat}": episode.reward})
            return
        self._stop_reasons[episode.stop_reason] += 1
        self._seed = episode.run.seed
        if episode.reward is None:
            cause = (episode.error or "").partition("\nTraceback")[0]
            if cause in self._causes or len(self._causes) < _KINDS_OF_ERROR_KEPT:
                self._causes[cause] += 1
        else:
            metrics = {"reward (metric)" if name == "reward" else name: x for name, x in episode.metrics.items()}
            self._add_up({"reward": episode.reward, **metrics})
        if self._show > 0:
            self._best = sorted([*self._best, episode], key=_interest, reverse=True)[: self._show]
        if not self._progress.disable:
            means = [f"{name} {self._mean(name)}" for name in ("reward", "won") if name in self._sums]
            self._progress.update(
                self._bar,
                total=self._run.episode_count,
                completed=len(self._run.played) + self._stop_reasons.total(),
                description="  ".join([*means, f"errors {self.errors}"]),
            )

    def _add_up(self, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._sums[name][0] += value
            self._sums[name][1] += 1

    def _mean(self, name: str) -> str:
        total, count = self._sums[name]
        return f"{total / count:.3f}"

    def _print_summary(self, console: Console) -> None:
        earlier = f", after {len(self._run.played)} already in the file" if self._run.played else ""
        rows = [
            ("episodes", f"{self._stop_reasons.total()} in {time.monotonic() - self._started:.1f} s{earlier}"),
            ("stop reasons", ", ".join(f"{name} {count}" for name, count in self._stop_reasons.most_common())),
            *((name, self._mean(name)) for name in self._sums),
            ("sampled tokens", f"{self._sampled:,}" if self._sampled else ""),
            ("seed", "" if self._seed is None else str(self._seed)),
            *((f"error ({n}x)", cause) for cause, n in self._causes.most_common(_KINDS_OF_ERROR_SHOWN)),
            ("file", self._path),
        ]
        width = max(len(name) for name, _ in rows)
        for name, value in rows:
            if value:
                console.print(
                    Text.assemble((printable(name).ljust(width + 2), "bold"), printable(value)), soft_wrap=True
                )


def _interest(episode: Trajectory) -> tuple[float, int]:
    """Rank an episode for showing: by its reward, and then by how many tool results it has."""
    results = sum(message["role"] == "tool" for message in episode.messages)
    return float("-inf") if episode.reward is None else episode.reward, results


def _conversation(episode: Trajectory) -> Table:
    title = (
        f"{episode.env}, group {episode.group}, sample {episode.sample}: {episode.stop_reason}, reward {episode.reward}"
    )
    table = Table(title=Text(printable(title), "bold"), title_justify="left", show_header=False, box=None)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    first_turn = opening_length(episode)
    for index, message in enumerate(episode.messages):
        calls = [
            f"{call['function']['name']}({call['function']['arguments']})" for call in message.get("tool_calls") or ()
        ]
        parts = [message.get("reasoning_content"), text_of(message.get("content")), *calls]
        role = Text(printable(message["role"]), _ROLE_STYLES.get(message["role"], "bold"))
        text = Text(printable("\n".join(filter(None, parts))))
        if index == first_turn:
            table.add_row("", Text("(the opening ends here)", "italic dim"))
        table.add_row(role, text, style="dim" if index < first_turn else None)
    return table
