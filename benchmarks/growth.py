"""How the CPU and the memory of a saved run grow when one thing in it is ten times as large."""

import gc
import secrets
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.coding import ROUNDS, play, policy_in_process
from benchmarks.figures import Figure, Row, interleaved, within
from benchmarks.workload import CODING_RESULT, CODING_TOKENS, source_text
from tokengym import sdk

_TURNS = 5


def _cpu_milliseconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return 1e3 * (time.process_time() - began)


def _peak_megabytes(work: Callable[[], object]) -> Figure:
    """What Python and NumPy allocate. A process's own size would hide a small run in memory that it had freed."""
    gc.collect()
    tracemalloc.start()
    try:
        work()
        return Figure([tracemalloc.get_traced_memory()[1] / 1e6], "MB")
    finally:
        tracemalloc.stop()


def _tool() -> dict:
    """A tool that no episode has had, so that nothing rendered for another serves again."""
    parameters = {"type": "object", "properties": {"path": {"type": "string", "description": source_text(200)}}}
    function = {"name": f"tool_{secrets.token_hex(4)}", "description": source_text(600), "parameters": parameters}
    return {"type": "function", "function": function}


async def _with_tools(episode: sdk.Episode) -> float:
    tools = [_tool() for _ in range(episode.task["tools"])]
    await episode.sample(episode.open([{"role": "user", "content": "Fix the bug."}], tools))
    return 0.0


async def _with_branches(episode: sdk.Episode) -> float:
    trunk = episode.open([{"role": "user", "content": source_text()}])
    for _ in range(episode.task["branches"]):
        await episode.sample(trunk)
    return 0.0


def measure() -> Iterator[Row]:
    usual, lengthy = policy_in_process(), policy_in_process(10 * CODING_TOKENS)

    def branches(count: int) -> None:
        play(usual, 1, count, None, {"branches": count}, agent=_with_branches)

    runs: dict[str, Callable[[int], object]] = {
        "result": lambda times: play(usual, 2, _TURNS, task={"result": times * CODING_RESULT}),
        "reply": lambda times: play(usual if times == 1 else lengthy, 2, _TURNS),
        "tools": lambda times: play(usual, 2, 1, None, {"tools": times * 30}, agent=_with_tools),
        "branches": lambda times: branches(times * 20),
        "group": lambda times: play(usual, 1, _TURNS, group_size=times * 4),
    }
    for name, run in runs.items():
        small, large = partial(run, 1), partial(run, 10)
        cpu = interleaved(
            "ms", ROUNDS, small=partial(_cpu_milliseconds, small), large=partial(_cpu_milliseconds, large)
        )
        yield within(f"CPU with ten times the {name}", cpu["large"], "once", cpu["small"], 11)
        yield within(f"Memory with ten times the {name}", _peak_megabytes(large), "once", _peak_megabytes(small), 11)
