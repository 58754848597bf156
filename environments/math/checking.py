"""Keeps a few processes that compare formulas. One that an answer kills is replaced, and all end with this process."""

import atexit
import contextlib
import json
import os
import queue
import subprocess
import sys
from fractions import Fraction
from functools import cache
from pathlib import Path

from tokengym.errors import EnvError, require_extra

CPU_SECONDS = 5.0
_MOST_WORKERS = 8


class TooHard(Exception):
    """A formula could not be worked out within the limits on time and memory."""


def are_equal_formulas(reference: str, answer: str, margin: Fraction = Fraction(0)) -> bool:
    """Tell whether two LaTeX formulas are equal, or are numbers within `margin`. One that cannot be parsed is not."""
    pool = _pool(os.getpid())
    worker = pool.get()
    try:
        if worker is None or worker.poll() is not None:
            _end(worker)
            worker = _start()
        assert worker.stdin is not None
        # Hexadecimal has no limit on its length, as decimal text has.
        request = [reference, answer, hex(margin.numerator), hex(margin.denominator), CPU_SECONDS]
        print(json.dumps(request), file=worker.stdin, flush=True)
        if not (verdict := _read(worker)):
            raise TooHard
        return verdict == "equal"
    finally:
        pool.put(worker)


@cache
def _pool(pid: int) -> queue.LifoQueue[subprocess.Popen[str] | None]:
    """A place holds None until it is needed. Keyed by process, since a fork must not share the pipes."""
    pool: queue.LifoQueue[subprocess.Popen[str] | None] = queue.LifoQueue()
    for _ in range(min(os.cpu_count() or 1, _MOST_WORKERS)):
        pool.put(None)

    @atexit.register
    def end_idle_workers() -> None:
        for worker in list(pool.queue) if os.getpid() == pid else ():
            _end(worker)

    return pool


def _start() -> subprocess.Popen[str]:
    require_extra("math", "math_verify")
    command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
    worker = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # so that Ctrl-C does not pass for a verdict
    )
    if _read(worker) != "ready":
        raise EnvError(f"The checker of answers did not start. Run `{' '.join(command)}` to see why.")
    return worker


def _read(worker: subprocess.Popen[str]) -> str:
    assert worker.stdout is not None
    if not (line := worker.stdout.readline()):
        _end(worker)
    return line.strip()


def _end(worker: subprocess.Popen[str] | None) -> None:
    if worker is not None:
        with contextlib.suppress(OSError), worker:  # which closes its pipes, and waits
            worker.kill()
