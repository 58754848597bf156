"""Defines a route, and the request that its handler is given."""

import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from tokengym.server.resources.hosted import HostedEnv, SessionRecord, close
from tokengym.server.resources.stores.base import Store
from tokengym.serving.guards import Refusal, decode

T = TypeVar("T")

COOKIE_KINDS = ("tools", "steps")


@dataclass(slots=True)
class RouteRequest:
    """One HTTP request to a hosted environment."""

    store: Store
    host: HostedEnv
    route: str
    """The path below the environment."""
    body: bytes
    cookies: dict[str, str]
    """All of these go back on the reply, whatever its status."""

    def read(self, kind: type[T]) -> T:
        return decode(self.body, kind)

    async def end_session(self, key: str) -> bytes:
        """End a session unscored. If it has not begun, this keeps it from beginning."""
        return await self.store.apply(key, close, SessionRecord(self.host.name, ended=True))

    def key(self, kind: str, session: str) -> str:
        """Return a session's key in the store. No environment or dialect can reach another's."""
        return f"{self.host.name}/{kind}/{session}"

    def cookie_key(self, kind: str) -> str | None:
        """Return the store's key for the session that a cookie names, or None if there is no such cookie."""
        session = self.cookies.get(cookie_name(kind, self.host.name)) if self.cookies else None
        return session and self.key(kind, session)

    def required_cookie_key(self, kind: str, starting_route: str) -> str:
        if key := self.cookie_key(kind):
            return key
        advice = f"POST a task to /{starting_route} first, and keep its cookie."
        raise Refusal("bad_request", f"There is no session. {advice}")

    def set_cookie(self, kind: str, session: str) -> None:
        self.cookies[cookie_name(kind, self.host.name)] = session


@functools.cache
def cookie_name(kind: str, env: str) -> str:
    return f"tokengym_{kind}_{quote(env)}"


class Route(NamedTuple):
    """One route.

    Its OpenAPI description comes from the handler's docstring, and from the types that it `takes` and `gives`.
    """

    method: str
    path: str
    handler: Callable[[RouteRequest], Awaitable[bytes]]
    takes: Any = None
    gives: Any = dict[str, Any]
