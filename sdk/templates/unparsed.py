"""Decodes a turn's tokens as TRL and verl do for their reward functions: unparsed, and without special tokens.

A parsed reply cannot give this text back, since it does not say which tags or white space the model wrote.
"""

import functools

from tokengym.environments.core.messages import DecodedReply
from tokengym.sdk.templates.chat_format import ChatFormat
from tokengym.sdk.types import Completion


def decode_turn(chat_format: ChatFormat, completion: Completion, parent: Completion | None) -> DecodedReply:
    """Return the text of a turn's tokens. It is empty if the reply's `content` is all of it."""
    tokens, special, decode = completion.tokens, _special_ids(chat_format), chat_format.codec.decode
    assert tokens is not None
    start = completion.sampled_from
    sampled = [id_ for id_ in tokens.ids(start) if id_ not in special]
    text = decode(sampled)
    if parent and parent.tokens and tokens.extends(parent.tokens):
        between = tokens.ids(parent.tokens.length)[: start - parent.tokens.length]
        return {"before": decode([id_ for id_ in between if id_ not in special]), "text": text}
    if text.startswith(" ") and not chat_format.tokenizer.backend_tokenizer.decode(sampled[:2]).startswith(" "):
        text = text[1:]  # SentencePiece tokenizers drop the space that begins a text
    reply = completion.reply
    return {} if reply.content == text and not (reply.calls or reply.reasoning) else {"text": text}


@functools.lru_cache(maxsize=8)
def _special_ids(chat_format: ChatFormat) -> frozenset[int]:
    added = chat_format.tokenizer.backend_tokenizer.get_added_tokens_decoder()
    return frozenset(id_ for id_, token in added.items() if token.special)
