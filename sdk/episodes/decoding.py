"""Decodes a turn's tokens as TRL and verl do for their reward functions: unparsed, and without special tokens.

A parsed reply cannot give this text back, since it does not say which tags or white space the model wrote.
"""

import weakref
from array import array

from tokengym.environments.contract.messages import DecodedReply
from tokengym.sdk.episodes.tree import SampledTurn
from tokengym.sdk.tokens import ChatFormat

_special_ids: weakref.WeakKeyDictionary[ChatFormat, frozenset[int]] = weakref.WeakKeyDictionary()


def decode_turn(turn: SampledTurn) -> DecodedReply:
    """Return the text of a turn's tokens. It is empty if there are none, or if the reply's `content` is all of it."""
    if turn._decoded is None:
        turn._decoded = _decode(turn)
    return turn._decoded


def decode_replies(turns: list[SampledTurn | None]) -> tuple[DecodedReply, ...]:
    """Return `Ending.decoded` for a transcript's replies. None stands for a reply that an agent wrote or changed."""
    replies: list[DecodedReply] = []
    for previous, turn in zip([None, *turns], turns, strict=False):
        decoded = decode_turn(turn) if turn else {}
        if turn and "before" in decoded and turn._context._parent is not previous:
            decoded = {"text": decoded["text"]}  # the environment never saw what this turn followed
        replies.append(decoded)
    return tuple(replies) if any(replies) else ()


def _decode(turn: SampledTurn) -> DecodedReply:
    tokens, spans = turn._tokens, turn._record.spans
    chat_format: ChatFormat | None = getattr(turn._context._tree.actor, "chat_format", None)
    if tokens is None or not spans or chat_format is None:
        return {}
    ids, offset = array("I", b"".join(tokens.added)), tokens.base.length if tokens.base else 0
    start, end = spans[0].start - offset, spans[-1].end - offset
    sampled = _without_special(ids[start:end], chat_format)
    text = chat_format.codec.decode(sampled)
    if tokens.base:
        return {"before": chat_format.codec.decode(_without_special(ids[:start], chat_format)), "text": text}
    if text.startswith(" ") and not chat_format.tokenizer.backend_tokenizer.decode(sampled[:2]).startswith(" "):
        text = text[1:]  # SentencePiece tokenizers drop the space that begins a text
    message = turn._record.messages[-1]
    return {} if message == {"role": "assistant", "content": text} else {"text": text}


def _without_special(ids: "array[int]", chat_format: ChatFormat) -> list[int]:
    if (special := _special_ids.get(chat_format)) is None:
        added = chat_format.tokenizer.backend_tokenizer.get_added_tokens_decoder()
        special = _special_ids[chat_format] = frozenset(id_ for id_, token in added.items() if token.special)
    return [id_ for id_ in ids if id_ not in special]
