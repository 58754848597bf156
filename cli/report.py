"""`tokengym report`: prints a report on one file, or a comparison of two with a column for each."""

import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tokengym.cli.terminal import printable
from tokengym.sdk.records.transcript import readable
from tokengym.sdk.report import summary
from tokengym.sdk.report.behaviour import Behaviour
from tokengym.sdk.report.scores import Estimate
from tokengym.sdk.report.summary import Comparison, Difference, Report, TaskChange

_BAR = 20
_LONGEST_QUOTE = 200


def report(
    file: Annotated[Path, typer.Argument(help="A trajectory file.", show_default=False)],
    other: Annotated[Path | None, typer.Argument(help="A second file, to compare by task and by behaviour.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    win_metric: Annotated[
        str | None,
        typer.Option(help="The metric that is 1 for a win.", show_default="won, success, exact or correct"),
    ] = None,
) -> None:
    """Report a file's reward, wins, faults and costs, with 95% intervals, or compare two files."""
    if other is None:
        result: Report | Comparison = summary.report(file, win_metric=win_metric)
    else:
        result = summary.compare(file, other, win_metric=win_metric)
    if as_json:
        # The standard encoder escapes everything but ASCII, so no text of a record can steer a terminal.
        print(json.dumps(msgspec.json.decode(msgspec.json.encode(result)), indent=2))
    else:
        _show(result, [str(path) for path in (file, other) if path])


def _show(result: Report | Comparison, names: list[str]) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, 160)
    reports = [result] if isinstance(result, Report) else [result.first, result.second]
    block = "█" if console.encoding.startswith("utf") else "#"
    columns = [{"file": name} | _facts(report, block) for name, report in zip(names, reports, strict=True)]
    for name, report in zip(names, reports, strict=True):
        columns += [{"file": f"{name}, seat {seat}"} | _facts(own, block) for seat, own in report.seats.items()]
    labels = [label for label in columns[0] if any(column[label] for column in columns)]
    if isinstance(result, Comparison) and (result.largest_losses or result.largest_gains):
        # This list can be long, so it comes first, and the verdict stays on the screen.
        console.print(Text("Tasks whose reward moved", "bold underline"))
        moved = {"worse": result.largest_losses, "better": result.largest_gains}
        _print(console, ((label, "\n".join(map(_task_change, tasks))) for label, tasks in moved.items() if tasks))
        console.print()
    _print(console, ([label, *(column[label] or "-" for column in columns)] for label in labels))
    if isinstance(result, Comparison):
        console.print(Text(f"\nSecond against first, on {result.shared_tasks:,} shared tasks", "bold underline"))
        _print(console, _changes(result))
        if all(read := result.behaviour.episodes):
            console.print(
                Text(f"\nWhat changed in behaviour, in {read[0]:,} and {read[1]:,} episodes", "bold underline")
            )
            _print(console, _behaviour(result.behaviour))
    console.print(
        Text("\nBrackets hold 95% intervals over tasks, and allow errors any score. Means leave them out.", "dim")
    )


def _print(console: Console, rows: Iterable[Iterable[str]]) -> None:
    table = Table(show_header=False, box=None, padding=(0, 3, 0, 0), pad_edge=False)
    table.add_column(style="bold", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(printable(cell), overflow="fold") for cell in row))
    console.print(table)


