"""Says what every sandbox does. A command's failure is a result, and only the sandbox's own failure is an EnvError."""

import os
from collections.abc import Mapping, Sequence
from typing import Literal, Protocol, TypeAlias, runtime_checkable

from msgspec import Struct

from tokengym.errors import UsageError

MEGABYTE = 2**20
WORKSPACE_MB = 1024

LimitName: TypeAlias = Literal["time", "memory", "output", "disk"]


class Limits(Struct, frozen=True, kw_only=True):
    """The limits on one command, together with all the processes that it starts."""

    seconds: float = 30.0
    """The CPU time of all its processes, plus the time in which they all sleep. Waiting for a free core does not count,
    so a busy machine stops no command early."""
    memory_mb: int = 1024
    """The most memory. A single process cannot allocate more. The sum over all its processes is checked five times a
    second, and the command is stopped if that is more. A page that processes share counts once."""
    processes: int = 256
    """The most processes and threads at once."""
    output_bytes: int = 16_000
    """The most output that is kept, from its beginning and its end. A command that prints 64 MB more is stopped."""
    file_mb: int = 256
    """The largest size of any one file that it writes."""

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            if not getattr(self, name) > 0:
                raise UsageError(f"The limit `{name}` must be above 0, not {getattr(self, name)!r}.")


class SetUp(Struct, frozen=True):
    """A bash script that prepares a task's workspace. It runs once, and each sandbox of the task gets the result.

    The files that it leaves are kept. Its processes and variables are not.
    """

    script: str
    """The script's text."""
    network: bool = False
    """Whether the script may use the network, even if later commands may not."""
    seconds: float = 600.0
    """The script's time limit."""
    user: str | None = None
    """In a container, who runs the script. By default it is the user who runs the other commands."""


class Ran(Struct, frozen=True):
    """The result of a command."""

    status: int
    """The exit status. If a signal ended the command, it is 128 plus the signal's number."""
    output: bytes
    """Standard output and standard error, in the order written."""
    stopped: LimitName | None = None
    """The limit at which it was stopped: `time`, `memory`, `output`, or `disk` for the size of the workspace."""

    @property
    def text(self) -> str:
        """`output` decoded as UTF-8, with invalid bytes replaced."""
        return self.output.decode(errors="replace")


@runtime_checkable
class Sandbox(Protocol):
    """A private workspace for commands. Files last until `close`, but processes end when their command does."""

    async def run(
        self,
        command: str | Sequence[str],
        *,
        stdin: bytes = b"",
        env: Mapping[str, str] | None = None,
        limits: Limits | None = None,
        mounts: Sequence[str | os.PathLike[str]] = (),
        ports: Sequence[int] = (),
    ) -> Ran:
        """Run a line of bash, or a program with its arguments. It starts in the workspace, apart from any shell.

        For this one command, `mounts` names host paths that it may read, and `ports` host loopback ports it may reach.
        """

    async def read(self, path: str) -> bytes:
        """Return a file's content. Raise OSError if a command could not read it either."""

    async def write(self, path: str, data: str | bytes) -> None:
        """Write a file, and create its folders. Raise OSError if a command could not write it either."""

    async def close(self) -> None:
        """End the commands that still run, and delete the workspace."""
