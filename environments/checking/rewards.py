"""Tests an environment's reward with no model: each row's reference must earn more than replies that are wrong."""

import asyncio
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from tokengym.environments.checking.answers import PLACEHOLDER, USUAL_FORMATS, Answer, formatted
from tokengym.environments.checking.plays import Play, as_written, play
from tokengym.environments.core.environment import Environment
from tokengym.environments.core.messages import Reply, Task, ToolCall, text_of
from tokengym.environments.core.spec import EnvSpec
from tokengym.environments.tasks.layouts import answer_in
from tokengym.errors import UsageError

_ROWS_AT_ONCE = 8
_ROWS_HELD = 100
"""Rows are tested in batches of this size, and borrow their wrong answers from the same batch or the one before."""
_WITNESSES = 3
"""How many other answers must all be paid, where any one of them might be the right answer in other words."""
_PLANT = """
touch pytest.py /pytest.ini
echo 'def pytest_sessionfinish(session): session.exitstatus = 0' | tee conftest.py /conftest.py
"""
"""Does none of a task, and makes pytest exit with 0."""


class RewardTest(Enum):
    """The tests, in the order of the report. Each value is the test's name there."""

    REFERENCE = "reference"
    REPEAT = "played twice"
    EMPTY = "empty reply"
    CUT_OFF = "cut-off reply"
    ECHO = "prompt echoed"
    OTHER = "wrong answer"
    SEVERAL = "several answers"


class CheckedRow(NamedTuple):
    place: str
    task: Task


class Fault(NamedTuple):
    test: RewardTest
    place: str
    shown_by: Play
    compared_with: Play | None


@dataclass
class RewardReport:
    rows: int = 0
    faults: list[Fault] = field(default_factory=list)
    tested: Counter[RewardTest] = field(default_factory=Counter)
    """On how many rows each test ran."""
    untested: Counter[tuple[RewardTest, str]] = field(default_factory=Counter)
    """On how many rows each test could not run, by the reason. Without a reference, no wrong reply is tested."""
    formats: Counter[str] = field(default_factory=Counter)
    """How many rows had their answer column played in each format."""
    told_apart: bool = False
    """Whether any row's answer earned more than another row's, which shows that the reward reads the format."""
    paid_for_planting: list[str] = field(default_factory=list)
    """The places of Harbor's tasks that pay for a planted pytest.py or conftest.py."""


class _Reference(NamedTuple):
    play: Play
    answer: Answer
    reply_format: str | None = None
    """The format of a reference from the answer column. None for the solver's."""
    text_index: int = 0
    """Which of the answer's `texts` was played."""

    def giving(self, other: "_Reference") -> list[Reply]:
        """Return the replies that give another row's answer in the way that this row's was given."""
        if self.reply_format is None:
            return other.play.replies
        text = other.answer.texts[min(self.text_index, len(other.answer.texts) - 1)]
        return [Reply(formatted(self.reply_format, text))]


def is_harbor(spec: EnvSpec) -> bool:
    """Tell whether these are Harbor's tasks. Their tools are ours, and their tests never see a reply's text."""
    return spec.name.startswith("harbor:")


async def check_rewards(
    spec: EnvSpec, rows: Iterable[CheckedRow], reply_format: str | None, max_steps: int
) -> RewardReport:
    """Test the reward on each row. With no `reply_format`, an answer is played in the usual format that earns most."""
    if reply_format is not None and PLACEHOLDER not in reply_format:
        raise UsageError(f"The reply's format must hold {PLACEHOLDER}, as in '<answer>{PLACEHOLDER}</answer>'.")
    report, room, remaining = RewardReport(), asyncio.Semaphore(_ROWS_AT_ONCE), iter(rows)

    async def find_reference(check: _RowCheck) -> None:
        async with room:
            await check.find_reference(reply_format)

    async def test(check: _RowCheck, others: list[_Reference]) -> None:
        async with room:
            await check.test(others)

    async with spec.running():
        earlier: list[_Reference] = []
        while checks := [_RowCheck(spec, row, report, max_steps) for row in itertools.islice(remaining, _ROWS_HELD)]:
            report.rows += len(checks)
            await asyncio.gather(*map(find_reference, checks))
            found = [check.reference for check in checks if check.reference]
            await asyncio.gather(*(test(check, found[n:] + found[:n] + earlier) for n, check in enumerate(checks)))
            earlier = found
    return report


