"""What a container costs an episode. It needs Podman, and makes its own small image."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

import psutil

from benchmarks.figures import ROUNDS, Figure, Row
from tests.support.containers import configured, make_small_image
from tokengym.environments.sandbox import Bubblewrap, Container, SetUp, ShellSandbox

COMMANDS = 200
CALLS: dict[str, Callable[[ShellSandbox], Awaitable[object]]] = {
    "`shell`": lambda sandbox: sandbox.shell("ls /; cd /tmp"),
    "`run`": lambda sandbox: sandbox.run("ls /"),
    "`write`": lambda sandbox: sandbox.write("file", "x" * 20_000),
}


def _cpu_seconds() -> float:
    """Return the CPU time of this process and its descendants, which include the engine's clients."""
    return (
        time.process_time()
        + sum(psutil.Process().cpu_times()[2:4])
        + sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children(recursive=True))
    )


async def _first_command(make: Callable[[], ShellSandbox]) -> float:
    started = time.perf_counter()
    async with make() as sandbox:
        assert (await sandbox.shell("cat made")).text == "yes\n"
        return time.perf_counter() - started


async def _further_command(
    make: Callable[[], ShellSandbox], call: Callable[[ShellSandbox], Awaitable[object]]
) -> float:
    async with make() as sandbox:
        await call(sandbox)
        before = _cpu_seconds()
        for _ in range(COMMANDS):
            await call(sandbox)
        return (_cpu_seconds() - before) / COMMANDS


def measure() -> Iterator[Row]:
    set_up = SetUp("echo yes > made")
    with configured():
        container = partial(Container, make_small_image(), workdir="/app", set_up=set_up)
        for kind, make in ("a container", container), ("Bubblewrap", partial(Bubblewrap, set_up=set_up)):
            rounds = [
                statistics.median(1e3 * asyncio.run(_first_command(make)) for _ in range(3)) for _ in range(ROUNDS)
            ]
            yield Row(f"Time to an episode's first shell command, in {kind}", str(Figure(rounds, "ms")))
            for name, call in CALLS.items():
                if make is container or name == "`shell`":
                    cost = Figure([1e3 * asyncio.run(_further_command(make, call)) for _ in range(ROUNDS)], "ms")
                    work = f"CPU for each further {name}, in {kind}"
                    yield Row(work, str(cost), target="at most 10 ms", met=cost.median <= 10)
