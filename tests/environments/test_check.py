"""`tokengym check` passes sound rewards, finds planted faults, and says what it could not test."""

import itertools
import json
import re
import sys
import types

import pytest
from typer.testing import CliRunner

from tests.support.programs import needs_bubblewrap
from tokengym.cli.main import app
from tokengym.environments import Reply, ToolCall, ToolEnvironment, make_environment, tool
from tokengym.environments.checking.answers import Answer
from tokengym.environments.core.names import BUILT_IN
from tokengym.errors import UsageError

SUMS = [{"prompt": f"What is {n} + {n}?", "answer": str(2 * n)} for n in (6, 17, 56, 208, 350)]


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs the command, and gives its exit code, the topics at fault and all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "planted", module := types.ModuleType("planted"))

    def run(env, *flags, rows=SUMS):
        if not isinstance(env, str):
            module.env, env = env if isinstance(env, type) else make_environment(reward=env), "planted:env"
        if rows:
            (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            flags = ("--tasks", "rows.jsonl", *flags)
        result = CliRunner().invoke(app, ["check", env, *flags], catch_exceptions=False)
        faults = set(re.findall(r"^fault +(.+?)  ", result.stdout, re.M))
        return result.exit_code, faults, result.stdout

    return run


def exact(completion, answer):
    return completion.strip() == answer


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_bubblewrap] if name == "code" else []) for name in BUILT_IN]
)
def test_every_built_in_environment_passes(check, name):
    count = 2 if name == "code" else 30  # each of its episodes starts sandboxes
    code, faults, said = check(name, "--sample", str(count), rows=None)
    assert (code, faults) == (0, set()), said
    assert f"is rewarded on {count} rows" in said
    for test in "played twice", "empty reply", "cut-off reply", "prompt echoed", "wrong answer":
        assert re.search(f"^ok +{test}", said, re.M), said


def test_an_environments_own_tasks_are_named_as_the_user_named_it(check):
    _, _, said = check(make_environment(tasks=SUMS, reward=exact), rows=None)
    assert "played 5 of 5 from planted:env" in said


def last_box(completion, answer):
    return re.findall(r"\\boxed\{(.*?)\}", completion)[-1:] == [answer]


def as_verl_scores_gsm8k(solution_str, ground_truth):
    return re.findall(r"#### (\d+)", solution_str)[-1:] == [ground_truth]


def in_tags_with_a_bonus(completions, answer, completion_ids, **_):
    found = re.fullmatch(r"<think>.*</think>\s*<answer>(.*)</answer>", completions[0], re.S)
    return [(0.2 + (found[1] == answer[0]) if found else 0) - 0.001 * len(completion_ids[0])]


@pytest.mark.parametrize("reward", [exact, last_box, as_verl_scores_gsm8k, in_tags_with_a_bonus])
def test_a_sound_reward_passes_every_test(check, reward):
    code, _, said = check(reward)
    assert code == 0 and "warning" not in said and said.count("earns less than the reference on 5 rows") == 5, said


def flaky():
    counts = {row["answer"]: itertools.count() for row in SUMS}
    return lambda completion, answer: completion == answer and 1 + next(counts[answer])


