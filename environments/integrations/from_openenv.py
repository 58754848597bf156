"""Adapts `openenv:URL`. Each episode has its own WebSocket, and a task holds the arguments of `reset`.

An action with one text field is the reply's text. MCP tools are offered as they are, and any other action as a tool.
"""

import asyncio
import contextlib
import logging
import random
from collections.abc import AsyncIterator, Iterator
from functools import cache
from typing import Any, ClassVar

import cachetools
import httpx
import msgspec
import websockets
import yarl

from tokengym.environments.core.messages import Content, Message, Task, Tool, ToolCall, content_of
from tokengym.environments.core.tools import ToolEnvironment
from tokengym.environments.integrations.mcp_shapes import as_tool, shown_result
from tokengym.environments.integrations.schemes import bearer_header, read_options
from tokengym.environments.integrations.seeded import Seed, draw_seed
from tokengym.errors import EnvError, EnvUnavailable, UsageError

_MCP_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")
_LARGEST_MESSAGE = 100 * 2**20
_POLL_SECONDS = 0.05
_log = logging.getLogger("tokengym")


class _Answer(msgspec.Struct):
    type: str
    data: dict[str, Any] = {}


class _Server:
    """What a run knows about the OpenEnv server."""

    def __init__(self, action: dict[str, Any]) -> None:
        fields = {name: field for name, field in action.get("properties", {}).items() if name != "metadata"}
        self.action: dict[str, Any] = action | {"properties": fields}
        self.has_mcp_tools = action.get("title") in _MCP_ACTIONS
        only = next(iter(fields)) if len(fields) == 1 else None
        self.text_field = only if only and fields[only].get("type") == "string" and "enum" not in fields[only] else None
        self.queue = asyncio.Lock()
        """Only the first of those who wait for room asks for it."""
        self.openings: cachetools.LRUCache[str, int] = cachetools.LRUCache(256)


