"""Serves a session's tools over MCP, at `mcp/SESSION`.

Starting and scoring stay in our protocol, away from the model.
"""

from typing import Any

import msgspec
from starlette.types import Message, Receive, Scope, Send

from tokengym.environments.core import wire
from tokengym.environments.core.messages import Reply, Tool, ToolCall
from tokengym.errors import EnvError
from tokengym.server.resources.dialects import native
from tokengym.server.resources.hosted import HostedSession
from tokengym.server.resources.request import RouteRequest
from tokengym.serving import guards
from tokengym.serving.guards import Refusal
from tokengym.serving.mcp_tools import serve_tools


async def serve(request: RouteRequest, scope: Scope, receive: Receive, send: Send) -> None:
    if not (session := request.route.removeprefix("mcp").strip("/")):
        raise Refusal("bad_request", "Tools belong to an episode. POST a task to v1/start, and connect to mcp/SESSION.")
    key = request.key(native.KIND, session)
    guards.check_nesting(body := await guards.read_body(scope, receive, request.store.settings.max_body))
    started = msgspec.json.decode(await request.store.apply(key, _started), type=wire.Started)
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_again() -> Message:
        return unread.pop() if unread else await receive()

    async def list_tools() -> list[Tool]:
        return started.opening.tools

    async def call_tool(call: ToolCall) -> list[dict[str, Any]]:
        async def take(episode: HostedSession) -> bytes:
            if episode.live().progress.done:
                raise Refusal("conflict", "The episode is over.")
            step = await episode.live().step(reply := Reply(calls=[call]))
            so_far = episode.record.transcript or started.opening.transcript
            episode.record.transcript = [*so_far, reply.to_message(), *step.messages]
            return msgspec.json.encode(step.messages)

        try:
            return msgspec.json.decode(await request.store.apply(key, take), type=list[dict[str, Any]])
        except Refusal as refusal:  # this goes to the model, so a failure's cause is kept for `v1/finish`
            is_plain = refusal.code == "conflict"
            raise EnvError(refusal.message if is_plain else "The environment is out of service.") from None

    await serve_tools(list_tools, call_tool, scope, receive_again, send)


async def _started(episode: HostedSession) -> bytes:
    if episode.record.failure:
        raise Refusal("episode_failed", "The environment is out of service.")
    episode.check_open()
    if "start" not in episode.record.answers:
        raise Refusal("conflict", "This session is played through v1/step.")
    return bytes(episode.record.answers["start"])