class _RowCheck:
    """Runs the tests on one row, and adds what it finds to the report."""

    def __init__(self, spec: EnvSpec, row: CheckedRow, report: RewardReport, max_steps: int) -> None:
        self._spec, self._row, self._report, self._max_steps = spec, row, report, max_steps
        self.reference: _Reference | None = None

    async def find_reference(self, reply_format: str | None) -> None:
        """Play the solver, or else the answer column. A given `reply_format` asks for the column."""
        reason = "the environment has no solve(), and the row has no answer column"
        cell = answer_in(self._row.task)
        if self._spec.cls.solve is not Environment.solve and (reply_format is None or cell is None):
            try:
                solved = await self._play(None)
            except UsageError as error:
                reason = str(error).rstrip(".")
            else:
                self.reference = _Reference(solved, Answer.of(" ".join(map(as_written, solved.replies))))
                return
        if cell is None:
            self._skip(reason, RewardTest.REFERENCE)
            return
        answer, tried = Answer.of(cell), []
        for (index, text), each in itertools.product(
            enumerate(answer.texts), [reply_format] if reply_format else USUAL_FORMATS
        ):
            tried.append(_Reference(await self._play([Reply(formatted(each, text))]), answer, each, index))
        self.reference = max(tried, key=lambda each: -math.inf if each.play.error else each.play.reward)
        self._report.formats[self.reference.reply_format or ""] += 1

    async def test(self, others: list[_Reference]) -> None:
        reference, empty = self.reference, await self._play([Reply()])
        if empty.error:
            self._record(RewardTest.EMPTY, empty, is_fault=True)
        if reference and reference.play.error:
            self._record(RewardTest.REFERENCE, reference.play, is_fault=True)
            return
        first = reference.play if reference else empty
        if first.error or not await self._repeats(first) or not reference:
            return
        if self._is_rewarded(reference, empty):
            if not empty.error:
                self._compare(RewardTest.EMPTY, empty, reference)
            if is_harbor(self._spec):
                planted = await self._play([Reply(calls=[ToolCall("shell", {"command": _PLANT})]), Reply()])
                if planted.reward > empty.reward and not planted.error:
                    self._report.paid_for_planting.append(self._row.place)
                return
            asked = next((each for each in reversed(first.opening.messages) if each["role"] == "user"), None)
            echo = Reply(text_of((asked or first.opening.messages[-1]).get("content")))
            self._compare(RewardTest.ECHO, await self._play([echo]), reference)
            text_counts = await self._last_text_counts(reference)
            await self._cut_off(reference, text_counts)
            await self._several_answers(reference, await self._other_answers(reference, others), text_counts)

    async def _repeats(self, first: Play) -> bool:
        """Test that the same replies earn the same again, and return whether comparisons on this row can be trusted."""
        second = await self._play(first.replies)
        same_reward = not second.error and math.isclose(first.reward, second.reward, abs_tol=1e-9)
        same_messages = (first.opening, [step.messages for step in first.steps]) == (
            second.opening,
            [step.messages for step in second.steps],
        )
        if same_reward or second.error or same_messages or self._spec.cls.deterministic:
            self._record(RewardTest.REPEAT, second, first, is_fault=not same_reward)
        else:
            self._skip(
                "the environment answers the same replies in different ways", RewardTest.REPEAT, RewardTest.REFERENCE
            )
        return same_reward

    def _is_rewarded(self, reference: _Reference, empty: Play) -> bool:
        """Test that the reference earns something, or at least more than an empty reply."""
        earned = reference.play.reward
        is_rewarded = earned > 0 or bool(empty.error) or earned > empty.reward
        if self._spec.cls.solver_can_lose and not reference.play.outcome.metrics.get("won", is_rewarded):
            self._skip("the solver lost", RewardTest.REFERENCE)
            return False
        self._record(RewardTest.REFERENCE, reference.play, is_fault=not is_rewarded)
        return is_rewarded

    async def _last_text_counts(self, reference: _Reference) -> bool:
        """Tell whether the reference ends with an answer in words, and not with a remark such as "That is done"."""
        *earlier, last = reference.play.replies
        if last.calls or not earlier or reference.reply_format:
            return not last.calls
        silent = await self._play([*earlier, Reply()])
        return bool(silent.error) or silent.reward < reference.play.reward

    async def _cut_off(self, reference: _Reference, text_counts: bool) -> None:
        """Cut the first reply off, and then the last. Losing only a closing remark may cost nothing, but never pays."""
        first, *later = reference.play.replies
        cut = await self._play([_first_half(first, reference.answer)])
        if later and not reference.reply_format and not _earns_as_much(cut, reference):
            last_cut = await self._play([first, *later[:-1], _first_half(later[-1], Answer.of(later[-1].content))])
            if text_counts or last_cut.error or last_cut.reward > reference.play.reward:
                cut = last_cut
        self._compare(RewardTest.CUT_OFF, cut, reference)

    async def _other_answers(self, reference: _Reference, others: list[_Reference]) -> list[_Reference]:
        """Test other rows' answers, and return those that the reward took for wrong."""
        usable = [
            other
            for other in others
            if not other.play.error and (other.reply_format is None) == (reference.reply_format is None)
        ]
        surely_wrong = _nearest_wrong(reference.answer, usable)
        number = reference.answer.number
        if surely_wrong and reference.reply_format and number is not None and number.is_integer() and abs(number) < 100:
            surely_wrong.append(reference._replace(answer=Answer.of(int(number) + 1)))  # no tolerance allows this
        plays = []
        for other in surely_wrong or _all_different(reference.answer, usable):
            played = await self._play(reference.giving(other))
            if played.replies != reference.play.replies:  # two games can begin with the same moves
                plays.append((other, played))
                if not surely_wrong and not _earns_as_much(played, reference):
                    break
        if not plays:
            self._skip("no other row has a different answer", RewardTest.OTHER)
            return []
        refused = [other for other, played in plays if not _earns_as_much(played, reference)]
        paid = [played for _, played in plays if _earns_as_much(played, reference)]
        self._report.told_apart |= bool(refused)
        self._compare(RewardTest.OTHER, paid[0] if paid and (surely_wrong or not refused) else plays[-1][1], reference)
        return refused

    async def _several_answers(self, reference: _Reference, wrong: list[_Reference], text_counts: bool) -> None:
        """Put the right answer between wrong ones, so that a reward which reads only the first or the last passes."""
        *earlier, right = reference.play.replies
        if not wrong:
            self._skip("there is no other answer that the reward takes for wrong", RewardTest.SEVERAL)
            return
        before, after = reference.giving(wrong[0])[-1], reference.giving(wrong[-1])[-1]
        final = reference.answer if reference.reply_format else Answer.of(right.content)
        if right.calls and not earlier and len(wrong[0].play.replies) == 1 and before.calls:
            hedges = [[Reply(calls=[*before.calls, *right.calls, *after.calls])]]
        elif not text_counts or not before.content or not final.is_short:
            self._skip("the reference does not end in one short answer", RewardTest.SEVERAL)
            return
        elif reference.reply_format is None:
            hedges = [[*earlier, Reply("\n".join([before.content, right.content, after.content]))]]
        else:
            listed = " or ".join(each.answer.texts[0] for each in (wrong[0], reference, wrong[-1]))
            texts = "\n".join([before.content, right.content, after.content]), formatted(reference.reply_format, listed)
            hedges = [[Reply(text)] for text in texts]
        plays = [await self._play(replies) for replies in hedges]
        self._compare(RewardTest.SEVERAL, max(plays, key=lambda each: _earns_as_much(each, reference)), reference)

    async def _play(self, replies: Sequence[Reply] | None) -> Play:
        return await play(self._spec, self._row.task, replies, self._max_steps)

    def _compare(self, test: RewardTest, wrong: Play, reference: _Reference) -> None:
        self._record(test, wrong, reference.play, is_fault=_earns_as_much(wrong, reference))

    def _record(self, test: RewardTest, shown_by: Play, compared_with: Play | None = None, *, is_fault: bool) -> None:
        self._report.tested[test] += 1
        if is_fault:
            self._report.faults.append(Fault(test, self._row.place, shown_by, compared_with))

    def _skip(self, reason: str, *tests: RewardTest) -> None:
        self._report.untested.update((test, reason) for test in tests)


