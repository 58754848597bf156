"""What is particular to the rows of EvalPlus's HumanEval+ and MBPP+."""

import re
from typing import Any

_COMPARISON = """
import copy as _copy

def _agrees(got, wanted, atol):
    if got == wanted:
        return True
    if isinstance(wanted, (list, tuple)):
        is_alike = type(got) is type(wanted) and len(got) == len(wanted)
        return is_alike and all(_agrees(a, b, atol) for a, b in zip(got, wanted))
    return type(wanted) is float and type(got) in (int, float) and abs(got - wanted) <= atol + 1e-7 * abs(wanted)

_reference = {{}}
exec({reference!r}, _reference)
for _number, _arguments in enumerate(eval({inputs!r}), 1):
    _got = _candidate(*_copy.deepcopy(_arguments))
    assert {is_right}, f"wrong answer to input {{_number}}"
"""
_DEFAULT_TOLERANCE = 1e-6


def comparison_with(reference: str, name: str, inputs: list[list[Any]], atol: float | None) -> str:
    """Return a test that the solution's function `name` gives what the reference's gives, for all `inputs`."""
    atol = atol or _DEFAULT_TOLERANCE
    is_right = f"_agrees(_got, _reference[{name!r}](*_arguments), {atol!r})"
    if name == "find_zero" and "def poly(" in reference:  # EvalPlus accepts any root, and not only the reference's
        is_right = f"type(_got) in (int, float) and abs(_reference['poly'](*_arguments, _got)) <= {atol!r}"
    # The inputs stay a string until the test runs, since reading megabytes of literals would slow the checking of rows.
    test = _COMPARISON.format(reference=reference, inputs=repr(inputs), is_right=is_right)
    return f"from solution import {name} as _candidate\n{test}"


def mended(test: str) -> str:
    """Correct three faults of the suites that EvalPlus publishes in a `test` column.

    Three of MBPP+ work out whether an answer is right and never assert it, so that any code passes. One of HumanEval+
    has its arguments the wrong way round, so that no code passes. All take an empty list for a list of floats, so
    that None or any number passes for it, which EvalPlus's own evaluator does not allow.
    """
    test = re.sub(r"(?m)^ +exact_match = exp == \(out is not None\)\n(?=\n)", r"\g<0>    assert exact_match\n", test)
    test = re.sub(r"return (all\(isinstance\(i, float\) for i in x\))", r"return bool(x) and \1", test)
    return test.replace("assert _poly(*candidate(*inp), inp) <=", "assert abs(_poly(*inp, candidate(*inp))) <=")
