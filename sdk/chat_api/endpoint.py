"""Serves one seat of an episode to an agent that speaks a chat API, and the environment's tools over MCP."""

import asyncio
import contextlib
import importlib
import os
import secrets
import socket
import threading
from collections.abc import AsyncIterator, Coroutine
from functools import cache
from typing import Any, Self, TypeVar

from msgspec import Struct

from tokengym.environments.core.messages import Message, Reply, Tool, ToolCall
from tokengym.errors import LimitReached, UsageError
from tokengym.sdk import spawned
from tokengym.sdk.chat_api import matching
from tokengym.sdk.chat_api.app import APIS, CHAT_ROUTES, ChatApp, HttpCall, HttpResponse, answer
from tokengym.sdk.chat_api.errors import MAYBE_CACHED, ApiError, warn_once
from tokengym.sdk.chat_api.matching import ChatTurn
from tokengym.sdk.chat_api.session import ChatSession, SessionOptions
from tokengym.sdk.episodes.environment import EnvDriver
from tokengym.sdk.episodes.tree import Tree
from tokengym.sdk.options import SamplingOptions
from tokengym.sdk.records.trajectory import RunSettings
from tokengym.serving import guards
from tokengym.serving.mcp_tools import serve_tools
from tokengym.serving.open_files import raise_open_file_limit

T = TypeVar("T")

BLOCKED_SECONDS = 60.0
_MAX_BODY = 2**26
_starting = threading.Lock()


