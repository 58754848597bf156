"""Ends this process's commands and deletes its workspaces if it dies, even by SIGKILL.

A library may not take over its program's signal handlers, so a small second process does the cleaning. It reads from a
pipe what exists, and the kernel closes that pipe when this process ends. The second process runs this file as a script,
so the file imports nothing of tokengym's.

Each line on the pipe is `+` or `-`, and then JSON: the number of a process group, the path of a folder, the words of a
command that removes a container, or {"build": NUMBER} for a process that builds an image.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
Thing = int | str | list[str] | dict[str, int]

_pipe: int | None = None
_lock = threading.Lock()


def watch(thing: Thing) -> None:
    """If this process dies, have a process group killed, a folder deleted, a command run or a build failed."""
    _tell(f"+{json.dumps(thing)}\n")


def forget(thing: Thing) -> None:
    """Tell the watchdog that something no longer needs cleaning up."""
    _tell(f"-{json.dumps(thing)}\n")


def watched(argv: Sequence[str], errors: int = 1) -> tuple[list[str], int]:
    """Return the words that run `argv` as a watched process group, and the descriptor to give as its standard error.

    The new process reports itself, so there is no moment at which it runs unknown to the watchdog. It then sends its
    standard error to the descriptor `errors`, which by default is its standard output.
    """
    script = f'echo "+$$" >&2; exec 2>&{errors}{"" if errors == 1 else "-"}; exec -- "$@"'
    return ["/bin/bash", "--posix", "-c", script, "bash", *argv], _tell("\n")


def delete(folder: str) -> None:
    """Delete a folder. `shutil.rmtree` fails on what a model may leave: no permissions, or a thousand levels."""
    script = 'rm -rf -- "$0" || { chmod -R u+rwX -- "$0"; rm -rf -- "$0"; }'
    subprocess.run(["/bin/sh", "-c", script, folder], env={"PATH": SYSTEM_PATH}, capture_output=True)


def family_of(pid: int) -> list[Path]:
    """Return a process of this machine and its descendants, as their folders in /proc."""
    family = [Path(f"/proc/{pid}")]
    for process in family:
        with contextlib.suppress(OSError):
            for thread in (process / "task").iterdir():
                family += [Path("/proc", child) for child in (thread / "children").read_text().split()]
    return family


def fail_build(pid: int) -> None:
    """Kill the step that Podman is building, and give it time to clean up. If Podman is killed, the step runs on."""
    with contextlib.suppress(OSError):
        for _ in range(100):
            own = os.readlink(f"/proc/{pid}/ns/pid")  # this fails once Podman has ended
            for process in family_of(pid):
                with contextlib.suppress(OSError):
                    if os.readlink(process / "ns/pid") != own:
                        os.kill(int(process.name), signal.SIGKILL)
            time.sleep(0.1)


def _tell(line: str) -> int:
    """Send a line to the watchdog, starting one if none runs, and return the pipe."""
    global _pipe
    with _lock:
        if _pipe is not None:
            try:
                os.write(_pipe, line.encode())
                return _pipe
            except BrokenPipeError:
                os.close(_pipe)
                _pipe = None
        theirs, _pipe = os.pipe()
        try:
            argv = [sys.executable, "-I", "-S", os.path.abspath(__file__)]
            quiet = subprocess.DEVNULL
            subprocess.run(argv, stdin=theirs, stdout=quiet, stderr=quiet, cwd="/", start_new_session=True)
        finally:
            os.close(theirs)
        os.write(_pipe, line.encode())
        return _pipe


def _let_go_after_fork() -> None:
    """Close the pipe in a forked child, which would otherwise keep it open after its parent has died."""
    global _pipe, _lock
    if _pipe is not None:
        os.close(_pipe)
    _pipe, _lock = None, threading.Lock()


def _main() -> None:
    # Slurm and systemd signal every process of a job, and some supervisors kill a process's descendants.
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
        signal.signal(number, signal.SIG_IGN)
    if os.fork():
        os._exit(0)
    lines: set[bytes] = set()
    for line in sys.stdin.buffer:
        if line.startswith(b"+"):
            lines.add(line[1:])
        elif line.startswith(b"-"):
            lines.discard(line[1:])
    left = [json.loads(line) for line in lines]
    for build in left:
        if isinstance(build, dict):
            fail_build(build["build"])
    for group in left:
        if isinstance(group, int):
            with contextlib.suppress(OSError):
                os.killpg(group, signal.SIGKILL)
    for folder in [*left, *left]:  # twice, since a command that is dying may still have written a file
        if isinstance(folder, str) and os.path.exists(folder):
            delete(folder)
    for command in left:
        if isinstance(command, list):
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                subprocess.run(command, timeout=60)


if __name__ == "__main__":
    _main()
elif sys.platform != "win32":
    os.register_at_fork(after_in_child=_let_go_after_fork)
