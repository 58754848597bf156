"""Some of reasoning-gym's scorers hand the model's answer to `eval`, or to SymPy's parser, which calls it.

Here the first kind reads only literals, and the second only formulas. No scorer gets a number too large to work out,
since that is one call into C, which nothing can stop.
"""

import ast
import math
import re
import types
from collections.abc import Callable
from typing import Any

_FUNCTIONS = {
    *(f"{inverse}{name}{hyperbolic}" for inverse in ("", "a", "arc") for hyperbolic in ("", "h") for name in
      ("sin", "cos", "tan", "cot", "sec", "csc")),
    *("sqrt", "log", "ln", "exp", "abs", "Abs", "Rational", "Integral", "erf", "erfi", "Ei", "Si", "Ci", "li"),
}  # fmt: skip
_MOST_DIGITS = 10_000
_HUGE = re.compile(r"[\d.][eE][+-]?[\d_]{5}")
_UNREADABLE = "?"


def without_running_code(data: Any) -> Callable[..., float]:
    """The data set's `score_answer`."""
    score = type(data).score_answer
    if "eval" in score.__code__.co_names:
        names = score.__globals__ | {"eval": ast.literal_eval}
        score = types.FunctionType(score.__code__, names, None, score.__defaults__, score.__closure__)
    takes_formulas = bool({"parse_expr", "sympify"} & set(score.__code__.co_names))
    takes_numbers = takes_formulas or bool({"Fraction", "Decimal"} & score.__globals__.keys())

    def score_answer(answer: str | None, entry: dict[str, Any]) -> Any:
        if answer and ((takes_formulas and not _is_formula(answer)) or (takes_numbers and _HUGE.search(answer))):
            answer = _UNREADABLE
        return score(data, answer, entry)

    return score_answer


def _is_formula(text: str) -> bool:
    try:
        _digits(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError):
        return False
    return True


def _digits(node: ast.expr) -> tuple[float, float]:
    """Bounds on the digits above and below a formula's fraction bar, with a variable taken as 2.

    Anything but a formula raises ValueError.
    """
    match node:
        case ast.Constant(int() as number):
            above, below = math.log10(number or 1), 0.0
        case ast.Constant(float() as number):
            above = below = abs(math.log10(number or 1))
        case ast.Name(name) if len(name) == 1 or name == "pi":
            above, below = math.log10(2), 0.0
        case ast.UnaryOp(ast.UAdd() | ast.USub(), operand):
            above, below = _digits(operand)
        case ast.BinOp(base, ast.Pow(), ast.Constant(int() as power)):
            above, below = (digits * power for digits in _digits(base))
        case ast.BinOp(base, ast.Pow(), exponent):
            above = below = max(_digits(base)) * 10 ** _digits(exponent)[0]
        case ast.BinOp(
            left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div() | ast.FloorDiv() | ast.Mod() as sign, right
        ):
            (a, b), (c, d) = _digits(left), _digits(right)
            if isinstance(sign, ast.Div | ast.FloorDiv):
                c, d = d, c
            above = max(a + d, c + b) + math.log10(2) if isinstance(sign, ast.Add | ast.Sub | ast.Mod) else a + c
            below = b + d
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            digits = sum(max(_digits(argument)) for argument in arguments)
            above = below = 10**digits if name == "exp" or name.endswith(("h", "i")) else digits + 1
        case _:
            raise ValueError
    if not max(above, below) <= _MOST_DIGITS:
        raise ValueError
    return above, below
