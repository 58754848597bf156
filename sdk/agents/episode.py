"""What an agent is handed, and how it is run. `default_agent` is the usual loop, and `play` runs one episode.

An agent gets an `Episode`. It opens a `Context`, samples a `SampledTurn` after that, and steps the environment.
"""

import asyncio
import contextlib
import copy
import inspect
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, Unpack

from msgspec.structs import replace

from tokengym.environments.core.messages import Message, Opening, Reply, Step, Task, Tool
from tokengym.environments.core.session import Session
from tokengym.errors import LimitReached, TokengymError, UsageError
from tokengym.sdk import spawned
from tokengym.sdk.episodes.environment import EnvDriver, close_session
from tokengym.sdk.episodes.scoring import Played, is_being_cancelled, score_episode, unscored_records
from tokengym.sdk.episodes.state import EpisodeState, Players
from tokengym.sdk.episodes.tree import Node, Tree
from tokengym.sdk.keywords import read_options
from tokengym.sdk.options import SamplingKeywords, SamplingOptions
from tokengym.sdk.records.trajectory import Trajectory
from tokengym.sdk.types import Query, derive_seed

if TYPE_CHECKING:
    from tokengym.sdk.chat_api.endpoint import Endpoint


class Context:
    """What a model is asked to answer. `episode.open(messages)` makes one, and so does `turn.then(*messages)`."""

    __slots__ = ("_place",)

    def __init__(self, tree: Tree, parent: Node | None, query: Query) -> None:
        self._place = tree, parent, query

    @property
    def messages(self) -> list[Message]:
        """A copy of the whole conversation so far."""
        _, parent, query = self._place
        added = [*query.messages, query.prefill] if query.prefill else query.messages
        return (parent.conversation() if parent else []) + list(map(dict, added))

    @property
    def tools(self) -> list[Tool]:
        """The tools that the model is offered in this conversation."""
        _, _, query = self._place
        return query.tools


class SampledTurn:
    """One reply of a model, and the way to go on from it."""

    __slots__ = ("_node", "_tree")

    def __init__(self, tree: Tree, node: Node) -> None:
        self._tree, self._node = tree, node

    @property
    def reply(self) -> Reply:
        """What the model wrote: its text, its tool calls and its reasoning."""
        return self._node.reply

    @property
    def finish_reason(self) -> Literal["stop", "length"]:
        """`length` if the reply was cut off, by `max_tokens` or by the end of the context window."""
        return "length" if self._node.completion.cut_off else "stop"

    @property
    def messages(self) -> list[Message]:
        """A copy of the whole conversation, which ends with this reply."""
        return self._node.conversation()

    @property
    def context_tokens(self) -> int | None:
        """How much of the context window the prompt and this reply take. None for a hosted model or a solver."""
        return tokens.length if (tokens := self._node.completion.tokens) else None

    def then(self, *messages: Message) -> Context:
        """Return this conversation with more messages. The model will see this turn as the tokens that it sampled."""
        return Context(self._tree, self._node, Query.of(self._node.completion, messages, self._node.query.tools))


