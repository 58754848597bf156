"""A report or a comparison as a person reads it, one column for each file."""

from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tokengym.cli.terminal import printable
from tokengym.environments.core.messages import as_text
from tokengym.sdk.report.intervals import Estimate
from tokengym.sdk.report.summary import Comparison, Difference, Report, TaskChange

_BAR = 20
_LONGEST_QUOTE = 200


def show(result: Report | Comparison, names: list[str]) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, 160)
    reports = [result] if isinstance(result, Report) else [result.first, result.second]
    block = "█" if console.encoding.startswith("utf") else "#"
    columns = [{"file": name} | _facts(report, block) for name, report in zip(names, reports, strict=True)]
    for name, report in zip(names, reports, strict=True):
        columns += [{"file": f"{name}, seat {seat}"} | _facts(own, block) for seat, own in report.seats.items()]
    labels = [label for label in columns[0] if any(column[label] for column in columns)]
    _print(console, ([label, *(column[label] or "-" for column in columns)] for label in labels))
    if isinstance(result, Comparison):
        console.print(Text(f"\nSecond against first, on {result.shared_tasks:,} shared tasks", "bold underline"))
        _print(console, _changes(result))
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
        "reward": _mean(report.reward, ".3f"),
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
        "mean metrics": "\n".join(f"{name} {value:.3f}" for name, value in report.metrics.items()),
    }


def _changes(result: Comparison) -> Iterator[tuple[str, str]]:
    yield "reward", _difference(result.reward, ".3f")
    if result.win_rate:
        yield "win rate", _difference(result.win_rate, ".1%")
    undecided = f", undecided for errors on {result.undecided:,}" if result.undecided else ""
    yield "tasks", f"better on {result.better:,}, worse on {result.worse:,}, tied on {result.tied:,}{undecided}"
    for label, changes in (("largest losses", result.largest_losses), ("largest gains", result.largest_gains)):
        if changes:
            yield label, "\n".join(map(_task_change, changes))


def _task_change(change: TaskChange) -> str:
    return f"{change.first:.3f} -> {change.second:.3f}  {change.task_id}  {as_text(change.task)[:60]}"


def _difference(change: Difference, spec: str) -> str:
    low, high = change.difference.low, change.difference.high
    if low is None or high is None:
        verdict = "too few tasks to tell, or all rewards equal"
    elif low > 0 or high < 0:
        verdict = "the second is higher" if low > 0 else "the second is lower"
    else:
        verdict = "no verdict, given the episodes with no score" if any(change.left_out) else "no clear difference"
    first, second = (
        f"{mean:{spec}}{_left_out(count)}"
        for mean, count in zip((change.first, change.second), change.left_out, strict=True)
    )
    return f"{first} -> {second}, {_interval(change.difference, '+' + spec)}: {verdict}"


def _mean(value: Estimate | None, spec: str) -> str:
    return "" if value is None else _interval(value, spec) + _left_out(value.left_out)


def _left_out(count: int) -> str:
    return f" ({count:,} not scored)" if count else ""


def _interval(value: Estimate | None, spec: str) -> str:
    if value is None:
        return ""
    return f"{value.mean:{spec}}" + ("" if value.low is None else f" [{value.low:{spec}}, {value.high:{spec}}]")


def _share(rate: float | None, of_what: str) -> str:
    return "" if rate is None else f"{rate:.1%} {of_what}"
