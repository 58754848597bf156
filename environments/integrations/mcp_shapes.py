"""What of MCP needs no package: a server's address, and its tools and results as a model sees them."""

import shlex
import shutil
from collections.abc import Iterable
from typing import Any

from tokengym.environments.core.messages import Tool
from tokengym.environments.core.tools import cut_to
from tokengym.environments.integrations.schemes import scheme_name
from tokengym.errors import UsageError, require_extra


class McpServer:
    """An MCP server, to list among the `tools` of `make_environment`.

    Args:
        target: Its URL, or the command that starts it.
        token_variable: The name of the environment variable that holds a URL's bearer token.
        variables: The names of the environment variables that a command gets, beside HOME, LOGNAME, PATH, SHELL, TERM
            and USER. Its tools could show any of them to the model.
    """

    def __init__(self, target: str, token_variable: str = "", *, variables: str | Iterable[str] = ()) -> None:
        require_extra("mcp", "mcp")
        self.name, self.target, self.token_variable = scheme_name("mcp", target), target, token_variable
        self.variables = variables.replace(",", " ").split() if isinstance(variables, str) else list(variables)
        self.command = None if target.startswith(("http://", "https://")) else shlex.split(target)
        if self.command is not None and not shutil.which(next(iter(self.command), "")):
            raise UsageError(f"{self.name} is neither an http:// or https:// URL, nor a command on the PATH.")
        if self.command is None and self.variables:
            raise UsageError(f"{self.name} is a URL, so it takes a `token_variable`, and no `variables`.")


def as_tool(name: str, description: str | None, schema: dict[str, Any]) -> Tool:
    parameters = {"type": "object", "properties": {}} | schema
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": parameters}}


def shown_result(result: dict[str, Any], most_characters: int | None = None) -> object:
    """Its text. The model is told of each part that is not text."""
    parts = [(part.get("resource") or part, part.get("type")) for part in result.get("content") or ()]
    text = "\n".join(
        part["text"] if "text" in part else part.get("uri") or f"[This {kind} cannot be shown.]" for part, kind in parts
    )
    shown = cut_to(most_characters, text or result.get("structured_content") or "")
    return {"error": shown} if result.get("is_error") else shown
