"""The gateway's routes, as a bare ASGI application. Each session stays at one desk, here or in a worker."""

import asyncio
import contextlib
import itertools
import re
from collections.abc import AsyncIterator

import msgspec
from starlette.routing import Router
from starlette.types import Receive, Scope, Send

from tokengym.errors import EngineError, UsageError
from tokengym.sdk.chat_api import serving
from tokengym.sdk.chat_api.errors import ApiError, invalid
from tokengym.sdk.chat_api.serving import CODECS, Response, json_response
from tokengym.sdk.options import SamplingOptions
from tokengym.sdk.policies.token import TokenCompleter
from tokengym.sdk.policy import Policy, completer_of, settings_of
from tokengym.sdk.records.output import Output
from tokengym.server.gateway.desk import Desk, open_desk
from tokengym.server.gateway.metrics import Metrics, summed
from tokengym.server.gateway.records import Outcome, Recorder
from tokengym.server.gateway.sessions import MOST_LISTED
from tokengym.server.gateway.settings import GatewaySettings
from tokengym.server.gateway.workers import open_desks
from tokengym.serving import guards

ROUTES = {
    **{route: f"POST /v1/{route}" for route in CODECS},
    "finish": "POST /sessions/{id}/finish",
    "models": "GET /v1/models",
    "sessions": "GET /sessions",
    "metrics": "GET /metrics",
    "health": "GET /health",
}
_ROUTE = re.compile(rf"(?:/v1)?(?:/sessions/(.+?))?(?:/v1)?/({'|'.join(ROUTES)})")
_MODEL_ROUTE = re.compile(r"(?:/sessions/.+?)?/v1/models/(.+)")
_FIRST_TURN = re.compile(rb'"generation_log_probs"[^]]{,200}')
_OUTCOME = msgspec.json.Decoder(Outcome)
_LONGEST_SESSION_ID = 256


class Gateway:
    def __init__(self, policy: Policy, settings: GatewaySettings | None = None) -> None:
        if not isinstance(completer := completer_of(policy), TokenCompleter):
            raise UsageError(
                "The gateway needs an engine that takes and gives token IDs: local, vllm, sglang or dynamo."
            )
        self._completer = completer
        self._run = settings_of(policy, SamplingOptions())
        self._settings = settings or GatewaySettings()
        if self._settings.workers > 1 and completer.sampler.engine.name == "local":
            raise UsageError("The local engine lives in one process, so it takes no workers. Serve it with vLLM.")
        self._lifespan = Router(lifespan=lambda _: self.running()).lifespan

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Hold the output file and the engine. An ASGI server enters it; entering fails quickly if either is amiss."""
        settings = self._settings
        file = Output(settings.out) if settings.out else None
        async with contextlib.AsyncExitStack() as stack:
            self._served = run = await stack.enter_async_context(self._completer.running(self._run))
            if file:
                stack.enter_context(file.held())
                file.keep_only([place for place, _ in file.episodes()])  # earlier runs stay; a torn line goes
            self._recorder, self._metrics = Recorder(file), Metrics(lambda: 0, lambda: 0)
            if settings.workers == 1:
                self._desks = [await stack.enter_async_context(open_desk(self._completer, run, settings))]
            else:
                self._desks = await stack.enter_async_context(open_desks(self._completer, run, settings))
            self._in_turn = itertools.cycle(self._desks)
            yield

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(scope, receive, send)
        elif scope["type"] == "http":
            path = scope["path"].removeprefix(scope.get("root_path", "")).rstrip("/")[: 4 * _LONGEST_SESSION_ID]
            session_id, route, model = "", "", None
            if found := _ROUTE.fullmatch(path):
                session_id, route = found.groups("")
            elif found := _MODEL_ROUTE.fullmatch(path):
                route, model = "models", found[1]
            try:
                response = await self._route(scope, receive, route, session_id, model)
            except Exception as failure:
                response = serving.failure_response(failure, route, path)
            self._metrics.requests.labels(route, response.status).inc()
            await guards.respond(send, response.status, response.body, response.headers, response.content_type)

    async def _route(self, scope: Scope, receive: Receive, route: str, session_id: str, model: str | None) -> Response:
        if route != "health":
            guards.check_access(scope, self._settings.token, self._settings.no_token, or_header=b"x-api-key")
        if not route or (route == "finish" and not session_id):
            raise ApiError(
                404, "not_found", f"There is no such route. The gateway serves {', '.join(ROUTES.values())}."
            )
        if scope["method"] != (method := ROUTES[route].split()[0]):
            raise ApiError(405, "method_not_allowed", f"This route takes {method}.")
        match route:
            case "health":
                return await self._health()
            case "models":
                return self._models(model)
            case "sessions":
                return await self._listing()
            case "metrics":
                parts = await asyncio.gather(*(desk.metrics() for desk in self._desks))
                return Response(summed(self._metrics.collect(), *parts), content_type=b"text/plain; version=0.0.4")
        session_id = session_id or guards.header(scope, b"x-session-id").decode(errors="replace")
        if len(session_id) > _LONGEST_SESSION_ID:
            raise invalid("X-Session-ID", f"A session's ID has {_LONGEST_SESSION_ID} characters at most.")
        body = await guards.read_body(scope, receive, self._settings.max_body)
        desk = self._desk_for(session_id, body)
        if route == "finish":
            return Response(await self._recorder.finish(desk, session_id, guards.decode(body or b"{}", _OUTCOME)))
        return await serving.while_connected(desk.answer(route, body, session_id, scope["headers"]), receive)

    def _desk_for(self, session_id: str, body: bytes) -> Desk:
        """With no session any desk will do, but one that has seen the conversation need not prove its tokens again."""
        if len(self._desks) == 1:
            return self._desks[0]
        if key := session_id or ((first_turn := _FIRST_TURN.search(body)) and first_turn[0]):
            return self._desks[hash(key) % len(self._desks)]
        return next(self._in_turn)

    async def _listing(self) -> Response:
        parts = await asyncio.gather(*(desk.listing() for desk in self._desks))
        rows = sorted((row for _, rows in parts for row in rows), key=lambda row: -row["idle_seconds"])
        return json_response({"object": "list", "total": sum(total for total, _ in parts), "data": rows[:MOST_LISTED]})

    def _models(self, wanted: str | None) -> Response:
        card = serving.model_card(self._served)
        if wanted not in (None, card["id"]):
            raise ApiError(404, "model_not_found", f"The gateway serves only {card['id']!r}.", "model")
        return json_response(card if wanted else {"object": "list", "data": [card]})

    async def _health(self) -> Response:
        """Healthy only while episodes can be played and saved, so that a router sends nothing that would be lost."""
        if self._recorder.problem:
            raise ApiError(503, "cannot_save", "The last record could not be saved. The gateway's log has the cause.")
        try:
            await self._completer.sampler.engine.check_health()
        except (EngineError, UsageError):
            raise ApiError(503, "engine_unavailable", "The engine does not answer.") from None
        return json_response({"status": "ok"})
