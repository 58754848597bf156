"""Runs commands through a bash that stays open inside a sandbox, which is far cheaper than entering it each time.

That bash reads requests on its standard input, and runs each command in a subshell with a process group of its own.
The command's output comes back on standard output, between two markers. Reports, such as its exit status, come back on
standard error, each between two NUL bytes. The sandbox needs no other program for this.
"""

import asyncio
import contextlib
import os
import secrets
import signal
import string
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tokengym.environments.sandbox import watchdog
from tokengym.environments.sandbox.base import MEGABYTE
from tokengym.environments.sandbox.process import CommandOutput
from tokengym.environments.sandbox.usage import find_process

T = TypeVar("T")

_REPORTS = 217
"""The descriptor for reports. It is one that a script is unlikely to use."""
_LONGEST_REPORT = 4 * MEGABYTE
_OPEN_SECONDS = 300.0

# A line that does not begin with the token is input that a command left unread. Before version 4.1, bash has no -N.
# Bash gives up when commands have left it no room to fork. The trap makes that look as if a command had killed it.
_SERVE = (
    f"exec {_REPORTS}>&2 2>/dev/null; __tg_token=$1; shift; printf '\\0ready %s\\0' $$ >&{_REPORTS}; "
    "trap 'exit 137' EXIT; "
    'while read -r __tg_word __tg_size; do [[ $__tg_word == "$__tg_token" ]] || continue; '
    'read -r -N "$__tg_size" __tg_request || read -r -n "$__tg_size" __tg_request || break; '
    'eval "$__tg_request"; done; trap - EXIT'
)
_END_LEFTOVERS = (
    "kill -9 -- -$!; for __tg_fd in /proc/[0-9]*/fd/[12]; do __tg_pid=${__tg_fd#/proc/}; __tg_pid=${__tg_pid%%/*}; "
    "[[ $__tg_pid != $$ && $__tg_fd -ef /proc/$$/fd/1 ]] && kill -9 $__tg_pid; done; "
)
"""Kills the command's process group, and any other process that could still write into a later command's output."""

_BASH_OWNS = (
    "__tg_*|_|BASH*|COMP_WORDBREAKS|DIRSTACK|EPOCHSECONDS|EPOCHREALTIME|EUID|FUNCNAME|GROUPS|HISTCMD|LINENO|"
    "PIPESTATUS|PPID|PWD|RANDOM|SECONDS|SHELLOPTS|SRANDOM|UID"
)
_ALL_NAMES = " ".join(f'"${{!{letter}@}}"' for letter in string.ascii_letters + "_")
_LIST_VARIABLES = (
    f"__tg_names=(); for __tg_name in {_ALL_NAMES}; do "
    f'case $__tg_name in {_BASH_OWNS}) ;; *) __tg_names+=("$__tg_name");; esac; done'
)
_SAVE_STATE = (
    f"{{ __tg_status=$?; set +eEuvxT; trap - EXIT DEBUG ERR; {_LIST_VARIABLES}; "
    'builtin printf \'\\0state builtin cd -- %q\\n\' "$PWD"; builtin declare -p "${__tg_names[@]}"; shopt -p; '
    f"umask -p; alias -p; builtin declare -f; builtin printf '#whole\\0'; }} >&{_REPORTS}; "
    "builtin exit $__tg_status"
)


def quoted(text: str | bytes) -> str:
    """Quote a word for bash, in ASCII and on one line, whatever bytes it holds."""
    escaped = os.fsencode(text).decode("latin-1").encode("unicode_escape").decode()
    return "$'" + escaped.replace("'", "\\'") + "'"


def in_state(state: bytes, command: str) -> str:
    """Return a script that restores a shell's state, runs the command, and reports the new state as it exits."""
    restore = f'{_LIST_VARIABLES}; unset -v "${{__tg_names[@]}}"; eval {quoted(state)}; ' if state else ""
    save = '{ eval "$__tg_save"; } 2>/dev/null'  # or `set -x` would show it
    # The state is saved on the last line too, since the command may have set a trap of its own.
    return f"{restore}__tg_save={quoted(_SAVE_STATE)}; trap '{save}' EXIT; eval {quoted(command)}; {save}"


class Launch(NamedTuple):
    """How to start a program on this machine."""

    argv: Sequence[str]
    env: Mapping[str, str]
    cwd: Path | None = None
    pass_fds: Sequence[int] = ()


