"""A turn's tokens in a reply: how many there are, and for chat completions the IDs and logprobs that were asked for."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from tokengym.sdk.chat_api.request import Json
from tokengym.sdk.episodes.tree import Node
from tokengym.sdk.policies.base import Completer
from tokengym.sdk.policies.token import TokenCompleter

TokenIds = list[Annotated[int, Meta(ge=0, lt=2**31)]]


class Nvext(Struct, forbid_unknown_fields=True):
    token_data: Annotated[TokenIds, Meta(min_length=1)] | None = None
    extra_fields: list[str] | None = None


class TokenOptions(Struct, kw_only=True):
    logprobs: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    required_prefix_token_ids: TokenIds = []
    stop_token_ids: TokenIds = []
    nvext: Nvext | None = None

    @property
    def token_data(self) -> list[int] | None:
        return self.nvext.token_data if self.nvext else None


def usage_of(turns: list[Node]) -> tuple[int, int, int | None]:
    """The tokens of the prompt, of all the choices after it, and of the prompt that were cached."""
    record = turns[0].completion
    prompt = record.spans[0].start if record.spans else 0
    return prompt, sum([_length(turn) - prompt for turn in turns]), record.cached_tokens


def with_token_fields(
    reply: Json, turns: list[Node], asked: TokenOptions, on_messages: bool, completer: Completer
) -> Json:
    extra_fields = asked.nvext.extra_fields if asked.nvext else None
    if not (on_messages or asked.logprobs or asked.return_token_ids or extra_fields):
        return reply
    for choice, turn in reversed(
        list(zip(reply["choices"], turns, strict=True))
    ):  # so that the first has the last word
        if turn.completion.tokens is None:
            continue
        start, all_ids = _last_run(turn), turn.completion.tokens.ids()
        prompt, ids = msgspec.Raw(msgspec.json.encode(all_ids[:start])), all_ids[start:]
        logprobs = turn.completion.logprobs[-len(ids) :].tolist()
        if on_messages:
            fields = {"prompt_token_ids": prompt, "generation_token_ids": ids, "generation_log_probs": logprobs}
            choice["message"] |= fields
        if asked.logprobs and isinstance(completer, TokenCompleter):
            decode = completer.chat_format.codec.decode
            entries = [_logprob(decode([id_]), id_, logprob, asked) for id_, logprob in zip(ids, logprobs, strict=True)]
            choice["logprobs"] = {"content": entries, "refusal": None}
        if asked.return_token_ids:
            reply["prompt_token_ids"], choice["token_ids"] = prompt, ids
        if extra_fields:
            token_ids = {"prompt_token_ids": prompt, "completion_token_ids": ids}
            data = token_ids | {"finished": True, "completion_logprobs": logprobs} | _weight_versions(turn, start)
            known = token_ids | {"engine_data": data}
            reply["nvext"] = {name: known[name] for name in extra_fields if name in known}
    return reply


def _length(turn: Node) -> int:
    return turn.completion.tokens.length if turn.completion.tokens else 0


def _last_run(turn: Node) -> int:
    """Where the unbroken run of sampled tokens at the end starts. A thinking budget puts a gap before it."""
    start = _length(turn)
    for span in reversed(turn.completion.spans):
        start = span.start if span.end == start else start
    return start


def _logprob(text: str, id_: int, logprob: float, asked: TokenOptions) -> Json:
    return {
        "token": f"token_id:{id_}" if asked.return_tokens_as_token_ids else text,
        "token_id": id_,
        "logprob": logprob,
        "bytes": None if "\ufffd" in text else list(text.encode()),  # part of a character has no text to give them
        "top_logprobs": [],
    }


def _weight_versions(turn: Node, start: int) -> Json:
    versions = [
        {"version": span.weight_version, "start": span.start - start, "end": span.end - start}
        for span in turn.completion.spans
        if span.start >= start and span.weight_version is not None
    ]
    return {"weight_versions": versions} if versions else {}
