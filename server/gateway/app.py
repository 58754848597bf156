"""The gateway's ASGI application. It sends each session's requests to one shard, and saves the records of all."""

import asyncio
import contextlib
import itertools
import re
import secrets
from collections.abc import AsyncIterator
from weakref import WeakValueDictionary

from cachetools import LRUCache
from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest
from starlette.routing import Router
from starlette.types import Receive, Scope, Send

from tokengym.errors import EngineError, UsageError
from tokengym.sdk.chat_api.app import CHAT_ROUTES, ChatApp, HttpCall, HttpResponse, json_response
from tokengym.sdk.chat_api.errors import ApiError, log
from tokengym.sdk.options import SamplingOptions
from tokengym.sdk.policies.token import TokenCompleter
from tokengym.sdk.policy import Policy, completer_of, settings_of
from tokengym.sdk.records.files import encode
from tokengym.sdk.records.output import CannotWrite, Output
from tokengym.sdk.records.trajectory import RunSettings, Trajectory
from tokengym.server.gateway.records import Outcome
from tokengym.server.gateway.sessions import MOST_LISTED
from tokengym.server.gateway.settings import GatewaySettings
from tokengym.server.gateway.shard import Shard, open_shard
from tokengym.server.gateway.workers import open_shards
from tokengym.serving import guards

ROUTES = CHAT_ROUTES | {
    "finish": "POST /sessions/{id}/finish",
    "sessions": "GET /sessions",
    "metrics": "GET /metrics",
    "health": "GET /health",
}
_FIRST_TURN = re.compile(rb'"generation_log_probs"[^]]{,200}')


