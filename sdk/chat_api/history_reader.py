"""Reads a session's requests. Each repeats the history of the one before, and only what it adds is parsed."""

import contextlib
import re
import secrets

import msgspec
from msgspec import Raw

from tokengym.environments.core.images import check_image_count
from tokengym.environments.core.messages import Message, images_in
from tokengym.errors import TokengymError
from tokengym.sdk import pacing
from tokengym.sdk.chat_api.errors import ApiError, unsupported
from tokengym.sdk.chat_api.history import shared_length
from tokengym.sdk.chat_api.request import ChatRequest, Fingerprint
from tokengym.serving.guards import Refusal

_HISTORY_START = re.compile(rb'"(?:messages|input)"[ \t\r\n]*:[ \t\r\n]*\[[ \t\r\n]*')
_COMMA = re.compile(rb"[ \t\r\n]*,[ \t\r\n]*")
_STAND_IN = Raw(msgspec.json.encode({"role": "user", "content": secrets.token_hex(16)}))
"""An item that every API accepts. It is random, so that no client sends it."""


class HistoryReader:
    """Remembers a session's latest history, as messages and as the fingerprints of the items that they came from."""

    def __init__(self) -> None:
        self._kind: type[ChatRequest] | None = None
        self._fingerprints: list[Fingerprint] = []
        self._messages: list[Message] = []
        self._counts: list[int] = []
        """For each item, the number of messages up to its end, or 0 if the next item may still change the last one."""
        self._skippable: dict[type[ChatRequest], list[Fingerprint]] = {}
        """The same fingerprints, by kind of request. It is empty if items add tools, since every request must read
        those."""

    def request(self, kind: type[ChatRequest], body: bytes) -> ChatRequest:
        """Return `kind(body)`, without parsing the items that the latest history had too. This changes no state."""
        fingerprints = self._skippable.get(kind, [])  # another thread may replace this, but never changes it
        # The last one stays, since a request looks at how its history ends.
        skipped = _find(fingerprints, body)[:-1] if len(body) > pacing.LONG else []
        if not skipped or skipped[-1].stop - skipped[0].start < len(body) // 4:  # too little to pay for a copy
            return kind(body)
        # An error must name its place in the whole body, so that is then read again.
        with contextlib.suppress(ApiError, Refusal, TokengymError):
            request = kind(b"".join([body[: skipped[0].start], _STAND_IN, body[skipped[-1].stop :]]))
            # The stand-in shows that the bytes which were cut out began the history, and no other field.
            if request.items[:1] == [_STAND_IN] and not request.history_tools:
                whole = memoryview(body)
                request.items[:1] = [Raw(whole[place]) for place in skipped]
                request.known_items = fingerprints[: len(skipped) + 1]
                return request
        return kind(body)

    def messages(self, request: ChatRequest) -> list[Message]:
        """Return a request's history as messages, and remember it."""
        known = request.known_items
        fingerprints = [*known, *map(_fingerprint, map(bytes, request.items[len(known) :]))]
        start = shared_length(fingerprints, self._fingerprints) if type(request) is self._kind else 0
        while start and not self._counts[start - 1]:
            start -= 1
        counts, messages = self._counts[:start], self._messages[: self._counts[start - 1] if start else 0]
        new_images = 0
        for index in range(start, len(request.items)):
            read = len(messages)
            request.read_item(index, messages)
            for message in messages[read:]:
                if type(message["content"]) is list:
                    if message["role"] not in ("user", "tool"):
                        raise unsupported("messages", "an image may be in a user's message or in a tool's result only")
                    check_image_count(new_images := new_images + len(images_in([message])))
            counts.append(len(messages) if messages and messages[-1]["role"] != "assistant" else 0)
        self._kind, self._skippable = type(request), {} if request.history_tools else {type(request): fingerprints}
        self._fingerprints, self._messages, self._counts = fingerprints, messages, counts
        return messages


def _fingerprint(item: bytes) -> Fingerprint:
    return len(item), hash(item)


def _find(fingerprints: list[Fingerprint], body: bytes) -> list[slice]:
    """Return the places of the items that a body's history seems to begin with, up to the first that differs."""
    places: list[slice] = []
    before = _HISTORY_START.search(body)
    for length, hashed in fingerprints:
        if not before or hash(body[(place := slice(before.end(), before.end() + length))]) != hashed:
            break
        places.append(place)
        before = _COMMA.match(body, place.stop)
    return places
