"""Compares formulas with math-verify, in a process that the system ends if one takes too long or too much memory.

A timeout inside Python cannot stop `9^{9^{9^9}}`, which is one call into C. This file is run by its path, and imports
nothing of tokengym's. It prints one verdict for each request.
"""

import faulthandler
import json
import logging
import re
import signal
import sys
from typing import Any

_MEMORY = 2 * 2**30
_WAITING_FACTOR = 20  # the limit is on CPU time, so that a busy machine does not turn right answers wrong
_DIGITS = 100


def main() -> None:
    import sympy  # type: ignore[import-untyped]

    logging.disable()
    replies, sys.stdout = sys.stdout, sys.stderr
    _are_equal(r"\frac{x^2-1}{x+1}", "x-1", 0)  # so that no answer pays for loading the libraries
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        reference, answer, numerator, denominator, seconds = json.loads(line)
        _limit(seconds)
        try:
            is_equal = _are_equal(reference, answer, sympy.Rational(int(numerator, 16), int(denominator, 16)))
        except Exception:  # the parser raises a bare Exception for text that is no formula
            is_equal = False
        _limit(0)
        print("equal" if is_equal else "different", file=replies, flush=True)


def _are_equal(reference: str, answer: str, margin: Any) -> bool:
    import sympy
    from math_verify import verify

    # Over the real numbers, math-verify takes any two equations that have no solution for the same.
    are_equations = "=" in reference and "=" in answer
    is_complex = are_equations or bool(re.search(r"(?<![\\a-zA-Z])i(?![a-zA-Z])", f"{reference} {answer}"))
    expected, given = _parsed(reference, is_complex), _parsed(answer, is_complex)
    if _is_expression(expected) and _is_expression(given):
        expected, given = (each.subs(sympy.Symbol("i"), sympy.I).doit() for each in (expected, given))
        distance = _distance(expected, given)
        if distance is not None:
            return bool(distance <= margin) and not (expected.free_symbols or given.free_symbols)
        if (expected - given).expand() == 0:
            return True
    if all(isinstance(each, sympy.Eq) and all(map(_is_expression, each.args)) for each in (expected, given)):
        # math-verify solves equations, and misses some that are only a multiple of each other.
        factor = sympy.cancel((expected.lhs - expected.rhs).doit() / (given.lhs - given.rhs).doit())
        if factor.is_number and factor.is_finite and factor != 0 and expected.free_symbols:
            return True
    return bool(verify(expected, given, numeric_precision=_DIGITS, allow_set_relation_comp=True, timeout_seconds=None))


def _is_expression(parsed: Any) -> bool:
    """Tell whether a formula stands for a number, and is not a matrix, a set or a relation."""
    import sympy

    return isinstance(parsed, sympy.Expr) and not parsed.is_Matrix


def _parsed(formula: str, is_complex: bool) -> Any:
    """Parse the whole formula with math-verify's parser. Its own `parse` would drop a last `t` or `h` as a unit."""
    from latex2sympy2_extended import latex2sympy2 as parser  # type: ignore[import-untyped]

    return parser.latex2sympy(
        formula,
        is_real=None if is_complex else True,
        normalization_config=parser.NormalizationConfig(malformed_operators=True, boxed="none"),
        conversion_config=parser.ConversionConfig(lowercase_symbols=False),
    )


def _distance(expected: Any, given: Any) -> Any:
    """Return how far apart two expressions are at one point, if they surely differ there, and else None.

    math-verify takes any difference that is small enough for none. This is also much faster than its simplifying.
    """
    import sympy

    variables = sorted(expected.free_symbols | given.free_symbols, key=str)
    point = {variable: sympy.Rational(17 + 6 * index, 13) for index, variable in enumerate(variables)}
    try:
        distance = abs((expected - given).subs(point).evalf(15, maxn=_DIGITS, strict=True))
    except (ArithmeticError, TypeError, ValueError):  # evalf raises if it cannot tell the difference from zero
        return None
    return distance if distance.is_Float and distance > 0 else None


def _limit(seconds: float) -> None:
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)  # with no handler, its signal ends the process
    faulthandler.cancel_dump_traceback_later()
    if seconds:
        faulthandler.dump_traceback_later(seconds * _WAITING_FACTOR, exit=True)


if __name__ == "__main__":
    main()
