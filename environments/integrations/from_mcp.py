"""The scheme `mcp:`, which makes an environment of a server's tools and a reward that the user names."""

from typing import Any

from tokengym.environments.core.importing import import_named
from tokengym.environments.integrations.functions import make_environment
from tokengym.environments.integrations.mcp_shapes import McpServer
from tokengym.environments.integrations.schemes import read_options
from tokengym.errors import UsageError


def adapt(target: str, options: dict[str, Any]) -> type[Any]:
    own = {"reward": "", "prompt": "", "system": "", "token_variable": "", "variables": ()}
    given = read_options(options, own | {"tool_timeout": 60.0, "max_tool_output": 20_000})
    # Asked for first, so that a row of a task file cannot start a command that the caller has not named.
    if not (isinstance(given["reward"], str) and ":" in given["reward"]):
        raise UsageError(
            "An MCP server gives only tools. Name a reward in the option `reward`, as module:function, "
            'or in Python use make_environment(tools=["mcp:..."], reward=function).'
        )
    server = McpServer(target, given.pop("token_variable"), variables=given.pop("variables"))
    given |= {"reward": import_named(given["reward"]), "prompt": given["prompt"] or None}
    return make_environment(tools=[server], **given)
