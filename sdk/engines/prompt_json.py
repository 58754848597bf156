"""A prompt's IDs on the wire, out and back, for little more than the cost of what a turn adds.

Neither shortcut trusts anything. Earlier JSON is reused only for equal IDs, and an echo is passed over only if its
bytes are those that were sent.
"""

import secrets
from typing import Any

import msgspec

from tokengym.sdk.cache import ENTRY_COST, Cache

AS_SENT = msgspec.Raw(msgspec.json.encode(secrets.token_hex(8)))
"""Stands for an echo that is right. It is random, so that no server sends it."""

_ECHO = b'"prompt_token_ids":['
_TOKENS_KEPT = 20_000_000


class PromptEncoder:
    def __init__(self) -> None:
        self._latest: Cache[str, tuple[list[int], bytes]] = Cache(_TOKENS_KEPT)

    def encode(self, ids: list[int], session: str) -> bytes:
        known, encoded = self._latest.pop(session, ([], b""))
        known += (added := ids[len(known) :])
        if encoded and added and known == ids:
            encoded = b"%b,%b" % (encoded[:-1], msgspec.json.encode(added)[1:])
        else:
            known, added, encoded = ids[:], ids, msgspec.json.encode(ids)
        if session and ids:
            self._latest.keep(session, (known, encoded), len(added) + ENTRY_COST)
        return encoded

    def forget(self, session: str) -> None:
        self._latest.pop(session, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return PromptEncoder, ()


def with_echo_marked(reply: bytes, prompt: bytes) -> bytes:
    """The reply with AS_SENT in place of a true echo. Comparing bytes is many times cheaper than reading numbers."""
    start = reply.find(_ECHO) + len(_ECHO) - 1
    if start < len(_ECHO) or not reply.startswith(prompt, start):
        return reply
    return b"".join([reply[:start], AS_SENT, reply[start + len(prompt) :]])