class Seat:
    """One player of an episode, with its own turns, reward and record. An `Episode` is its own main seat."""

    def __init__(self, tree: Tree, env: EnvDriver | None) -> None:
        self._tree, self._driver = tree, env

    def open(self, messages: Iterable[Message], tools: Iterable[Tool] | None = None) -> Context:
        """Start a conversation. A last message from the assistant is the beginning of its reply."""
        query = Query.of(None, [messages] if isinstance(messages, str) else messages, list(tools or ()))
        if not query.messages:
            raise UsageError("A conversation needs at least one message for the model to answer.")
        return Context(self._tree, None, query)

    def sample(
        self,
        context: Context,
        train: bool = True,
        *,
        schema: dict[str, Any] | None = None,
        **sampling: Unpack[SamplingKeywords],
    ) -> Coroutine[Any, Any, SampledTurn]:
        """Await the model's next turn. Calls may run concurrently, and two on one context are a branch.

        With `train=False` the turn is only ever context. The reply's content obeys `schema`, a JSON Schema, unless it
        calls a tool or is cut off. `sampling` holds for this call alone. A full context raises `ContextOverflow`, and
        one turn more than `max_steps` raises `LimitReached`.
        """
        # Not itself async, since `gather` would start it in another task than the agent's.
        leads = asyncio.current_task() is self._tree.lead
        return self._sample(context, bool(train), schema, sampling, leads, spawned.now())

    def score(
        self,
        reward: float | None = None,
        *,
        final: SampledTurn | None = None,
        metrics: Mapping[str, float] | None = None,
        notes: Mapping[str, object] | None = None,
    ) -> None:
        """Record a reward, metrics or notes for this seat. An argument that is None changes nothing.

        `final` is the turn that the seat submitted, whose branch becomes the record's `messages`. By default that is
        the last turn. If the environment or a limit ended the episode, it is the last turn that was sent to the
        environment. The environment's reward code sees the replies that it was sent, and the final one.
        """
        self._tree.check_in_play()
        if final is not None:
            if not isinstance(final, SampledTurn) or (node := final._node) not in self._tree.nodes:  # noqa: SLF001
                raise UsageError(f"`final` must be a turn that {self} sampled.")
            self._tree.score.final = node
        self._tree.add_score(reward, metrics or {}, notes or {})

    def endpoint(self, **sampling: Unpack[SamplingKeywords]) -> AbstractAsyncContextManager["Endpoint"]:
        """Serve this seat to an unchanged agent, on loopback: `async with episode.endpoint() as api`.

        A request's own sampling values are used and recorded, unless `sampling` replaces them. In a group of several
        episodes, a request for greedy sampling gets the run's values.
        """
        from tokengym.sdk.chat_api.endpoint import serving

        return serving(self._tree, self._driver, read_options(SamplingOptions, sampling))

    def __str__(self) -> str:
        return str(self._tree)

    async def _sample(
        self,
        context: Context,
        train: bool,
        schema: dict[str, Any] | None,
        sampling: Mapping[str, Any],
        leads: bool,
        when: tuple[int, ...],
    ) -> SampledTurn:
        self._tree.check_in_play()
        if not isinstance(context, Context):
            raise UsageError(f"sample() takes what open() or turn.then() gives, not {type(context).__name__}.")
        tree, parent, query = context._place  # noqa: SLF001
        if tree is not self._tree:
            raise UsageError(f"This context is from another episode or seat, so {self} cannot sample after it.")
        settings = read_options(SamplingOptions, sampling).over(tree.settings) if sampling else tree.settings
        if schema is not None or not train:
            query = replace(query, schema=schema, needs_kept=train)
        seed = tree.seed_for(parent, query, sampling, leads, when)
        with spawned.UNOWNED:
            return SampledTurn(tree, await tree.grow(parent, query, settings, seed, train))


class EpisodeEnv:
    """The environment as an agent sees it, in `episode.env`.

    tokengym asks it for the reward after the agent returns, and always closes it.
    """

    def __init__(self, driver: EnvDriver) -> None:
        self._driver = driver

    async def start(self) -> Opening:
        """Return the task's first messages and its tools. A second call gives the same."""
        return await self._driver.start()

    async def step(self, reply: Reply) -> Step:
        """Run the reply's calls, or answer its text. One that was cut off raises `LimitReached`: see `on_length`."""
        if not isinstance(reply, Reply):
            raise UsageError(f"step() takes a Reply, such as `turn.reply`, not {type(reply).__name__}.")
        return await self._driver.step(reply)


