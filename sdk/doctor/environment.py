"""Checks an environment and its reward on a sample of its tasks, for `tokengym check` and `train --dry-run`."""

import itertools
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from tokengym.environments.checking.checker import find_breaches
from tokengym.environments.checking.plays import Play, as_written
from tokengym.environments.checking.rewards import CheckedRow, Fault, RewardReport, RewardTest, check_rewards, is_harbor
from tokengym.environments.core import background
from tokengym.environments.core.messages import as_text
from tokengym.environments.core.spec import EnvSpec
from tokengym.environments.registry import EnvLike, load, name_of
from tokengym.environments.tasks import check_row
from tokengym.environments.tasks.reading import open_tasks
from tokengym.errors import UsageError
from tokengym.sdk.doctor.template import Finding
from tokengym.sdk.runs.tasks import split_size

_CONTRACT_ROWS = 3
_ROWS_WITH_REPLIES = 5
_SHOWN_CHARACTERS = 160
_VERDICTS = {
    RewardTest.REFERENCE: ("is rewarded", "is not rewarded"),
    RewardTest.REPEAT: ("earns the same", "earns another reward the second time"),
}
_WRONG_REPLY_VERDICTS = "earns less than the reference", "earns as much as the reference"
_NEED_THE_FORMAT = (RewardTest.REFERENCE, RewardTest.CUT_OFF, RewardTest.OTHER, RewardTest.SEVERAL)


class CheckSettings(NamedTuple):
    sample: int | None
    """How many rows to draw. None takes them all."""
    seed: int = 0
    reply_format: str | None = None
    max_steps: int = 30
    doubts: Literal["warning", "fault"] = "fault"
    """The status to give a finding that need not harm training, such as a broken contract or an untested reward."""


def examine_environment(
    env: EnvLike, env_options: Mapping[str, Any], task_file: str | None, settings: CheckSettings
) -> Iterator[Finding]:
    """Yield what is found on the rows of `task_file`, or on the environment's own training tasks."""
    prefix = f"{name_of(env)}."
    spec = load(env, {name.removeprefix(prefix): value for name, value in env_options.items()})
    shown_name = env if isinstance(env, str) else spec.name  # as the user wrote it, since its own may be a default
    elsewhere: Counter[str] = Counter()
    if task_file:
        rows, total = _file_rows(spec, task_file, settings, elsewhere)
    else:
        rows, total = _own_rows(spec, shown_name, settings)
    first = list(itertools.islice(rows, _CONTRACT_ROWS))
    if first and not is_harbor(spec):
        yield from _contract(spec, [row.task for row in first] if task_file else len(first), settings)
    rows = itertools.chain(first, rows)
    report = background.run(check_rewards(spec, rows, settings.reply_format, settings.max_steps))
    of_all = f" of {total:,}" if total else ""
    yield Finding("ok", "tasks", f"played {report.rows:,}{of_all} from {task_file or shown_name}")
    for name, count in elsewhere.items():
        yield Finding("warning", "tasks", f"passed over {_rows(count)} for the environment {name!r}")
    yield from _reward_findings(report, settings)


def _file_rows(
    spec: EnvSpec, task_file: str, settings: CheckSettings, elsewhere: Counter[str]
) -> tuple[Iterator[CheckedRow], int | None]:
    """Return a file's rows in random order, and how many it has. Those of other environments go to `elsewhere`."""
    found = open_tasks(task_file, spec.task_fields)

    def rows() -> Iterator[CheckedRow]:
        for row in found.shuffled(settings.seed).scan():
            if row.env and row.env != spec.name and "env" not in spec.task_fields:
                elsewhere[row.env] += 1
            else:
                yield CheckedRow(row.place, check_row(spec, row))

    return itertools.islice(rows(), settings.sample), found.count


def _own_rows(spec: EnvSpec, shown_name: str, settings: CheckSettings) -> tuple[Iterator[CheckedRow], int | None]:
    """Return the tasks that the environment makes, each once, and how many it has if it knows."""
    total = split_size(spec, "train", settings.seed)
    if not (count := settings.sample or total):
        raise UsageError(f"{shown_name} does not say how many tasks it has. Give --sample N, or --tasks FILE.")
    tasks = {as_text(task): task for task in itertools.islice(spec.make_tasks("train", settings.seed), count)}
    return (CheckedRow(f"Task {_shortened(text)}", task) for text, task in tasks.items()), total


