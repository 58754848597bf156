"""Defines a shard, which holds some of the gateway's sessions.

Each worker process has one, or else there is only one.
"""

import asyncio
import contextlib
import secrets
from array import array
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from tokengym.environments.core.messages import Reply
from tokengym.errors import ContextOverflow
from tokengym.sdk.chat_api.app import APIS, Headers, HttpResponse, answer, reply_response
from tokengym.sdk.chat_api.chat import ChatCompletionsRequest
from tokengym.sdk.chat_api.errors import ApiError, log, warn_once
from tokengym.sdk.chat_api.matching import ChatTurn
from tokengym.sdk.chat_api.request import ReplyContext
from tokengym.sdk.episodes.tree import Node
from tokengym.sdk.policies.base import DEFAULT_MAX_TOKENS
from tokengym.sdk.policies.constraints import validator_of
from tokengym.sdk.policies.token import TokenCompleter
from tokengym.sdk.policies.turn import spans_of
from tokengym.sdk.records.trajectory import RunSettings, StopReason, Trajectory
from tokengym.sdk.types import Completion, Prompt, Query, Request, Sampling
from tokengym.server.gateway.records import Outcome, record_of
from tokengym.server.gateway.resuming import SentTokens, resume
from tokengym.server.gateway.sessions import OpenSession, SessionTable
from tokengym.server.gateway.settings import GatewaySettings

_NOT_RECORDED = (
    "A request came with no session, so it is not recorded. Send the header X-Session-ID, or use the base URL "
    "/sessions/ID/v1, with a new ID for each episode."
)


@contextlib.asynccontextmanager
async def open_shard(completer: TokenCompleter, run: RunSettings, settings: GatewaySettings) -> AsyncIterator["Shard"]:
    """Give a shard for the length of a block, and expire its idle sessions meanwhile. `completer` must be running."""
    sessions = SessionTable(completer, run, settings)

    async def expire() -> None:
        while True:
            await asyncio.sleep(min(settings.session_ttl, 30))
            sessions.expire()

    expiring = asyncio.create_task(expire())
    try:
        yield Shard(sessions, completer, run, settings)
    finally:
        expiring.cancel()
        if sessions:
            log.warning("%d sessions were not finished, so their episodes have no record.", len(sessions))


class Shard:
    """Answers for the sessions of one process. Its methods take and return only what can be pickled."""

    def __init__(
        self, sessions: SessionTable, completer: TokenCompleter, run: RunSettings, settings: GatewaySettings
    ) -> None:
        self._sessions, self._completer, self._run, self._settings = sessions, completer, run, settings
        sent = SentTokens()
        self._sessionless_options = replace(
            sessions.options, token_fields=True, admit=None, resume=partial(resume, sent=sent), on_turn=sent.add
        )

    async def answer(self, route: str, body: bytes, session_id: str, headers: Headers) -> HttpResponse:
        """Answer a chat request, in the session that it names or else in one that lasts only for this request."""
        sessions = self._sessions
        session = sessions.get(session_id) if session_id else None
        request = session.chat.reader.request(APIS[route], body) if session else APIS[route](body)
        if isinstance(request, ChatCompletionsRequest) and request.options.token_data:
            return await self._relay(request, request.options.token_data, session_id)
        await request.check_new_images()
        if session_id:
            if session := sessions.get(session_id):
                await sessions.wait_for_room(session)
            return await answer(session.chat if session else sessions.new_chat(session_id), route, request, headers)
        if self._settings.out:
            warn_once(_NOT_RECORDED)
        chat = sessions.new_chat("", self._sessionless_options)  # it lasts for this one request
        try:
            return await answer(chat, route, request, headers)
        finally:
            chat.close()
            self._completer.forget_ids(chat.tree.key)

    async def record(self, id_: str, finish: Outcome, run_id: str) -> Trajectory | bytes:
        """Return a session's record, and leave the session open. If it was finished before, return the saved line."""
        sessions = self._sessions
        if (session := sessions.get(id_)) is None:
            if (ended := sessions.ended.get(id_)) and ended.finish is not None:
                if ended.finish != finish.encoded():
                    message = f"Session {id_!r} was finished with other values, which stand."
                    raise ApiError(409, "session_finished", message)
                return ended.record
            # A sample that crashed before its first request must still take its place in its group.
            session = OpenSession(sessions.new_chat(id_), lost_turns=sessions.journal.is_open(id_))
            if isinstance(finish.reward, float) and not session.lost_turns:
                raise sessions.missing(id_)
        return record_of(session, finish, run_id)

    async def close(self, id_: str, finish: Outcome, stop_reason: StopReason, line: bytes) -> None:
        """End a session whose record has been saved as `line`."""
        sessions = self._sessions
        sessions.close(sessions.get(id_) or OpenSession(sessions.new_chat(id_)), stop_reason, finish.encoded(), line)

    async def listing(self) -> tuple[int, list[dict[str, Any]]]:
        return len(self._sessions), self._sessions.listing()

    async def take_counts(self) -> tuple[int, int, dict[str, int]]:
        """Return the number of open sessions, their bytes, and the stop reasons of those that ended since last time."""
        stop_reasons = dict(self._sessions.stop_reasons)
        self._sessions.stop_reasons.clear()
        return len(self._sessions), self._sessions.size, stop_reasons

    async def _relay(self, chat: ChatCompletionsRequest, prompt_ids: list[int], routing_key: str) -> HttpResponse:
        """Sample after the caller's own token IDs, as a Dynamo frontend does. The caller keeps the record."""
        asked, chat_format = chat.options, self._completer.chat_format
        run = asked.sampling.over(self._run)
        limit = run.max_tokens or DEFAULT_MAX_TOKENS
        if run.max_context is not None and (limit := min(limit, run.max_context - len(prompt_ids))) <= 0:
            raise ContextOverflow(f"The prompt has {len(prompt_ids)} tokens, and the context holds {run.max_context}.")
        if schema := asked.enforced_schema:
            validator_of(schema, "`response_format`")
            await self._completer.sampler.require("schemas")
        request = Request(
            prompt_ids=prompt_ids,
            max_tokens=limit,
            sampling=run.sampling or Sampling(),
            seed=secrets.randbits(63) if asked.seed is None else asked.seed % 2**63,
            stop_token_ids=tuple(chat.body.stop_token_ids) or chat_format.stop_token_ids,
            session=routing_key,
            schema=schema,
            tokenizer=chat_format.tokenizer.backend_tokenizer if schema else None,
            needs_kept=False,  # the caller gets none, so it must get the logprobs of the server's own mode
        )
        generation = await self._completer.sampler.generate(request)
        ids = generation.token_ids
        reply = Reply(chat_format.codec.decode(ids[:-1] if ids[-1] in request.stop_token_ids else ids))
        completion = Completion(
            reply,
            cut_off=None if generation.finish_reason == "stop" else "length",
            tokens=Prompt.of(prompt_ids).extended(ids),
            spans=spans_of(generation, len(prompt_ids), len(ids)),
            logprobs=array("d", generation.logprobs),
            cached_tokens=generation.cached_tokens,
            sampled_from=len(prompt_ids),
        )
        node = Node(None, Query(None, [], []), completion, run, request.seed, reply, [reply.to_message()])
        turn = ChatTurn(node, secrets.token_hex(12), None, 0, node.messages, [])
        context = ReplyContext(run.model or "policy", False, chat_format.codec.decode)
        return reply_response(chat, [turn], context, "given")
