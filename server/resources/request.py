"""What a route's handler is given, and how a route describes itself."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import quote

from tokengym.server.resources.hosted import Hosted
from tokengym.server.resources.stores.base import Store

COOKIE_KINDS = ("tools", "steps")


class Request:
    __slots__ = ("body", "cookies", "host", "route", "store")

    def __init__(self, store: Store, host: Hosted, route: str, body: bytes, cookies: dict[str, str]) -> None:
        """`route` is the path below the environment. All of `cookies` go back on the reply, whatever its status."""
        self.store, self.host, self.route, self.body, self.cookies = store, host, route, body, cookies

    def key(self, kind: str, session: str) -> str:
        """Return a session's key in the store. No environment or dialect can reach another's."""
        return f"{self.host.name}/{kind}/{session}"

    def cookie_key(self, kind: str) -> str | None:
        session = self.cookies.get(cookie_name(kind, self.host.name)) if self.cookies else None
        return session and self.key(kind, session)

    def set_cookie(self, kind: str, session: str) -> None:
        self.cookies[cookie_name(kind, self.host.name)] = session


@functools.cache
def cookie_name(kind: str, env: str) -> str:
    return f"tokengym_{kind}_{quote(env)}"


Handler: TypeAlias = Callable[[Request], Awaitable[bytes]]


class Route(NamedTuple):
    """The handler's docstring, `takes` and `gives` are its OpenAPI description."""

    method: str
    path: str
    handler: Handler
    takes: Any = None
    gives: Any = dict[str, Any]
