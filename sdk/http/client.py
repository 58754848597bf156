"""The process's HTTP/1.1 client. It follows no redirect and never sends a request twice.

Each event loop has its own connections, which are kept between calls and closed when the loop shuts down.
The environment's proxy variables are obeyed, except that loopback is always reached directly.
"""

import asyncio
import base64
import contextlib
import gc
import ipaddress
import os
import re
import ssl
import urllib.request
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from functools import cache, lru_cache
from time import monotonic

import httptools
from yarl import URL

from tokengym.environments.core.deadline import Deadline
from tokengym.errors import UsageError
from tokengym.sdk import pacing
from tokengym.sdk.http.transport import ConnectError, Destination, Response, Transport

TransportError = (OSError,)
"""All that a request raises when no reply comes; TimeoutError is an OSError."""

_PROXY_VARIABLES = [case(f"{kind}_proxy") for kind in ("http", "https", "all", "no") for case in (str.lower, str.upper)]

Keeper = AsyncGenerator[None, None]
_transports: dict[tuple[asyncio.AbstractEventLoop, str | None], tuple[Transport, Keeper]] = {}

# Under the five seconds after which uvicorn, and so vLLM, drops an idle connection.
_KEEP_ALIVE_SECONDS = 4.0

_LONGEST_HOLD_SECONDS = 0.01

_Origin = tuple[str, int, bool]


async def request(
    method: str,
    url: str,
    body: bytes | None = None,
    headers: Mapping[str, str] | None = None,
    timeout: float | None = None,
    cookies: dict[str, str] | None = None,
) -> Response:
    """Send a JSON request and return the reply. `cookies` are sent, and updated from the reply."""
    route = _route(method, url)
    if cookies:
        headers = {**(headers or {}), "Cookie": "; ".join(map("=".join, cookies.items()))}
    lines = route.headers.copy()
    for name, value in headers.items() if headers else ():
        lines[name.lower()] = f"{name}: {value}"
    if not "".join(head := [*lines.values()]).isprintable():
        raise ConnectError("a header holds a line break or another control character")
    key = asyncio.get_running_loop(), _proxy(route)
    transport, _ = _transports.get(key) or await _open(key)
    if timeout is None:
        response = await transport.exchange(route, head, body or b"")
    else:
        with Deadline(timeout):
            response = await transport.exchange(route, head, body or b"")
    if len(response[1]) > 8 * pacing.LONG:  # the caller is about to read it all
        await pacing.before_long_work()
    if cookies is not None:
        pairs = (cookie.partition(";")[0].partition("=") for cookie in response.values(b"set-cookie"))
        cookies.update({name.strip(): value.strip() for name, _, value in pairs})
    return response


def shown(url: str) -> str:
    """Return a URL for an error message. It leaves out the login, and names the proxy, which may be what failed."""
    route = _route("GET", url)
    proxy = (_proxy(route) or "").rpartition("@")[2]
    return f"{route.url.with_user(None)}" + (f" (through the proxy {proxy})" if proxy else "")


async def closed_with_loop(aclose: Callable[[], Awaitable[None]]) -> Keeper:
    """Arrange for `aclose` to be awaited when the running loop shuts down, or when the result is dropped.

    An event loop has no shutdown hook, except that `asyncio.run` closes the async generators that are still open.
    """

    async def keep() -> Keeper:
        try:
            yield
        finally:
            await aclose()

    keeper = keep()
    await anext(keeper)
    return keeper


async def _open(key: tuple[asyncio.AbstractEventLoop, str | None]) -> tuple[Transport, Keeper]:
    """Make the transport of an event loop and a proxy."""
    _forget_closed_loops()
    if proxy := key[1]:
        from tokengym.sdk.http.proxied import Proxied

        transport: Transport = Proxied(proxy, _tls_context())
    else:
        transport = _ConnectionPool()
    _transports[key] = transport, await closed_with_loop(lambda: _transports.pop(key)[0].aclose())
    return _transports[key]


def _forget_closed_loops() -> None:
    """Free the connections of loops that were closed with no shutdown, so that they cannot pile up."""
    if abandoned := [key for key in list(_transports) if key[0].is_closed()]:
        for key in abandoned:
            _transports.pop(key, None)
        gc.collect()  # without its loop, an asyncio transport can be closed only by the collector


@lru_cache(maxsize=1024)
def _route(method: str, url: str) -> Destination:
    parsed = URL(url)
    defaults = {"Host": parsed.host_port_subcomponent, "Content-Type": "application/json", "User-Agent": "tokengym"}
    if parsed.user is not None:
        login = f"{parsed.user}:{parsed.password or ''}"
        defaults["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    origin = parsed.raw_host or "", parsed.port or 0, parsed.scheme == "https"
    lines = {name.lower(): f"{name}: {value}" for name, value in defaults.items()}
    return Destination(method, parsed, origin, f"{method} {parsed.raw_path_qs} HTTP/1.1", lines)


def _proxy(route: Destination) -> str | None:
    if route.origin[0] in ("127.0.0.1", "localhost"):
        return None
    return _proxy_under(route.origin, *map(os.environ.get, _PROXY_VARIABLES))


@lru_cache(maxsize=1024)
def _proxy_under(origin: _Origin, *variables: str | None) -> str | None:
    (host, port, tls), proxies = origin, urllib.request.getproxies_environment()
    proxy = proxies.get("https" if tls else "http") or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(f"{host}:{port}"):
        return None
    # Clusters list their pods as ranges, which urllib does not read.
    for exempt in ("127.0.0.0/8", "::1", "0.0.0.0", *proxies.get("no", "").split(",")):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(exempt.strip(), strict=False):
                return None
    return proxy if "://" in proxy else f"http://{proxy}"


@cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


class _Connection(asyncio.Protocol):
    """One connection, which carries one request at a time. The `on_` methods are httptools' callbacks."""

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


class _ConnectionPool:
    """One event loop's connections straight to each server.

    It is a thin layer over httptools, because a general client costs more CPU a request than all the rest of a short
    turn. It has no cap, since the rollout's concurrency is the cap. A connection is reused only after a whole reply, so
    replies cannot cross.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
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
        """Queue a write until the loop's pass ends, since a system call between two turns makes both run cold."""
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
            context = _tls_context() if tls else None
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


def base_url(url: str) -> str:
    """Return a server's address without the `/v1` that OpenAI clients want."""
    try:
        parsed = URL(url.strip())
        valid = parsed.scheme in ("http", "https") and parsed.host and parsed.port
    except (ValueError, AttributeError):
        valid = False
    if not valid:
        raise UsageError(f"{url!r} is not a URL such as http://127.0.0.1:8000.")
    return re.sub(r"(/v1)?/*$", "", url.strip())
