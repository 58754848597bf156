"""Defines what a request holds in any chat API, and the helpers that read one.

Each option of a request is honoured, has no bearing on the tokens, or is refused by name.
"""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from tokengym.environments.core.images import check_image_count, image_of
from tokengym.environments.core.messages import Content, Message, Tool, joined_parts
from tokengym.errors import UsageError
from tokengym.sdk.chat_api.errors import OVERFLOW, ApiError, invalid, unsupported, warn_once
from tokengym.sdk.chat_api.matching import ChatTurn
from tokengym.sdk.episodes.tree import Node
from tokengym.sdk.options import SamplingOptions
from tokengym.sdk.types import Sampling
from tokengym.serving.guards import check_nesting, decoder_of

S = TypeVar("S", bound=Struct)
Json = dict[str, Any]
Name = Annotated[str, Meta(min_length=1)]
Fingerprint = tuple[int, int]
"""The length and the hash of an item's JSON."""

NULL = Raw(b"null")
_READ_AHEAD = 4
"""How many of a history's last items may have their images checked on a thread."""
_LEFT_UNREAD = Raw, list[Raw]
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class RequestOptions(Struct, kw_only=True):
    """Everything in a request except its history, in the same form for every API."""

    tools: list[Tool] = []
    allowed_tools: list[str] | None = None
    """The names of the tools that the model may call now, or None for all of them."""
    model: str | None = None
    sampling: SamplingOptions
    seed: int | None = None
    choices: int = 1
    forced_call: str | None = None
    """The tool that the reply must call, or "" for any."""
    single_call: bool = False
    schema: Json | None = None
    """A JSON Schema for the answer, which is empty for any object. The prompt asks for it, and sampling obeys it."""
    ends_in_prefill: bool | None = None
    """Whether a last assistant message is the beginning of the reply. If None, it is unless the model gave it."""
    thinking: object = None
    """The value that the client expects the template's `enable_thinking` to have."""
    previous: str | None = None
    """The ID of a reply whose conversation comes before the history."""
    instructions: str | None = None
    """A system message that comes first. A later request does not inherit it through `previous`."""
    required_prefix: list[int] = []
    """The token IDs that the prompt must begin with."""
    token_data: list[int] | None = None
    """A whole prompt as token IDs, in place of a history."""

    @property
    def enforced_schema(self) -> Json | None:
        return None if self.schema is None else self.schema or {"type": "object"}

    def offered_tools(self) -> list[Tool]:
        """Return the tools that the model is shown. Refuse a `tool_choice` that names any other."""
        tools, allowed = self.tools, self.allowed_tools
        if allowed is not None:
            tools = [tool for tool in tools if tool["function"]["name"] in allowed]
        names = {tool["function"]["name"] for tool in tools}
        wanted = {*(allowed or ()), self.forced_call} - {None, ""}
        if not wanted <= names or (self.forced_call is not None and not names):
            raise invalid("tool_choice", "`tool_choice` asks for a tool that is not among `tools`.")
        return tools


class ReplyContext(Struct, frozen=True):
    """What a server knows that goes into a reply."""

    model: str
    token_fields: bool
    """Whether a chat completion's message carries its token IDs, without being asked for them."""
    decode: Callable[[list[int]], str] | None
    """Turns token IDs into text. A policy with no tokenizer has none."""


class ChatRequest:
    """One request. Each API has a subclass, which reads the body and writes the reply."""

    options: RequestOptions
    stream: bool
    items: list[Raw]
    """The history, still as JSON. A session reads only the items that are new to it."""
    known_items: Sequence[Fingerprint] = ()
    """The fingerprints of its first items, if those are known to repeat the session's previous request."""
    history_tools: Sequence[Any] = ()
    """The tools that items of the history add to the request's own."""

    def __init__(self, body: bytes) -> None:
        raise NotImplementedError

    def read_item(self, index: int, messages: list[Message]) -> None:
        """Add an item of the history to `messages`. It may become part of a last message from the assistant."""
        raise NotImplementedError

    async def check_new_images(self) -> None:
        """Decode the latest images on a thread, so that other episodes go on meanwhile. They are then in the cache."""
        for index in range(max(len(self.items) - _READ_AHEAD, len(self.known_items)), len(self.items)):
            if b"base64" in bytes(self.items[index]):
                with contextlib.suppress(ApiError, UsageError):  # the session meets it again, and refuses the request
                    await asyncio.to_thread(self.read_item, index, [])

    def inherit_tools(self, history_tools: Sequence[Any]) -> None:
        """Add the `history_tools` of the reply that `options.previous` names."""

    def token_ids(self, index: int) -> tuple[list[int], list[int]]:
        """Return the prompt IDs and the generated IDs that the agent sent back with a message, if it did."""
        return [], []

    def reply(self, turns: list[ChatTurn], context: ReplyContext) -> Json:
        """Return the body of the response, given a turn for each choice."""
        raise NotImplementedError

    def events(self, reply: Json) -> bytes:
        """Return a whole reply as server-sent events."""
        raise NotImplementedError

    def failure_events(self, error: ApiError) -> bytes | None:
        """Return the events for an error, if this API reports it inside a stream instead of by its status."""
        return None

    @staticmethod
    def failure(error: ApiError) -> Json:
        """Return the body for an error. This is OpenAI's shape."""
        kind = _OPENAI_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
        body = {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}
        # Dynamo's clients look for an overflow in `details`.
        return body | {"details": {"type": "context_length"}} if error.code == OVERFLOW else body


