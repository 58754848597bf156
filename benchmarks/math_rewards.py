"""`python -m benchmarks.math_rewards FOLDER` measures the `math` reward on real data sets, with no model.

Each file of the folder is one data set, in its published layout. Every row gets three kinds of reply: its reference,
the reference written in other ways, and changed answers. The program prints a table, and then each reply that was
scored wrongly. It exits with 1 if a data set misses a target.

The replies are made by the plain text edits below, which share no code with the reward.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from tokengym.environments import GymnasiumEnv
from tokengym.environments.tasks import read_tasks
from tokengym.errors import TokengymError

LEAST_RIGHT, MOST_WRONG = 0.99, 0.005
KINDS = ("reference", "rewritten", "changed")
_NUMBER = r"-?\d+(?:\.\d+)?"

# Each edit keeps an answer's value.
_REWRITINGS: list[tuple[str, Any]] = [
    (r"\\frac(?![a-z])", r"\\dfrac"),
    (r"^(-?)\\frac\{(\d+)\}\{(\d+)\}$", r"\1\2/\3"),
    (r"^(-?)\\frac\{(\d+)\}\{(\d+)\}$", lambda m: rf"\frac{{{m[1]}{3 * int(m[2])}}}{{{3 * int(m[3])}}}"),
    (r"^(-?)\\frac\{(\d+)\}\{(\d+)\}$", lambda m: f"{m[1]}{Decimal(m[2]) / Decimal(m[3]):.12f}"),
    (r"^\\frac\{([^{}]+)\}\{([^{}]+)\}$", r"(\1) \\cdot (\2)^{-1}"),
    (r"^(\d+) ?\\sqrt\{(\d+)\}$", lambda m: rf"\sqrt{{{int(m[1]) ** 2 * int(m[2])}}}"),
    (r"\\sqrt\{(\d+)\}", r"((\1)^{1/2})"),
    (rf"^({_NUMBER})e(-?\d+)$", r"\1 \\times 10^{\2}"),
    (rf"^{_NUMBER}e-?\d+$", lambda m: f"{Decimal(m[0]):f}"),
    (r"^-?\d+\.\d+$", lambda m: r"\frac{{{}}}{{{}}}".format(*Decimal(m[0]).as_integer_ratio())),
    (r"^\d+$", lambda m: f"{int(m[0]):,}" if len(m[0]) > 3 else f"{int(m[0])}.0"),
    (r"^-?\d+$", lambda m: rf"\frac{{{2 * int(m[0])}}}{{2}}"),
    (rf"^({_NUMBER})$", r"x = \1"),
    (rf"^({_NUMBER})$", r"\1 \\text{ units}"),
    (r"^[a-zA-Z](?:\([a-z]\))? ?= ?([^=,]+)$", r"\1"),
    (r"\^\{?\\circ\}?|^\\\$|\\left|\\right| ?\\(?:text|mbox)\{ [a-z]+\}(?:\^2)?$", ""),
    (r"^\(([^()]+,[^()]+)\)$", r"\\left( \1 \\right)"),
    (r"^([^-+=,()\[\]]+)\+([^-+=,()\[\]]+)$", lambda m: f"{m[2]} + {m[1]}" if _is_whole(m[1]) else m[0]),
    (r"^-?\d{1,2}(?:, ?-?\d{1,2})+$", lambda m: ", ".join(reversed(m[0].split(",")))),
    (r"^\\text\{\(?([A-Za-z]+)\)?\}$", r"\1"),
    (r"^[^=,;<>%_$]*(?:\\frac|\\sqrt|\^|\\pi)[^=,;<>%$]*$", lambda m: _doubled_and_halved(m[0])),
]  # fmt: skip


def _is_whole(text: str) -> bool:
    return text.count("{") == text.count("}")


def _doubled_and_halved(text: str) -> str:
    is_one_value = not re.search(r"\\(?:text|mbox|begin|circ|pm|geq|leq)", text)
    return rf"\frac{{2 \cdot ({text})}}{{2}}" if is_one_value else text


def reference_of(row: dict[str, Any]) -> str:
    """Read the row's answer as its data set's authors meant it."""
    if "final_answer" in row:
        return row["final_answer"][0].strip(".").replace("$", "")
    if "correct" in row or "answer" in row:
        answer = row.get("correct", row.get("answer"))
        return ascii_uppercase[answer] if "choices" in row else str(answer).rpartition("####")[2].strip()
    rest = row["solution"].rpartition("\\boxed{")[2]
    return next(rest[:end] for end, sign in enumerate(rest) if sign == "}" and _is_whole(rest[:end])).strip()


def open_replies(reference: str, other: str) -> Iterator[tuple[str, str]]:
    """Yield the kind and the text of each reply to an open question. `other` is another row's answer."""
    yield "reference", rf"So the result is $\boxed{{{reference}}}$."
    yield (
        "rewritten",
        f"I first got \\boxed{{{other}}}. That was a slip. It should be\n\\[\n\\boxed{{ {reference} }}\n\\]",
    )
    for pattern, replacement in _REWRITINGS:
        rewritten = re.sub(pattern, replacement, reference)
        if rewritten != reference:
            yield "rewritten", rf"\boxed{{{rewritten}}}"

    changed = [other, rf"{reference} \text{{ or }} {other}"]
    numbers = list(re.finditer(r"\d+", reference))
    for number in numbers[:1] + numbers[1:][-1:]:
        changed.append(
            f"{reference[: number.start()]}{int(number[0]) + 1:0{len(number[0])}}{reference[number.end() :]}"
        )
    if re.fullmatch(rf"{_NUMBER}(?:e-?\d+)?", reference) and Decimal(reference):
        changed += [f"{Decimal(reference) * factor:f}" for factor in (-1, 10, Decimal("1.001"))]
        changed.append(f"{reference} t")
    if re.search(r"(?<![\\a-zA-Z])[a-z]$", reference) and len(reference) > 1:
        changed.append(reference[:-1])
    for answer in changed:
        yield "changed", rf"\boxed{{{answer}}}"
    yield "changed", f"I tried ${reference}$, which did not work."
    yield "changed", rf"It looks like \boxed{{{reference}}}. But that was a slip, so it is \boxed{{{other}}}."


