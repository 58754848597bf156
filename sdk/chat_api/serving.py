"""What the gateway and an episode's endpoint both do with a request: pick its codec, and shape the answer."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, NamedTuple

import msgspec

from tokengym.sdk.chat_api.chat import ChatCompletions
from tokengym.sdk.chat_api.errors import as_api_error, log
from tokengym.sdk.chat_api.matching import Said
from tokengym.sdk.chat_api.messages import Messages
from tokengym.sdk.chat_api.request import Codec
from tokengym.sdk.chat_api.responses import Responses
from tokengym.sdk.chat_api.session import ApiSession
from tokengym.sdk.records.trajectory import RunSettings

Headers = Iterable[tuple[bytes, bytes]]

COUNT_TOKENS = "messages/count_tokens"
CODECS: dict[str, type[Codec]] = {
    "chat/completions": ChatCompletions,
    "responses": Responses,
    "messages": Messages,
    COUNT_TOKENS: Messages,
}
"""By the route after `/v1/`."""

_EVENTS = b"text/event-stream; charset=utf-8"


class Response(NamedTuple):
    body: bytes
    status: int = 200
    headers: tuple[tuple[bytes, bytes], ...] = ()
    content_type: bytes = b"application/json"


def json_response(value: object) -> Response:
    return Response(msgspec.json.encode(value))


async def answer(session: ApiSession, route: str, codec: Codec, headers: Headers, replays: bool = False) -> Response:
    if route == COUNT_TOKENS:
        return json_response({"input_tokens": session.count_tokens(codec)})
    # The openai and anthropic clients number their tries.
    is_retry = any(name == b"x-stainless-retry-count" and value != b"0" for name, value in headers)
    try:
        turns, prefix = await session.answer(codec, is_retry, replays)
    except Exception as failure:
        error = as_api_error(failure)
        if codec.stream and (events := codec.failure_events(error)):
            return Response(events, content_type=_EVENTS)
        raise error from None
    return reply(codec, turns, session.tree.settings.model, prefix)


def reply(codec: Codec, turns: list[Said], model: str | None, prefix: str) -> Response:
    whole, headers = codec.reply(turns, model or "policy"), ((b"x-tokengym-prefix", prefix.encode()),)
    if codec.stream:
        return Response(codec.events(whole), 200, headers, _EVENTS)
    return Response(msgspec.json.encode(whole), 200, headers)


def failure_response(failure: Exception, route: str, path: str) -> Response:
    error = as_api_error(failure)
    log.warning("%d for %r: %r", error.status, path[:300], str(error)[:500])
    advice = (b"x-should-retry", b"true" if error.worth_retrying else b"false")  # both makers' clients obey it
    return Response(msgspec.json.encode(CODECS.get(route, Codec).failure(error)), error.status, (advice,))


def model_card(run: RunSettings) -> dict[str, Any]:
    card = {"id": run.model or "policy", "object": "model", "created": 0}
    card |= {"root": run.tokenizer, "max_model_len": run.max_context}
    return card | {"owned_by": "vllm"}  # SMG registers only a worker whose owner it knows


async def while_connected(work: Coroutine[Any, Any, Response], receive: Callable[[], Awaitable[Any]]) -> Response:
    """Give the work up if the client leaves. Once the body is read, that is the only message that can come."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else Response(b"", 499)
    finally:
        working.cancel()
        leaving.cancel()
