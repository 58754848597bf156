"""Extends uvicorn's HTTP protocol with limits on how a request may arrive, and sends each reply in one write.

uvicorn takes headers of any size, and waits for a request without end. It also writes a reply's headers and its body
separately, which costs two system calls and wakes the client twice.
"""

import asyncio
import json
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

MAX_HEAD = 64 * 2**10
REQUEST_SECONDS = 30.0
"""How long a request may take to arrive. Each `_BYTES_A_SECOND` of its body adds a second, so a slow link still
works."""

_BYTES_A_SECOND = 16 * 2**10
_GRACE_SECONDS = 1.0


class OneWriteProtocol(HttpToolsProtocol):
    _unparsed = 0  # bytes that the parser holds back: a head, or a chunked body's trailer
    _in_body = False
    _refused = False
    _upgraded = False
    _stopping = False
    _body_size = 0
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, _Gathering(transport, self.loop)))
        self._wait(REQUEST_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and not self._refused and not self.transport.is_closing():
            room = MAX_HEAD - self._unparsed
            piece, data = data[:room], data[room:]
            self._unparsed += len(piece)
            super().data_received(piece)
            if self._unparsed >= MAX_HEAD:
                self._refuse(431, f"The request's headers are larger than the limit of {MAX_HEAD:,} bytes.")
        # A request that came whole, as nearly all do, costs no timer.
        if self._timer is None and (self._unparsed or self._in_body or not (self._is_answering() or self._upgraded)):
            self._wait(REQUEST_SECONDS)

    def handle_websocket_upgrade(self) -> None:
        self._upgraded = True  # the connection is no longer this protocol's to time out
        super().handle_websocket_upgrade()

    def on_headers_complete(self) -> None:
        self._unparsed, self._in_body = 0, True
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        if not self.cycle.response_complete:  # the body of a refused request earns no time
            self._body_size += len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._unparsed, self._in_body, self._body_size = 0, False, 0
        self._stop_waiting()
        super().on_message_complete()

    def shutdown(self) -> None:
        super().shutdown()
        if self._in_body:
            self._stopping = True
            self._wait(_GRACE_SECONDS)

    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _wait(self, seconds: float, *, last: bool = False) -> None:
        self._stop_waiting()
        self._timer = self.loop.call_later(seconds, self._on_late, last)

    def _stop_waiting(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _on_late(self, last: bool) -> None:
        """Decide what to do when the timer runs out: wait longer, refuse the request, or close the connection."""
        earned, self._body_size = self._body_size / _BYTES_A_SECOND, 0
        if self._refused or self._stopping:
            self.transport.close()
        elif self.flow.read_paused or (self._is_answering() and not self._in_body):
            self._wait(REQUEST_SECONDS)  # it is the server that keeps the client waiting
        elif earned >= _GRACE_SECONDS or not last:  # a busy loop may not have read what is there
            self._wait(max(min(earned, REQUEST_SECONDS), _GRACE_SECONDS), last=True)
        elif self._unparsed or self._is_answering():
            self._refuse(408, f"The request did not arrive within {REQUEST_SECONDS:g} s.")
        else:
            self.transport.close()

    def _refuse(self, status: int, message: str) -> None:
        """Send an error, and close a moment later.

        Closing on unread data resets the connection, which loses the reply.
        """
        self._refused = True
        if self.cycle is None or self.cycle.response_complete or not self.cycle.response_started:
            body = json.dumps({"error": message, "code": "too_large" if status == 431 else "bad_request"}).encode()
            head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
            self.transport.write(STATUS_LINE[status] + head + body)
        if self._is_answering():
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        self._wait(_GRACE_SECONDS)


class _Gathering:
    """Wraps a transport, and joins all that is written in one pass of the event loop into one write."""

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport, self._loop = transport, loop
        self._held: list[bytes] = []
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if not self._held:
            self._loop.call_soon(self._flush)
        self._held.append(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        held, self._held = self._held, []
        if held and not self.is_closing():
            self._transport.write(b"".join(held))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
