"""What every kind of policy does: it takes a `Query` and returns a `Completion`. It knows nothing of episodes."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from msgspec.structs import replace

from tokengym.environments.core.messages import DecodedReply, Reply
from tokengym.errors import UsageError
from tokengym.sdk.records.trajectory import RunSettings
from tokengym.sdk.types import Completion, LogprobMode, Query

DEFAULT_MAX_TOKENS = 1024

Solve = Callable[[int], Awaitable[Reply]]
"""Asks an episode's environment for its reference reply, with a seed."""


class Completer:
    """The part of a `Policy` that answers queries."""

    exact = False
    """Whether its completions hold exact tokens."""

    def running(self, settings: RunSettings) -> AbstractAsyncContextManager[RunSettings]:
        """Span a run, and fill in the settings that only the policy knows. Entering fails quickly if it cannot play."""
        raise NotImplementedError

    def running_once(self, settings: RunSettings) -> AbstractAsyncContextManager[RunSettings]:
        """Span one query outside any run, as `running` spans a run."""
        return self.running(settings)

    async def complete(self, query: Query, settings: RunSettings, seed: int, session: str) -> Completion:
        """Answer a query, or raise ContextOverflow if there is no room. An episode's turns share their `session`."""
        raise NotImplementedError

    def with_solver(self, solve: Solve | None) -> "Completer":
        """Return the completer for an episode whose environment has this reference player."""
        return self

    def unparsed_text(self, completion: Completion, parent: Completion | None) -> DecodedReply:
        """Return a turn's tokens as text. It is empty if there are none, or if the reply's `content` is all of it."""
        return {}

    async def logprob_mode(self, settings: RunSettings) -> LogprobMode | None:
        return None

    def release(self, session: str) -> None:
        """Free what was kept for an episode that is over."""


class SolverCompleter(Completer):
    """Plays the environment's own reference solution."""

    def __init__(self, solve: Solve | None = None) -> None:
        self._solve = solve

    @asynccontextmanager
    async def running(self, settings: RunSettings) -> AsyncIterator[RunSettings]:
        yield replace(settings, engine="solver", sampling=None, max_tokens=None, max_context=None, stop=())

    def with_solver(self, solve: Solve | None) -> Completer:
        return SolverCompleter(solve)

    async def complete(self, query: Query, settings: RunSettings, seed: int, session: str) -> Completion:
        if self._solve is None:
            raise UsageError("A solver is an environment's own player, and here there is no environment.")
        return Completion(await self._solve(seed))
