"""Reads and writes OpenAI's chat completions.

Whichever token fields a reply has, each generated ID in them was sampled after exactly their prompt IDs.
"""

import contextlib
import time
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from tokengym.environments.core.messages import Message, Tool
from tokengym.environments.core.responses_api import chat_call
from tokengym.sdk import pacing
from tokengym.sdk.chat_api.errors import ApiError, invalid, unsupported
from tokengym.sdk.chat_api.matching import ChatTurn
from tokengym.sdk.chat_api.request import (
    NULL,
    ChatRequest,
    Json,
    Name,
    ReplyContext,
    RequestOptions,
    content_from,
    read_body,
    read_field,
    sampling_of,
    usage_of,
)
from tokengym.sdk.chat_api.token_fields import (
    LIST_NAME,
    TokenFieldOptions,
    TokenIds,
    set_lists_aside,
    with_token_fields,
)
from tokengym.sdk.options import Count, Stops

_HARMLESS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "prediction", "verbosity"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "reasoning_effort"),
    # Routers add these. They shape an engine's text, which is never read.
    *("skip_special_tokens", "spaces_between_special_tokens", "no_stop_trim", "separate_reasoning", "stream_reasoning"),
}
_ONLY_AS: dict[str, Any] = {
    **dict.fromkeys(("top_logprobs", "presence_penalty", "frequency_penalty", "min_p", "min_tokens"), 0),
    **dict.fromkeys(("best_of", "repetition_penalty"), 1),
    **dict.fromkeys(("echo", "ignore_eos", "include_stop_str_in_output"), False),
    **dict.fromkeys(("return_hidden_states", "use_beam_search"), False),
    "logit_bias": {},
    "modalities": ["text"],
    "include_reasoning": True,
}


class _ImageUrl(Struct):
    url: str


class _ChatPart(Struct):
    type: str = "text"
    text: str | None = None
    image_url: _ImageUrl | str | None = None

    def as_read(self) -> Json:
        if self.type == "image_url":
            return {"type": "image", "url": getattr(self.image_url, "url", self.image_url)}
        return {"type": self.type if self.text is None else "text", "text": self.text}


class _ChatFunction(Struct):
    name: Name
    arguments: str | dict[str, Any] | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _ChatCall(Struct):
    """A call or a tool, which have the same shape."""

    function: _ChatFunction
    id: str | None = None
    type: Literal["function"] | None = None


class _AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[_ChatCall]


class _ChatToolChoice(Struct):
    function: _ChatFunction | None = None
    allowed_tools: _AllowedTools | None = None


class _ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_ChatPart] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[_ChatCall] | None = None
    function_call: Any = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    prompt_token_ids: Raw = NULL
    generation_token_ids: Raw = NULL


class _JsonSchema(Struct):
    schema: Json = {}


class _ChatFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None


class _ChatStreamOptions(Struct):
    include_usage: bool | None = None


class _ChatBody(TokenFieldOptions, kw_only=True):
    model: str | None = None
    messages: Raw = NULL
    """Left unread beside `nvext.token_data`."""
    tools: list[Tool] = msgspec.field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _ChatToolChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: _ChatFormat | None = None
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    seed: int | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: Stops | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    stream: bool = False
    stream_options: _ChatStreamOptions | None = None


