"""Checks a server's echo of a prompt without reading its numbers. Only the very bytes that were sent pass this way."""

import secrets

import msgspec

AS_SENT = msgspec.Raw(msgspec.json.encode(secrets.token_hex(8)))
"""Stands for an echo that is right. It is random, so that no server sends it."""

_ECHO = b'"prompt_token_ids":['


def with_echo_marked(reply: bytes, prompt: bytes) -> bytes:
    """The reply with AS_SENT in place of a true echo. Comparing bytes is many times cheaper than reading numbers."""
    start = reply.find(_ECHO) + len(_ECHO) - 1
    if start < len(_ECHO) or not reply.startswith(prompt, start):
        return reply
    return b"".join([reply[:start], AS_SENT, reply[start + len(prompt) :]])
