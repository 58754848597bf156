"""Serves OpenEnv's WebSocket protocol, in which an action is one whole reply.

A connection plays one session at a time, and closing the connection ends that session.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec.json import encode
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect

from tokengym.environments.core.messages import Message, Reply, Task, Tool, ToolCall
from tokengym.environments.core.wire import Failure, MakeTasks
from tokengym.server.resources.hosted import HostedSession, SessionRecord, close
from tokengym.server.resources.request import RouteRequest
from tokengym.serving import guards
from tokengym.serving.guards import Refusal

_KIND = "openenv"
_CODES = {"bad_request": "VALIDATION_ERROR", "usage": "VALIDATION_ERROR", "full": "CAPACITY_REACHED"}


class TurnAction(msgspec.Struct, forbid_unknown_fields=True):
    """One turn: text, tool calls, or both."""

    content: str = ""
    calls: list[ToolCall] = []
    metadata: dict[str, Any] = {}


class TurnObservation(msgspec.Struct, omit_defaults=True):
    """The new chat messages. An episode's first observation also has the tools, and its last the metrics and notes."""

    messages: list[Message]
    tools: list[Tool] = []
    metrics: dict[str, float] = {}
    notes: dict[str, str] = {}


class TurnState(msgspec.Struct):
    episode_id: str | None = None
    step_count: int = 0


class _Reset(msgspec.Struct, forbid_unknown_fields=True):
    task: Task | None = None
    seed: int | None = None
    split: str = "train"
    options: dict[str, Any] = {}
    episode_id: str | None = None


class _ClientMessage(msgspec.Struct):
    type: str
    data: msgspec.Raw = msgspec.Raw(b"{}")


def schema() -> bytes:
    def whole(kind: type) -> Any:
        _, parts = msgspec.json.schema_components([kind])
        return parts.pop(kind.__name__) | ({"$defs": parts} if parts else {})

    return encode({"action": whole(TurnAction), "observation": whole(TurnObservation), "state": whole(TurnState)})


async def serve(
    request: RouteRequest, scope: Scope, receive: Receive, send: Send, refuse: Callable[[Exception], tuple[int, bytes]]
) -> None:
    socket, player, settings = WebSocket(scope, receive, send), _Player(request), request.store.settings
    try:
        guards.check_access(scope, settings.token, settings.no_token)
        if (origin := guards.header(scope, b"origin")) and urlsplit(origin).netloc != guards.header(scope, b"host"):
            raise Refusal("unauthorized", "A web page of another site may not connect.")
    except Refusal as refusal:
        refuse(refusal)
        return await socket.close()
    await socket.accept()
    try:
        while (message := await socket.receive())["type"] == "websocket.receive":
            try:
                if len(body := message.get("bytes") or (message.get("text") or "").encode()) > settings.max_body:
                    raise Refusal("too_large", f"The message is larger than the limit of {settings.max_body:,} bytes.")
                if (asked := guards.decode(body, _ClientMessage)).type == "close":
                    await player.end()
                    return await socket.close()
                answer = await player.answer(asked)
            except Exception as error:
                failure = msgspec.json.decode(refuse(error)[1], type=Failure)
                code = _CODES.get(failure.code, "EXECUTION_ERROR")
                answer = encode({"type": "error", "data": {"message": failure.error, "code": code}})
            await socket.send_text(answer.decode())
    except WebSocketDisconnect:
        pass
    finally:
        await player.end()


class _Player:
    """Answers the messages of one connection."""

    def __init__(self, request: RouteRequest) -> None:
        self._request, self._key, self._state = request, "", TurnState()

    async def answer(self, asked: _ClientMessage) -> bytes:
        if asked.type == "state":
            return encode({"type": "state", "data": self._state})
        if asked.type == "reset":
            return await self._reset(guards.decode(bytes(asked.data), _Reset))
        if asked.type == "step":
            return await self._step(guards.decode(bytes(asked.data), TurnAction))
        raise Refusal("bad_request", f"Unknown message type {asked.type!r:.40}. Valid: reset, step, state, close.")

    async def end(self) -> None:
        key, self._key = self._key, ""
        if key:
            with contextlib.suppress(Refusal):  # it has expired, or will
                await self._request.store.apply(key, close)

    async def _reset(self, asked: _Reset) -> bytes:
        host, task = self._request.host, asked.task
        if task is None:
            making = MakeTasks(
                asked.split, secrets.randbits(32) if asked.seed is None else asked.seed, 1, asked.options
            )
            (task,) = await asyncio.to_thread(host.make_tasks, making)

        async def begin(episode: HostedSession) -> bytes:
            opening = await episode.start()
            episode.record.transcript = opening.transcript
            return _observed(TurnObservation(opening.messages, opening.tools), None, False)

        await self.end()
        self._key = self._request.key(_KIND, secrets.token_urlsafe(16))
        self._state = TurnState(asked.episode_id or secrets.token_hex(8))
        return await self._request.store.apply(self._key, begin, SessionRecord(host.name, task, asked.options))

    async def _step(self, action: TurnAction) -> bytes:
        async def take(episode: HostedSession) -> bytes:
            session, reply = episode.live(), Reply(action.content, action.calls)
            earned = session.progress.earned
            step = await session.step(reply)
            episode.record.transcript += [reply.to_message(), *step.messages]
            if not step.done:
                return _observed(TurnObservation(step.messages), step.reward, False)
            outcome = await episode.finish(episode.record.transcript)
            return _observed(
                TurnObservation(step.messages, [], outcome.metrics, outcome.notes), outcome.reward - earned, True
            )

        if not self._key:
            raise Refusal("no_session", "There is no episode yet. Call reset first.")
        answer = await self._request.store.apply(self._key, take)
        self._state.step_count += 1
        return answer


def _observed(observation: TurnObservation, reward: float | None, done: bool) -> bytes:
    return encode({"type": "observation", "data": {"observation": observation, "reward": reward, "done": done}})
