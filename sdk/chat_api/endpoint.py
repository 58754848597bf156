"""Serves one seat of an episode to an agent that speaks a chat API, and the environment's tools over MCP."""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import AsyncIterator
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import replace

from tokengym.environments.core.messages import Reply, Tool, ToolCall, text_of
from tokengym.errors import LimitReached, UsageError
from tokengym.sdk import spawned
from tokengym.sdk.chat_api import matching
from tokengym.sdk.chat_api.matching import Said
from tokengym.sdk.chat_api.session import ApiSession, Placed
from tokengym.sdk.episodes.environment import EnvDriver
from tokengym.sdk.episodes.tree import Tree
from tokengym.sdk.options import SamplingOptions
from tokengym.sdk.records.trajectory import RunSettings


class Endpoint(Struct, frozen=True):
    """Where an unchanged agent finds its episode."""

    openai_url: str
    """The base URL for chat completions and Responses."""
    anthropic_url: str
    mcp_url: str
    """The environment's tools, which need the `mcp` extra. It holds the key."""
    key: str
    """The API key, which opens this episode alone."""

    @property
    def env(self) -> dict[str, str]:
        """The variables that those clients read, and `TOKENGYM_MCP_URL`. They also turn off the clients' uploads."""
        return {
            **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), self.openai_url),
            **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), self.key),
            "ANTHROPIC_BASE_URL": self.anthropic_url,
            "TOKENGYM_MCP_URL": self.mcp_url,
            # Claude Code would give some of its work to a second model, which an episode refuses.
            **{f"ANTHROPIC_DEFAULT_{size}_MODEL": "policy" for size in ("HAIKU", "SONNET", "OPUS")},
            # Or these two would upload each episode, or report on it.
            **dict.fromkeys(("OPENAI_AGENTS_DISABLE_TRACING", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"), "1"),
        }


class EndpointSession(ApiSession):
    """It is served while it is entered."""

    def __init__(self, tree: Tree, env: EnvDriver | None, fixed: SamplingOptions) -> None:
        from tokengym.sdk.chat_api.listener import listener

        tree.check_in_play()
        super().__init__(tree)
        self.key, self.loop = f"tg-{secrets.token_hex(24)}", asyncio.get_running_loop()
        self._began, self._requests = spawned.now(), itertools.count()
        self._env, self._fixed, self._listener, self._id = env, fixed, listener(), secrets.token_hex(8)
        url = f"{self._listener.url}/episodes/{self._id}"
        self.endpoint = Endpoint(f"{url}/v1", url, f"{url}/mcp?key={self.key}", self.key)
        self.refusal = ""
        """The last thing that the agent was told it cannot have."""
        self.final: Said | None = None
        """Afterwards, the last turn of the main conversation."""
        self._caller: Said | None = None
        self._running_tools: set[asyncio.Future[Any]] = set()

    async def __aenter__(self) -> Self:
        self._listener.sessions[self._id] = self
        return self

    async def __aexit__(self, *_: object) -> None:
        del self._listener.sessions[self._id]
        self.close()
        tree, played = self.tree, self.played()
        unseen = {said.turn for said in self.turns} - {said.turn for said in played}
        tree.nodes = [turn for turn in tree.nodes if turn not in unseen]
        self.final = matching.main_turn(played)
        for said in played:
            said.turn.is_aside = said is not self.final
        await spawned.cancel(self._running_tools)

    def cause_of_failure(self) -> Exception | None:
        """The agent has an exception or an exit status of its own for what it was told. The record needs the cause."""
        if outage := next(iter(self.tree.outages.values()), None):
            return outage
        limit, last = self.tree.limit, max(self.turns, key=lambda said: said.turn.call, default=None)
        if limit and limit.call > (last.turn.call if last else 0):
            return limit.error
        if last and last.turn.completion.cut_off:
            return LimitReached("The agent gave up after a reply that was cut off.", last.turn.completion.cut_off)
        return None

    async def submit_final(self) -> None:
        """Hand the final reply to an environment that is not done, less any calls that the agent has run itself."""
        env, final = self._env, self.final
        if env is None or env.is_done or final is None or (self.tree.limit and self.tree.limit.call > final.turn.call):
            return
        reply, offered = final.turn.reply, {tool["function"]["name"] for tool in await self.list_tools()}
        are_pending = final is not self._caller and all(call.name in offered for call in reply.calls)
        await env.step(reply if are_pending else Reply(reply.content, cut_off=reply.cut_off))

    async def list_tools(self) -> list[Tool]:
        return (await self._env.start()).tools if self._env else []

    async def call_tool(self, call: ToolCall) -> str:
        if self._env is None:
            raise UsageError("This episode has no environment, so it has no tools.")
        if self.closed:
            raise UsageError("This endpoint is closed.")
        self._caller = caller = next((said for said in reversed(self.turns) if said.turn.reply.calls), None)
        self._running_tools.add(running := asyncio.ensure_future(self._env.step(Reply(calls=[call]))))
        running.add_done_callback(self._running_tools.discard)
        await asyncio.wait([running])
        if running.cancelled():
            raise UsageError("The endpoint was closed before this call ended.")
        step = running.result()
        if caller:
            caller.turn.reward += step.reward
        return "\n\n".join(text_of(message.get("content")) for message in step.messages)

    def _sampling(self, request: Placed) -> tuple[RunSettings, list[int]]:
        """A harness asks for as many tokens as its maker's model allows, so the run's limit stands."""
        self.tree.check_in_play()
        ask, run = request.codec.ask, self.tree.settings
        asked = ask.sampling.over(run)
        settings = replace(asked, max_tokens=min(filter(None, (asked.max_tokens, run.max_tokens)), default=None))
        is_compared = (run.group_size or 1) > 1 and self.tree.name not in run.seats
        if is_compared and _is_greedy(ask.sampling):  # a group's episodes would be alike, and teach nothing
            settings = replace(settings, sampling=run.sampling)
        options, times = (ask.sampling, ask.forced_call), itertools.islice(self._requests, ask.choices)
        parent = request.parent_turn
        seeds = [self.tree.seed_for(parent, request.query, options, False, (*self._began, time)) for time in times]
        return self._fixed.over(settings), seeds


def _is_greedy(asked: SamplingOptions) -> bool:
    """Tell whether a request leaves sampling almost no choice. Some clients send a tiny value in place of 0."""
    return asked.top_k == 1 or any(value is not None and value <= 0.01 for value in (asked.temperature, asked.top_p))


@contextlib.asynccontextmanager
async def serving(tree: Tree, env: EnvDriver | None, fixed: SamplingOptions) -> AsyncIterator[Endpoint]:
    async with EndpointSession(tree, env, fixed) as session:
        try:
            yield session.endpoint
        except Exception as error:
            if (cause := session.cause_of_failure()) and cause is not error:
                raise cause from error
            raise
