"""One player of an episode, as an agent sees it.

A turn's seed comes from its place in the tree, never from the order in which concurrent calls arrive. The trunk, which
the agent's own task samples one turn after another, is numbered by depth. Any other turn is placed by its parent, by
what it was asked, and by how many were asked the very same before it.
"""

import asyncio
from collections.abc import Coroutine, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Unpack

from tokengym.environments.contract.messages import Message, Tool
from tokengym.environments.contract.scores import checked_metrics, checked_reward
from tokengym.errors import UsageError
from tokengym.sdk.episodes import spawned
from tokengym.sdk.episodes.tree import Context, SampledTurn, Tree
from tokengym.sdk.options import SamplingKeywords, SamplingOptions, read_options
from tokengym.sdk.seeds import derive_seed

if TYPE_CHECKING:
    from tokengym.sdk.apis.endpoint import Endpoint
    from tokengym.sdk.episodes.environment import EpisodeEnv


class Seat:
    """A player with a policy, a tree and a reward of its own. `episode.seat(name)` gives one."""

    def __init__(self, name: str | None, tree: Tree, place: tuple[object, ...]) -> None:
        self._name, self._tree, self._place = name, tree, place
        self._lead = asyncio.current_task()
        self._trunk: list[int] = []
        self._asked: dict[int, int] = {}
        self._order: dict[int, tuple[int, ...]] = {}
        """By seed: where each turn goes in the record."""
        self._env: EpisodeEnv | None = None
        self._asides: set[SampledTurn] = set()
        """Turns that are not taken for the final one unless they are named."""
        self._over = False
        self._reward: float | None = None
        self._final: SampledTurn | None = None
        self._metrics: dict[str, float] = {}
        self._notes: dict[str, str] = {}

    def open(self, messages: Iterable[Message], tools: Iterable[Tool] | None = None) -> Context:
        """A conversation that starts afresh. A last message from the assistant is the beginning of its reply."""
        context = Context(self._tree, None, [messages] if isinstance(messages, str) else messages, list(tools or ()))
        if not context._added:
            raise UsageError("A conversation needs at least one message for the model to answer.")
        return context

    def sample(
        self, context: Context, train: bool = True, **sampling: Unpack[SamplingKeywords]
    ) -> Coroutine[Any, Any, SampledTurn]:
        """Await the model's next turn. Calls may run concurrently, and two on one context are a branch.

        With `train=False` the turn is only ever context. `sampling` holds for this call alone. A full context raises
        `ContextOverflow`, and one turn more than `max_steps` raises `LimitReached`.
        """
        # Not itself async, since `gather` would start it in another task than the agent's.
        return self._sample(context, train, sampling, asyncio.current_task() is self._lead, spawned.now())

    def score(
        self,
        reward: float | None = None,
        *,
        final: SampledTurn | None = None,
        metrics: Mapping[str, float] | None = None,
        notes: Mapping[str, object] | None = None,
    ) -> None:
        """Set what is given. `final` is the turn that the seat submitted, whose line is the record's `messages`.

        By default that is the last turn. If the environment or a limit ended the episode, it is the last that was sent
        to the environment, whose reward code sees the replies that it was sent, and the final one.
        """
        self._check_in_play()
        if final is not None:
            if not isinstance(final, SampledTurn) or final._context._tree is not self._tree:
                raise UsageError(f"`final` must be a turn that {self} sampled.")
            self._final = final
        if reward is not None:
            self._reward = checked_reward(reward, f"The reward of {self}")
        kept, complaints = checked_metrics(metrics or {}, "The agent")
        self._metrics |= kept
        self._notes |= {str(name): str(note) for name, note in (notes or {}).items()} | complaints

    def endpoint(self, **sampling: Unpack[SamplingKeywords]) -> AbstractAsyncContextManager["Endpoint"]:
        """Serve this seat to an unchanged agent, on loopback: `async with episode.endpoint() as api`.

        A request's own sampling values are used and recorded, unless `sampling` replaces them. In a group of several
        episodes, a request for greedy sampling gets the run's values.
        """
        from tokengym.sdk.apis.endpoint import serving

        return serving(self, read_options(SamplingOptions, sampling))

    def __str__(self) -> str:
        return "the main seat" if self._name is None else f"seat {self._name!r}"

    async def _sample(
        self, context: Context, train: bool, sampling: Mapping[str, Any], leads: bool, when: tuple[int, ...]
    ) -> SampledTurn:
        self._check_in_play()
        if not isinstance(context, Context):
            raise UsageError(f"sample() takes what open() or turn.then() gives, not {type(context).__name__}.")
        if context._tree is not self._tree:
            raise UsageError(f"This context is from another episode or seat, so {self} cannot sample after it.")
        settings = read_options(SamplingOptions, sampling).over(self._tree.settings) if sampling else None
        seed = self._seed_for(context, sampling, leads, when)
        with spawned.UNOWNED:
            return await self._tree.grow(context, settings or self._tree.settings, seed, bool(train))

    def _seed_for(self, context: Context, options: object, leads: bool, when: tuple[int, ...]) -> int:
        parent, trunk = context._parent, self._trunk
        depth = parent._depth + 1 if parent else 0
        if leads and len(trunk) == depth and (parent is None or parent._seed == trunk[-1]):
            trunk.append(seed := derive_seed(*self._place, depth))
        else:
            asked = context._added, context._prefill, options, parent._seed if parent else context.tools
            question = derive_seed(*self._place, *asked)
            self._asked[question] = self._asked.get(question, 0) + 1
            seed = derive_seed(question, self._asked[question])
        self._order[seed] = max(when, self._order[parent._seed]) if parent else when
        return seed

    def _turns(self) -> list[SampledTurn]:
        return sorted(self._tree.turns, key=lambda turn: self._order[turn._seed])

    def _check_in_play(self) -> None:
        if self._over:
            raise UsageError("This episode is over. An agent must await all its work before it returns.")
