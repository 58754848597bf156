"""The ASGI application that serves the chat APIs. The endpoints of a process and the gateway are each one of these."""

import asyncio
import re
from collections.abc import Coroutine, Iterable, Mapping
from typing import Any, NamedTuple

import msgspec
from starlette.types import Receive, Scope, Send

from tokengym.sdk.chat_api.chat import ChatCompletionsRequest
from tokengym.sdk.chat_api.errors import ApiError, as_api_error, invalid, log
from tokengym.sdk.chat_api.matching import ChatTurn
from tokengym.sdk.chat_api.messages import MessagesRequest
from tokengym.sdk.chat_api.request import ChatRequest, ReplyContext
from tokengym.sdk.chat_api.responses import ResponsesRequest
from tokengym.sdk.chat_api.session import ChatSession
from tokengym.sdk.policies.token import TokenCompleter
from tokengym.sdk.records.trajectory import RunSettings
from tokengym.serving import guards

Headers = Iterable[tuple[bytes, bytes]]

COUNT_TOKENS = "messages/count_tokens"
APIS: dict[str, type[ChatRequest]] = {
    "chat/completions": ChatCompletionsRequest,
    "responses": ResponsesRequest,
    "messages": MessagesRequest,
    COUNT_TOKENS: MessagesRequest,
}
"""The kind of request that each route after `/v1/` takes."""
CHAT_ROUTES = {route: f"POST /v1/{route}" for route in APIS} | {"models": "GET /v1/models"}

_EVENTS = b"text/event-stream; charset=utf-8"
_ONE_MODEL = re.compile(r"(?:/sessions/(.+?))?/v1/models/(.+)")
_LONGEST_SESSION_ID = 256


class HttpResponse(NamedTuple):
    body: bytes
    status: int = 200
    content_type: bytes = guards.JSON
    prefix: str = ""
    """For a reply, where its prompt came from."""
    error: ApiError | None = None


class HttpCall(NamedTuple):
    """An HTTP request, with the route and the session that it names."""

    scope: Scope
    receive: Receive
    send: Send
    route: str
    session_id: str


class ChatApp:
    """Routes each request, and writes its response or its error. A subclass says where its sessions are.

    Args:
        routes: The methods and the path of each route, by the path's last words. They include `CHAT_ROUTES`.
        max_body: The most bytes in a request.
    """

    def __init__(self, routes: Mapping[str, str], max_body: int) -> None:
        self._routes, self._max_body = routes, max_body
        self._path = re.compile(rf"(?:/v1)?(?:/sessions/(.+?))?(?:/v1)*/({'|'.join(routes)})")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].removeprefix(scope.get("root_path", "")).rstrip("/")[: 4 * _LONGEST_SESSION_ID]
        session_id, route, model = "", "", None
        if found := self._path.fullmatch(path):
            session_id, route = found.groups("")
        elif found := _ONE_MODEL.fullmatch(path):
            (session_id, model), route = found.groups(""), "models"
        session_id = session_id or guards.header(scope, b"x-session-id").decode(errors="replace")
        call = HttpCall(scope, receive, send, route, session_id)
        try:
            response = await self._route(call, model)
        except Exception as failure:
            error = as_api_error(failure)
            log.warning("%d for %r: %r", error.status, path[:300], str(error)[:500])
            body = msgspec.json.encode(APIS.get(route, ChatRequest).failure(error))
            response = HttpResponse(body, error.status, error=error)
        if response:
            self._note_response(call, response)
            await guards.respond(send, response.status, response.body, _headers(response), response.content_type)

    async def _route(self, call: HttpCall, model: str | None) -> HttpResponse | None:
        self._check_access(call)
        if not call.route:
            raise ApiError(
                404, "not_found", f"There is no such route. These exist: {', '.join(self._routes.values())}."
            )
        if call.scope["method"] not in (methods := self._routes[call.route].split()[0]).split(","):
            raise ApiError(405, "method_not_allowed", f"This route takes {methods}.")
        if len(call.session_id) > _LONGEST_SESSION_ID:
            raise invalid("X-Session-ID", f"A session's ID has {_LONGEST_SESSION_ID} characters at most.")
        if call.route == "models":
            return _models(self._run_settings(call), model)
        if call.route not in APIS:
            return await self._serve_own_route(call)
        body = await guards.read_body(call.scope, call.receive, self._max_body)
        return await _while_connected(self._answer(call, body), call.receive)

    def _check_access(self, call: HttpCall) -> None:
        """Raise unless the request has the key that it needs."""
        raise NotImplementedError

    def _run_settings(self, call: HttpCall) -> RunSettings:
        """Return the settings of the policy that would answer."""
        raise NotImplementedError

    async def _answer(self, call: HttpCall, body: bytes) -> HttpResponse:
        """Find a chat request's session, and call `answer` where that session lives."""
        raise NotImplementedError

    async def _serve_own_route(self, call: HttpCall) -> HttpResponse | None:
        """Serve a route that is not among `CHAT_ROUTES`. Return None if the response has been sent already."""
        raise NotImplementedError

    def _note_response(self, call: HttpCall, response: HttpResponse) -> None:
        """Take note of a response just before it is sent."""
        raise NotImplementedError


