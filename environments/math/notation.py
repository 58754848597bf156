"""Reads how an answer is written: its parts, its units and its numbers. Nothing here evaluates a formula."""

import re
from decimal import Decimal
from typing import NamedTuple

_TEXT_COMMAND = r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|math(?:rm|bf|it|sf)|mbox|boldsymbol|boxed|fbox)(?![a-zA-Z])\s*"
_FUNCTIONS = "sqrt|arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|sec|csc|log|ln|exp"
_SYMBOLS = str.maketrans({
    "\u2212": "-", "\u2013": "-", "\u00d7": r"\times ", "\u00b7": r"\cdot ", "\u00f7": "/", "\u00b1": r"\pm ",
    "\u03c0": r"\pi ", "\u221e": r"\infty ", "\u221a": r"\sqrt ", "\u00b0": r"^\circ ", "\u222a": r"\cup ",
    "\u2264": r"\le ", "\u2265": r"\ge ", "\u2260": r"\ne ", "\u2248": r"\approx ", "\uff0c": ", ",
    "\u00b2": "^2", "\u00b3": "^3", "\u20ac": "", "\u00a3": "", "\u00a5": "", "\u20b9": "",
})  # fmt: skip
# Each pattern is replaced in turn, so a later one may rely on the earlier ones.
_SPELLINGS = [
    (r"(?<=\d)(?:,\\!\s*|\{,\}|\\,)(?=\d{3}(?!\d))", ""),  # these only ever separate thousands
    (r"\$\s*,\s*\$", ", "),
    (r"\\?\$|(?<!\\)\\[][()!]|\\(?:left|right|[bB]igg?[lr]?|displaystyle|rm|bf)(?![a-zA-Z])\.?", ""),
    (r"(?<!\\)\\(?:[,;:\s]|q?quad)|~|\s", " "),
    (r"^[ *`]+|[ *`.]+$", ""),
    (r"(?<=[\w)])\*\*(?=[-\w(])", "^"),
    (r"\*\*", ""),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\[dt]binom", r"\\binom"),
    (r"\\([lg])eq(?:slant)?(?![a-z])", r"\\\1e"),
    (r"\\(?:math(?:rm|it)|text)\{([ie])\}", r" \1"),
    (r"\\operatorname\{(\w+)\}", r"\\\1 "),
    (r"\^ *(?:\{ *\\circ *\}|\\circ)|\\degree", "\u00b0"),
    (r"\\%", "%"),
    (r"(?<=\d)\^\{?\\(?:text|mathrm)\{(?:st|nd|rd|th)\}\}?$", ""),
    (r"(?<=\d)\.(?![\d.]|\\overline)", ""),
    (r"^(-?\d+) +(\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (rf"(?:\b(?:np|math)\.|(?<![\\a-zA-Z]))((?:{_FUNCTIONS})(?=\()|pi\b)", r"\\\1"),
    (r"\\sqrt +(\d+)", r"\\sqrt{\1}"),
    (r" +", " "),
]
_SEPARATOR = re.compile(
    rf"(?:, ?)?(?:{_TEXT_COMMAND}\{{[ ,]*(?:and|or) ?\}}|(?<![\\\w])(?:and|or)\b)|[,;]|\\cup(?![a-z])"
)
_THOUSANDS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)|^[1-9]\d{0,2}(?: \d{3})+$")
_NUMBER = re.compile(
    r"([-+]?)(\d+\.?\d*|\.\d+)(?:[eE]([-+]?\d{1,4})|(?:\\times|\\cdot|\*|x)10\^(?:[{(]([-+]?\d{1,4})[})]|(-?\d{1,4})))?"
)

# Units by the names that they go by. Two answers with different units of this table differ.
_UNITS = {
    name: names.split()[0]
    for names in (
        *("mm millimeter millimetre", "cm centimeter centimetre", "m meter metre", "km kilometer kilometre"),
        *("nm nanometer", "in inch inche", "ft foot feet", "yd yard", "mi mile", "ml milliliter", "l liter litre"),
        *("mg milligram", "g gram", "kg kilogram", "lb pound", "oz ounce", "dollar", "cent", "% percent"),
        *("ms", "s sec second", "min minute", "h hr hour", "day", "week", "month", "yr year"),
        *("\u00b0 deg degree", "rad radian", "mph", "ev", "kev", "mev", "j joule", "kj", "hz", "khz", "mhz"),
    )
    for name in names.split()
}
_MULTIPLES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_NO_UNIT = re.compile(
    r"\b(?:or|and|not|no|least|most|than|plus|minus|times|over|pi|factorial|dozen|if|maybe|wrong|but)\b"
    r"|^\W*(?:squared|cubed)|(?<![\^\d{-])-?\d",
    re.IGNORECASE,
)
# A unit is in an upright font. A bold letter is a vector.
_TEXT_UNIT = re.compile(
    r"(?:(?:\\mu ?)?\\(?:text|textrm|mathrm|mbox) ?\{(?:[^{}]|\{-?\d\})*\}"
    r"(?:\\Omega)?(?:\^\{?-?\d\}?)?(?:[ /]|\\cdot)*)+$"
)
_PLAIN_UNIT = re.compile(r"(?<=[\d}]) ?\(?([A-Za-z]{2,})(?:[ /][A-Za-z]+)*(?:\^\{?\d\}?)?\)?$")
_SIGN_UNIT = re.compile(rf"(%|\u00b0)(?: ?(?:{_TEXT_COMMAND})?\{{? ?[CF]\}}?)?$")
_WHOLE_FACTOR = re.compile(
    r"(?:(?<![\d_^])(?<![_^] )\d+(?! ?\d)|\)|\\(?:frac|binom)\{[^{}]*\}\{[^{}]*\}|\\sqrt\{\d+\}|\\r(?:floor|ceil))"
    rf"(?= ?(?:[(|\d]|\\(?:frac|binom|lfloor|lceil|gcd|lcm|max|min|{_FUNCTIONS})))"
)
_BASE = re.compile(r"\(?(-?[\dA-F][\dA-F.]*)\)?_\{?\(?(\d+)\)?\}?")


class Quantity(NamedTuple):
    value: str
    unit: str = ""
    """The unit's short name if it is a well-known one, and else empty."""
    base: int | None = None


def tidy(answer: str) -> str:
    """Remove what only changes an answer's looks, and spell each symbol in one way."""
    text = answer.translate(_SYMBOLS)
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    text = text.strip()
    while (wrapper := re.match(rf"(?:{_TEXT_COMMAND})\{{", text)) and closing_brace(text, wrapper.end() - 1) == len(
        text
    ) - 1:
        text = text[wrapper.end() : -1].strip(" .")
    return text


def without_fonts(text: str) -> str:
    """Replace each command such as `\\text{...}` by what it holds."""
    while (wrapper := re.search(rf"{_TEXT_COMMAND}\{{", text)) and (end := closing_brace(text, wrapper.end() - 1)):
        text = f"{text[: wrapper.start()]} {text[wrapper.end() : end]} {text[end + 1 :]}"
    return " ".join(text.split())


def spelling(text: str) -> str:
    """Return a tidy answer without fonts and spaces, so that two that are written alike are equal as strings."""
    text = re.sub(r"([_^])\{(\w)\}", r"\1\2", without_fonts(text))
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def closing_brace(text: str, opening: int) -> int | None:
    """Return the index of the brace that closes the one at `opening`, or None."""
    depth = 0
    for token in re.compile(r"\\.|[{}]", re.DOTALL).finditer(text, opening):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return token.start()
    return None


def prose_words(text: str) -> list[str]:
    """Return the words of two letters or more, without LaTeX's commands."""
    return re.findall(r"[A-Za-z]{2,}", re.sub(r"\\(?:begin|end)\{\w+\*?\}|\\[A-Za-z]+", " ", text))


def is_prose(text: str) -> bool:
    """Tell whether a text is a sentence, and not a formula or a name of a word or two."""
    outside_formulas = re.sub(rf"\$[^$]*\$|{_TEXT_COMMAND}\{{[^{{}}]*\}}|\b(?:{_FUNCTIONS}|and|or)\b", " ", text)
    words = [word for word in prose_words(outside_formulas) if re.search(r"[aeiouy]", word, re.IGNORECASE)]
    return len(words) > 2 or (
        len(words) > 0 and bool(re.match(r"\W*[A-Za-z]+ [A-Za-z]{2,} .*\d|\W*[A-Z][a-z]+,? .*\d", text))
    )


def split_outside_brackets(text: str, separator: re.Pattern[str]) -> list[str]:
    """Split at each separator that no bracket encloses. Brackets need not be of a kind, as in the interval (0, 1]."""
    pieces, start, depth, position = [], 0, 0, 0
    while position < len(text):
        if depth == 0 and (found := separator.match(text, position)):
            pieces.append(text[start:position])
            start = position = found.end()
            continue
        depth += text[position] in "([{" or text.startswith((r"\begin", r"\langle"), position)
        depth -= text[position] in ")]}" or text.startswith((r"\end", r"\rangle"), position)
        position += 1
    return [piece.strip() for piece in (*pieces, text[start:]) if piece.strip()]


def parts_of(text: str, *, has_thousands: bool = True) -> list[str]:
    """Split a tidy answer into the values that it lists. A plus-minus sign makes two values."""
    if has_thousands:
        text = _THOUSANDS.sub(lambda number: _joined_outside_brackets(text, number), text)
    parts = []
    for part in split_outside_brackets(text, _SEPARATOR):
        if re.fullmatch(r"-?[\d.]+(?: [\d.]+)+", part):
            parts += part.split()
        elif re.search(r"\\pm(?![a-z])", part) and not part.startswith(r"\{"):
            for plus, minus in ("+-", "-+"):
                parts.append(re.sub(r"\\pm(?![a-z])", plus, part).replace(r"\mp", minus))
        else:
            parts.append(part)
    return parts


def _joined_outside_brackets(text: str, number: re.Match[str]) -> str:
    """Inside brackets, as in (1,234), a comma separates values."""
    before = text[: number.start()]
    is_inside = len(re.findall(r"[(\[]|\\\{", before)) > len(re.findall(r"[)\]]|\\\}", before))
    return number[0] if is_inside else re.sub(r"[, ]", "", number[0])


def quantity_of(text: str) -> Quantity:
    """Split a value from its unit or its base. A bare letter, as in `2t`, is a variable and never a unit."""
    based = _BASE.fullmatch(spelling(text))
    if based and not (len(based[1]) == 1 and based[1].isalpha()):  # E_1 is a variable
        return Quantity(based[1], base=int(based[2][:9]))
    unit = _SIGN_UNIT.search(text) or _TEXT_UNIT.search(text) or _plain_unit(text)
    if not unit or not (value := text[: unit.start()].strip()) or value[-1] in "_^+-=/":
        return Quantity(text)
    name = without_fonts(unit[0]).strip("(). ").lower()
    if _NO_UNIT.search(name):
        return Quantity(text)
    if power := _MULTIPLES.get(name.split(" ")[0]):
        value = rf"{value}\times10^{{{power}}}"
    return Quantity(value, unit[1] if unit.re is _SIGN_UNIT else _short_name(name))


def _short_name(unit: str) -> str:
    """Return one spelling for a well-known unit, such as cm^2 for square centimeters, and else nothing."""
    power = ""
    for exponent, spellings in (("^2", r"\^\{?2\}?|\bsq(?:uared?)?\b"), ("^3", r"\^\{?3\}?|\bcub(?:ic|ed)\b")):
        unit, count = re.subn(spellings, "", unit)
        power += exponent * count
    known = _UNITS.get(unit.strip()) or _UNITS.get(unit.strip().removesuffix("s"))
    return known + power if known else ""


def _plain_unit(text: str) -> re.Match[str] | None:
    """Letters with no font are a unit if they are a known one or a word, and else a product such as `2 xy`."""
    if not (unit := _PLAIN_UNIT.search(text)):
        return None
    is_apart, word = unit[0].startswith(" "), unit[1].lower()
    is_known = word.removesuffix("s") in _UNITS and word not in ("mg", "ml")
    is_word = len(word) > 3 and re.search(r"[aeiou]", word[1:]) and word != "".join(sorted(word))
    return (
        unit
        if (is_known or (is_apart and is_word)) and not re.search(r"(?<![\\a-zA-Z])[a-zA-Z]", text[: unit.start()])
        else None
    )


def number_in(text: str) -> Decimal | None:
    """Return the value of a decimal number, which may be in scientific notation. Anything else gives None."""
    if not (number := _NUMBER.fullmatch(spelling(text))):
        return None
    sign, digits, *exponents = number.groups()
    return Decimal(f"{sign}{digits}e{next(filter(None, exponents), 0)}")


def formula_of(text: str) -> str:
    """Write a tidy value so that math-verify's parser reads it exactly, and as a person would."""
    text = without_fonts(text).replace("\u00b0", r"^\circ ").replace("%", r"\%")
    # The parser would drop a number's base, so such a number becomes a symbol.
    text = re.sub(r"(?<![\w^])(\d+)_(?:\{(\d+)\}|(\d))", r"\\tilde{\1b\2\3}", text)
    # A mixed number becomes a sum.
    text = re.sub(
        r"(?<![\w.^}])(?<!\\frac )(?<![_^] )(\d+) ?\\frac ?(?:\{(\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))",
        r"(\1+\\frac{\2\3}{\4\5})",
        text,
    )
    text = re.sub(r"(?<=\d)[eE]([-+]?\d+)(?<![eE][-+]\d)|(?<=\d)[eE]([-+]\d)(?=$|[,)])", r"\\cdot 10^{\1\2}", text)
    text = re.sub(r"(\d*)\.(\d*)\\overline\{(\d+)\}", _repeating_fraction, text)
    # Floats would be rounded to six places, which makes all small values equal.
    text = re.sub(r"(\d*)\.(\d+)", lambda number: rf"(\frac{{{number[1]}{number[2]}}}{{{10 ** len(number[2])}}})", text)
    # The parser takes any whole number before a rational one for a mixed number, so that (2)(3) is 5. A power is safe.
    text = _WHOLE_FACTOR.sub(r"\g<0>^{1}", text)
    # The parser takes E for Euler's number and I for the imaginary unit.
    return re.sub(
        r"\\[a-zA-Z]+(?:(?<=mathbb)\{.\})?|([EI])",
        lambda found: rf"\tilde{{{found[1]}}}" if found[1] else found[0],
        text,
    )


def _repeating_fraction(number: re.Match[str]) -> str:
    whole, fixed, repeating = number.groups()
    numerator = int(whole + fixed + repeating) - int(whole + fixed or 0)
    return rf"(\frac{{{numerator}}}{{{'9' * len(repeating)}{'0' * len(fixed)}}})"
