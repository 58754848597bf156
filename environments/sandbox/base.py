"""What every sandbox does. A command's failure is a result, and only the sandbox's own failure is an EnvError."""

import os
from collections.abc import Mapping, Sequence
from typing import Literal, Protocol, TypeAlias, runtime_checkable

from msgspec import Struct

from tokengym.errors import UsageError

MEGABYTE = 2**20
WORKSPACE_MB = 1024

LimitName: TypeAlias = Literal["time", "memory", "output", "disk"]


class Limits(Struct, frozen=True, kw_only=True):
    """For one command, with all the processes that it starts."""

    seconds: float = 30.0
    """The CPU time of all its processes, plus the time in which they all sleep. Waiting for a free core does not count,
    so a busy machine stops no command early."""
    memory_mb: int = 1024
    """One process's allocation fails beyond it. The sum of all is checked five times a second, and stops the
    command. A page that processes share counts once."""
    processes: int = 256
    """Threads count too."""
    output_bytes: int = 16_000
    """Of more than this, the beginning and the end are kept. 64 MB more stop the command."""
    file_mb: int = 256
    """The size of any one file that it writes."""

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            if not getattr(self, name) > 0:
                raise UsageError(f"The limit `{name}` must be above 0, not {getattr(self, name)!r}.")


class SetUp(Struct, frozen=True):
    """A bash script that prepares a task's workspace. It runs once, and each sandbox of the task gets the result.

    The files that it leaves are kept. Its processes and variables are not.
    """

    script: str
    network: bool = False
    """Whether the script may use the network, even if later commands may not."""
    seconds: float = 600.0
    user: str | None = None
    """In a container, who runs the script. By default it is the user who runs the other commands."""


class Ran(Struct, frozen=True):
    """How a command ended."""

    status: int
    """128 plus the signal's number, if one ended it."""
    output: bytes
    """Standard output and standard error, in the order written."""
    stopped: LimitName | None = None
    """The limit at which it was stopped: `time`, `memory`, `output`, or `disk` for the size of the workspace."""

    @property
    def text(self) -> str:
        return self.output.decode(errors="replace")


@runtime_checkable
class Sandbox(Protocol):
    """A private workspace. Its files last until `close`, and a command's processes only until that command ends."""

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
        """Run a line of bash, or a program with its arguments, in the workspace.

        This command alone may also read the host's `mounts`, and reach the `ports` of the host's loopback.
        """

    async def read(self, path: str) -> bytes:
        """Raises OSError for what a command could not read either."""

    async def write(self, path: str, data: str | bytes) -> None:
        """Makes the folders above it too. Raises OSError for what a command could not write either."""

    async def close(self) -> None:
        """End the commands that still run, and delete the workspace."""
