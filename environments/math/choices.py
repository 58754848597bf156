"""Multiple choice: reads a row's choices and its right letter, and the letter that an answer picks."""

import contextlib
import re
from string import ascii_uppercase
from typing import Any

import msgspec

from tokengym.environments.core.messages import Task
from tokengym.environments.math.notation import spelling, tidy, without_fonts
from tokengym.environments.tasks.layouts import CHOICE_COLUMNS, column_in

Choices = dict[str, str]
"""The text of each choice, by its letter."""

_LETTERS = re.compile(r"\(?[A-Z]\)?(?:(?:,? and |, ?| )?\(?[A-Z]\)?)*")
_LABELLED = re.compile(
    r"(?:(?:[Oo]ption|[Cc]hoice) )?"
    r"(?:\( ?([A-Z]) ?\)[.:]?(?=$| (?![*/^+]|\\cdot|\\times))"  # (C) 12
    r"|([A-Z])(?: ?[.:)]|$| - (?=[A-Za-z]{3})| (?=\([^()]*\)$)))"  # C. 12, C - neon, or C (neon)
    r"(.*)"
)
_ANOTHER_LABEL = re.compile(
    r"^(?:or|and)\b|\([A-Z]\)|(?:^| )[A-Z](?: ?[):]|\. )|(?:^|\b(?:or|and) |[,/] ?)[A-Z](?:$|[.,])"
)


def choices_in(task: Task) -> Choices:
    """Return the row's choices, of which an open question has none. Raise ValueError if they cannot be read."""
    given = column_in(task, CHOICE_COLUMNS)
    if given is None:
        columns = {letter: column_in(task, (f"option_{letter}", f"choice_{letter}")) for letter in ascii_uppercase[:10]}
        if columns["A"] is None and {"A", "B", "C"} <= task.keys():
            columns = {letter: task.get(letter) for letter in columns}
        given = {letter: text for letter, text in columns.items() if text is not None}
        return _lettered(list(given.values()), list(given)) if len(given) > 1 else {}
    if isinstance(given, str):
        with contextlib.suppress(msgspec.DecodeError):  # a table's cell may hold JSON
            given = msgspec.json.decode(given)
    if isinstance(given, str):
        given = _split_at_labels(given)
    if isinstance(given, list) and all(isinstance(item, dict) for item in given):
        if all({"label", "text"} <= item.keys() for item in given):
            given = {item["label"]: item["text"] for item in given}
        else:
            given = {label: text for item in given for label, text in item.items() if text is not None}
    if isinstance(given, dict) and {"label", "text"} <= given.keys():
        return _lettered(given["text"], given["label"])
    if isinstance(given, dict):
        filled = {label: text for label, text in sorted(given.items()) if text is not None}
        return _lettered(list(filled.values()), list(filled))
    return _lettered(given, None)


def _split_at_labels(text: str) -> list[str]:
    """Split a text such as "A) 91 B) 97". The letters must come in order, so that a choice may hold one."""
    starts: list[int] = []
    for letter in ascii_uppercase:
        label = re.compile(rf"(?<![^\s,;])\(?{letter} ?[).:]", re.IGNORECASE if text.lstrip("( ")[:1] == "a" else 0)
        if not (found := label.search(text, starts[-1] + 1 if starts else 0)):
            break
        starts.append(found.start())
    return [text[start:end].strip(" ,;\n") for start, end in zip(starts, [*starts[1:], None], strict=False)]


def _lettered(texts: Any, labels: Any) -> Choices:
    """Give each choice its letter, and remove that letter from the start of its text."""
    is_readable = isinstance(texts, list) and 2 <= len(texts) <= len(ascii_uppercase)
    if not is_readable or not all(isinstance(text, str | int | float) for text in texts):
        raise ValueError('its choices must be a list of 2 to 26 texts, an object by letter, or "A) ... B) ...".')
    letters = list(ascii_uppercase[: len(texts)])
    if labels is not None and [str(label).upper() for label in labels] not in (
        letters,
        [str(n + 1) for n in range(len(texts))],
    ):
        raise ValueError(f"its choices must be labelled {', '.join(letters)}, and not {labels!r:.60}.")
    choices = {letter: str(text).strip() for letter, text in zip(letters, texts, strict=True)}
    labelled = {letter: re.match(rf"\(?{letter} ?[).:]\s*(.*)", text, re.I | re.S) for letter, text in choices.items()}
    if all(labelled.values()):
        return {letter: found[1] for letter, found in labelled.items() if found}
    return choices


def right_letters(answer: Any, choices: Choices, counts_from_one: bool = False) -> str:
    """Return the right choice's letter, or the letters of several. Raise ValueError if that is not certain.

    The row may give a letter, the choice's text, or its index from 0.
    """
    if isinstance(answer, list):
        return "".join(sorted({right_letters(item, choices, counts_from_one) for item in answer}))
    text, letters = str(answer).strip(), list(choices)
    if (picked := letters_in(text, choices)) and set(picked) <= choices.keys():
        return picked
    by_text = [letter for letter, choice in choices.items() if tidy(choice) == tidy(text)]
    index = int(text) - counts_from_one if re.fullmatch(r"[0-9]{1,2}", text) else -1
    if 0 <= index < len(letters):
        if by_text and letters[index] not in by_text and isinstance(answer, str) and not counts_from_one:
            raise ValueError(
                f"its answer {text!r} may be the text of choice {by_text[0]} or the index of choice {letters[index]}. "
                "Give the letter."
            )
        return letters[index]
    if by_text:
        return by_text[0]
    raise ValueError(f"its answer {text!r:.60} is not the letter, the text or the index from 0 of any of its choices.")


def letters_in(answer: str, choices: Choices) -> str | None:
    """Return the letters that an answer picks, in order, or None if it is not written as a choice."""
    text = without_fonts(tidy(answer))
    if re.fullmatch(r"\(?[a-z]\)?", text):
        text = text.upper()
    if _LETTERS.fullmatch(text) and set(letters := re.findall("[A-Z]", text)) <= choices.keys():
        return "".join(sorted(set(letters)))
    if found := _LABELLED.fullmatch(text):  # a choice's own text may hold letters, as "(D) A and B" does
        label = found[1] or found[2]
        if label in choices and spelling(tidy(found[3])) == spelling(tidy(choices[label])):
            return label
    letter, _ = split_label(text)
    return letter if letter and (not choices or letter in choices) else None


def split_label(answer: str) -> tuple[str | None, str]:
    """Split an answer such as "(C) 12" into its letter and the rest. One that names several has no letter."""
    text = without_fonts(tidy(answer))
    if not (found := _LABELLED.fullmatch(text)) or _ANOTHER_LABEL.search(rest := found[3].strip()):
        return None, answer
    return found[1] or found[2], rest


def are_shown(choices: Choices, prompt: str) -> bool:
    """Tell whether a prompt already lists the choices, each after its letter."""
    squeezed = "".join(prompt.split())
    return all(
        re.search(rf"{letter}\W{{1,4}}{re.escape(''.join(text.split()))}", squeezed) for letter, text in choices.items()
    )