class Pipes:
    """A program that stays open. It is sent bytes, and answers with reports on its standard error."""

    def __init__(self, launch: Launch, is_watched: bool = True) -> None:
        self._loop, self._is_watched = asyncio.get_running_loop(), is_watched
        self._unsent, self._unparsed = bytearray(), b""
        self._awaited: dict[bytes, asyncio.Future[bytes]] = {}
        self.complaints = CommandOutput(1000)
        """What it wrote to standard error apart from its reports."""
        self.ready = self.report("ready")
        self.ended: asyncio.Future[None] = self._loop.create_future()
        """Done when it can send no more reports."""
        (its_input, self._input), (self._output, its_output), (self._errors, its_errors) = (os.pipe() for _ in range(3))
        try:
            argv, errors = watchdog.watched(launch.argv, its_errors) if is_watched else (launch.argv, its_errors)
            if sys.platform == "linux":  # or a program that runs as another user cannot open /dev/stdout
                os.fchmod(its_output, 0o666)
            self._popen = subprocess.Popen(
                argv,
                stdin=its_input,
                stdout=its_output,
                stderr=errors,
                env=launch.env,
                cwd=launch.cwd,
                pass_fds=[*launch.pass_fds, its_errors] if is_watched else launch.pass_fds,
                start_new_session=True,
            )
        except OSError:
            _close(self._input, self._output, self._errors)
            raise
        finally:
            _close(its_input, its_output, its_errors)
        self.pid, self._is_open = self._popen.pid, True
        for pipe in self._input, self._output, self._errors:
            os.set_blocking(pipe, False)
        self._loop.add_reader(self._output, self._read, self._output, self._on_output)
        self._loop.add_reader(self._errors, self._read, self._errors, self._on_errors)
        exited: Future[int] = Future()
        self.exited = asyncio.wrap_future(exited)
        threading.Thread(target=self._reap, args=(exited,), daemon=True).start()

    @property
    def is_over(self) -> bool:
        return self.ended.done() or self.exited.done()

    @property
    def complaint(self) -> str:
        return self.complaints.kept().decode(errors="replace").strip() or "it gave no answer"

    async def opened(self) -> None:
        """Wait until the program has said that it is ready, or has failed to."""
        ends: list[asyncio.Future[Any]] = [self.ready, self.ended]
        await asyncio.wait(ends, timeout=_OPEN_SECONDS, return_when=asyncio.FIRST_COMPLETED)

    def report(self, name: str) -> asyncio.Future[bytes]:
        """Return a future for the text of the next report that has this name."""
        future = self._awaited[name.encode()] = self._loop.create_future()
        return future

    def send(self, data: bytes) -> None:
        self._unsent += data
        if self._is_open:
            self._write()

    def kill(self) -> None:
        if self._popen.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> None:
        """Close the pipes, which tells the program to end."""
        if self._is_open:
            self._is_open = False
            if not self._loop.is_closed():
                self._loop.remove_writer(self._input)
                self._loop.remove_reader(self._output)
                self._loop.remove_reader(self._errors)
                _settle(self.ended, None)
            _close(self._input, self._output, self._errors)

    def _reap(self, exited: Future[int]) -> None:
        status = self._popen.wait()
        if self._is_watched:
            watchdog.forget(self.pid)
        exited.set_result(status)

    def _write(self) -> None:
        try:
            del self._unsent[: os.write(self._input, self._unsent)]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self._unsent.clear()
        if self._unsent:
            self._loop.add_writer(self._input, self._write)
        else:
            self._loop.remove_writer(self._input)

    def _read(self, pipe: int, take: Callable[[bytes], None]) -> None:
        with contextlib.suppress(BlockingIOError):
            if not (data := os.read(pipe, 256 * 1024)):
                self._loop.remove_reader(pipe)
            take(data)

    def _on_output(self, data: bytes) -> None:
        self.complaints.add(data)

    def _on_errors(self, data: bytes) -> None:
        *reports, self._unparsed = (self._unparsed + (data or b"\0")).split(b"\0")
        if len(self._unparsed) > _LONGEST_REPORT:
            self._unparsed = b""
        for report in reports:
            name, _, text = report.partition(b" ")
            self._on_report(name, text)
        if not data:
            _settle(self.ended, None)

    def _on_report(self, name: bytes, text: bytes) -> None:
        if future := self._awaited.pop(name, None):
            _settle(future, text)
        elif name:
            self.complaints.add(name + b" " + text)


