"""Reads the grade that a judge's reply ends in, in the forms that models usually write it."""

import contextlib
import re
from collections.abc import Iterator

import msgspec

_LABEL = r"(?:(?:my|the|overall|final|total)[ _]){0,3}(?:score|grade|rating|verdict)|overall"
_GRADE = r"(?P<grade>\d{1,9}(?:\.\d{1,9})?)(?: ?(?:/|out of) ?(?P<scale>\d{1,9}))?"
_LEAD_IN = rf"(?:{_LABEL})(?: ?[:=]| is:?|(?=\n))\s*|I(?: would|'d)? (?:give|rate) (?:it|this)(?: an?)?(?: score of)? "
_LAST_VERDICT = re.compile(
    rf"(?:\A|\n|[.!?] )(?:- )?(?:(?:so|therefore|thus|overall), )?"
    rf"(?P<lead_in>{_LEAD_IN})?{_GRADE}(?: \([a-z ]+\))?[.!]?\Z",
    re.IGNORECASE,
)
_ANY_VERDICT = re.compile(
    r"(?:score|grade|rating|verdict|overall|give|rate)\D{0,20}(\d+(?:\.\d+)?)|([\d.]+) ?(?:/|out of)", re.I
)
_MARKUP = re.compile(r"^ *```\w* *$|</\w+>|\\(?:boxed|text\w*)|[*`#$\[\]{}]|(?<!\w)_+|_+(?!\w)", re.MULTILINE)
_END = 400  # characters that are searched for a verdict that is not JSON


def last_grade(reply: str, scale: int) -> float | None:
    """Return the grade from 0 to `scale` that ends the reply, or None.

    Only the end counts, and never text in quotation marks, since a judge may quote a grade that the model gave itself.
    """
    text = _grade_in_json(reply) or reply[-_END:]
    text = re.sub(r"<(score|grade|rating|verdict)>", r"\n\1: ", text)
    lines = (" ".join(line.split()) for line in _MARKUP.sub("", text).splitlines())
    text = "\n".join(filter(None, lines))
    if not (found := _LAST_VERDICT.search(text)):
        return None
    stands_alone = found[0] == text or (found["scale"] and not re.search(r"[:=]\Z", text[: found.start()]))
    is_on_scale = float(found["grade"]) <= scale and int(found["scale"] or scale) == scale
    return float(found["grade"]) if is_on_scale and (found["lead_in"] or stands_alone) else None


def grades_mentioned(text: str) -> Iterator[float]:
    """Yield each number in a text that could pass for a grade if a judge quoted it."""
    for found in _ANY_VERDICT.finditer(re.sub(r"[\d.]{20,}", " ", text)):
        with contextlib.suppress(ValueError):
            yield float(found[1] or found[2])


def is_verdict_alone(reply: str) -> bool:
    """Tell whether a reply is one line or one JSON object, so that it has no room for a quotation."""
    text = re.sub(r"\A```\w*\n|\n```\Z", "", reply.strip()).strip()
    return "\n" not in text or _as_object(text) is not None


def _grade_in_json(reply: str) -> str | None:
    """If the reply ends in a JSON object that holds a grade, return that grade as a line of text."""
    text = reply.strip().removesuffix("```").rstrip()
    starts = [found.end() - 1 for found in re.finditer(r"^(?:```(?:json)?)? *\{", text, re.MULTILINE)]
    for start in starts[-20:] if text.endswith("}") else ():
        if (verdict := _as_object(text[start:])) is not None:
            grades = {str(value) for key, value in verdict.items() if re.fullmatch(_LABEL, key, re.IGNORECASE)}
            numbers = [grade for grade in grades if re.fullmatch(_GRADE, grade)]
            return f"Score: {numbers[0]}" if len(numbers) == 1 else "No grade."
    return None


def _as_object(text: str) -> dict[str, object] | None:
    try:
        return msgspec.json.decode(text, type=dict[str, object])
    except (msgspec.DecodeError, RecursionError):
        return None
