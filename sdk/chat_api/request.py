"""A request in no API's shape, and what each API's codec must do.

Each option of a request is honoured, has no bearing on the tokens, or is refused by name.
"""

from collections.abc import Collection, Iterable, Mapping
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from tokengym.environments.core.messages import Message, Tool, as_text
from tokengym.errors import UsageError
from tokengym.sdk.chat_api.errors import OVERFLOW, ApiError, invalid, log, unsupported
from tokengym.sdk.chat_api.history import shared_length
from tokengym.sdk.options import SamplingOptions
from tokengym.sdk.types import Sampling
from tokengym.serving.guards import check_nesting

if TYPE_CHECKING:
    from tokengym.sdk.chat_api.matching import Said

S = TypeVar("S", bound=Struct)
Json = dict[str, Any]
Name = Annotated[str, Meta(min_length=1)]

NULL = Raw(b"null")
_LEFT_UNREAD = Raw, list[Raw]
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class Ask(Struct, kw_only=True):
    """All of a request but its history."""

    tools: list[Tool] = []
    model: str | None = None
    sampling: SamplingOptions
    seed: int | None = None
    choices: int = 1
    forced_call: str | None = None
    """The tool that the reply must call, or "" for any."""
    one_call: bool = False
    schema: Json | None = None
    """Of the answer, which the model is asked for and not held to."""
    ends_in_prefill: bool | None = None
    """Whether a last assistant message is the beginning of the reply. If None, it is unless the model gave it."""
    thinking: object = None
    """What the client takes the template's switch to be."""
    previous: str | None = None
    """The turn whose conversation the history goes on with."""
    instructions: str | None = None
    """A system message that comes before all, and that `previous` does not carry over."""

    def __post_init__(self) -> None:
        names = [tool["function"]["name"] for tool in self.tools]
        if self.forced_call is not None and not (self.forced_call in names if self.forced_call else names):
            raise invalid("tool_choice", "`tool_choice` asks for a tool that is not among `tools`.")


class Codec:
    """One request of one API. Making it reads the body."""

    released: ClassVar[bool] = False
    """Whether the gateway's first release had it. There a repeat is replayed, and other arguments are an edit."""

    ask: Ask
    stream: bool
    items: list[Raw]
    """The history, still unread."""

    def __init__(self, body: bytes) -> None:
        raise NotImplementedError

    def read_item(self, index: int, messages: list[Message]) -> None:
        """Add an item in the one form that records have. It may join a last message that is the assistant's."""
        raise NotImplementedError

    def token_ids(self, index: int) -> tuple[list[int], list[int]]:
        """The prompt and the generation that came back with a message, if any did."""
        return [], []

    def reply(self, turns: list["Said"], model: str) -> Json:
        raise NotImplementedError

    def events(self, reply: Json) -> bytes:
        """The whole reply, as the server-sent events that build it."""
        raise NotImplementedError

    def failure_events(self, error: ApiError) -> bytes | None:
        """For a failure that the API reports inside a stream, and not by its status."""
        return None

    @staticmethod
    def failure(error: ApiError) -> Json:
        """OpenAI's shape, unless the API has its own."""
        kind = _OPENAI_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
        body = {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}
        # Dynamo's clients look for an overflow in `details`.
        return body | {"details": {"type": "context_length"}} if error.code == OVERFLOW else body


class Reader:
    """Reads a session's histories. Of one that begins as the last did, it reads only the rest."""

    def __init__(self) -> None:
        self._marks: list[object] = []
        self._messages: list[Message] = []
        self._counts: list[int] = []
        """For each item, how many messages there are after it, or 0 if the next may still change the last."""

    def messages(self, codec: Codec) -> list[Message]:
        marks = [type(codec), *map(hash, map(bytes, codec.items))]
        start = max(shared_length(marks, self._marks) - 1, 0)
        while start and not self._counts[start - 1]:
            start -= 1
        counts, messages = self._counts[:start], self._messages[: self._counts[start - 1] if start else 0]
        for index in range(start, len(codec.items)):
            codec.read_item(index, messages)
            counts.append(len(messages) if messages and messages[-1]["role"] != "assistant" else 0)
        self._marks, self._messages, self._counts = marks, messages, counts
        return messages


def read_body(body: bytes, kind: type[S], only_as: Mapping[str, Any], harmless: Collection[str], strict: bool) -> S:
    """`only_as` has the one value at which an option changes nothing. Unless `strict`, others are only logged."""
    try:
        given = _decoder(dict[str, Raw]).decode(body)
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
            say_once(f"Requests have the option {name[:100]!r}, which is unknown and has no effect.")
    return kind(**values)


def read_field(name: str, raw: Raw, kind: Any, index: int | None = None) -> Any:
    """`index` is for an item of the field."""
    if kind not in _LEFT_UNREAD:
        check_nesting(bytes(raw))
    try:
        return _decoder(kind).decode(raw)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise invalid(name, f"`{name}{'' if index is None else [index]}` is not valid: {str(error)[:300]}") from None


def sampling_of(request: Any, max_tokens: int | None, stop: str | list[str] | None = None) -> SamplingOptions:
    values = {name: getattr(request, name, None) for name in Sampling.__struct_fields__}
    values["top_k"] = values["top_k"] and max(values["top_k"], 0)
    for name, value in values.items():
        try:
            Sampling(**{} if value is None else {name: value})
        except UsageError as error:
            raise invalid(name, str(error)) from None
    return SamplingOptions(**values, max_tokens=max_tokens, stop=stop or None)


def chat_tool(name: str, description: str | None, parameters: Json | None) -> Tool:
    given = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {key: value for key, value in given.items() if value is not None}}


def chat_call(id_: str | None, name: str, arguments: object) -> Json:
    return {"id": id_ or "", "type": "function", "function": {"name": name, "arguments": as_text(arguments or {})}}


def model_turn(messages: list[Message]) -> Message:
    """The assistant's message that is being put together from several items."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def not_text(param: str, kind: str) -> ApiError:
    return unsupported(param, f"it takes text only, and one part is of type {kind[:50]!r}")


def named_events(events: Iterable[Json]) -> bytes:
    return b"".join(b"event: %b\ndata: %b\n\n" % (e["type"].encode(), msgspec.json.encode(e)) for e in events)


@lru_cache(maxsize=256)
def say_once(message: str) -> None:
    log.warning("%s", message)


@cache
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind)


@cache
def _field_types(kind: type[Struct]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(kind)}