class Gateway(ChatApp):
    """An ASGI application that serves the chat APIs from `policy`, and records each session as an episode."""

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
        super().__init__(ROUTES, self._settings.max_body)
        self._lifespan = Router(lifespan=lambda _: self.running()).lifespan

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Open the output file and connect to the engine, for the length of an `async with` block.

        An ASGI server does this itself, through the lifespan. Call it only if you run the app without one, as in a
        test.
        """
        settings = self._settings
        file = Output(settings.out) if settings.out else None
        async with contextlib.AsyncExitStack() as stack:
            self._served = run = await stack.enter_async_context(self._completer.running(self._run))
            if file:
                stack.enter_context(file.held())
                file.keep_only([place for place, _ in file.episodes()])  # earlier runs stay; a torn line goes
            self._recorder, self._metrics = _RecordSaver(file), _GatewayMetrics()
            if settings.workers == 1:
                self._shards = [await stack.enter_async_context(open_shard(self._completer, run, settings))]
            else:
                self._shards = await stack.enter_async_context(open_shards(self._completer, run, settings))
            self._in_turn = itertools.cycle(self._shards)
            yield

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(scope, receive, send)
        elif scope["type"] == "http":
            await super().__call__(scope, receive, send)

    def _check_access(self, call: HttpCall) -> None:
        if call.route != "health":
            guards.check_access(call.scope, self._settings.token, self._settings.no_token, or_header=b"x-api-key")

    def _run_settings(self, call: HttpCall) -> RunSettings:
        return self._served

    async def _answer(self, call: HttpCall, body: bytes) -> HttpResponse:
        shard = self._shard_for(call.session_id, body)
        return await shard.answer(call.route, body, call.session_id, call.scope["headers"])

    async def _serve_own_route(self, call: HttpCall) -> HttpResponse:
        match call.route:
            case "health":
                return await self._health()
            case "sessions":
                return await self._listing()
            case "metrics":
                return HttpResponse(await self._metrics.text(self._shards), content_type=b"text/plain; version=0.0.4")
        if not call.session_id:
            raise ApiError(404, "not_found", f"The route names the session to finish: {ROUTES['finish']}.")
        body = await guards.read_body(call.scope, call.receive, self._settings.max_body)
        finish = guards.decode(body or b"{}", Outcome)
        return HttpResponse(
            await self._recorder.finish(self._shard_for(call.session_id, body), call.session_id, finish)
        )

    def _note_response(self, call: HttpCall, response: HttpResponse) -> None:
        self._metrics.requests.labels(call.route, response.status).inc()
        if response.prefix:
            self._metrics.replies.labels(response.prefix).inc()

    def _shard_for(self, session_id: str, body: bytes) -> Shard:
        """Pick the shard that holds a session.

        Any shard can answer a request with no session. Those of one conversation go to the same shard all the same,
        since one that remembers its token fields need not check them.
        """
        if len(self._shards) == 1:
            return self._shards[0]
        if key := session_id or ((first_turn := _FIRST_TURN.search(body)) and first_turn[0]):
            return self._shards[hash(key) % len(self._shards)]
        return next(self._in_turn)

    async def _listing(self) -> HttpResponse:
        parts = await asyncio.gather(*(shard.listing() for shard in self._shards))
        rows = sorted((row for _, rows in parts for row in rows), key=lambda row: -row["idle_seconds"])
        return json_response({"object": "list", "total": sum(total for total, _ in parts), "data": rows[:MOST_LISTED]})

    async def _health(self) -> HttpResponse:
        """Answer 200 only while episodes can be played and saved, so that a router sends nothing that would be lost."""
        if self._recorder.problem:
            raise ApiError(503, "cannot_save", "The last record could not be saved. The gateway's log has the cause.")
        try:
            await self._completer.sampler.engine.check_health()
        except (EngineError, UsageError):
            raise ApiError(503, "engine_unavailable", "The engine does not answer.") from None
        return json_response({"status": "ok"})


class _RecordSaver:
    """Numbers and saves the records of all shards. A session ends only once its record is saved."""

    def __init__(self, file: Output | None) -> None:
        self._file, self._run_id = file, secrets.token_hex(6)
        self._group_sizes: LRUCache[int, int] = LRUCache(100_000)
        self._finishing: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.problem: str | None = None
        """Why the last record could not be saved."""

    async def finish(self, shard: Shard, id_: str, finish: Outcome) -> bytes:
        """End a session, and return its record's line. The same request again returns the same line."""
        finish.check()
        async with self._finishing.setdefault(id_, asyncio.Lock()):
            if isinstance(record := await shard.record(id_, finish, self._run_id), bytes):
                return record
            group = hash((record.run_id, record.group))
            if finish.sample is None:
                record.sample = self._group_sizes.get(group, 0)
            self._save(id_, record, line := encode(record))
            self._group_sizes[group] = record.sample + 1
            with contextlib.suppress(ApiError):  # its worker has died, and a retry would save a second record
                await shard.close(id_, finish, record.stop_reason, line)
            return line

    def _save(self, id_: str, record: Trajectory, line: bytes) -> None:
        try:
            if self._file:
                self._file.write_encoded(record, line)
        except CannotWrite as error:
            self.problem = str(error)
            log.error("The record of session %r was not saved. %s", id_, error)
            raise ApiError(503, "cannot_save", f"{error} The session is kept: finish it again later.") from None
        self.problem = None


class _GatewayMetrics:
    """Holds the Prometheus metrics. They all live in this process, which asks the shards for their counts."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"tokengym_gateway_{name}", meaning, labels, registry=registry)

        self.requests = counter("requests", "Requests, by route and status.", "route", "status")
        self.replies = counter("replies", "Replies, by where their prompt came from.", "prefix")
        self._ended = counter("sessions_ended", "Sessions, by their stop reason, or `expired`.", "stop_reason")
        self._sessions = Gauge("tokengym_gateway_sessions", "Open sessions.", registry=registry)
        self._bytes = Gauge("tokengym_gateway_session_bytes", "Their memory.", registry=registry)

    async def text(self, shards: list[Shard]) -> bytes:
        all_sessions = all_bytes = 0
        for shard in shards:
            sessions, size, stop_reasons = await shard.take_counts()
            all_sessions, all_bytes = all_sessions + sessions, all_bytes + size
            for reason, count in stop_reasons.items():
                self._ended.labels(reason).inc(count)
        self._sessions.set(all_sessions)
        self._bytes.set(all_bytes)
        return generate_latest(self._registry)
