"""The transport through a proxy, which is httpx's."""

import ssl
from collections.abc import Sequence

import httpx

from tokengym.sdk.http.transport import ConnectError, Destination, Response


class Proxied:
    def __init__(self, proxy: str, tls: ssl.SSLContext) -> None:
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=4.0)
        try:
            self._transport = httpx.AsyncHTTPTransport(proxy=proxy, verify=tls, limits=limits)
        except (ImportError, ValueError, httpx.InvalidURL) as error:
            cause = error if isinstance(error, ImportError) else "it is no http, https or socks5 URL"
            raise ConnectError(f"the proxy cannot be used: {cause}") from None

    async def exchange(self, route: Destination, header_lines: Sequence[str], body: bytes) -> Response:
        headers = [(name, value.strip()) for name, _, value in (line.encode().partition(b":") for line in header_lines)]
        request = httpx.Request(route.method, str(route.url.with_user(None)), headers=headers, content=body)
        try:
            reply = await self._transport.handle_async_request(request)
            try:
                response = Response((reply.status_code, await reply.aread()))
            finally:
                await reply.aclose()
        except (httpx.ConnectError, httpx.ProxyError) as error:
            raise ConnectError(f"cannot connect through the proxy: {error}") from None
        except httpx.RequestError as error:
            raise ConnectionError(f"{type(error).__name__} through the proxy: {error}") from None
        response.headers = [(name.lower(), value) for name, value in reply.headers.raw]
        return response

    async def aclose(self) -> None:
        await self._transport.aclose()
