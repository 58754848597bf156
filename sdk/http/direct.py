"""The transport of the hot path: a pool of connections straight to each server, for one event loop.

It is a thin layer over httptools, because a general client costs more CPU a request than all the rest of a short turn.
The pool has no cap, since the rollout's concurrency is the cap. A connection is reused only after a whole reply, so
replies cannot cross.
"""

import asyncio
import ssl
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from time import monotonic

import httptools

from tokengym.sdk.http.transport import ConnectError, Destination, Response

# Under the five seconds after which uvicorn, and so vLLM, drops an idle connection.
_KEEP_ALIVE_SECONDS = 4.0

_LONGEST_HOLD_SECONDS = 0.01

_Origin = tuple[str, int, bool]


class _Connection(asyncio.Protocol):
    """One request at a time. The `on_` methods are httptools' callbacks."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.reusable = False
        self.idle_since = 0.0
        self._headers: list[tuple[bytes, bytes]] = []
        self._parser = httptools.HttpResponseParser(self)
        self._reply: asyncio.Future[Response] | None = None
        self._chunks: list[bytes] = []
        self._has_length = self._ends_with_connection = False

    def expect(self, reply: asyncio.Future[Response]) -> None:
        self._reply, self.reusable = reply, False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._fail(ConnectionError(f"the reply is not HTTP: {error}"))

    def connection_lost(self, error: Exception | None) -> None:
        if self._ends_with_connection and error is None:
            self.on_message_complete()
        self._fail(ConnectionResetError("the server closed the connection"))

    def on_message_begin(self) -> None:
        self._has_length, self._headers = False, []
        if self._reply is None:
            self._fail(ConnectionError("the server spoke unasked"))

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name in (b"content-length", b"transfer-encoding"):
            self._has_length = True
        else:
            self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        self._ends_with_connection = not self._has_length

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        status, body = self._parser.get_status_code(), b"".join(self._chunks)
        self._chunks, self._ends_with_connection = [], False
        if status >= 200 and self._reply is not None and not self._reply.done():
            response = Response((status, body))
            response.headers = self._headers
            self._reply.set_result(response)
            # A server may refuse a request before it has read it all.
            self._reply, self.reusable = (
                None,
                self._parser.should_keep_alive() and not self.transport.get_write_buffer_size(),
            )

    def _fail(self, error: OSError) -> None:
        if self._reply is not None and not self._reply.done():
            self._reply.set_exception(error)
        self.reusable = False
        self.transport.abort()


class Direct:
    def __init__(self, tls_context: Callable[[], ssl.SSLContext]) -> None:
        self._loop, self._tls_context = asyncio.get_running_loop(), tls_context
        self._idle: dict[_Origin, deque[_Connection]] = defaultdict(deque)
        self._sweeping = False
        self._unsent: list[tuple[asyncio.Transport, bytes]] = []
        self._flush_by = 0.0

    async def exchange(self, route: Destination, header_lines: Sequence[str], body: bytes) -> Response:
        head, origin = "\r\n".join([route.request_line, *header_lines]).encode(), route.origin
        connection = self._take(origin) or await self._connect(*origin)
        try:
            reply: asyncio.Future[Response] = self._loop.create_future()
            connection.expect(reply)
            self._send(connection, b"%b\r\nContent-Length: %d\r\n\r\n%b" % (head, len(body), body))
            return await reply
        finally:
            self._give_back(origin, connection)

    def _send(self, connection: _Connection, message: bytes) -> None:
        """Writes wait for the loop's pass to end, since a system call between any two turns makes both run cold."""
        now = monotonic()
        if not self._unsent:
            self._flush_by = now + _LONGEST_HOLD_SECONDS
            self._loop.call_soon(self._flush)
        self._unsent.append((connection.transport, message))
        if now > self._flush_by:
            self._flush()

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        for transport, message in unsent:
            if not transport.is_closing():
                transport.write(message)

    def _take(self, origin: _Origin) -> _Connection | None:
        idle = self._idle[origin]
        while idle:
            connection = idle.pop()
            if connection.reusable and monotonic() - connection.idle_since < _KEEP_ALIVE_SECONDS:
                return connection
            connection.transport.abort()
        return None

    async def _connect(self, host: str, port: int, tls: bool) -> _Connection:
        try:
            context = self._tls_context() if tls else None
            _, connection = await self._loop.create_connection(_Connection, host, port, ssl=context)
        except OSError as error:
            raise ConnectError(f"cannot connect to {host}:{port}: {error}") from None
        if connection.transport.is_closing():
            raise ConnectError(f"{host}:{port} closed the connection at once")
        return connection

    def _give_back(self, origin: _Origin, connection: _Connection) -> None:
        if not connection.reusable:
            connection.transport.abort()  # which is also how a server learns that a request was cancelled
            return
        connection.idle_since = monotonic()
        self._idle[origin].append(connection)
        if not self._sweeping:
            self._sweeping = True
            self._loop.call_later(2 * _KEEP_ALIVE_SECONDS, self._sweep)

    def _sweep(self, age: float = _KEEP_ALIVE_SECONDS) -> None:
        for idle in self._idle.values():
            while idle and monotonic() - idle[0].idle_since >= age:
                idle.popleft().transport.abort()
        if sweeping := any(self._idle.values()):
            self._loop.call_later(2 * _KEEP_ALIVE_SECONDS, self._sweep)
        self._sweeping = sweeping

    async def aclose(self) -> None:
        self._sweep(age=0)
        await asyncio.sleep(0)  # transports close on the loop's next pass