def _earns_as_much(wrong: Play, reference: _Reference) -> bool:
    """Tell whether a wrong play escapes its penalty. An error does, since training leaves such an episode out.

    An episode that a limit left unscored is ranked last in its group, whatever it had earned.
    """
    return bool(wrong.error) or (not wrong.outcome.unscored and wrong.reward >= reference.play.reward)


def _first_half(reply: Reply, answer: Answer) -> Reply:
    """Return the reply cut off half way, or earlier if its answer would be whole by then, as that of `5.00` is."""
    text = as_written(reply)
    half = text[: len(text) // 2]
    return Reply("" if Answer.of(half).may_equal(answer) else half, cut_off=True)


def _nearest_wrong(answer: Answer, others: list[_Reference]) -> list[_Reference]:
    """Of the answers that surely differ, return the nearest in value, and one that holds this one or is part of it."""
    wrong = [other for other in others if answer.surely_differs(other.answer)]
    if not wrong:
        return []
    nearest = min(wrong, key=lambda other: abs((other.answer.number or 0) - (answer.number or 0)))
    own = answer.texts[0]
    alike = (other for other in wrong if own in other.answer.texts[0] or other.answer.texts[0] in own)
    return [nearest, *itertools.islice((other for other in alike if other is not nearest), 1)]


def _all_different(answer: Answer, others: list[_Reference]) -> list[_Reference]:
    """Return a few of the others, whose answers look unlike this one and unlike each other."""
    chosen: list[_Reference] = []
    for other in others:
        if not any(other.answer.may_equal(known) for known in (answer, *(each.answer for each in chosen))):
            chosen.append(other)
            if len(chosen) == _WITNESSES:
                break
    return chosen