def _contract(spec: EnvSpec, tasks: int | list[dict[str, Any]], settings: CheckSettings) -> Iterator[Finding]:
    """Check that the environment keeps to what `check_environment` demands of every environment."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        breaches = find_breaches(spec, tasks, settings.max_steps)
    for breach in breaches:
        yield Finding(settings.doubts, "contract", _one_line(breach))
    if not breaches:
        yield Finding("ok", "contract", "kept with text, good and bad calls, and any solver")
    for text in dict.fromkeys(str(each.message) for each in caught if each.category is UserWarning):
        yield Finding("warning", "contract", _one_line(text))


def _reward_findings(report: RewardReport, settings: CheckSettings) -> Iterator[Finding]:
    """Turn the results of the reward's tests into findings."""
    is_guessed = bool(report.formats) and settings.reply_format is None
    if is_guessed:
        counts = ", ".join(f"{each!r} on {_rows(count)}" for each, count in report.formats.most_common())
        yield Finding("ok", "reply format", f"the answer column was played as {counts}")
    for test in RewardTest:
        faults = [fault for fault in report.faults if fault.test is test]
        passed, failed = _VERDICTS.get(test, _WRONG_REPLY_VERDICTS)
        is_doubtful = is_guessed and not report.told_apart and test in _NEED_THE_FORMAT
        if (
            test in (RewardTest.REFERENCE, RewardTest.OTHER)
            and not report.formats
            and all(map(_may_be_a_lost_game, faults))
        ):
            is_doubtful, failed = True, f"{failed} (if solve() can lose, set `solver_can_lose = True`)"
        errors = [fault for fault in faults if fault.shown_by.error]
        if others := [fault for fault in faults if not fault.shown_by.error]:
            text = f"{failed} on {len(others):,} of {_rows(report.tested[test])}:\n{_listed(others)}"
            yield Finding(settings.doubts if is_doubtful else "fault", test.value, text)
        if errors:
            text = f"gets no reward on {len(errors):,} of {_rows(report.tested[test])}, so training would leave it out"
            yield Finding("fault", test.value, f"{text}:\n{_listed(errors)}")
        if report.tested[test] and not faults:
            yield Finding("ok", test.value, f"{passed} on {_rows(report.tested[test])}")
        for (untested, reason), count in report.untested.items():
            if untested is test:
                nor = ", and nor was any wrong reply" if test is RewardTest.REFERENCE else ""
                yield Finding("warning", test.value, f"was not tested on {_rows(count)}{nor}: {_one_line(reason)}")
    if paid := sorted(map(_one_line, report.paid_for_planting)):
        text = f"A planted pytest.py or conftest.py earns a reward on {_rows(len(paid))}, with none of the work done:"
        yield Finding("warning", "reward", "\n".join([text, *paid]))
    if not report.tested[RewardTest.REFERENCE]:
        advice = "Give the environment a solve(), or the rows an `answer` column."
        yield Finding(settings.doubts, "reward", f"No row had a reference to compare wrong replies with. {advice}")
    elif is_guessed and not report.told_apart and any(fault.test in _NEED_THE_FORMAT for fault in report.faults):
        advice = "If it reads another format, give `tokengym check` --reply-format, or the environment a solve()."
        yield Finding("warning", "reward", f"It never told one row's answer from another's. {advice}")


def _may_be_a_lost_game(fault: Fault) -> bool:
    """Tell whether the solver took several turns, and so may have been searching for the answer."""
    return len((fault.compared_with or fault.shown_by).replies) > 1


def _listed(faults: list[Fault]) -> str:
    """List the first rows with the replies that show their fault, and the rest by their places alone."""
    faults = sorted(faults, key=lambda fault: re.sub(r"\d+", lambda digits: digits[0].zfill(12), fault.place))
    lines = []
    for fault in faults[:_ROWS_WITH_REPLIES]:
        lines += [_one_line(fault.place), f"  {_described(fault.shown_by)}"]
        if note := fault.shown_by.outcome.notes.get("tests"):
            lines.append(f"  The tests said: {note[-300:]!r}")
        if fault.compared_with and not fault.shown_by.error:
            which = "the first time" if fault.test is RewardTest.REPEAT else "the reference"
            lines.append(f"  {_described(fault.compared_with)} ({which})")
    return "\n".join(lines + [_one_line(fault.place) for fault in faults[_ROWS_WITH_REPLIES:]])


def _described(play: Play) -> str:
    """Quote a play's replies with `repr`, which keeps them on one line and spells out control codes."""
    texts = [text for text, _ in itertools.groupby(map(as_written, play.replies))]
    shown = [repr(_shortened(text)) for text in texts]
    replies = ", then ".join(shown if len(shown) <= 3 else [shown[0], "...", *shown[-2:]]) or "The opening"
    return f"{replies} fails: {_one_line(play.error)}" if play.error else f"{replies} earns {play.reward:.10g}"


def _shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def _one_line(text: str) -> str:
    return " ".join(text.split())[:600]


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"
