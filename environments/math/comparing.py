"""Decides whether an answer equals the reference. Lists, names and units are read here, and formulas by math-verify."""

import re
from decimal import Decimal
from fractions import Fraction

from tokengym.environments.math.checking import are_equal_formulas
from tokengym.environments.math.notation import (
    formula_of,
    number_in,
    parts_of,
    quantity_of,
    spelling,
    split_outside_brackets,
    tidy,
    without_fonts,
)

_ROUNDED_DIGITS = 5  # a decimal with fewer significant digits, such as 0.33, is taken as exact
_FLOAT_DIGITS = 14  # the digits after these may be a float's noise
_EQUALS = re.compile(r"(?<![<>!])=|\\in(?![a-z])|\\approx")
_INEQUALITY = re.compile(r"[<>]|\\[lg]e(?![a-z])")
_NAME = re.compile(r"(?:\\?[A-Za-z]+ ?(?:_ ?(?:\w|\{[^{}]*\}))?'* ?)++(?:\([\w, ]+\))?|\([A-Za-z](?:, ?[A-Za-z])+\)")
_BRACKETED = re.compile(r"(\(|\[|\\\{|\\langle)(.*)(\)|\]|\\\}|\\rangle)")
_COLUMN = re.compile(r"\\begin\{[pb]matrix\}([^&]*)\\end\{[pb]matrix\}")
_WORDS = re.compile(r"(?=.*[A-Za-z]{3}|[Nn][Oo]$)(?=.*[aeiouAEIOU])[A-Za-z' ]+")


def count_parts(reference: str) -> int:
    return len(parts_of(tidy(reference)))


def is_equal(reference: str, answer: str, margin: Fraction = Fraction(0)) -> bool:
    """Tell whether `answer` has the reference's value, or one within `margin` of it.

    Raises:
        TooHard: A formula could not be worked out within the limits on time and memory.
    """
    reference, answer = tidy(reference), tidy(answer)
    if spelling(reference) == spelling(answer):
        return True
    expected, given = parts_of(reference), parts_of(answer)
    if len(expected) > len(given):  # then the commas of 100,200 separate two values
        given = parts_of(answer, has_thousands=False)
    if not given:
        return False
    if len(expected) == 1 and len(given) > 1 and all(_same_part(expected[0], part, margin) for part in given):
        return True  # it is one answer in several forms
    if len(expected) == len(given) == 1:
        if _same_part(expected[0], given[0], margin):
            return True
    elif _same_parts(expected, given, margin):
        return True
    is_union = r"\cup" in reference + answer  # whose intervals may be cut up in another way
    return is_union and are_equal_formulas(formula_of(reference), formula_of(answer))


def _same_parts(expected: list[str], given: list[str], margin: Fraction) -> bool:
    """Compare two lists. Their order matters only if one is a tuple, or only one names its values as x=1, y=2 does."""
    (expected_brackets, expected), (given_brackets, given) = _unpacked(expected), _unpacked(given)
    if expected_brackets and given_brackets and expected_brackets != given_brackets:
        return False
    brackets = expected_brackets or given_brackets
    if len(expected) != len(given) or (expected_brackets != given_brackets and brackets not in ("()", "{}")):
        return False
    if brackets not in ("", "{}") or _names_each(expected) != _names_each(given):
        return all(_same_part(*pair, margin) for pair in zip(expected, given, strict=True))
    unmatched = list(given)
    for part in expected:
        alike_first = sorted(unmatched, key=lambda other: spelling(other) != spelling(part))
        if (match := next((other for other in alike_first if _same_part(part, other, margin)), None)) is None:
            return False
        unmatched.remove(match)
    return True


def _unpacked(parts: list[str]) -> tuple[str, list[str]]:
    """Return the brackets and the items of a single tuple, vector, interval or set. Other lists have no brackets."""
    if len(parts) == 1 and (found := _items_of(_sides(parts[0])[-1])):
        return found
    return "", parts


def _items_of(text: str) -> tuple[str, list[str]] | None:
    if column := _COLUMN.fullmatch(text):
        return "()", [item.strip() for item in column[1].split(r"\\") if item.strip()]
    if (
        not (found := _BRACKETED.fullmatch(text))
        or len(split_outside_brackets(text, re.compile(r"[-+*/=<>]|\\c|\\s|\\t"))) > 1
    ):
        return None
    brackets = "()" if found[1] == r"\langle" else found[1][-1] + found[3][-1]
    if brackets == "{}" and not re.search(r"\||\\mid|:", found[2]):
        return brackets, parts_of(found[2], has_thousands=False)
    items = split_outside_brackets(found[2], re.compile(","))
    return (brackets, items) if len(items) > 1 else None