async def answer(session: ChatSession, route: str, request: ChatRequest, headers: Headers) -> HttpResponse:
    """Answer a chat request in its session."""
    if route == COUNT_TOKENS:
        return json_response({"input_tokens": session.count_tokens(request)})
    # The openai and anthropic clients number their tries.
    is_retry = any(name == b"x-stainless-retry-count" and value != b"0" for name, value in headers)
    try:
        turns, prefix = await session.answer(request, is_retry)
    except Exception as failure:
        error = as_api_error(failure)
        if request.stream and (events := request.failure_events(error)):
            return HttpResponse(events, content_type=_EVENTS)
        raise error from None
    completer = session.tree.completer
    decode = completer.chat_format.codec.decode if isinstance(completer, TokenCompleter) else None
    context = ReplyContext(session.tree.settings.model or "policy", session.options.token_fields, decode)
    return reply_response(request, turns, context, prefix)


def reply_response(request: ChatRequest, turns: list[ChatTurn], context: ReplyContext, prefix: str) -> HttpResponse:
    """Write a reply in the request's API, whole or as a stream."""
    reply = request.reply(turns, context)
    if request.stream:
        return HttpResponse(request.events(reply), content_type=_EVENTS, prefix=prefix)
    return HttpResponse(msgspec.json.encode(reply), prefix=prefix)


def json_response(value: object) -> HttpResponse:
    return HttpResponse(msgspec.json.encode(value))


def _headers(response: HttpResponse) -> Headers:
    if response.error:  # the openai and anthropic clients obey this header
        return [(b"x-should-retry", b"true" if response.error.worth_retrying else b"false")]
    return [(b"x-tokengym-prefix", response.prefix.encode())] if response.prefix else []


def _models(run: RunSettings, wanted: str | None) -> HttpResponse:
    card: dict[str, Any] = {"id": run.model or "policy", "object": "model", "created": 0}
    card |= {"root": run.tokenizer, "max_model_len": run.max_context}
    card |= {"owned_by": "vllm"}  # SMG registers only a worker whose owner it knows
    if wanted not in (None, card["id"]):
        raise ApiError(404, "model_not_found", f"The only model here is {card['id']!r}.", "model")
    return json_response(card if wanted else {"object": "list", "data": [card]})


async def _while_connected(work: Coroutine[Any, Any, HttpResponse], receive: Receive) -> HttpResponse:
    """Await `work`, and cancel it if the client leaves. Once the body is read, `receive` can report nothing else."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else HttpResponse(b"", 499)
    finally:
        working.cancel()
        leaving.cancel()
