"""Routes requests to the environments as plain ASGI, in front of FastAPI, which costs three times as much a call.

Every reply renews the session cookies that its request carried, and none holds a traceback.
"""

import functools
import logging
import re
from time import monotonic, perf_counter

from msgspec.json import encode
from starlette.routing import Match, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokengym.environments.core.tools import tool_methods
from tokengym.environments.core.wire import Failure
from tokengym.errors import EnvError, UsageError, require_extra, unknown_name
from tokengym.server.resources import metrics
from tokengym.server.resources.dialects import gym_metrics, gym_steps, gym_tools, mcp, native, openenv
from tokengym.server.resources.hosted import HostedEnv
from tokengym.server.resources.request import COOKIE_KINDS, Route, RouteRequest, cookie_name
from tokengym.server.resources.stores.base import Store
from tokengym.serving import guards
from tokengym.serving.guards import Refusal

log = logging.getLogger("tokengym.server")

DIALECTS = {
    "health": native.HEALTH_ROUTES,
    "tokengym": native.ROUTES,
    "NeMo Gym: tool routes": gym_tools.ROUTES,
    "NeMo Gym: reset and step": gym_steps.ROUTES,
    "NeMo Gym: metrics": gym_metrics.ROUTES,
}
_ROUTES = {(route.method, route.path): route for routes in DIALECTS.values() for route in routes}
_TOOL = Route("POST", "tool", gym_tools.call_tool)
_OPEN_HANDLERS = {route.handler for route in native.HEALTH_ROUTES}
_ROLLOUT_PREFIX = re.compile(r"^/ng-rollout/[^/]+(?:/training-token-capture)?(?=/|$)")
_COOKIE = re.compile(r'(tokengym_[^=;\s]+)="?([A-Za-z0-9_-]{22,32})"?(?=;|$)')
_ADVICE = {
    401: [(b"www-authenticate", b"Bearer")],
    429: [(b"retry-after", b"1")],
    503: [(b"retry-after", b"1")],
}
_QUIET_SECONDS = 10.0


