"""The process's connections: one pool for each event loop, kept between calls and closed with the loop.

The pool has no cap, because the rollout's concurrency is the cap, and no cookie jar, because episodes share it.
"""

import asyncio
from collections.abc import AsyncGenerator, Mapping

import aiohttp

# Under the five seconds after which uvicorn, and so vLLM, drops an idle connection.
_KEEP_ALIVE_SECONDS = 4.0

TransportError = (aiohttp.ClientError, OSError)
"""All that a request raises when no reply comes; TimeoutError is an OSError."""

_pools: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, AsyncGenerator[None, None]]] = {}


def client() -> aiohttp.ClientSession:
    loop = asyncio.get_running_loop()
    if loop not in _pools:
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Content-Type": "application/json"},
            timeout=aiohttp.ClientTimeout(),
        )
        keeper = _close_with_loop(loop, session)
        _pools[loop] = session, keeper
        asyncio.ensure_future(anext(keeper))  # noqa: RUF006 - it ends on the loop's next pass
    return _pools[loop][0]


async def _close_with_loop(
    loop: asyncio.AbstractEventLoop, session: aiohttp.ClientSession
) -> AsyncGenerator[None, None]:
    """A loop's only shutdown hook is that it closes the async generators still open."""
    try:
        yield
    finally:
        del _pools[loop]
        await session.close()


async def post(
    url: str, body: bytes, headers: Mapping[str, str] | None = None, timeout: float | None = None
) -> tuple[int, bytes]:
    return await request("POST", url, body, headers, timeout)


async def request(
    method: str,
    url: str,
    body: bytes | None = None,
    headers: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> tuple[int, bytes]:
    """The reply's status and body. Raises one of `TransportError` when there is none."""
    async with (
        asyncio.timeout(timeout),
        client().request(method, url, data=body, headers=headers, allow_redirects=False) as response,
    ):
        return response.status, await response.read()
