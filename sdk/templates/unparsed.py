"""Decodes a turn's tokens as TRL and verl do for their reward functions: unparsed, and without special tokens.

A parsed reply cannot give this text back, since it does not say which tags or white space the model wrote.
"""

from tokengym.environments.core.messages import DecodedReply
from tokengym.sdk.templates.chat_format import ChatFormat
from tokengym.sdk.types import Completion


def decode_turn(chat_format: ChatFormat, completion: Completion, parent: Completion | None) -> DecodedReply:
    """Return the text of a turn's tokens. It is empty if the reply's `content` is all of it."""
    tokens, start, decode = completion.tokens, completion.sampled_from, chat_format.codec.decode
    assert tokens is not None
    if parent and parent.tokens and tokens.extends(parent.tokens):
        added, between = tokens.packed(parent.tokens.length), start - parent.tokens.length
        return {
            "before": decode(added[:between], skip_special=True),
            "text": decode(added[between:], skip_special=True),
        }
    text = decode(sampled := tokens.ids(start), skip_special=True)
    if text.startswith(" ") and not chat_format.tokenizer.backend_tokenizer.decode(sampled).startswith(" "):
        text = text[1:]  # SentencePiece tokenizers drop the space that begins a text
    reply = completion.reply
    return {} if reply.content == text and not (reply.calls or reply.reasoning) else {"text": text}
