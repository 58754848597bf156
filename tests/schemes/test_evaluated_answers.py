"""Which answers reach a scorer that evaluates them. tests/stack has reasoning-gym's own scorers."""

import pytest

from tokengym.environments.integrations.evaluated_answers import without_running_code


def parse_expr(text):
    return text


class Formulas:
    def score_answer(self, answer, entry):
        return parse_expr(answer)


@pytest.mark.parametrize(
    "answer",
    [
        "3*exp(10*x**2 + 10*x + 10) + C",
        "-e**(-9*x**2 - 8*x + 7)/2",
        "2*(10*x + 9)**(3/2)/3 - 0.5*atan(x)",
        " + ".join(f"{97 + power}*x**{power}*y**2" for power in range(60)),
        "(100 - 7) * 83 / (4 % 3)",
    ],
)
def test_an_ordinary_formula_is_scored(answer):
    assert without_running_code(Formulas())(answer, {}) == answer


@pytest.mark.parametrize(
    "answer",
    [
        "exit()",
        "x.func",
        "sin('1')",
        "9**9**9",
        "9**99999",
        "(1/9)**99999",
        "2**(1/(1/9**9))",
        "2**(1/(1/9999 - 1/10000))",
        "2**(-1 % 9**9)",
        "exp(exp(99))",
        "1e99999",
    ],
)
def test_code_and_huge_numbers_are_not(answer):
    assert without_running_code(Formulas())(answer, {}) == "?"
