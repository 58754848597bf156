"""The HTTP protocol of `tokengym serve`. It answers our own protocol's usual request without ASGI, for a third less.

The usual request is a plain POST that arrives whole on an idle connection. Any other goes to uvicorn untouched, as does
one that the token or the size limit would refuse, and the reply is the same either way.
"""

import functools
import re
from http import HTTPStatus
from typing import NamedTuple

import httptools

from tokengym.server.resources.front import Front, advice
from tokengym.server.resources.hosted import Hosted
from tokengym.server.resources.request import Route
from tokengym.serving.protocol import OneWriteProtocol

_MAX_USUAL_HEAD = 2048
_END_OF_HEAD = b"\r\n\r\n"
_PLAIN_POST = re.compile(rb"POST (/[\w./-]+) HTTP/1\.1(?:\r\n[^\r\n]+)+")
_UNUSUAL_HEADERS = frozenset((b"connection", b"cookie", b"expect", b"transfer-encoding", b"upgrade"))


class ShortcutProtocol(OneWriteProtocol):
    """For a `Front` that is the whole app, since a middleware around it would be skipped."""

    app: Front
    _parsing = False  # uvicorn has a part of a request
    _on_shortcut = False
    _used_lately = False
    _last_reply = False
    _sent_early = b""

    def data_received(self, data: bytes) -> None:
        if self._on_shortcut:
            self._sent_early += data
            return self.flow.pause_reading()
        head, end, body = data.partition(_END_OF_HEAD)
        is_idle = not (self._parsing or self._refused or self.flow.write_paused or self._is_answering())
        usual = _usual(self.app, head) if is_idle and end and len(head) <= _MAX_USUAL_HEAD else None
        if usual is None or usual.length != len(body):
            return super().data_received(data)
        self._on_shortcut = self._used_lately = True
        self._stop_waiting()
        self._task = self.loop.create_task(self._answer(usual, body))
        return self.tasks.add(self._task)

    async def _answer(self, usual: "_Usual", body: bytes) -> None:
        try:
            status, reply = await self.app.answer(usual.host, usual.route, body)
        except BaseException:  # such as the end of a shutdown's patience
            self.transport.close()
            raise
        finally:
            self.tasks.discard(self._task)
            self._on_shortcut = False
        if self.transport.is_closing():
            return
        self.transport.write(_reply_form(status, self._last_reply) % (len(reply), reply))
        if self._last_reply:
            self.transport.close()
        elif self._sent_early:
            data, self._sent_early = self._sent_early, b""
            self.flow.resume_reading()
            self.data_received(data)
        elif self.timeout_keep_alive_task is None:
            self.timeout_keep_alive_handler()

    def timeout_keep_alive_handler(self) -> None:
        """One timer spans many requests, so an idle connection is closed after one to two periods."""
        if not (self._used_lately or self._on_shortcut):
            return super().timeout_keep_alive_handler()
        self._used_lately = False
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)
        return None

    def on_message_begin(self) -> None:
        self._parsing = True
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._parsing = False
        super().on_message_complete()

    def shutdown(self) -> None:
        if self._on_shortcut:
            self._last_reply = True
        else:
            super().shutdown()


class _Usual(NamedTuple):
    host: Hosted
    route: Route
    length: int


class _Head:
    """Takes httptools' callbacks."""

    def __init__(self) -> None:
        self.headers: list[tuple[bytes, bytes]] = []

    def on_header(self, name: bytes, value: bytes) -> None:
        if (name.lower(), value.lower()) != (b"connection", b"keep-alive"):
            self.headers.append((name.lower(), value))


@functools.lru_cache(maxsize=4096)  # a client's heads differ only in the route and the length
def _usual(front: Front, head: bytes) -> _Usual | None:
    if not (line := _PLAIN_POST.fullmatch(head)):
        return None
    try:
        httptools.HttpRequestParser(parsed := _Head()).feed_data(head + _END_OF_HEAD)
    except (httptools.HttpParserError, httptools.HttpParserUpgrade):
        return None
    headers = dict(parsed.headers)
    if not (_UNUSUAL_HEADERS.isdisjoint(headers) and headers.get(b"content-length", b"").isdigit()):
        return None
    length = int(headers[b"content-length"])
    found = front.admit({"path": line[1].decode(), "headers": parsed.headers}, length)
    return found and _Usual(*found, length)


@functools.cache
def _reply_form(status: int, is_last: bool) -> bytes:
    lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode()]
    lines += [b"content-type: application/json", b"content-length: %d", *map(b": ".join, advice(status))]
    return b"\r\n".join([*lines, *[b"connection: close"] * is_last, b"", b"%b"])
