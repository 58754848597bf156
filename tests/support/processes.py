"""Starts servers on loopback for a test, and ends exactly those."""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

ROOT = Path(__file__).resolve().parents[2]
TOKENGYM = [sys.executable, "-m", "tokengym"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def tokengym(*args, timeout=120, **options):
    """Run the command line to its end."""
    return subprocess.run([*TOKENGYM, *map(str, args)], capture_output=True, text=True, timeout=timeout, **options)


def on_loopback_alone(*command):
    """`command`, in a network of its own, for a program that would listen or call beyond loopback."""
    return ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *map(str, command)]


@functools.cache
def _client():
    """Making one costs more than many polls."""
    return httpx.Client(timeout=5)


def answers(url):
    try:
        return _client().get(url).is_success
    except httpx.TransportError:
        return False


@contextlib.contextmanager
def running(command, ready, *, env=None, cwd=None, timeout=120):
    """Run `command` until the block ends. `ready` is a URL to poll or a function; `process.log()` is its output."""
    is_ready = ready if callable(ready) else lambda: answers(ready)
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | (env or {}),
            cwd=cwd,
            start_new_session=True,
        )
        process.log = lambda: Path(log.name).read_text(errors="replace")
        try:
            started = time.monotonic()
            while not is_ready():
                if process.poll() is not None or time.monotonic() > started + timeout:
                    raise RuntimeError(f"{command} did not come up:\n{process.log()[-4000:]}")
                time.sleep(0.02 + (time.monotonic() - started) / 100)
            yield process
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(15)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # the group is the one made above
            process.wait()
