"""The one loopback listener of a process, for all its episodes' endpoints. An episode's key opens that episode alone.

It has a thread of its own, so that it can tell an agent that has blocked its episode's loop by calling it.
"""

import asyncio
import contextlib
import importlib
import os
import re
import socket
import threading
from collections.abc import Coroutine
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from starlette.types import Receive, Scope, Send

from tokengym.errors import UsageError
from tokengym.sdk.chat_api import serving
from tokengym.sdk.chat_api.errors import ApiError
from tokengym.sdk.chat_api.serving import CODECS, Response
from tokengym.serving import guards
from tokengym.serving.mcp_tools import serve_tools
from tokengym.serving.open_files import raise_open_file_limit

if TYPE_CHECKING:
    from tokengym.sdk.chat_api.endpoint import EndpointSession

T = TypeVar("T")

BLOCKED_SECONDS = 60.0
_MAX_BODY = 2**26
_ROUTE = re.compile(rf"/episodes/(\w+)(?:/v1)*/({'|'.join(CODECS)}|models|mcp)/?")
_starting = threading.Lock()


class Listener:
    def __init__(self) -> None:
        import uvicorn

        raise_open_file_limit(65_536)  # an agent in this process holds both ends of its connections
        self.sessions: dict[str, EndpointSession] = {}
        door = socket.create_server(("127.0.0.1", 0), backlog=8192)
        self.url = f"http://127.0.0.1:{door.getsockname()[1]}"
        config = uvicorn.Config(self, lifespan="off", log_config=None, **guards.UVICORN_OPTIONS)
        threading.Thread(
            target=uvicorn.Server(config).run, args=[[door]], name="tokengym-endpoint", daemon=True
        ).start()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        id_, route = found.groups() if (found := _ROUTE.fullmatch(scope["path"])) else ("", "")
        session = self.sessions.get(id_)
        try:
            if session is None:
                raise ApiError(404, "not_found", "There is no such route, or its episode is over.")
            if route == "mcp":
                await self._serve_tools(session, scope, receive, send)
                return
            guards.check_bearer(scope, session.key, or_header=b"x-api-key")
            response = await self._answer(session, route, scope, receive)
        except Exception as failure:
            response = serving.failure_response(failure, route, scope["path"])
            if session:
                session.refusal = str(failure)
        await guards.respond(send, response.status, response.body, response.headers, response.content_type)

    async def _answer(self, session: "EndpointSession", route: str, scope: Scope, receive: Receive) -> Response:
        if route == "models":
            return serving.json_response({"object": "list", "data": [serving.model_card(session.tree.settings)]})
        body = await guards.read_body(scope, receive, _MAX_BODY)
        answering = serving.answer(session, route, CODECS[route](body), scope["headers"])
        return await serving.while_connected(_on(session.loop, answering), receive)

    async def _serve_tools(self, session: "EndpointSession", scope: Scope, receive: Receive, send: Send) -> None:
        # Many MCP clients take only a URL.
        in_url = [(b"key", scope["query_string"].removeprefix(b"key="))] * (not guards.header(scope, b"authorization"))
        guards.check_bearer({"headers": [*in_url, *scope["headers"]]}, session.key, or_header=b"key")
        with contextlib.suppress(ImportError):  # the first import takes a second, in which other episodes must go on
            await asyncio.to_thread(importlib.import_module, "mcp")
        await serve_tools(
            lambda: _on(session.loop, session.list_tools()),
            lambda call: _on(session.loop, session.call_tool(call)),
            scope,
            receive,
            send,
        )


def listener() -> Listener:
    with _starting:
        return _listener(os.getpid())


@cache
def _listener(pid: int) -> Listener:
    """Keyed by process, because a fork does not inherit the thread."""
    return Listener()


async def _on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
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
