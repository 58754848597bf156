"""Ends a turn at a stop string: its tokens with the one that completes the string, and its text before the string."""

import bisect
from collections.abc import Sequence

from tokengym.environments.core.messages import Reply
from tokengym.sdk.templates.chat_format import ChatFormat


def stop_at(chat_format: ChatFormat, ids: list[int], stops: Sequence[str]) -> tuple[int, str]:
    """How many of the IDs to keep, and their text from the first stop string on, which is empty if there is none."""

    def tail(end: int) -> str:
        text = chat_format.codec.decode(ids[:end])
        return text[min((text.index(stop) for stop in stops if stop in text), default=len(text)) :]

    last = len(ids) - (bool(ids) and ids[-1] in chat_format.stop_token_ids)
    if not tail(last):
        return len(ids), ""
    end = bisect.bisect_left(range(last), True, key=lambda end: bool(tail(end)))
    return end, tail(end)


def cut_reply(reply: Reply, tail: str) -> Reply:
    """The reply without the `tail` that `stop_at` found."""
    if tail and reply.content:
        reply.content = reply.content.rstrip().removesuffix(tail.strip()).rstrip()
    elif tail and not reply.calls:
        reply.reasoning = reply.reasoning.removesuffix(tail.strip()).rstrip()
    return reply
