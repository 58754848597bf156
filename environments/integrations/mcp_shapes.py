"""Defines `McpServer`, and converts MCP's tools and results. None of this imports the `mcp` package."""

import shlex
import shutil
from collections.abc import Iterable
from typing import Any

from tokengym.environments.core.images import image_of
from tokengym.environments.core.messages import Tool, as_parts, joined_parts
from tokengym.environments.core.responses_api import marked_as_error
from tokengym.environments.core.tools import cut_to
from tokengym.environments.integrations.schemes import scheme_name
from tokengym.errors import EnvError, UsageError, require_extra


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
    """Return a tool's result as its text and images. The model is told of each other part, and no link is followed."""
    try:
        content = joined_parts([part for given in result.get("content") or () for part in _parts_of(given)])
        shown = cut_to(most_characters, content or result.get("structured_content") or "")
    except UsageError as error:
        raise EnvError(f"What an MCP tool returned cannot be shown to the model. {error}") from None
    if not result.get("is_error"):
        return shown
    return {"error": shown} if isinstance(shown, str) else marked_as_error(shown)


def _parts_of(given: dict[str, Any]) -> list[dict[str, Any]]:
    part, kind = given.get("resource") or given, given.get("type")
    if "text" in part:
        return as_parts(part["text"])
    if kind == "image" or ("blob" in part and str(part.get("mime_type") or part.get("mimeType")).startswith("image/")):
        return [image_of({"type": "image", "data": part.get("blob") or part.get("data")}).part()]
    return as_parts(part.get("uri") or f"[This {kind} cannot be shown.]")
