"""The process's HTTP/1.1 client: one pool of connections for each event loop, kept between calls.

It is a thin layer over httptools, because a general client costs more CPU a request than all the rest of a turn (see
docs/performance.md). The pool has no cap, since the rollout's concurrency is the cap. It follows no redirect, uses no
proxy and never sends a request twice. A connection is reused only after a whole reply, so replies cannot cross.
"""

import asyncio
import base64
import ssl
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Mapping
from functools import cache, lru_cache
from time import monotonic
from typing import NamedTuple

import httptools
from yarl import URL

# Under the five seconds after which uvicorn, and so vLLM, drops an idle connection.
_KEEP_ALIVE_SECONDS = 4.0

TransportError = (OSError,)
"""All that a request raises when no reply comes; TimeoutError is an OSError."""


class ConnectError(ConnectionError):
    """No connection was made, so the request surely had no effect."""


class _Origin(NamedTuple):
    host: str
    port: int
    tls: bool


class _Connection(asyncio.Protocol):
    """One request at a time. The `on_` methods are httptools' callbacks."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.reusable = False
        self.idle_since = 0.0
        self.cookies: list[bytes] = []
        self._parser = httptools.HttpResponseParser(self)
        self._reply: asyncio.Future[tuple[int, bytes]] | None = None
        self._chunks: list[bytes] = []
        self._has_length = self._ends_with_connection = False

    def send(self, message: bytes, reply: asyncio.Future[tuple[int, bytes]]) -> None:
        self._reply, self.reusable, self.cookies = reply, False, []
        self.transport.write(message)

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
        self._has_length = False
        if self._reply is None:
            self._fail(ConnectionError("the server spoke unasked"))

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name in (b"content-length", b"transfer-encoding"):
            self._has_length = True
        elif name == b"set-cookie":
            self.cookies.append(value)

    def on_headers_complete(self) -> None:
        self._ends_with_connection = not self._has_length

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        status, body = self._parser.get_status_code(), b"".join(self._chunks)
        self._chunks, self._ends_with_connection = [], False
        if status >= 200 and self._reply is not None and not self._reply.done():
            self._reply.set_result((status, body))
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


class _Pool:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._idle: dict[_Origin, deque[_Connection]] = defaultdict(deque)
        self._sweeping = False
        self._keeper = self._close_with_loop()
        asyncio.ensure_future(anext(self._keeper))  # noqa: RUF006 - it ends on the loop's next pass

    async def exchange(self, origin: _Origin, message: bytes, cookies: dict[str, str] | None) -> tuple[int, bytes]:
        connection = self._take(origin) or await self._connect(origin)
        try:
            connection.send(message, reply := self._loop.create_future())
            result: tuple[int, bytes] = await reply
            if cookies is not None:
                pairs = (cookie.decode("latin-1").partition(";")[0].partition("=") for cookie in connection.cookies)
                cookies.update({name.strip(): value.strip() for name, _, value in pairs})
            return result
        finally:
            self._give_back(origin, connection)

    def _take(self, origin: _Origin) -> _Connection | None:
        idle = self._idle[origin]
        while idle:
            connection = idle.pop()
            if connection.reusable and monotonic() - connection.idle_since < _KEEP_ALIVE_SECONDS:
                return connection
            connection.transport.abort()
        return None

    async def _connect(self, origin: _Origin) -> _Connection:
        try:
            tls = _tls_context() if origin.tls else None
            _, connection = await self._loop.create_connection(_Connection, origin.host, origin.port, ssl=tls)
        except OSError as error:
            raise ConnectError(f"cannot connect to {origin.host}:{origin.port}: {error}") from None
        if connection.transport.is_closing():
            raise ConnectError(f"{origin.host}:{origin.port} closed the connection at once")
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

    async def _close_with_loop(self) -> AsyncGenerator[None, None]:
        """A loop's only shutdown hook is that it closes the async generators still open."""
        try:
            yield
        finally:
            del _pools[self._loop]
            self._sweep(age=0)
            await asyncio.sleep(0)  # transports close on the loop's next pass


_pools: dict[asyncio.AbstractEventLoop, _Pool] = {}


async def request(
    method: str,
    url: str,
    body: bytes | None = None,
    headers: Mapping[str, str] | None = None,
    timeout: float | None = None,
    cookies: dict[str, str] | None = None,
) -> tuple[int, bytes]:
    """The status and body of the reply to a JSON request. `cookies` are sent, and updated from the reply."""
    if cookies:
        headers = {**(headers or {}), "Cookie": "; ".join(map("=".join, cookies.items()))}
    origin, head = _head(method, url, headers or {})
    message = b"%b\r\nContent-Length: %d\r\n\r\n%b" % (head, len(body or b""), body or b"")
    loop = asyncio.get_running_loop()
    pool = _pools.get(loop) or _pools.setdefault(loop, _Pool(loop))
    if timeout is None:
        return await pool.exchange(origin, message, cookies)
    async with asyncio.timeout(timeout):
        return await pool.exchange(origin, message, cookies)


def _head(method: str, url: str, headers: Mapping[str, str]) -> tuple[_Origin, bytes]:
    origin, request_line, defaults = _route(method, url)
    lines = defaults | {name.lower(): f"{name}: {value}" for name, value in headers.items()}
    if not all(map(str.isprintable, lines.values())):
        raise ConnectError("a header holds a line break or another control character")
    return origin, "\r\n".join([request_line, *lines.values()]).encode()


@lru_cache(maxsize=1024)
def _route(method: str, url: str) -> tuple[_Origin, str, dict[str, str]]:
    """Where to connect, the request line, and the header lines that a caller's own replace."""
    parsed = URL(url)
    defaults = {"Host": parsed.host_port_subcomponent, "Content-Type": "application/json", "User-Agent": "tokengym"}
    if parsed.user is not None:
        login = f"{parsed.user}:{parsed.password or ''}"
        defaults["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    origin = _Origin(parsed.raw_host or "", parsed.port or 0, parsed.scheme == "https")
    lines = {name.lower(): f"{name}: {value}" for name, value in defaults.items()}
    return origin, f"{method} {parsed.raw_path_qs} HTTP/1.1", lines


@cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()