class FromOpenEnv(ToolEnvironment):
    deterministic = blocking = False
    url: ClassVar[yarl.URL]
    settings: ClassVar[dict[str, str]]
    shared: _Server
    _socket: websockets.ClientConnection | None = None

    @classmethod
    def tasks(cls, options: Any, split: str, rng: random.Random) -> Iterator[Seed]:
        yield Seed(draw_seed(split, rng))

    @classmethod
    async def set_up_run(cls, options: Any) -> AsyncIterator[_Server]:
        try:
            async with httpx.AsyncClient(headers=bearer_header(cls.settings["token_variable"]), timeout=30) as client:
                response = await client.get(str((cls.url / "schema").with_query(cls.url.query)))
        except httpx.TransportError as error:
            raise EnvUnavailable(f"{cls.name} does not answer. {type(error).__name__}: {error}") from None
        try:
            server = _Server(response.json()["action"])
        except (ValueError, KeyError, TypeError, AttributeError):
            advice = "Name its token in `token_variable`." if response.status_code in (401, 403) else "Is it OpenEnv?"
            raise UsageError(f"{cls.name} answered {response.status_code}, with no action schema. {advice}") from None
        yield server

    async def prompt(self) -> list[Message]:
        reset = {name: value for name, value in self.task.items() if name != "env"}
        if (answer := await self._reset(reset)).type == "error":
            async with self.shared.queue:
                _warn_once(f"{self.name} is full, so episodes wait for room. Set `concurrency` to its capacity.")
                while (answer := await self._reset(reset)).type == "error":
                    await asyncio.sleep(_POLL_SECONDS)
        shown, self._tools = _shown(answer.data.get("observation")), []
        if self.shared.openings.setdefault(repr(reset), hash(str(shown))) != hash(str(shown)):
            _warn_once(f"{self.name} opens one task in different ways, so a group's episodes may not be comparable.")
        if self.shared.has_mcp_tools:
            listed = (await self._ask("step", {"type": "list_tools"})).data["observation"]["tools"]
            self._tools = [as_tool(tool["name"], tool["description"], tool["input_schema"]) for tool in listed]
        elif not self.shared.text_field:
            self._tools = [as_tool("act", self.shared.action.get("description") or "Act.", self.shared.action)]
        system = self.settings["system"]
        return [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": shown}]

    def tools(self) -> list[Tool]:
        return self._tools

    async def on_text(self, text: str) -> Content | None:
        if not self.shared.text_field:
            return None
        return _shown(await self._act({self.shared.text_field: text}))

    async def close(self) -> None:
        if self._socket is not None:
            await self._socket.close()

    async def _tokengym_call(self, call: ToolCall) -> object:
        if not self.shared.has_mcp_tools:
            return _shown(await self._act(call.arguments))
        seen = await self._act({"type": "call_tool", "tool_name": call.name, "arguments": call.arguments})
        if isinstance(error := seen.get("error"), dict):
            if error.get("error_type") == "transport_error":
                raise EnvError(f"{self.name} could not reach its tool {call.name!r}: {error.get('message')}")
            return {"error": error.get("message")}
        result = seen.get("result", seen)
        return shown_result(result) if isinstance(result, dict) and "content" in result else _shown(result)

    async def _act(self, action: dict[str, Any]) -> Any:
        """Send an action, and return the observation, or else what is wrong with the action."""
        answer = await self._ask("step", action, tolerated="VALIDATION_ERROR")
        if answer.type == "error":
            faults = [f"{'.'.join(map(str, e.get('loc', ())))}: {e.get('msg')}" for e in answer.data.get("errors", ())]
            return {"error": f"Invalid action. {'; '.join(faults) or answer.data.get('message')}"}
        self.add_reward(answer.data.get("reward") or 0.0)
        if answer.data.get("done"):
            self.end_episode()
        return answer.data.get("observation", {})

    async def _reset(self, arguments: Task) -> _Answer:
        """Connect and start an episode. The answer is an error only if the server is full."""
        await self.close()
        address = (self.url / "ws").with_query(self.url.query).with_scheme(self.url.scheme.replace("http", "ws"))
        try:
            self._socket = await websockets.connect(
                str(address),
                additional_headers=bearer_header(self.settings["token_variable"]),
                max_size=_LARGEST_MESSAGE,
                open_timeout=None,  # a server that is busy with a step answers late, and `env_timeout` bounds both
                ping_timeout=None,
            )
        except (OSError, websockets.WebSocketException) as error:
            raise EnvUnavailable(f"{self.name} takes no connection. {type(error).__name__}: {error}") from None
        return await self._ask("reset", arguments, tolerated="CAPACITY_REACHED")

    async def _ask(self, kind: str, data: dict[str, Any], tolerated: str = "") -> _Answer:
        assert self._socket is not None
        try:
            with contextlib.suppress(websockets.ConnectionClosed):  # it may have said why, which is still to be read
                await self._socket.send(msgspec.json.encode({"type": kind, "data": data}), text=True)
            answer = msgspec.json.decode(await self._socket.recv(), type=_Answer)
        except websockets.ConnectionClosed as error:
            raise EnvUnavailable(f"{self.name} closed the connection: {error}") from None
        if answer.type == "error" and answer.data.get("code") != tolerated:
            raise EnvError(f"{self.name} failed in `{kind}`: {answer.data.get('message')} ({answer.data.get('code')})")
        return answer


def _shown(observation: Any) -> Content:
    """Return an observation as JSON, or as text if it has one text field. Metadata shows only if there is no more."""
    if isinstance(observation, dict):
        observation = {name: value for name, value in observation.items() if name != "metadata"} or observation
        if len(observation) == 1 and isinstance(text := next(iter(observation.values())), str):
            return content_of(text)
    return content_of(observation)


@cache
def _warn_once(text: str) -> None:
    _log.warning("%s", text)


def adapt(target: str, options: dict[str, Any]) -> type[FromOpenEnv]:
    url = yarl.URL(target)
    if url.scheme not in ("http", "https", "ws", "wss") or not url.host:
        raise UsageError("Give the URL of a running server, as in openenv:http://127.0.0.1:8000.")
    base = url.with_scheme(url.scheme.replace("ws", "http")).with_path(url.path.rstrip("/").removesuffix("/ws"))
    settings = read_options(options, {"system": "", "token_variable": ""})
    return type("Adapted", (FromOpenEnv,), {"url": base.with_query(url.query), "settings": settings})