class ChatCompletionsRequest(ChatRequest):
    def __init__(self, body: bytes) -> None:
        request, self._lists = _read(body)
        self.body = request
        self.stream, token_data = request.stream, request.nvext.token_data if request.nvext else None
        self.items = [] if token_data else read_field("messages", request.messages, list[Raw])
        last = len(self.items) - 1
        _check(request, bool(token_data), ends_in_reply=bool(self.items) and self._sent(last).role == "assistant")
        allowed_tools, forced_call = _read_tool_choice(request.tool_choice)
        format_ = request.response_format or _ChatFormat("text")
        has_tokens = request.required_prefix_token_ids or (self.items and self.token_ids(last)[1])
        self.options = RequestOptions(
            tools=request.tools,
            allowed_tools=allowed_tools,
            model=request.model,
            sampling=sampling_of(request, request.max_completion_tokens or request.max_tokens, request.stop),
            seed=request.seed,
            choices=request.n,
            forced_call=forced_call,
            single_call=not request.parallel_tool_calls,
            schema=None if format_.type == "text" else (format_.json_schema or _JsonSchema()).schema,
            ends_in_prefill=request.continue_final_message or (False if has_tokens else None),
            thinking=request.chat_template_kwargs.get("enable_thinking"),
            required_prefix=request.required_prefix_token_ids,
            token_data=token_data,
        )

    def read_item(self, index: int, messages: list[Message]) -> None:
        messages.append(_plain(self._sent(index)))

    def token_ids(self, index: int) -> tuple[list[int], list[int]]:
        sent = self._sent(index)

        def ids(name: str) -> list[int]:
            raw = getattr(sent, name)
            raw = self._lists.get(bytes(raw), raw)
            return [] if raw == NULL else read_field(f"messages[{index}].{name}", raw, TokenIds)

        prompt, generation = ids("prompt_token_ids"), ids("generation_token_ids")
        if bool(prompt) != bool(generation):
            advice = "Send both prompt_token_ids and generation_token_ids back, or neither."
            raise invalid(f"messages[{index}]", f"`messages[{index}]` has half of its token fields. {advice}")
        return prompt, generation

    def _sent(self, index: int) -> _ChatMessage:
        sent: _ChatMessage = read_field("messages", self.items[index], _ChatMessage, index)
        return sent

    def reply(self, turns: list[ChatTurn], context: ReplyContext) -> Json:
        nodes = [turn.node for turn in turns]
        reply: Json = {
            "id": f"chatcmpl-{turns[0].id}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": context.model,
            "choices": [_choice(index, turn) for index, turn in enumerate(turns)],
        }
        prompt, generated, cached = usage_of(nodes)
        reply["usage"] = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        if cached is not None:
            reply["usage"]["prompt_tokens_details"] = {"cached_tokens": cached}
        return with_token_fields(reply, nodes, self.body, context)

    def events(self, reply: Json) -> bytes:
        """Return a whole reply as events. The token fields come once, in the chunk that finishes a choice."""
        choices, usage = reply.pop("choices"), reply.pop("usage")
        head = {name: reply[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
        chunks = []
        for choice in choices:
            message, going = choice.pop("message"), {"index": choice["index"], "finish_reason": None}
            names = "role", "reasoning_content", "content"
            deltas = [{name: text} for name in names if (text := message.pop(name, None)) is not None]
            deltas += [{"tool_calls": [{"index": n, **call}]} for n, call in enumerate(message.pop("tool_calls", ()))]
            chunks += [head | {"choices": [going | {"delta": delta}]} for delta in deltas]
            chunks.append(reply | head | {"choices": [choice | {"delta": message}]})
        if self.body.stream_options and self.body.stream_options.include_usage:
            chunks.append(head | {"choices": [], "usage": usage})
        return b"".join(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks) + b"data: [DONE]\n\n"


def _read(body: bytes) -> tuple[_ChatBody, dict[bytes, Raw]]:
    """Read a body, and return with it the lists of its messages' token fields, if those could be set aside."""
    shorter, lists = set_lists_aside(body) if len(body) > pacing.LONG else (body, {})
    if lists:
        with contextlib.suppress(ApiError):  # an error must describe the body as it was sent
            request = read_body(shorter, _ChatBody, _ONLY_AS, _HARMLESS, strict=True)
            if bytes(request.messages).count(LIST_NAME) == len(lists):  # so none is from a tool's schema
                return request, lists
    return read_body(body, _ChatBody, _ONLY_AS, _HARMLESS, strict=True), {}


def _read_tool_choice(choice: str | _ChatToolChoice) -> tuple[list[str] | None, str | None]:
    """Return the `allowed_tools` and the `forced_call` of `RequestOptions`."""
    if isinstance(choice, str):
        return [] if choice == "none" else None, "" if choice == "required" else None
    if allowed := choice.allowed_tools:
        return [tool.function.name for tool in allowed.tools], "" if allowed.mode == "required" else None
    if choice.function is None:
        raise invalid("tool_choice", "`tool_choice` must hold a `function` or `allowed_tools`.")
    return None, choice.function.name


def _check(request: _ChatBody, has_token_data: bool, ends_in_reply: bool) -> None:
    if request.chat_template_kwargs.keys() - {"enable_thinking"}:
        raise unsupported("chat_template_kwargs", "one template serves all requests. Set it with --chat-template")
    if request.continue_final_message and not ends_in_reply:
        raise invalid("continue_final_message", "`continue_final_message` needs a last message from the assistant.")
    if not (request.add_generation_prompt or request.continue_final_message):
        raise unsupported("add_generation_prompt", "the model always answers as the assistant")
    if not has_token_data and request.stop_token_ids:
        raise unsupported("stop_token_ids", "the chat template decides which tokens end a turn")
    if has_token_data and (request.stop or request.n > 1):
        raise unsupported("stop" if request.stop else "n", "`nvext.token_data` takes one choice and `stop_token_ids`")
    try:
        msgspec.convert(request.tools, list[_ChatCall])
    except msgspec.ValidationError as error:
        raise invalid("tools", f"`tools` must be OpenAI function tools: {str(error)[:300]}") from None


def _plain(sent: _ChatMessage) -> Message:
    """Return a message in the form that templates and records take."""
    given = sent.content or ""
    content = given if isinstance(given, str) else content_from([part.as_read() for part in given])
    if sent.function_call:
        raise unsupported("messages", "`function_call` has been replaced by `tool_calls`")
    # Most templates know no `developer`, and some drop it without a word.
    message: Message = {"role": "system" if sent.role == "developer" else sent.role, "content": content}
    if sent.role == "assistant":
        if reasoning := sent.reasoning_content or sent.reasoning:
            message["reasoning_content"] = reasoning
        if calls := sent.tool_calls:
            message["tool_calls"] = [chat_call(call.id, call.function.name, call.function.arguments) for call in calls]
        return message
    if sent.role == "tool":
        message["tool_call_id"] = sent.tool_call_id or ""
    if sent.name:
        message["name"] = sent.name
    return message


def _choice(index: int, turn: ChatTurn) -> Json:
    message, errors = turn.message, turn.node.reply.errors
    has_calls = "tool_calls" in message
    message["content"] = message["content"] or (None if has_calls else "")
    finish_reason = "length" if turn.node.completion.cut_off else "tool_calls" if has_calls else "stop"
    choice = {"index": index, "id": turn.id, "message": message, "logprobs": None, "finish_reason": finish_reason}
    return choice | {"tool_call_errors": errors} if errors else choice
