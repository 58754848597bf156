"""Connects to MCP servers, and offers their tools in an environment that `make_environment` builds.

Each episode has its own connection to a URL. A command is started once for a run, and its episodes share it.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any, ClassVar, NamedTuple

import httpx2
import mcp
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from tokengym.environments.core.messages import Tool, ToolCall
from tokengym.environments.core.tools import cut_to, past_time_limit, tool_methods
from tokengym.environments.integrations.mcp_shapes import McpServer, as_tool, shown_result
from tokengym.environments.integrations.prompted import PromptedEnvironment
from tokengym.environments.integrations.schemes import bearer_header, read_variable
from tokengym.errors import EnvError, EnvUnavailable, UsageError

CONNECT_SECONDS = 120.0
_CLOSE_SECONDS = 10.0


class _Connection:
    """Connects at its first use, and again after a loss. A task of its own holds the client, as anyio requires."""

    def __init__(self, server: McpServer, http: httpx2.AsyncClient) -> None:
        self.server, self.http = server, http
        self._variables = {name: read_variable(name, "variables") for name in server.variables}
        self._holder: asyncio.Task[None] | None = None
        self._ending = asyncio.Event()

    async def ask(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        if self._holder is None or self._holder.done() or self._ending.is_set():
            self._client: asyncio.Future[mcp.Client] = asyncio.get_running_loop().create_future()
            self._ending = asyncio.Event()
            self._holder = asyncio.create_task(self._hold(self._client, self._ending))
        holder, opening, ending = self._holder, self._client, self._ending
        either: list[asyncio.Future[Any]] = [holder, opening]
        await asyncio.wait(either, timeout=CONNECT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        try:
            if not opening.done():
                raise (holder.done() and holder.exception()) or TimeoutError(f"{CONNECT_SECONDS:g} s passed")
            return await getattr(opening.result(), method)(*arguments, **keywords)
        except Exception as error:
            is_closed = isinstance(error, mcp.MCPError) and error.code == mcp.types.CONNECTION_CLOSED
            if opening.done() and not (is_closed or holder.done()):
                raise  # other episodes may share this connection, and it still works
            ending.set()
            if not opening.done():
                holder.cancel()
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            raise EnvUnavailable(f"{self.server.name} does not answer. {type(error).__name__}: {error}") from error

    async def close(self) -> None:
        if holder := self._holder:
            self._ending.set()
            if self._client.done():
                await asyncio.wait([holder], timeout=_CLOSE_SECONDS)
            holder.cancel()
            await asyncio.gather(holder, return_exceptions=True)

    async def _hold(self, opening: asyncio.Future[mcp.Client], ending: asyncio.Event) -> None:
        if command := self.server.command:
            # The client adds the few variables that are safe to pass on, such as PATH.
            start = mcp.StdioServerParameters(command=command[0], args=command[1:], env=self._variables)
            transport = stdio_client(start, errlog=None)  # type: ignore[arg-type]  # a notebook's stderr is no file
        else:
            transport = streamable_http_client(self.server.target, http_client=self.http)
        async with mcp.Client(transport) as client:
            opening.set_result(client)
            await ending.wait()


class _Offer(NamedTuple):
    tools: list[Tool]
    connections: dict[str, _Connection]
    """The connection for each tool's name."""


class WithMcpTools(PromptedEnvironment):
    _servers: ClassVar[list[McpServer]]
    _limits: ClassVar[tuple[float | None, int | None]]

    def __init__(self) -> None:
        self._own: dict[McpServer, _Connection] = {}

    @classmethod
    async def set_up_run(cls, options: Any) -> AsyncIterator[_Offer]:
        offer = _Offer([], {})
        async with contextlib.AsyncExitStack() as stack:
            for server in cls._servers:
                limits = httpx2.Limits(max_connections=None)
                http = httpx2.AsyncClient(headers=bearer_header(server.token_variable), timeout=None, limits=limits)
                connection = _Connection(server, await stack.enter_async_context(http))
                stack.push_async_callback(connection.close)
                for tool in await _tools_of(connection):
                    if tool.name in offer.connections or tool.name in tool_methods(cls):
                        raise UsageError(f"{server.name} has a tool {tool.name!r}, and another has that name too.")
                    offer.tools.append(as_tool(tool.name, tool.description, tool.input_schema))
                    offer.connections[tool.name] = connection
            yield offer

    def tools(self) -> list[Tool]:
        return [*super().tools(), *self.shared.tools]

    async def close(self) -> None:
        await asyncio.gather(*(connection.close() for connection in self._own.values()))

    async def _tokengym_call(self, call: ToolCall) -> object:
        if (connection := self.shared.connections.get(call.name)) is None:
            return await super()._tokengym_call(call)
        if not connection.server.command:
            connection = self._own.setdefault(connection.server, _Connection(connection.server, connection.http))
        seconds, characters = self._limits
        try:
            result = await connection.ask("call_tool", call.name, call.arguments, read_timeout_seconds=seconds)
        except mcp.MCPError as error:
            if error.code == mcp.types.REQUEST_TIMEOUT and seconds:
                return past_time_limit(seconds)
            if error.code != mcp.types.INVALID_PARAMS:
                raise EnvError(f"{connection.server.name} failed in {call.name!r}: {error}") from error
            return {"error": cut_to(characters, str(error))}
        except RuntimeError as error:  # as when a result does not fit the tool's own schema
            raise EnvError(f"{connection.server.name} failed in {call.name!r}: {error}") from error
        return shown_result(result.model_dump(mode="json"), characters)


async def _tools_of(connection: _Connection) -> list[mcp.types.Tool]:
    page = await connection.ask("list_tools")
    tools = list(page.tools)
    while page.next_cursor:
        tools += (page := await connection.ask("list_tools", cursor=page.next_cursor)).tools
    if not tools:
        raise UsageError(f"{connection.server.name} offers no tools.")
    return tools