def choice_replies(letter: str, choices: list[str]) -> Iterator[tuple[str, str]]:
    """Yield the kind and the text of each reply to a multiple-choice question."""
    texts = {ascii_uppercase[index]: re.sub(r"^[A-E]\)", "", text).strip() for index, text in enumerate(choices)}
    yield "reference", rf"\boxed{{{letter}}}"
    for each, text in texts.items():
        if each != letter and text == texts[letter]:  # a few rows list the right choice twice
            continue
        kind = "rewritten" if each == letter else "changed"
        yield kind, f"That settles it.\n\n**Answer: {each}**"
        yield kind, rf"The answer is $\boxed{{\text{{({each})}}}}$."
        yield kind, rf"\boxed{{\textbf{{({each})}}\ {text}}}"
        if each != letter:
            yield kind, rf"\boxed{{{each}}} or \boxed{{{letter}}}"
            yield kind, rf"\boxed{{{letter}, {each}}}"


def measure(path: Path, misses: list[str]) -> bool:
    """Print one data set's line of the table, add to `misses`, and tell whether it meets the targets."""
    rows = [row.value for row in read_tasks(path)]
    references = [reference_of(row) for row in rows]
    paid, played = dict.fromkeys(KINDS, 0), dict.fromkeys(KINDS, 0)
    env = GymnasiumEnv("math")
    for index, (row, reference) in enumerate(zip(rows, references, strict=True)):
        other = next(each for each in references[index:] + references if each != reference)
        choices = row.get("choices") or row.get("options")
        for kind, reply in choice_replies(reference, choices) if choices else open_replies(reference, other):
            try:
                env.reset(options={"task": row})
                reward = env.step(reply)[1]
            except TokengymError as error:
                reward, reply = 0, f"{reply} ({error})"
            played[kind] += 1
            paid[kind] += reward == 1
            if (reward == 1) == (kind == "changed"):
                misses.append(
                    f"{path.name}, row {index + 1}, {kind}: {reply!r} scored {reward:g} against {reference!r}"
                )
    env.close()
    share = {kind: paid[kind] / played[kind] for kind in KINDS}
    is_met = min(share["reference"], share["rewritten"]) >= LEAST_RIGHT and share["changed"] <= MOST_WRONG
    cells = [f"{paid[kind]:,} of {played[kind]:,} ({share[kind]:.2%})" for kind in KINDS]
    print(f"| {path.stem} | {' | '.join(cells)} | {'yes' if is_met else '**no**'} |", flush=True)
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds one .jsonl file for each data set")
    if not (paths := sorted(parser.parse_args().folder.glob("*.jsonl"))):
        parser.error("The folder holds no .jsonl file.")
    print("| Data set | References paid | Paid when written another way | Changed answers paid | Met |")
    print("|---|---|---|---|---|")
    misses: list[str] = []
    met = [measure(path, misses) for path in paths]
    print("", *misses, sep="\n")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