def _sides(part: str) -> list[str]:
    return split_outside_brackets(part, _EQUALS) or [part]


def _name_of(part: str) -> str | None:
    """Return what an answer such as `f(x) = 2x` calls its value."""
    first, *others = _sides(part)
    return spelling(first) if others and _NAME.fullmatch(without_fonts(first)) else None


def _names_each(parts: list[str]) -> bool:
    return len({_name_of(part) for part in parts} - {None}) > 1


def _same_part(expected: str, given: str, margin: Fraction) -> bool:
    if spelling(expected) == spelling(given):
        return True
    expected_values, given_values = _values_of(expected), _values_of(given)
    names = {_name_of(expected), _name_of(given)} - {None}
    if not expected_values or not given_values or len(names) > 1:
        return "=" in expected and "=" in given and are_equal_formulas(formula_of(expected), formula_of(given))
    return any(_same_value(value, other, margin) for value in expected_values for other in given_values)


def _values_of(part: str) -> list[str]:
    """Return the value that a part states, as the 5 of `x = 2 + 3 = 5`. An equation such as `x + y = 5` states none."""
    first, *others = sides = _sides(part)
    has_variables = re.search(r"[A-Za-z]", re.sub(r"\\[A-Za-z]+", "", first))
    if others and has_variables and not _name_of(part):
        return []
    if r"\approx" in part and len(sides) > 1 + bool(_name_of(part)):
        return [sides[-2]]
    return [sides[-1]]


def _same_value(expected: str, given: str, margin: Fraction) -> bool:
    if spelling(expected) == spelling(given):
        return True
    lists = [items for text in (expected, given) if (items := _items_of(text))]
    if len(lists) == 1 and _INEQUALITY.search(expected + given):  # an interval may equal an inequality
        return are_equal_formulas(formula_of(expected), formula_of(given))
    if lists:
        return _same_parts([expected], [given], margin)
    if any(_WORDS.fullmatch(without_fonts(text)) for text in (expected, given)):
        return spelling(expected).casefold() == spelling(given).casefold()
    wanted, got = quantity_of(expected), quantity_of(given)
    if wanted.base or got.base:  # a question that asks for a base may be answered with the bare digits
        return wanted.value == got.value and got.base in (None, wanted.base or 10)
    if wanted.unit and got.unit and wanted.unit != got.unit:
        return False
    if _same_amount(wanted.value, got.value, margin):
        return True
    if wanted.unit == "%" and not got.unit:
        return _same_amount(_hundredth(wanted.value), got.value, margin / 100)
    return got.unit == "%" and not wanted.unit and _same_amount(wanted.value, _hundredth(got.value), margin)


def _hundredth(value: str) -> str:
    return rf"\frac{{{value}}}{{100}}" if number_in(value) is None or re.search("[^-.0-9]", value) else f"{value}e-2"


def _same_amount(expected: str, given: str, margin: Fraction) -> bool:
    """Compare exactly, except with a decimal that was rounded. A decimal reference may not be rounded further."""
    if all(re.fullmatch(r"\d\d?:[0-5]\d", text) for text in (expected, given)):  # times of day, and not ratios
        return expected.zfill(5) == given.zfill(5)
    wanted, got = number_in(expected), number_in(given)
    margin = max(margin, _rounding_of(got if wanted is None else wanted))
    if wanted is not None and got is not None:
        return abs(Fraction(wanted) - Fraction(got)) <= margin
    expected, given = (
        text if number is None else _as_fraction(number) for text, number in ((expected, wanted), (given, got))
    )
    return spelling(expected) == spelling(given) or are_equal_formulas(formula_of(expected), formula_of(given), margin)


def _as_fraction(number: Decimal) -> str:
    exponent = int(number.as_tuple().exponent)
    digits = "".join(map(str, number.as_tuple().digits))
    return rf"{'-' * number.is_signed()}{digits}\cdot 10^{{{exponent}}}"


def _rounding_of(number: Decimal | None) -> Fraction:
    """Return how far a value may be from `number` and still be rounded to it. A whole number is exact."""
    if number is None or number == number.to_integral_value():
        return Fraction(0)
    digits = len("".join(map(str, number.as_tuple().digits)))
    if digits < _ROUNDED_DIGITS:
        return Fraction(0)
    return Fraction(10) ** (number.adjusted() + 1 - min(digits, _FLOAT_DIGITS)) / 2