def _facts(report: Report, block: str) -> dict[str, str]:
    """Return a report's rows as text, by their labels. `block` is the character that bars are drawn with."""
    tokens, seconds = report.tokens, report.seconds
    causes = [f"{count:,} x {cause[:_LONGEST_QUOTE]}" for cause, count in report.error_causes.items()]
    most = max(report.guesses.values(), default=0)
    lost_at = [f"{count:,} at message {index}" for index, count in report.prefixes_lost_at.items()]
    attempts = report.calls + report.malformed_calls
    return {
        "environment": ", ".join(report.envs),
        "model": ", ".join(report.models),
        "episodes": f"{report.episodes:,} in {report.groups:,} groups, on {report.tasks:,} tasks",
        "errors": "\n".join([f"{report.errors:,}", *causes]),
        "reward": _mean(report.reward, _digits(report.reward.mean if report.reward else 0)),
        "win rate": _mean(report.win_rate, ".1%"),
        "pass@k": "\n".join(f"pass@{k:<3} {_mean(value, '.1%')}" for k, value in report.pass_at_k.items()),
        "guesses": "\n".join(
            f"{turns:>4} {count:>{len(f'{most:,}')},} {block * -(-_BAR * count // most)}"
            for turns, count in report.guesses.items()
        ),
        "stop reasons": ", ".join(f"{reason} {count:,}" for reason, count in report.stop_reasons.items()),
        "calls": _share(report.call_share, "of turns have one"),
        "malformed calls": _share(report.malformed_call_rate, f"of {attempts:,} calls"),
        "no gradient": _share(report.no_gradient_share, "of groups (all rewards equal)"),
        "turns": "" if report.turns_per_episode is None else f"{report.turns_per_episode:.2f} an episode",
        "tokens": f"{tokens.total:,}; {tokens.sampled:,} sampled, {tokens.sampled_per_episode:,.1f} an episode"
        if tokens.total
        else "",
        "cache hits": _share(tokens.cache_hit_rate, "of prompt tokens"),
        "prefix lost": f"in {report.prefixes_lost:,} turns: {', '.join(lost_at)}" if lost_at else "",
        "time, summed": f"engine {seconds.engine:,.2f} s, environment {seconds.environment:,.2f} s",
        "mean metrics": "\n".join(f"{name} {value:{_digits(value)}}" for name, value in report.metrics.items()),
    }


def _changes(result: Comparison) -> Iterator[tuple[str, str]]:
    if result.reward is None:
        yield "reward", "not paired, since they share no scored task. For that, use the same tasks, split and seed"
        return
    yield "reward", _difference(result.reward, _digits(result.reward.first, result.reward.second))
    if result.win_rate:
        yield "win rate", _difference(result.win_rate, ".1%")
    undecided = f", undecided for errors on {result.undecided:,}" if result.undecided else ""
    yield "tasks", f"better on {result.better:,}, worse on {result.worse:,}, tied on {result.tied:,}{undecided}"
    if result.different_settings:
        yield "settings", f"differ in {', '.join(result.different_settings)}, which may explain a change"


def _task_change(change: TaskChange) -> str:
    spec = _digits(change.first, change.second)
    return f"{change.first:{spec}} -> {change.second:{spec}}  {change.task_id}  {readable(change.task)[:60]}"


def _behaviour(behaviour: Behaviour) -> Iterator[tuple[str, ...]]:
    if not behaviour.changes:
        yield ("No tool, argument or phrase moved by more than chance.",)
        return
    yield "", "", "share of episodes", "reward with", "without", "advantage", "", ""
    for change in behaviour.changes:
        rewards = [(change.reward_with, ""), (change.reward_without, ""), (change.advantage, "+")]
        yield (
            change.within if change.kind == "phrase" else change.kind,
            change.text.replace("\n", "\\n"),
            f"{change.first:6.1%} -> {change.second:6.1%}",
            *("-" if value is None else f"{value:{sign}{_digits(value)}}" for value, sign in rewards),
            ("favoured" if (change.advantage or 0) > 0 else "penalised") if change.advantage_is_clear else "",
            "may be chance" if change.may_be_chance else "",
        )


def _digits(*values: float) -> str:
    """Return a format with three decimals, or with more where the values would otherwise read as zero."""
    largest = max(map(abs, values))
    return f".{max(3, 1 - math.floor(math.log10(largest))) if 1e-9 < largest < 1 else 3}f"


def _difference(change: Difference, spec: str) -> str:
    first, second = (
        f"{mean:{spec}}{_left_out(count)}"
        for mean, count in zip((change.first, change.second), change.left_out, strict=True)
    )
    return f"{first} -> {second}, {_interval(change.difference, '+' + spec)}: {change.verdict}"


def _mean(value: Estimate | None, spec: str) -> str:
    return "" if value is None else _interval(value, spec) + _left_out(value.left_out)


def _left_out(count: int) -> str:
    return f" ({count:,} not scored)" if count else ""


def _interval(value: Estimate, spec: str) -> str:
    return f"{value.mean:{spec}}" + ("" if value.low is None else f" [{value.low:{spec}}, {value.high:{spec}}]")


def _share(rate: float | None, of_what: str) -> str:
    return "" if rate is None else f"{rate:.1%} {of_what}"