def read_body(body: bytes, kind: type[S], only_as: Mapping[str, Any], harmless: Collection[str], strict: bool) -> S:
    """Read a request's options into the struct `kind`.

    Args:
        only_as: Options that are accepted only at the one value at which they change nothing.
        harmless: Options that are ignored.
        strict: Whether any other option is refused. If not, it is logged.
    """
    try:
        given = decoder_of(dict[str, Raw]).decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ApiError(400, "bad_request", f"The body is not what this route takes: {str(error)[:300]}") from None
    types, values = _field_types(kind), {}
    for name, raw in given.items():
        if raw == NULL or name in harmless:
            continue
        if name in types:
            values[name] = read_field(name, raw, types[name])
        elif name in only_as:
            if read_field(name, raw, Any) != only_as[name]:
                raise unsupported(
                    name, f"the only value that it takes is {msgspec.json.encode(only_as[name]).decode()}"
                )
        elif strict:
            raise unsupported(name[:100], "it has no such option")
        else:
            warn_once(f"Requests have the option {name[:100]!r}, which is unknown and has no effect.")
    return kind(**values)


def read_field(name: str, raw: Raw, kind: Any, index: int | None = None) -> Any:
    """Decode a field, or its item at `index`. An error names the field."""
    if kind not in _LEFT_UNREAD:
        check_nesting(bytes(raw))
    try:
        return decoder_of(kind).decode(raw)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise invalid(name, f"`{name}{'' if index is None else [index]}` is not valid: {str(error)[:300]}") from None


def sampling_of(request: Any, max_tokens: int | None, stop: str | list[str] | None = None) -> SamplingOptions:
    """Return a body's sampling values. An error names the value that is out of range."""
    values = {name: getattr(request, name, None) for name in Sampling.__struct_fields__}
    values["top_k"] = values["top_k"] and max(values["top_k"], 0)
    for name, value in values.items():
        try:
            Sampling(**{} if value is None else {name: value})
        except UsageError as error:
            raise invalid(name, str(error)) from None
    return SamplingOptions(**values, max_tokens=max_tokens, stop=stop or None)


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None = None) -> Tool:
    given = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in given.items() if value is not None}}


def usage_of(nodes: list[Node]) -> tuple[int, int, int | None]:
    """Count the tokens of the prompt, those of all the choices after it, and those of the prompt that were cached."""
    first = nodes[0].completion
    prompt = first.sampled_from
    generated = sum([tokens.length - prompt for node in nodes if (tokens := node.completion.tokens)])
    return prompt, generated, first.cached_tokens


def content_from(parts: list[Json]) -> Content:
    """Return the parts of a message that a client sent as its content, with the text joined and the images checked."""
    if other := next((part for part in parts if part["type"] not in ("text", "image")), None):
        raise unsupported("messages", f"it takes text and images, and one part is of type {other['type'][:50]!r}")
    try:
        check_image_count(sum(part["type"] == "image" for part in parts))
        return joined_parts([image_of(part).part() if part["type"] == "image" else part for part in parts])
    except UsageError as error:
        raise invalid("messages", f"`messages` is not valid. {error}") from None


def named_events(events: Iterable[Json]) -> bytes:
    return b"".join(b"event: %b\ndata: %b\n\n" % (e["type"].encode(), msgspec.json.encode(e)) for e in events)


@cache
def _field_types(kind: type[Struct]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(kind)}
