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
import ssl
import urllib.request
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from functools import cache, lru_cache

from yarl import URL

from tokengym.environments.core.deadline import Deadline
from tokengym.sdk import pacing
from tokengym.sdk.http.direct import Direct
from tokengym.sdk.http.transport import ConnectError, Destination, Response, Transport

TransportError = (OSError,)
"""All that a request raises when no reply comes; TimeoutError is an OSError."""

_PROXY_VARIABLES = [case(f"{kind}_proxy") for kind in ("http", "https", "all", "no") for case in (str.lower, str.upper)]

Keeper = AsyncGenerator[None, None]
_transports: dict[tuple[asyncio.AbstractEventLoop, str | None], tuple[Transport, Keeper]] = {}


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
        transport = Direct(_tls_context)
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
def _proxy_under(origin: tuple[str, int, bool], *variables: str | None) -> str | None:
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
