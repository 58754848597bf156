"""The sessions of one process, and all that is done with them. Its calls take and give only what can be pickled."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from prometheus_client import Metric

from tokengym.sdk.chat_api import serving
from tokengym.sdk.chat_api.chat import ReleasedChat
from tokengym.sdk.chat_api.errors import log
from tokengym.sdk.chat_api.request import say_once
from tokengym.sdk.chat_api.serving import CODECS, Headers, Response
from tokengym.sdk.chat_api.session import ApiSession
from tokengym.sdk.episodes.tree import Tree
from tokengym.sdk.policies.token import TokenCompleter
from tokengym.sdk.records.trajectory import RunSettings, StopReason, Trajectory
from tokengym.server.gateway import records
from tokengym.server.gateway.journal import Journal
from tokengym.server.gateway.relay import relay
from tokengym.server.gateway.session import GatewaySession
from tokengym.server.gateway.sessions import Sessions
from tokengym.server.gateway.settings import GatewaySettings
from tokengym.server.gateway.stateless import HandedOut, Stateless

_CODECS = CODECS | {"chat/completions": ReleasedChat}


@contextlib.asynccontextmanager
async def open_desk(completer: TokenCompleter, run: RunSettings, settings: GatewaySettings) -> AsyncIterator["Desk"]:
    """`completer` must be running."""
    sessions = Sessions(completer, run, settings, Journal(Path(settings.out) if settings.out else None))

    async def sweep() -> None:
        while True:
            await asyncio.sleep(min(settings.session_ttl, 30))
            sessions.expire()

    sweeping = asyncio.create_task(sweep())
    try:
        yield Desk(sessions)
    finally:
        sweeping.cancel()
        if sessions:
            log.warning("%d sessions were not finished, so their episodes have no record.", len(sessions))


class Desk:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions, self._handed_out = sessions, HandedOut()

    async def answer(self, route: str, body: bytes, session_id: str, headers: Headers) -> Response:
        sessions, codec = self._sessions, _CODECS[route](body)
        completer, run, settings = sessions.completer, sessions.run, sessions.settings
        if isinstance(codec, ReleasedChat):
            if codec.request.token_data:
                return serving.reply(codec, [await relay(completer, run, codec, session_id)], run.model, "given")
            codec.token_fields = settings.token_fields or not session_id
        session: ApiSession
        with contextlib.ExitStack() as stack:
            if session_id:
                session = sessions.get(session_id) or GatewaySession(session_id, sessions)
            else:
                if settings.out:
                    say_once(
                        "A request came with no session, so it is not recorded. Send the header X-Session-ID, or "
                        "use the base URL /sessions/ID/v1, with a new ID for each episode."
                    )
                session = Stateless(Tree(completer, run, secrets.token_hex(16)), settings, self._handed_out)
                stack.callback(session.close)
            replays = codec.released and settings.on_repeat == "replay"
            response = await serving.answer(session, route, codec, headers, replays)
        for _, prefix in response.headers:
            sessions.metrics.replies.labels(prefix.decode()).inc()
        return response

    async def record(self, id_: str, outcome: records.Outcome, run_id: str) -> Trajectory | bytes:
        """The session's record, which ends nothing; or its line, if it was finished before."""
        return records.record_of(self._sessions, id_, outcome, run_id)

    async def close(self, id_: str, outcome: records.Outcome, stop_reason: StopReason, line: bytes) -> None:
        sessions = self._sessions
        sessions.close(sessions.get(id_) or GatewaySession(id_, sessions), stop_reason, outcome.encoded(), line)

    async def listing(self) -> tuple[int, list[dict[str, Any]]]:
        return len(self._sessions), self._sessions.listing()

    async def metrics(self) -> list[Metric]:
        return self._sessions.metrics.collect()