class Channel(Pipes):
    """The bash that serves commands, one at a time. `launch` must run the words that `serving(token)` gives."""

    def __init__(self, launch: Launch, token: str, output_bytes: int) -> None:
        super().__init__(launch)
        self._token = token
        self._process: Path | None = None
        self._markers: list[tuple[bytes, Callable[[], None]]] = []
        self._held, self._is_new = b"", True
        self.output = CommandOutput(output_bytes)
        """What the running command has printed, or else what background processes have printed since the last."""
        self.state = b""
        """A script that restores the shell's state, as a command last reported it."""

    def begin(self, script: str, stdin: bytes, output_bytes: int, keeps_processes: bool) -> "ShellCommand":
        """Start a script. With `keeps_processes`, its output begins with what earlier ones' processes have printed."""
        name, keeps_output = secrets.token_hex(8), keeps_processes and not self._is_new
        command = ShellCommand(self.report(f"{name}-group"), self.report(f"{name}-status"), self._loop.create_future())

        def at_start() -> None:
            if not keeps_output or self.output.limit != output_bytes:
                earlier, self.output = self.output, CommandOutput(output_bytes)
                self.output.add(earlier.kept() if keeps_output else b"")

        def at_end() -> None:
            _settle(command.output, self.output.kept())
            self.output = CommandOutput(output_bytes)

        self._markers = [(f"\1{name}<".encode(), at_start), (f"\1{name}>".encode(), at_end)]
        self._is_new = False
        source = f"< <(head -c {len(stdin)})" if stdin else "</dev/null"
        request = (
            f"printf '\\1%s<' {name}; set -m; ( printf '\\0%s %s\\0' {name}-group \"$BASHPID\" >&{_REPORTS}; "
            f"exec {source} 2>&1; {script} ) <&0 & set +m; wait $!; __tg_status=$?; "
            f"{'' if keeps_processes else _END_LEFTOVERS}"
            f"printf '\\1%s>' {name}; printf '\\0%s %s\\0' {name}-status $__tg_status >&{_REPORTS}"
        )
        self.send(f"\n{self._token} {len(request)}\n{request}".encode() + stdin)
        return command

    def command_processes(self) -> list[Path]:
        """Return the running command's processes, as this machine's /proc has them."""
        if self._process is None and self.ready.done():
            self._process = find_process(self._token, int(self.ready.result()))
        # The clock takes a process that it cannot see for one that sleeps, so all the time counts.
        return (watchdog.family_of(int(self._process.name))[1:] if self._process else []) or [Path("/proc/0")]

    def unfinished_output(self) -> bytes:
        """Return what a command printed, if the channel ended before the command did. Last reports are read too."""
        if self._is_open:
            self._read(self._output, self._on_output)
            self._read(self._errors, self._on_errors)
        self.output.add(self._held)
        return self.output.kept()

    def _on_output(self, data: bytes) -> None:
        data = self._held + data
        while self._markers and self._markers[0][0] in data:
            marker, act = self._markers.pop(0)
            before, _, data = data.partition(marker)
            self.output.add(before)
            act()
        # The end of what has come may be the beginning of a marker.
        safe = max(len(data) - len(self._markers[0][0]), 0) if self._markers else len(data)
        self.output.add(data[:safe])
        self._held = data[safe:]

    def _on_report(self, name: bytes, text: bytes) -> None:
        if name != b"state":
            super()._on_report(name, text)
        elif text.endswith(b"#whole"):
            self.state = text


class ShellCommand(NamedTuple):
    """What a channel will say about one command."""

    group: asyncio.Future[bytes]
    """The number of its process group inside the sandbox. It comes before the command does anything."""
    status: asyncio.Future[bytes]
    output: asyncio.Future[bytes]


def serving(token: str) -> list[str]:
    """Return the words to run inside the sandbox for a channel."""
    return ["bash", "--norc", "-c", _SERVE, "bash", token]


def executing(argv: Sequence[str]) -> str:
    """Return a script that becomes the program."""
    return f"exec {_REPORTS}>&-; exec -- {' '.join(map(quoted, argv))}"


def _settle(future: asyncio.Future[T], result: T) -> None:
    if not future.done():
        future.set_result(result)


def _close(*descriptors: int) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
