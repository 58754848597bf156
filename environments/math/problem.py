"""A row of a mathematics data set, in any of its usual layouts, as a prompt and a reference answer."""

import re
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from tokengym.environments.core.messages import Message, Task, as_parts, joined_parts, text_of
from tokengym.environments.math.choices import Choices, are_shown, choices_in, right_letters
from tokengym.environments.math.final_answer import LONGEST_ANSWER, answer_of_solution, only_value_in
from tokengym.environments.math.notation import is_prose, tidy
from tokengym.environments.tasks.layouts import CHOICE_COLUMNS, answer_in, column_in, prompt_in
from tokengym.errors import EnvError

_CONTEXT_COLUMNS = ("context", "passage", "body")


class Reference(NamedTuple):
    answer: str
    """With choices, this is the right one's letter, or the letters of several."""
    choices: Choices
    margin: Fraction = Fraction(0)
    """How far from the answer a right value may be."""


def problem_in(task: Task) -> str | list[Message]:
    """Return the row's prompt, with the context and the choices that it keeps in other columns."""
    prompt = prompt_in(task)
    shown = prompt if isinstance(prompt, str) else "\n".join(text_of(message.get("content")) for message in prompt)
    choices, listed = choices_in(task), ""
    if not are_shown(choices, shown):
        listed = "\n".join(f"{letter}. {text}" for letter, text in choices.items())
    # A session opens with the messages of `responses_create_params` as they are.
    is_fixed = task.get("responses_create_params") or (isinstance(prompt, list) and prompt[-1].get("role") != "user")
    if listed and is_fixed:
        raise ValueError("its messages do not list its choices, so the model could only guess. Add them there.")
    if isinstance(prompt, str):
        context = column_in(task, _CONTEXT_COLUMNS)
        is_missing = isinstance(context, str) and context.strip() not in prompt
        return "\n\n".join(filter(None, (context if is_missing else "", prompt, listed)))
    if not listed:
        return prompt
    content = joined_parts([*as_parts(prompt[-1].get("content")), *as_parts(f"\n\n{listed}")], "")
    return [*prompt[:-1], prompt[-1] | {"content": content}]


def reference_in(task: Task) -> Reference:
    """Return what a reply is compared with.

    Raises:
        ValueError: The row's choices cannot be read, or its answer is none of them.
        EnvError: No final answer can be found in the row.
    """
    given = answer_in(task)
    if choices := choices_in(task):
        if isinstance(given, str):
            given = answer_of_solution(given) or given
        if isinstance(given, int) and given in _as_list(column_in(task, CHOICE_COLUMNS)):
            given = str(given)  # among choices that are numbers themselves, it may be no index
        return Reference(right_letters(given, choices, _counts_from_one(task)), choices)
    answer = _final_answer(given, is_solution=given is column_in(task, ("solution",)))
    if len(answer) > LONGEST_ANSWER or not tidy(answer):
        raise EnvError(
            f"`math` cannot read the task's answer {given!r:.80}. Give the final answer alone in a column `answer`, "
            "or end the solution with it in \\boxed{}."
        )
    if task.get("is_multiple_answer") is True:  # then 100,200 is two answers
        answer = re.sub(r"(?<=\d),(?=\d)", ", ", answer)
    return Reference(answer, {}, _margin_in(task))


def _final_answer(given: Any, is_solution: bool) -> str:
    """Return the answer as text, which is empty if there is none. A list holds the parts of one answer."""
    if isinstance(given, list):
        answers = [_final_answer(item, is_solution) for item in given]
        is_worked = is_solution and any(isinstance(item, str) and is_prose(item[-LONGEST_ANSWER:]) for item in given)
        return next(filter(None, reversed(answers)), "") if is_worked else ", ".join(answers)
    if isinstance(given, float):
        return format(Decimal(repr(given)), "f")
    if given is None or isinstance(given, dict):
        return ""
    if (marked := answer_of_solution(text := str(given).strip())) is not None:
        return marked
    if not is_prose(text[-LONGEST_ANSWER:]):
        return text
    if re.match(r"[A-Z][a-z]* .*\.$", text) and (value := only_value_in(text)):
        return value
    return "" if is_solution or "\n" in text else text


def _margin_in(task: Task) -> Fraction:
    """Return OlympiadBench's `error`. Where each part has its own, the smallest holds for all."""
    if "final_answer" not in task or not task.get("error"):
        return Fraction(0)
    try:
        return min(abs(Fraction(margin.strip() or 0)) for margin in str(task["error"]).split(","))
    except ValueError:
        raise ValueError(f"its `error` must be a number, and not {task['error']!r:.60}.") from None


def _counts_from_one(task: Task) -> bool:
    """Tell whether the row labels its choices 1, 2 and so on, as some rows of ARC do."""
    given = column_in(task, CHOICE_COLUMNS)
    if isinstance(given, list):
        return isinstance(given[0], dict) and str(given[0].get("label")) == "1"
    return isinstance(given, dict) and "1" in map(str, given.get("label", given))


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else []
