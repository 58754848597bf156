"""Plays through a hosted chat model, with the `openai` package. Its records hold messages, and no tokens.

A call with bad arguments goes back to the model as feedback; an outage is an error; no message holds a key.
"""

import asyncio
import itertools
import os
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace
from yarl import URL

from tokengym.environments.core.images import is_image_part
from tokengym.environments.core.messages import Message, Reply, as_text
from tokengym.errors import ContextOverflow, EngineError, EngineUnavailable, SchemaIgnored, Unsupported, UsageError
from tokengym.sdk import http
from tokengym.sdk.engines.http_engine import PROBE_SECONDS, HttpServer, Usage
from tokengym.sdk.policies.base import DEFAULT_MAX_TOKENS, Completer
from tokengym.sdk.policies.constraints import broken_calls, fault_in_json, strict_schemas, validator_of
from tokengym.sdk.records.trajectory import RunSettings
from tokengym.sdk.types import Completion, Query, Sampling

if TYPE_CHECKING:
    from openai import AsyncOpenAI

_OVERFLOW = re.compile(r"context.(length|window|size)|maximum model length|(prompt|input) is too long", re.IGNORECASE)
_FRESH_SECONDS = 10.0
"""A host that answered this recently is not asked for its models again, as each of a judge's calls would do."""
_UNFINISHED = ("abort", "error", "cancelled")
_SENT_BACK = ("reasoning_content", "reasoning", "reasoning_details")
"""Some hosts need their own reasoning back within a tool loop, under the name that they gave it."""


class _Function(Struct):
    name: str | None = None
    arguments: Any = None


class _Call(Struct):
    function: _Function
    id: str | None = None
    extra_content: Any = None
    """Gemini's signature of its reasoning."""


class _Message(Struct):
    content: str | list[dict[str, Any]] | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: Any = None


class _Choice(Struct):
    message: _Message
    finish_reason: str | None = None


class _Answer(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1)]
    usage: Usage | None = None


class _Model(Struct):
    id: str


class _Models(Struct):
    data: list[_Model]


class _Refused(EngineError):
    """A 400: the host will not take the request as it is."""


