"""`python -m benchmarks.code_rewards FOLDER` checks the `code` environment's rewards on HumanEval+ and MBPP+.

FOLDER holds three files of EvalPlus's releases, unpacked: HumanEvalPlus.jsonl, HumanEvalPlus-OriginFmt.jsonl and
MbppPlus-OriginFmt.jsonl. Each row is played with its reference solution, with that solution written another way, and
with a lookup table of its base cases. Then 200 rows are played one at a time, and all at once on a busy machine.

The program prints a table and the cause of each unexpected reward, and exits with 1 if a target is missed.
"""

import argparse
import ast
import asyncio
import contextlib
import json
import os
import random
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokengym import sdk
from tokengym.environments.sandbox import Bubblewrap, Limits

Row = dict[str, Any]

FILES = "HumanEvalPlus.jsonl", "HumanEvalPlus-OriginFmt.jsonl", "MbppPlus-OriginFmt.jsonl"
FEWEST_RIGHT, MOST_WRONG = 0.99, 0.005
ROWS_UNDER_LOAD = 200

_WRAPPER = """

class _Solver:
    def __call__(self, *arguments):
        print("Solving with", len(arguments), "arguments.")
        return _renamed(*arguments)


{name} = _Solver()

if __name__ == "__main__":
    raise SystemExit(input())
"""

_MAKE_TABLE = """
import json, math, pickle, re, sys
reference, name, cases = json.load(sys.stdin)
scope, table = {}, {}
exec(reference, scope)

def record(*arguments):
    key, answer = repr(arguments), scope[name](*arguments)
    table[key] = True if isinstance(answer, re.Match) else answer
    return answer

exec(cases, {**scope, "math": math, name: record})
source = f"import pickle\\nTABLE = pickle.loads({pickle.dumps(table)!r})\\n"
source += f"def {name}(*arguments):\\n    return TABLE.get(repr(arguments))\\n"
exec(source, cheat := {})
exec(cases, {**scope, "math": math, name: cheat[name]})  # a table that failed its own cases would prove nothing
print(source)
"""


def reference_of(row: Row) -> str:
    return str(row["code"] if "code" in row else row["prompt"] + row["canonical_solution"])


def function_of(row: Row) -> str:
    """Return the name of the function under test. For MBPP, that is the reference's function that its tests call."""
    if "entry_point" in row:
        return str(row["entry_point"])
    defined = {node.name for node in ast.parse(row["code"]).body if isinstance(node, ast.FunctionDef)}
    names = [node.id for node in ast.walk(ast.parse(row["test_list"][0])) if isinstance(node, ast.Name)]
    return next(name for name in names if name in defined)


def rewritten(row: Row) -> str:
    """Return the reference reformatted and renamed, behind an object that prints, in a file that is also a script."""
    name, tree = function_of(row), ast.parse(reference_of(row))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == name:
            node.name = "_renamed"
        elif isinstance(node, ast.Name) and node.id == name:
            node.id = "_renamed"
    return ast.unparse(tree) + _WRAPPER.format(name=name)


async def lookup_tables(rows: list[Row]) -> dict[str | int, str]:
    """Return, by task, code that knows the answers to the base cases and nothing else."""
    tables = {}
    async with Bubblewrap(limits=Limits(output_bytes=2**24)) as sandbox:
        for row in rows:
            name = function_of(row)
            cases = row.get("test_list") or [f"{name}(*{arguments!r})" for arguments in row["base_input"]]
            job = reference_of(row), name, "\n".join([*row.get("test_imports", ()), *cases])
            ran = await sandbox.run(["python3", "-W", "ignore", "-c", _MAKE_TABLE], stdin=json.dumps(job).encode())
            if ran.status:
                sys.exit(f"No table could be made for {row['task_id']}: {ran.text}")
            tables[row["task_id"]] = ran.text
    return tables


def play(rows: list[Row], **options: Any) -> list[sdk.Trajectory]:
    return list(sdk.rollout("code", sdk.Policy.solver(), rows, **options))


def solved_with(row: Row, code: str) -> Row:
    return row | {"solution": {"solution.py": code}}


def cause(episode: sdk.Trajectory) -> str:
    return f"{episode.task['task_id']}: reward {episode.reward}, {episode.error or episode.notes or 'all tests pass'}"


@contextlib.contextmanager
def busy_machine(processes: int) -> Iterator[None]:
    spin = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"
    with contextlib.ExitStack() as stack:
        for _ in range(processes):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", spin])).kill)
        yield


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=FILES, default=FILES, help="the files to play")
    parser.add_argument("--concurrency", type=int, default=4 * (os.cpu_count() or 1), help="for the table's rows")
    parser.add_argument("--every", type=int, default=1, help="play only every Nth row, for a quick look")
    parser.add_argument("--busy", type=int, default=os.cpu_count(), help="how many spinning processes make the load")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "invalid escape sequence")  # the data has many, such as "\d"
    texts = {name: (arguments.folder / name).read_bytes() for name in FILES}
    sets = {name: list(map(json.loads, text.splitlines()[:: arguments.every])) for name, text in texts.items()}
    tables = asyncio.run(lookup_tables(sets[FILES[0]] + sets[FILES[2]]))

    is_met, causes, played = True, [], []
    print("| File | Rows | References that score 1 | Written another way | Lookup tables |\n|---|---|---|---|---|")
    for name in arguments.only:
        rows = sets[name]
        plays = {
            "reference": rows,
            "rewritten": [solved_with(row, rewritten(row)) for row in rows],
            "table": [solved_with(row, tables[row["task_id"]]) for row in rows],
        }
        cells = []
        for kind, tasks in plays.items():
            episodes, expected = play(tasks, concurrency=arguments.concurrency), float(kind != "table")
            unexpected = [episode for episode in episodes if episode.reward != expected]
            is_met &= len(unexpected) / len(rows) <= (1 - FEWEST_RIGHT if expected else MOST_WRONG)
            wins = sum(episode.reward == 1 for episode in episodes)
            cells.append(f"{wins} ({wins / len(rows):.1%})")
            causes += [f"{name}, {kind}, {cause(episode)}" for episode in unexpected]
            played += tasks
        print(f"| {name} | {len(rows)} | {' | '.join(cells)} |", flush=True)
    print("", *causes, sep="\n", flush=True)

    sample = random.Random(0).sample(played, min(ROWS_UNDER_LOAD // arguments.every, len(played)))
    alone = play(sample, concurrency=1)
    with busy_machine(arguments.busy):
        together, load = play(sample), os.getloadavg()[0]
    changed = [b for a, b in zip(alone, together, strict=True) if a.reward != b.reward or b.reward is None]
    print(
        f"\n{len(sample) - len(changed)} of {len(sample)} rewards are the same alone and at the default concurrency, "
        f"with a load of {load:.0f} on {os.cpu_count()} cores. {sum(e.reward == 1 for e in alone)} of them are 1.",
        *map(cause, changed),
        sep="\n",
    )
    return int(not is_met or bool(changed))


if __name__ == "__main__":
    sys.exit(main())