class EnvRouter:
    """ASGI middleware that serves the environments' routes, and passes all other requests on to `app`."""

    def __init__(self, app: ASGIApp, store: Store, router: Router | None = None) -> None:
        """`router` has the routes that a user adds to the app."""
        self._app, self._router = app, router
        self._store = store
        self._settings = store.settings
        self._root = next(iter(store.hosted.values()))
        self._cookie_names = {cookie_name(kind, name) for kind in COOKIE_KINDS for name in store.hosted}
        self._plain_paths = {f"/{path}": (self._root, path) for _, path in _ROUTES} | {
            f"/envs/{name}/{path}": (host, path) for name, host in store.hosted.items() for _, path in _ROUTES
        }
        self._logs_requests = store.settings.log_level == "debug"
        self._logged: dict[str, float] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            if scope["type"] == "websocket" and not self._is_users(scope):
                host, path = self._locate(scope)
                if path == "ws":
                    refuse = functools.partial(self._refuse, host=host, route=path)
                    request = RouteRequest(self._store, host, path, b"", {})
                    return await openenv.serve(request, scope, receive, send, refuse)
            elif scope["type"] == "websocket":
                try:
                    guards.check_access(scope, self._settings.token, self._settings.no_token)
                except Refusal:
                    return await send({"type": "websocket.close", "code": 1008})  # which the client sees as 403
            return await self._app(scope, receive, send)
        started, method = perf_counter(), scope["method"]
        host, path = self._plain_paths.get(scope["path"]) or self._locate(scope)
        cookies = self._cookies(sent) if (sent := guards.header(scope, b"cookie")) else {}
        route = _ROUTES.get(("GET" if method == "HEAD" else method, path))
        if route is None and method == "POST" and await self._is_for_a_tool(scope, host, path, cookies):
            route = _TOOL
        if route is None:
            return await self._serve_other(scope, receive, send, host, path, cookies)
        try:
            if route.handler not in _OPEN_HANDLERS:
                guards.check_access(scope, self._settings.token, self._settings.no_token)
            body = await guards.read_body(scope, receive, self._settings.max_body) if method == "POST" else b""
            request = RouteRequest(self._store, host, path, body, cookies)
            if cookies and method == "POST" and route is not _TOOL and await gym_tools.is_tool_call(request):
                route = _TOOL
            status, reply = 200, await route.handler(request)
        except Exception as error:
            status, reply = self._refuse(error, host, route.path)
        is_text = route is _TOOL and not reply.startswith((b"{", b"["))
        kind = b"text/plain; charset=utf-8" if is_text else guards.JSON
        await guards.respond(send, status, reply, _headers(status, cookies) if cookies or status > 200 else (), kind)
        seconds = perf_counter() - started
        self._store.metrics.count_request(host.name, route.path, status, seconds)
        if self._logs_requests:
            log.debug("%s %r of %s: %d in %.1f ms", method, path[:80], host.name, status, seconds * 1e3)
        return None

    async def _scrape(self) -> bytes:
        try:
            live_sessions = await self._store.count()
        except Refusal:  # the store is down
            live_sessions = None
        return self._store.metrics.render(live_sessions)

    async def _is_for_a_tool(self, scope: Scope, host: HostedEnv, path: str, cookies: dict[str, str]) -> bool:
        """Say whether a POST calls a tool. A user's own route gives way only to a tool that the session offers."""
        if not cookies and path not in tool_methods(host.spec.cls):
            return False
        if not self._is_users(scope):
            return True
        key = RouteRequest(self._store, host, path, b"", cookies).cookie_key(gym_tools.KIND)
        try:
            record = await self._store.peek(key) if key else None
        except Refusal:  # the store is down
            return path in tool_methods(host.spec.cls)
        return record is not None and path in record.tools

    def _is_users(self, scope: Scope) -> bool:
        """Tell whether a request is for a route that the user has added."""
        return bool(self._router and any(route.matches(scope)[0] is Match.FULL for route in self._router.routes))

    def _locate(self, scope: Scope) -> tuple[HostedEnv, str]:
        """Return the environment that a request is for, and the path below it."""
        path = _without_rollout(scope["path"].removeprefix(scope.get("root_path", "")))
        if path.startswith("/envs/"):
            name, _, rest = path[len("/envs/") :].partition("/")
            if host := self._store.hosted.get(name):
                return host, _without_rollout("/" + rest)[1:]
        return self._root, path[1:]

    def _cookies(self, sent: bytes) -> dict[str, str]:
        return {name: value for name, value in _COOKIE.findall(sent.decode("latin-1")) if name in self._cookie_names}

    async def _serve_other(
        self, scope: Scope, receive: Receive, send: Send, host: HostedEnv, path: str, cookies: dict[str, str]
    ) -> None:
        """Serve a request that is not in the table of routes: MCP, OpenEnv's schema, the metrics, or the app's own."""

        async def send_with_cookies(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_headers(200, cookies)]
            await send(message)

        try:
            if path not in ("docs", "redoc", "openapi.json"):  # a browser cannot send a token for a page
                guards.check_access(scope, self._settings.token, self._settings.no_token)
            if path.startswith("envs/") and (name := path.split("/")[1]) not in self._store.hosted:
                raise Refusal("not_found", str(unknown_name("environment", name[:64], self._store.hosted)))
            if path.partition("/")[0] == "mcp" and not self._is_users(scope):
                request = RouteRequest(self._store, host, path, b"", {})
                return await mcp.serve(request, scope, receive, send_with_cookies)
            if (scope["method"], path) == ("GET", "schema") and not self._is_users(scope):
                return await guards.respond(send_with_cookies, 200, openenv.schema())
            if path == "ws" and guards.header(scope, b"upgrade"):
                require_extra("openenv", "websockets")
        except (Refusal, UsageError) as refusal:
            status, reply = self._refuse(refusal, host, "another route")
            return await guards.respond(send, status, reply, _headers(status, cookies))
        if (scope["method"], path) == ("GET", "metrics"):
            return await guards.respond(send_with_cookies, 200, await self._scrape(), (), metrics.CONTENT_TYPE)
        if allowed := [method for method in ("GET", "POST") if (method, path) in _ROUTES]:
            reply = encode(Failure(f"This route takes {allowed[0]}.", "bad_request"))
            return await guards.respond(send_with_cookies, 405, reply, [(b"allow", allowed[0].encode())])
        return await self._app(scope, receive, send_with_cookies)

    def _refuse(self, error: Exception, host: HostedEnv, route: str) -> tuple[int, bytes]:
        """Log an error, and return the status and the body that the client gets for it."""
        if isinstance(error, UsageError):
            refusal = Refusal("usage", str(error))
        elif isinstance(error, Refusal):
            refusal = error
        elif isinstance(error, EnvError):  # while it made or checked tasks, outside any episode
            log.error("%s of %s failed.", route, host.name, exc_info=error.__cause__ or error)
            refusal = Refusal("episode_failed", str(error))
        else:
            log.error("%s of %s failed.", route, host.name, exc_info=error)
            refusal = Refusal("internal", f"The server failed with {type(error).__name__}. Its log has the cause.")
        # Each kind of refusal is logged at most once in a few seconds, so that an outage cannot flood the log.
        if refusal.code not in ("episode_failed", "internal") and monotonic() > self._logged.get(refusal.code, 0.0):
            self._logged[refusal.code] = monotonic() + _QUIET_SECONDS
            cause = f" ({refusal.__cause__!r})" if refusal.__cause__ else ""
            log.warning("Refused %s of %s with %d: %r%s", route, host.name, refusal.status, refusal.message, cause)
        message = refusal.message[:4000].encode(errors="backslashreplace").decode()
        return refusal.status, encode(Failure(message, refusal.code))


def _without_rollout(path: str) -> str:
    """Remove the prefix with which NeMo Gym marks the requests of one rollout."""
    return _ROLLOUT_PREFIX.sub("", path) if path.startswith("/ng-rollout/") else path


def _headers(status: int, cookies: dict[str, str]) -> list[tuple[bytes, bytes]]:
    headers = list(_ADVICE.get(status, ()))
    for name, value in cookies.items():
        headers.append((b"set-cookie", f"{name}={value}; Path=/; HttpOnly; SameSite=Strict".encode()))
    return headers