class HostedCompleter(HttpServer, Completer):
    name = "chat"

    def __init__(
        self,
        url: str,
        *,
        model: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = 600.0,
        retries: int = 4,
    ) -> None:
        super().__init__(url, api_key=api_key or os.environ.get("OPENAI_API_KEY"), headers=headers)
        address = URL(url.strip())
        self.url = str(address.with_path(address.path.rstrip("/").removesuffix("/chat/completions") or "/v1"))
        self.model = model
        self._answered_at = -_FRESH_SECONDS
        self._query, self._timeout, self._retries = dict(address.query), timeout, retries
        self._refused: set[str] = set()
        """The optional fields that this host has turned down."""
        self._clients: dict[asyncio.AbstractEventLoop, tuple[AsyncOpenAI, AsyncGenerator[None, None]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_clients": {}}

    @asynccontextmanager
    async def running(self, settings: RunSettings) -> AsyncIterator[RunSettings]:
        if settings.max_context is not None:
            raise UsageError("A hosted model's tokens cannot be counted, so `max_context` does not apply to it.")
        if time.monotonic() - self._answered_at > _FRESH_SECONDS:
            await self._find_model()
        max_tokens = settings.max_tokens or DEFAULT_MAX_TOKENS
        yield replace(settings, engine="openai", model=self.model, max_tokens=max_tokens)

    async def complete(self, query: Query, settings: RunSettings, seed: int, session: str) -> Completion:
        """Its state is the number of turns so far, and the messages as the host wants them back."""
        if query.prefill or query.forced_call is not None:
            raise UsageError("A hosted model cannot go on with a reply that was begun for it. Leave out the prefill.")
        turns, earlier = query.parent.state if query.parent else (0, [])
        messages = earlier + _with_results_as_text(query.messages)
        conversation: dict[str, Any] = {"messages": messages} | ({"tools": query.tools} if query.tools else {})
        if (schema := query.schema) is not None:
            validator_of(schema, "The schema")
            wanted = {"name": "reply", "schema": schema, "strict": _is_closed(schema)}
            conversation["response_format"] = {"type": "json_schema", "json_schema": wanted}
        strict = strict_schemas(query)
        answer = await self._ask(conversation, settings, seed)
        choice = answer.choices[0]
        reply, signatures = _read(choice.message)
        is_answer = choice.finish_reason != "length" and not choice.message.tool_calls
        if schema is not None and is_answer and fault_in_json(reply.content, schema, "The schema"):
            raise SchemaIgnored(
                f"{self} did not hold its reply to the schema: {reply.content[:100]!r}. OpenAI does so only if each "
                "object has `additionalProperties: false`, and requires all its properties."
            )
        if query.single_call:
            del reply.calls[1:], signatures[1:]
        if broken := broken_calls(reply.calls, strict):
            raise SchemaIgnored(f"{self} did not hold a strict tool's call to its schema. {broken[min(broken)]}")
        reply.number_calls(turns)
        state = turns + 1, [*messages, _as_history(reply, choice.message, signatures)]
        cut_off: Literal["length"] | None = "length" if choice.finish_reason == "length" else None
        return Completion(reply, cut_off, state, cached_tokens=(answer.usage or Usage()).cached_tokens)

    async def _ask(self, conversation: dict[str, Any], settings: RunSettings, seed: int) -> _Answer:
        sampling = settings.sampling or Sampling()
        options: dict[str, Any] = {"temperature": sampling.temperature, "top_p": sampling.top_p, "seed": seed % 2**31}
        options |= {name: value for name, value in (("top_k", sampling.top_k), ("stop", settings.stop)) if value}
        # Neutral values are sent so that the host's defaults fill in none, but reasoning models refuse them.
        optional = {"seed", "max_tokens"} | {name for name in ("temperature", "top_p") if options[name] == 1}
        while True:
            limit = "max_completion_tokens" if "max_tokens" in self._refused else "max_tokens"
            sent = {name: value for name, value in options.items() if name not in self._refused & optional}
            sent[limit] = settings.max_tokens or DEFAULT_MAX_TOKENS
            try:
                body = await self._call("/chat/completions", {"model": self.model, **conversation, **sent})
                break
            except _Refused as refusal:
                if _OVERFLOW.search(reason := str(refusal)):
                    raise ContextOverflow(reason) from None
                if not (named := {name for name in optional & sent.keys() if re.search(rf"\b{name}\b", reason)}):
                    if "response_format" in conversation:  # hosts say this in too many ways to tell it by its words
                        raise Unsupported(f"A request with a schema was refused. {reason}") from None
                    raise EngineError(reason) from None
                self._refused |= named
        answer = self.decode(body, _Answer)
        if answer.choices[0].finish_reason in _UNFINISHED:
            raise EngineUnavailable(f"{self} did not finish the generation: {answer.choices[0].finish_reason!r}.")
        self._answered_at = time.monotonic()
        return answer

    async def _find_model(self) -> None:
        """Also shows at once whether the host is there. Some list no models, so a named one is taken on trust."""
        try:
            names = [card.id for card in self.decode(await self._call("/models"), _Models).data]
        except EngineError as error:
            if isinstance(error, EngineUnavailable) or self.model is None:
                raise
        else:
            if self.model is None and len(names) != 1:
                some = ", ".join(sorted(names)[:20])
                raise UsageError(f"{self} serves {len(names)} models. Choose one with `model` (--model): {some}")
            self.model = self.model or names[0]

    async def _call(self, path: str, body: dict[str, Any] | None = None) -> bytes:
        import openai

        client = await self._client()
        try:
            if body is None:
                text = await client.get(path, cast_to=str, options={"timeout": PROBE_SECONDS, "max_retries": 1})
            else:
                text = await client.post(path, cast_to=str, body=body)
        except openai.APIStatusError as error:
            if error.status_code == 401:  # its text may quote part of the key
                raise EngineError(f"{self} answered 401. Check `api_key`, or OPENAI_API_KEY.") from None
            response = http.Response((error.status_code, error.response.content))
            response.headers = [(name.lower(), value) for name, value in error.response.headers.raw]
            failure = self.failure(response)
            raise (_Refused(str(failure)) if error.status_code in (400, 422) else failure) from None
        except openai.APITimeoutError:
            raise EngineUnavailable(f"{self} gave no reply in time. Check its load, or raise `timeout`.") from None
        except openai.APIConnectionError:
            raise EngineUnavailable(f"No reply from {self}. Check that it is up and that the URL is right.") from None
        return text.encode()

    async def _client(self) -> "AsyncOpenAI":
        """One for each event loop, kept between calls and closed with the loop or the policy."""
        import openai

        loop = asyncio.get_running_loop()
        if loop not in self._clients:
            client = openai.AsyncOpenAI(
                base_url=self.url,
                api_key="none",  # the package insists on one; a real key is among the headers, which win
                default_headers=self.headers,
                default_query=self._query,
                timeout=self._timeout,
                max_retries=self._retries,
                http_client=openai.DefaultAsyncHttpxClient(follow_redirects=False),  # or the headers would go along
            )
            self._clients = {other: kept for other, kept in self._clients.items() if not other.is_closed()}
            self._clients[loop] = client, await http.closed_with_loop(client.close)
        return self._clients[loop][0]


def _with_results_as_text(messages: list[Message]) -> list[Message]:
    """Move the images of tools' results into a user's message after them, since this API takes none in a result."""
    sent: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        moved: list[dict[str, Any]] = []
        for message in run:
            if are_results and isinstance(message.get("content"), list):
                texts = []
                for part in message["content"]:
                    if is_image_part(part):
                        name = f"Image {len(moved) // 2 + 1}"
                        moved += {"type": "text", "text": f"{name} of those results:"}, part
                    texts.append(f"[{name} follows.]" if is_image_part(part) else part.get("text") or "")
                message = message | {"content": "".join(texts)}
            sent.append(message)
        sent += [{"role": "user", "content": moved}] if moved else []
    return sent


def _is_closed(schema: Any) -> bool:
    """Tell whether each object in a schema requires all its properties and allows no others, as `strict` demands."""
    if isinstance(schema, list):
        return all(map(_is_closed, schema))
    if not isinstance(schema, dict):
        return True
    is_open = schema.get("type") == "object" and (
        schema.get("additionalProperties") is not False
        or set(schema.get("required", ())) != set(schema.get("properties", ()))
    )
    return not is_open and all(map(_is_closed, schema.values()))


def _read(message: _Message) -> tuple[Reply, list[Any]]:
    """A malformed call becomes text, as with a token engine: hosts refuse a history that holds it as a call."""
    reply = Reply.from_message({"content": message.content or message.refusal})
    reply.reasoning = message.reasoning_content or message.reasoning or ""
    signatures = []
    for call in message.tool_calls or ():
        name, arguments = call.function.name or "", call.function.arguments
        read = Reply.from_message({"tool_calls": [{"id": call.id, "function": {"name": name, "arguments": arguments}}]})
        if read.errors or not name:
            reply.errors += read.errors or ["The call has no name."]
            reply.content = f"{reply.content}\n{name}({as_text(arguments)})".lstrip()
        else:
            reply.calls += read.calls
            signatures.append(call.extra_content)
    return reply, signatures


def _as_history(reply: Reply, given: _Message, signatures: list[Any]) -> Message:
    message = Reply(reply.content, reply.calls).to_message()
    for call, signature in zip(message.get("tool_calls", ()), signatures, strict=True):
        if signature:
            call["extra_content"] = signature
    return message | {name: value for name in _SENT_BACK if (value := getattr(given, name))}
