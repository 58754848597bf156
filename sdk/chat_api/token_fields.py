"""Writes and reads token IDs and logprobs in the fields that NeMo Gym, vLLM and Dynamo use for them."""

import re
import secrets
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from tokengym.sdk.chat_api.request import Json, ReplyContext
from tokengym.sdk.episodes.tree import Node

TokenIds = list[Annotated[int, Meta(ge=0, lt=2**31)]]

_LIST_START = re.compile(rb'"(?:prompt_token_ids|generation_token_ids|generation_log_probs)": ?(?=\[[-\d])')
_OBJECT_ARGUMENTS = re.compile(rb'"arguments"\s*:\s*{')
LIST_NAME = secrets.token_hex(8).encode()
"""How the name of each list that is set aside begins. It is random, so that no client sends it."""


def set_lists_aside(body: bytes) -> tuple[bytes, dict[bytes, msgspec.Raw]]:
    """Replace each token field's list in a body with a short name. Return that body, and the list of each name.

    Such lists are nearly all of a long history, and even skipping them is slow. A session seldom needs to read one.
    """
    parts, lists, done, whole = list[bytes](), dict[bytes, msgspec.Raw](), 0, memoryview(body)
    while (found := _LIST_START.search(body, done)) and (end := body.find(b"]", found.end()) + 1):
        if body.find(b'"', found.end(), end) >= 0:  # It is not closed, so this would swallow what follows.
            return body, {}
        lists[name := b'"%b%d"' % (LIST_NAME, len(lists))] = msgspec.Raw(whole[found.end() : end])
        parts += body[done : found.end()], name
        done = end
    # A call's arguments might have such a field of their own, which must stay as it is.
    if not lists or _OBJECT_ARGUMENTS.search(shorter := b"".join([*parts, body[done:]])):
        return body, {}
    return shorter, lists


class Nvext(Struct, forbid_unknown_fields=True):
    token_data: Annotated[TokenIds, Meta(min_length=1)] | None = None
    extra_fields: list[str] | None = None


class TokenFieldOptions(Struct, kw_only=True):
    """The options of a chat completion that concern token IDs."""

    logprobs: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    required_prefix_token_ids: TokenIds = []
    stop_token_ids: TokenIds = []
    nvext: Nvext | None = None


def with_token_fields(reply: Json, nodes: list[Node], asked: TokenFieldOptions, context: ReplyContext) -> Json:
    """Add to a reply the token fields that the request or the server wants."""
    extra_fields = asked.nvext.extra_fields if asked.nvext else None
    if not (context.token_fields or asked.logprobs or asked.return_token_ids or extra_fields):
        return reply
    # The fields at the top of the reply are the first choice's, so that one is written last.
    for choice, node in zip(reply["choices"][::-1], nodes[::-1], strict=True):
        if node.completion.tokens is None:
            continue
        start, tokens = _last_run(node), node.completion.tokens
        prompt, ids = msgspec.Raw(tokens.first(start).json()), tokens.ids(start)
        has_logprobs = bool(ids) and not any(span.end > start for span in node.completion.untrained)
        logprobs = node.completion.logprobs[-len(ids) :].tolist() if has_logprobs else None
        # A client trains on these fields, and they have no room for what a schema left to choose from.
        if context.token_fields and logprobs and (node.query.schema is None or node.reply.calls):
            fields = {"prompt_token_ids": prompt, "generation_token_ids": ids, "generation_log_probs": logprobs}
            choice["message"] |= fields
        if asked.logprobs and logprobs and (decode := context.decode):
            entries = [_logprob(decode([id_]), id_, logprob, asked) for id_, logprob in zip(ids, logprobs, strict=True)]
            choice["logprobs"] = {"content": entries, "refusal": None}
        if asked.return_token_ids:
            reply["prompt_token_ids"], choice["token_ids"] = prompt, ids
        if extra_fields:
            token_ids = {"prompt_token_ids": prompt, "completion_token_ids": ids}
            data = token_ids | {"finished": True, "completion_logprobs": logprobs} | _weight_versions(node, start)
            known = token_ids | {"engine_data": data}
            reply["nvext"] = {name: known[name] for name in extra_fields if name in known}
    return reply


def _last_run(node: Node) -> int:
    """Return where the last unbroken run of sampled tokens starts. A thinking budget puts a gap before it."""
    completion = node.completion
    start = completion.tokens.length if completion.tokens else 0
    for span in sorted([*completion.spans, *completion.untrained], key=lambda span: -span.start):
        start = span.start if span.end == start else start
    return start


def _logprob(text: str, id_: int, logprob: float, asked: TokenFieldOptions) -> Json:
    return {
        "token": f"token_id:{id_}" if asked.return_tokens_as_token_ids else text,
        "token_id": id_,
        "logprob": logprob,
        "bytes": None if "\ufffd" in text else list(text.encode()),  # part of a character has no text to give them
        "top_logprobs": [],
    }


def _weight_versions(node: Node, start: int) -> Json:
    versions = [
        {"version": span.weight_version, "start": span.start - start, "end": span.end - start}
        for span in node.completion.spans
        if span.start >= start and span.weight_version is not None
    ]
    return {"weight_versions": versions} if versions else {}
