"""A turn as an OpenAI chat completion, whole or as events, with the token fields of NeMo Gym, vLLM and Dynamo.

All of them give the same split: every generated ID was sampled, after exactly the prompt IDs.
"""

import secrets
import time
from typing import Any

import msgspec

from tokengym.sdk.tokens import ChatFormat
from tokengym.server.gateway.request import ChatRequest
from tokengym.server.gateway.turns import Answer

Json = dict[str, Any]


def completion(answer: Answer, request: ChatRequest, model: str, chat_format: ChatFormat) -> Json:
    start = answer.last_run()
    prompt, ids = msgspec.Raw(msgspec.json.encode(answer.token_ids[:start])), answer.token_ids[start:]
    logprobs = answer.logprobs[-len(ids) :]
    has_calls = "tool_calls" in answer.message
    message = answer.message | {"content": answer.message["content"] or (None if has_calls else "")}
    if request.token_data is None:
        message |= {"prompt_token_ids": prompt, "generation_token_ids": ids, "generation_log_probs": logprobs}
    finish_reason = "length" if answer.turn.finish_reason == "length" else "tool_calls" if has_calls else "stop"
    choice: Json = {"index": 0, "message": message, "logprobs": None, "finish_reason": finish_reason}
    reply: Json = {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [choice],
        "usage": _usage(answer),
    }
    if answer.errors:
        choice["tool_call_errors"] = answer.errors
    if request.logprobs:
        entries = [_logprob(*pair, request, chat_format) for pair in zip(ids, logprobs, strict=True)]
        choice["logprobs"] = {"content": entries, "refusal": None}
    if request.return_token_ids:
        reply["prompt_token_ids"], choice["token_ids"] = prompt, ids
    if request.nvext and request.nvext.extra_fields:
        token_ids = {"prompt_token_ids": prompt, "completion_token_ids": ids}
        engine_data = token_ids | {"finished": True, "completion_logprobs": logprobs} | _weight_versions(answer, start)
        known = token_ids | {"engine_data": engine_data}
        reply["nvext"] = {name: known[name] for name in request.nvext.extra_fields if name in known}
    return reply


def events(reply: Json, request: ChatRequest) -> bytes:
    """The completion as server-sent events. The token fields come once, in the chunk that finishes it."""
    reply = dict(reply)
    (choice,), usage = reply.pop("choices"), reply.pop("usage")
    head = {name: reply[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    message = dict(choice.pop("message"))
    deltas = [{"role": message.pop("role")}]
    deltas += [
        {name: text} for name in ("reasoning_content", "content") if (text := message.pop(name, None)) is not None
    ]
    deltas += [{"tool_calls": [{"index": index, **call}]} for index, call in enumerate(message.pop("tool_calls", ()))]
    chunks = [head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    chunks.append(reply | head | {"choices": [choice | {"delta": message}]})
    if request.stream_options and request.stream_options.include_usage:
        chunks.append(head | {"choices": [], "usage": usage})
    return b"".join(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks) + b"data: [DONE]\n\n"


def _usage(answer: Answer) -> Json:
    prompt, total = answer.turn.spans[0].start, len(answer.token_ids)
    usage: Json = {"prompt_tokens": prompt, "completion_tokens": total - prompt, "total_tokens": total}
    if answer.turn.cached_tokens is not None:
        usage["prompt_tokens_details"] = {"cached_tokens": answer.turn.cached_tokens}
    return usage


def _logprob(id_: int, logprob: float, request: ChatRequest, chat_format: ChatFormat) -> Json:
    text = chat_format.codec.decode([id_])
    return {
        "token": f"token_id:{id_}" if request.return_tokens_as_token_ids else text,
        "token_id": id_,
        "logprob": logprob,
        "bytes": None if "\ufffd" in text else list(text.encode()),  # part of a character has no text to give them
        "top_logprobs": [],
    }


def _weight_versions(answer: Answer, start: int) -> Json:
    versions = [
        {"version": span.weight_version, "start": span.start - start, "end": span.end - start}
        for span in answer.turn.spans
        if span.start >= start and span.weight_version is not None
    ]
    return {"weight_versions": versions} if versions else {}
