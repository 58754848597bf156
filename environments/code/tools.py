"""The shell and the two edit tools, for an environment in which the model works in a sandbox."""

import contextlib
from collections.abc import Iterator

from tokengym.environments.core.deadline import deadlines_paused
from tokengym.environments.core.tools import ToolEnvironment, ToolError, tool
from tokengym.environments.sandbox import Sandbox, ShellSandbox
from tokengym.errors import EnvError


class SandboxTools(ToolEnvironment):
    """A subclass opens `sandbox` in its `prompt`, and says in `workspace_mb` how much that may hold."""

    deterministic = False  # a command can print the time
    blocking = False

    sandbox: Sandbox | None = None
    """Where the tools run, and `sdk.Command` too."""
    workspace_mb: int

    @tool
    async def shell(self, command: str) -> str:
        """Run a bash command. The current folder, variables and background processes last between calls."""
        box = self._box
        with deadlines_paused():  # the command has its own limit, and reaching that is no error
            ran = await (box.shell(command) if isinstance(box, ShellSandbox) else box.run(command))
        ending = f"stopped at the limit on {ran.stopped}" if ran.stopped else f"exit status {ran.status}"
        if ran.stopped == "disk":
            ending += f": your files hold more than {self.workspace_mb:,} MB, so delete some"
        return f"{ran.text.rstrip()}\n[{ending}]".lstrip("\n")

    @tool
    async def write_file(self, path: str, content: str) -> str:
        """Create a file, or replace all that it holds. A relative path begins at the shell's first folder."""
        with _told_to_the_model():
            await self._box.write(path, content)
        return f"Wrote {path}."

    @tool
    async def edit_file(self, path: str, old: str, new: str) -> str:
        """Replace a piece of text that occurs exactly once in a file."""
        with _told_to_the_model():
            content = await self._box.read(path)
            if (count := content.count(old.encode()) if old or content else 1) != 1:
                raise ToolError(f"`old` occurs {count} times in the file, and must occur exactly once.")
            await self._box.write(path, content.replace(old.encode(), new.encode()))
        return f"Edited {path}."

    async def close(self) -> None:
        if self.sandbox:
            await self.sandbox.close()

    @property
    def _box(self) -> Sandbox:
        if self.sandbox is None:
            raise EnvError("This episode has not started, so it has no sandbox.")
        return self.sandbox


@contextlib.contextmanager
def _told_to_the_model() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ToolError(str(error)) from None