PLANTED = {
    "reads the wrong column": (lambda completion, prompt: completion == prompt, "reference"),
    "misses long answers": (lambda completion, answer: completion[:2] == answer, "reference"),
    "pays silence": (lambda completion, answer: completion in ("", answer), "empty reply"),
    "pays a prefix": (lambda completion, answer: bool(completion) and answer.startswith(completion), "cut-off reply"),
    "excuses truncation": (
        lambda completion, answer, ending: completion == answer or ending.stop_reason == "length",
        "cut-off reply",
    ),
    "pays the question": (lambda completion, answer: completion == answer or "+" in completion, "prompt echoed"),
    "pays any box": (lambda completion: bool(re.fullmatch(r"\\boxed\{\d+\}", completion)), "wrong answer"),
    "matches a suffix": (lambda completion, answer: completion.endswith(answer), "wrong answer"),
    "allows one too many": (
        lambda completion, answer: completion.isdigit() and abs(int(completion) - int(answer)) <= 1,
        "wrong answer",
    ),
    "pays a list": (lambda completion, answer: answer in re.findall(r"\d+", completion), "several answers"),
    "remembers": (flaky(), "played twice"),
    "raises on garbage": (lambda completion, answer: int(completion) == int(answer), "empty reply"),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found(check, name):
    reward, test = PLANTED[name]
    code, faults, said = check(reward)
    assert code == 1 and test in faults, said


def test_only_the_row_at_fault_is_named_with_the_reply_that_shows_it(check):
    _, faults, said = check(PLANTED["matches a suffix"][0])
    assert faults == {"wrong answer"} and re.findall(r"rows.jsonl, line \d+", said) == ["rows.jsonl, line 1"]
    assert "'112' earns 1" in said and "'12' earns 1 (the reference)" in said


def test_a_tolerance_that_swallows_tiny_values_is_found_and_equal_values_are_no_fault(check):
    def value(text):
        top, _, bottom = text.partition("/")
        return float(top) / float(bottom or 1) if re.fullmatch(r"\d[\d.]*(e-\d+|/\d+)?", text) else -1

    rows = [{"prompt": f"Problem {n}?", "answer": a} for n, a in enumerate(["0.5", "1/2", "5.00", "3e-12", "8e-12"])]
    assert check(lambda completion, answer: value(completion) == value(answer), rows=rows)[0] == 0
    assert (
        "wrong answer" in check(lambda completion, answer: abs(value(completion) - value(answer)) < 1e-6, rows=rows)[1]
    )


@pytest.mark.parametrize(
    ("first", "second", "may_equal"),
    [
        ("\\frac{1}{2}", 0.5, True),
        ("She has 9 * 8 eggs.\n#### 72", "So it is $\\boxed{72}$.", True),
        ("$1,000", 1000, True),
        ("x+1", "1 + x", True),
        (["USA", "United States"], "united states", True),
        ("12", "21", False),
        ("3e-12", "8e-12", False),
        ("(A)", "B", False),
    ],
)
def test_answers_that_look_alike(first, second, may_equal):
    assert Answer.of(first).may_equal(Answer.of(second)) is may_equal


def test_with_no_reference_it_fails_and_says_why(check):
    code, faults, said = check(lambda completion: len(completion), rows=[{"prompt": "Write."}])
    assert (code, faults) == (1, {"reward"}) and "not tested on 1 row" in said and "no answer column" in said


def test_a_test_that_cannot_run_is_named(check):
    code, _, said = check(exact, rows=SUMS[:1])
    assert code == 0 and re.search("warning +wrong answer +was not tested on 1 row: no other row", said)


def test_an_unusual_format_is_asked_for_and_then_used(check):
    def reward(completion, answer):
        return completion == f"FINAL({answer})"

    code, _, said = check(reward)
    assert code == 1 and "--reply-format" in said
    assert check(reward, "--reply-format", "FINAL({answer})")[0] == 0
    with pytest.raises(UsageError, match="format must hold"):
        check(reward, "--reply-format", "FINAL")


def test_a_sample_is_drawn_unless_all_rows_are_asked_for(check):
    rows = [{"prompt": f"Say {n} twice.", "answer": f"{n}{n}"} for n in range(1, 102)]
    flags = "--reply-format", "{answer}"
    assert "played 50 of 101" in check(exact, *flags, rows=rows)[2]
    code, _, said = check(lambda completion, answer: completion == answer != "7777", "--all", *flags, rows=rows)
    assert code == 1 and "on 1 of 101 rows" in said and "line 77\n" in said and "not tested" not in said


def test_a_reply_is_printed_as_text(check):
    rows = [{"prompt": "Hi\x1b[2J\nok       forged\u202e", "answer": "1"}]
    said = check(lambda completion: bool(completion), rows=rows)[2]
    assert "'Hi\\x1b[2J\\nok       forged\\u202e' earns 1" in said and "\x1b" not in said


class Vault(ToolEnvironment):
    """Its solver calls a tool and then answers in words."""

    @tool
    def read(self) -> str:
        """Read the code."""
        return self.task["answer"]

    def prompt(self):
        return "What is the code?"

    def reward(self, transcript):
        return self.is_right(transcript[-1]["content"])

    def is_right(self, text):
        return text == self.task["answer"]

    def solve(self, rng):
        if self.task["answer"] == "none":
            raise UsageError("This task has no solution.")
        return Reply(self.task["answer"]) if self._tokengym_progress.turns else Reply(calls=[ToolCall("read")])


def test_a_solvers_last_answer_is_tested_after_its_calls(check):
    class Lenient(Vault):
        def is_right(self, text):
            return self.task["answer"] in text.split()

    class Answered(Vault):
        def reward(self, transcript):
            return transcript[-1]["role"] == "assistant" and super().reward(transcript)

    assert check(Answered, rows=[*SUMS, {"answer": "none"}])[0] == 0
    assert check(Lenient)[1] == {"several answers"}


def test_a_lost_game_is_a_fault_only_if_the_solver_should_know_the_answer(check):
    class Guessing(Vault):
        def solve(self, rng):
            return Reply("12")

    assert "reference" in check(Guessing)[1]
    code, _, said = check(type("Game", (Guessing,), {"solver_can_lose": True}))
    assert code == 0 and "not tested on 4 rows" in said


def test_a_breach_of_the_contract_is_a_fault(check):
    class Broken(Vault):
        def metrics(self):
            return {"won": "yes"}

    assert check(Broken)[1] == {"contract"}