class Endpoint(Struct, frozen=True):
    """The addresses and the key with which an agent that speaks a chat API plays one episode."""

    openai_url: str
    """The base URL for an OpenAI client. It serves chat completions and Responses."""
    anthropic_url: str
    """The base URL for an Anthropic client."""
    mcp_url: str
    """The URL at which an MCP client finds the environment's tools. It includes the key, and needs the `mcp` extra."""
    key: str
    """The API key, which is valid for this episode alone."""

    @property
    def env(self) -> dict[str, str]:
        """Environment variables that point those clients here, and `TOKENGYM_MCP_URL`.

        They also turn off the clients' uploads.
        """
        return {
            **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), self.openai_url),
            **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), self.key),
            "ANTHROPIC_BASE_URL": self.anthropic_url,
            "TOKENGYM_MCP_URL": self.mcp_url,
            # Claude Code would give some of its work to a second model, which an episode refuses.
            **{f"ANTHROPIC_DEFAULT_{size}_MODEL": "policy" for size in ("HAIKU", "SONNET", "OPUS")},
            # Or these two would upload each episode, or report on it.
            **dict.fromkeys(("OPENAI_AGENTS_DISABLE_TRACING", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"), "1"),
        }


class ServedSeat:
    """Serves one seat's chat session and its environment's tools, for the length of an `async with` block."""

    def __init__(self, tree: Tree, env: EnvDriver | None, sampling: SamplingOptions) -> None:
        tree.check_in_play()
        self.tree, self.session = tree, ChatSession(tree, SessionOptions(sampling=sampling))
        self.key, self.loop = f"tg-{secrets.token_hex(24)}", asyncio.get_running_loop()
        with _starting:
            self._server = _server_of(os.getpid())
        self._env, self._id = env, secrets.token_hex(8)
        url = f"{self._server.url}/sessions/{self._id}"
        self.endpoint = Endpoint(f"{url}/v1", url, f"{url}/mcp?key={self.key}", self.key)
        self.refusal = ""
        """The last error that the agent was sent."""
        self.final: ChatTurn | None = None
        """The last turn of the main conversation. It is set on exit."""
        self._caller: ChatTurn | None = None
        self._running_tools: set[asyncio.Future[Any]] = set()

    async def __aenter__(self) -> Self:
        self._server.seats[self._id] = self
        return self

    async def __aexit__(self, *_: object) -> None:
        del self._server.seats[self._id]
        self.session.close()
        played = self.session.played()
        unseen = {turn.node for turn in self.session.turns} - {turn.node for turn in played}
        self.tree.nodes = [node for node in self.tree.nodes if node not in unseen]
        self.final = matching.main_turn(played)
        for turn in played:
            turn.node.is_aside = turn is not self.final
        await spawned.cancel(self._running_tools)

    def cause_of_failure(self) -> Exception | None:
        """Return the outage or the limit that made the agent fail. Its own exception or exit status hides that."""
        if outage := next(iter(self.tree.outages.values()), None):
            return outage
        limit, last = self.tree.limit, max(self.session.turns, key=lambda turn: turn.node.call, default=None)
        if limit and limit.call > (last.node.call if last else 0):
            return limit.error
        if last and last.node.completion.cut_off:
            return LimitReached("The agent gave up after a reply that was cut off.", last.node.completion.cut_off)
        return None

    async def submit_final(self) -> None:
        """Send the final reply to an environment that is not yet done.

        Calls that the agent has run itself are left out.
        """
        env, final = self._env, self.final
        if env is None or env.is_done or final is None or (self.tree.limit and self.tree.limit.call > final.node.call):
            return
        reply, offered = final.node.reply, {tool["function"]["name"] for tool in await self.list_tools()}
        are_pending = final is not self._caller and all(call.name in offered for call in reply.calls)
        await env.step(reply if are_pending else Reply(reply.content, cut_off=reply.cut_off))

    async def list_tools(self) -> list[Tool]:
        return (await self._env.start()).tools if self._env else []

    async def call_tool(self, call: ToolCall) -> list[Message]:
        """Run a call that came over MCP. Its reward goes to the latest turn that made calls."""
        if self._env is None:
            raise UsageError("This episode has no environment, so it has no tools.")
        if self.session.closed:
            raise UsageError("This endpoint is closed.")
        self._caller = caller = next((turn for turn in reversed(self.session.turns) if turn.node.reply.calls), None)
        self._running_tools.add(running := asyncio.ensure_future(self._env.step(Reply(calls=[call]))))
        running.add_done_callback(self._running_tools.discard)
        await asyncio.wait([running])
        if running.cancelled():
            raise UsageError("The endpoint was closed before this call ended.")
        step = running.result()
        if caller:
            caller.node.reward += step.reward
        return step.messages


class EndpointServer(ChatApp):
    """Serves all the endpoints of a process on one loopback port. A seat's key opens that seat alone.

    It has a thread of its own, so that it can still answer an agent that has blocked its episode's event loop.
    """

    def __init__(self) -> None:
        import uvicorn

        super().__init__(CHAT_ROUTES | {"mcp": "POST,GET,DELETE /mcp"}, _MAX_BODY)
        raise_open_file_limit(65_536)  # an agent in this process holds both ends of its connections
        self.seats: dict[str, ServedSeat] = {}
        listening = socket.create_server(("127.0.0.1", 0), backlog=8192)
        self.url = f"http://127.0.0.1:{listening.getsockname()[1]}"
        server = uvicorn.Server(uvicorn.Config(self, lifespan="off", log_config=None, **guards.UVICORN_OPTIONS))
        threading.Thread(target=server.run, args=[[listening]], name="tokengym-endpoint", daemon=True).start()

    def _seat(self, call: HttpCall) -> ServedSeat:
        if (seat := self.seats.get(call.session_id)) is None:
            raise ApiError(404, "not_found", "There is no such route, or its episode is over.")
        return seat

    def _check_access(self, call: HttpCall) -> None:
        scope = call.scope
        if call.route == "mcp" and not guards.header(scope, b"authorization"):  # many MCP clients take only a URL
            scope = {"headers": [(b"x-api-key", scope["query_string"].removeprefix(b"key="))]}
        guards.check_bearer(scope, self._seat(call).key, or_header=b"x-api-key")

    def _run_settings(self, call: HttpCall) -> RunSettings:
        return self._seat(call).tree.settings

    async def _answer(self, call: HttpCall, body: bytes) -> HttpResponse:
        seat = self._seat(call)
        request = seat.session.reader.request(APIS[call.route], body)
        await request.check_new_images()
        return await _run_on(seat.loop, answer(seat.session, call.route, request, call.scope["headers"]))

    async def _serve_own_route(self, call: HttpCall) -> None:
        seat = self._seat(call)
        with contextlib.suppress(ImportError):  # the first import takes a second, in which other episodes must go on
            await asyncio.to_thread(importlib.import_module, "mcp")
        await serve_tools(
            lambda: _run_on(seat.loop, seat.list_tools()),
            lambda tool_call: _run_on(seat.loop, seat.call_tool(tool_call)),
            call.scope,
            call.receive,
            call.send,
        )

    def _note_response(self, call: HttpCall, response: HttpResponse) -> None:
        if response.error and (seat := self.seats.get(call.session_id)):
            seat.refusal = str(response.error)


@cache
def _server_of(pid: int) -> EndpointServer:
    """Start the server of this process. A fork needs its own, since it does not inherit the thread."""
    return EndpointServer()


async def _run_on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Await `work` on an episode's event loop. Raise if that loop is blocked and does not begin it."""
    begun = False

    async def begin() -> T:
        nonlocal begun
        begun = True
        return await work

    result = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(begin(), loop))
    with contextlib.ExitStack() as stack:
        stack.callback(result.cancel)
        await asyncio.wait([result], timeout=BLOCKED_SECONDS)
        if not begun:
            raise UsageError(
                "The episode's event loop is blocked, most likely by this very request. In an agent, use an async "
                "client, or run the blocking one with asyncio.to_thread."
            )
        return await result


@contextlib.asynccontextmanager
async def serving(tree: Tree, env: EnvDriver | None, sampling: SamplingOptions) -> AsyncIterator[Endpoint]:
    """Serve a seat for the length of a block. If a limit or an outage made the block fail, raise that instead."""
    async with ServedSeat(tree, env, sampling) as seat:
        try:
            yield seat.endpoint
        except Exception as error:
            if (cause := seat.cause_of_failure()) and cause is not error:
                raise cause from error
            raise
    if tree.name is None and not (tree.calls or seat.refusal):
        warn_once(f"An episode's endpoint got no request, so the model had no part in its reward. {MAYBE_CACHED}")
