"""Reads a row's answer, writes it as a model might, and tells whether two answers really differ."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokengym.environments.core.messages import as_text

PLACEHOLDER = "{answer}"
USUAL_FORMATS = (
    "{answer}",
    "\\boxed{{answer}}",
    "#### {answer}",
    "Answer: {answer}",
    "The answer is {answer}.",
    "<answer>{answer}</answer>",
    "<think>\nLet me think.\n</think>\n<answer>{answer}</answer>",
    "<think>\nLet me think.\n</think>\n\\boxed{{answer}}",
    "```python\n{answer}\n```",
)
_DECIMAL = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_NUMBER = re.compile(rf"({_DECIMAL})(?:/({_DECIMAL}))?")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}")
_TOLERANCE = 0.05
"""Numbers with a fractional part that are closer than this share may be one value, rounded in two ways."""


class Answer(NamedTuple):
    texts: list[str]
    """The ways to give it, such as a worked solution's result and then the whole solution."""
    spellings: frozenset[str]
    """Its parts or aliases, without case, spaces or punctuation at the ends."""
    number: float | None

    @classmethod
    def of(cls, value: Any) -> "Answer":
        """Read a cell, which may hold a number, a worked solution, or a list of aliases or parts."""
        parts = [_result_of(as_text(leaf)) for leaf in _leaves(value)] or [as_text(value)]
        texts = list(dict.fromkeys([parts[0], ", ".join(parts), as_text(value)]))
        spellings = frozenset(map(_spelling, parts))
        return cls(texts, spellings, _number(*spellings) if len(spellings) == 1 else None)

    @property
    def is_short(self) -> bool:
        """Whether it is a value. Several programs or essays in one reply may well be a right reply."""
        return len(self.texts[0]) <= 100 and "\n" not in self.texts[0]

    def may_equal(self, other: "Answer") -> bool:
        """Tell whether the two look like one answer, as `0.5` and `1/2` do, or `x+1` and `1+x`."""
        if self.number is None or other.number is None:
            return any(sorted(mine) == sorted(theirs) for mine in self.spellings for theirs in other.spellings)
        if self.number.is_integer() and other.number.is_integer():
            return self.number == other.number
        return math.isclose(self.number, other.number, rel_tol=_TOLERANCE)

    def surely_differs(self, other: "Answer") -> bool:
        """Tell whether they are two different numbers or letters. Other answers can be equal and look unlike."""
        are_numbers = self.number is not None and other.number is not None
        are_letters = all(len(each) == 1 and each.isalpha() for each in self.spellings | other.spellings)
        return (are_numbers or are_letters) and not self.may_equal(other)


def formatted(reply_format: str, answer: str) -> str:
    return reply_format.replace(PLACEHOLDER, answer)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif value is not None:
        yield value


def _result_of(text: str) -> str:
    """Return what a worked solution gives in its last box or after `####`, and any other text as it is."""
    _, has_box, rest = text.rpartition("\\boxed{")
    depth = 1
    for index, character in enumerate(rest if has_box else ""):
        depth += (character == "{") - (character == "}")
        if not depth:
            return rest[:index]
    return text.rpartition("####")[2].strip() if "####" in text else text


def _spelling(text: str) -> str:
    return re.sub(r"\s+|\\?\$", "", text).casefold().rstrip(".!").strip("()\"'")


def _number(spelling: str) -> float | None:
    plain = re.sub(r"(?<=\d),(?=\d{3}\b)", "", _LATEX_FRACTION.sub(r"\1/\2", spelling))
    if len(plain) > 100 or not (found := _NUMBER.fullmatch(plain)) or float(found[2] or 1) == 0:
        return None
    value = float(found[1]) / float(found[2] or 1)
    return value if math.isfinite(value) else None