class Episode(Seat):
    """One play of one task, which an agent is given. As the main `Seat`, it has `open`, `sample` and `score`."""

    def __init__(self, state: EpisodeState) -> None:
        super().__init__(state.main, state.env)
        self._state = state
        self._seats: dict[str, Seat] = {}

    @cached_property
    def task(self) -> Task:
        """This episode's own copy of its task."""
        return copy.deepcopy(self._state.blank.task)

    @cached_property
    def env(self) -> EpisodeEnv | None:
        """The environment, with `await start()` and `await step(reply)`. None in a run that has none."""
        return EpisodeEnv(self._driver) if self._driver else None

    @property
    def seed(self) -> int:
        """A seed for the agent's own random choices, so that the run's seed repeats those too."""
        return derive_seed(*self._tree.place, "agent")

    def seat(self, name: str) -> Seat:
        """Return another player, with a record of its own. The main policy plays it, unless `seats=` names another."""
        if name not in self._seats:
            if not isinstance(name, str) or not name:
                raise UsageError(f"A seat's name is text that is not empty, unlike {name!r:.60}.")
            self._seats[name] = Seat(self._state.add_seat(name), self._driver)
        return self._seats[name]


Agent: TypeAlias = Callable[[Episode], Awaitable[float | None]]


async def default_agent(episode: Episode) -> None:
    """Have the model answer the environment in turn. A limit raises out of `sample` or `step`, and so ends it."""
    assert episode.env is not None
    opening = await episode.env.start()
    context = episode.open(opening.messages, opening.tools)
    while True:
        turn = await episode.sample(context)
        step = await episode.env.step(turn.reply)
        if step.done:
            return
        context = turn.then(*step.messages)


def tree_of(seat: Seat) -> Tree:
    """Return a seat's tree, for the agents that we provide."""
    return seat._tree  # noqa: SLF001


def driver_of(seat: Seat) -> EnvDriver | None:
    """Return what drives a seat's environment, for the agents that we provide."""
    return seat._driver  # noqa: SLF001


async def play(
    blank: Trajectory,
    players: Players,
    agent: Agent | None,
    open_session: Callable[[Task], Session | None],
    env_timeout: float | None,
) -> Played:
    """Run an agent on the episode that `blank` names, and return its records. A failure is returned, and not raised.

    `blank` is an error, and so is each record that is not scored. Afterwards none of the agent's tasks runs, and the
    environment is closed.
    """
    state = None
    try:
        state = EpisodeState(blank, players, open_session(blank.task), env_timeout, has_agent=agent is not None)
        return await score_episode(state, await _run(state, agent))
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if isinstance(error, asyncio.CancelledError) and is_being_cancelled():
            raise
        cause, trace = _first_cause(error), "".join(traceback.format_exception(error))
        failure = cause if isinstance(cause, TokengymError) else TokengymError(f"{type(cause).__name__}: {cause}")
        blank.error = str(failure) if failure is cause or agent is None else f"{failure}\n{trace}"
        records = unscored_records(state) if state else [blank]
        return Played(records, failure, trace)
    finally:
        if state:
            state.close()
            if state.env:
                await close_session(state.env.session, blank.env, env_timeout)


async def _run(state: EpisodeState, agent: Agent | None) -> LimitReached | None:
    """Run the agent, and return the limit that stopped it, if one did."""
    episode, tasks = Episode(state), set[asyncio.Future[Any]]()
    try:
        with spawned.owning(tasks) if agent else contextlib.nullcontext():
            running = (agent or default_agent)(episode)
            if not inspect.isawaitable(running):
                raise UsageError("An agent must be an async function: `async def agent(episode)`.")
            if (reward := await running) is not None:
                episode.score(reward)
    except (LimitReached, ExceptionGroup) as error:
        if not isinstance(limit := _first_cause(error), LimitReached):
            raise
        if limit.episode_key not in (None, state.main.key):
            raise TokengymError(f"A call outside the episode reached a limit. {limit}") from error
        return LimitReached(str(limit), limit.stop_reason)
    finally:
        for tree in state.trees:
            tree.is_over = True
        await spawned.cancel(tasks)
    return None


def _first_cause(error: BaseException) -> BaseException:
    """Return what stopped a task group. A fault comes before a limit, which would let the episode be scored."""
    if isinstance(error, BaseExceptionGroup):
        causes = list(map(_first_cause, error.exceptions))
        return next((cause for cause in causes if not isinstance(cause, LimitReached)), causes[0])
    return error
