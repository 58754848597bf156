"""Finds a run's environments, in this process or on a server, and sets each up once for the run."""

import asyncio
import contextlib
import copy
import importlib
import itertools
from collections.abc import AsyncIterator, Iterable
from typing import Any, NamedTuple, Protocol
from urllib.parse import quote

from tokengym.environments.core.messages import Task
from tokengym.environments.core.session import Session
from tokengym.environments.core.spec import EnvSpec
from tokengym.environments.integrations.schemes import split_scheme
from tokengym.environments.registry import EnvLike, load, name_of
from tokengym.environments.tasks import TaskRow, check_rows
from tokengym.errors import UsageError
from tokengym.sdk.agents.episode import Episode
from tokengym.sdk.http import resources
from tokengym.sdk.options import RolloutOptions

__all__ = ["Assignment", "EnvLike", "EnvSource", "Sources"]

NO_ENVIRONMENT = "agent"
"""What the records of a run with no environment have as their `env`."""


class EnvSource(Protocol):
    """What a run needs of an environment, wherever that lives: its tasks, and a session for each episode."""

    @property
    def name(self) -> str: ...
    @property
    def task_fields(self) -> tuple[str, ...]: ...
    def running(self) -> contextlib.AbstractAsyncContextManager[None]: ...
    async def make_tasks(self, split: str, seed: int, count: int) -> Iterable[Task]: ...
    async def check_tasks(self, rows: list[TaskRow]) -> list[Task]: ...
    def open(self, task: Task) -> Session | None: ...


class _InProcess:
    def __init__(self, spec: EnvSpec) -> None:
        self.spec = spec
        self.name, self.task_fields = spec.name, spec.task_fields

    def running(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self.spec.running()

    async def make_tasks(self, split: str, seed: int, count: int) -> Iterable[Task]:
        return itertools.islice(self.spec.make_tasks(split, seed), count)

    async def check_tasks(self, rows: list[TaskRow]) -> list[Task]:
        return check_rows(self.spec, rows)

    def open(self, task: Task) -> Session | None:
        return self.spec.open(copy.deepcopy(task))  # an episode may change its task, and the group shares this one


class WithOwnAgent(_InProcess):
    """An environment of another library that has a loop of its own. An agent drives it, so `open` gives no session."""

    def __init__(self, spec: EnvSpec, agent: str, timeout: float | None) -> None:
        super().__init__(spec)
        self._play, self._timeout = importlib.import_module(f"tokengym.sdk.agents.{agent}").play, timeout

    def open(self, task: Task) -> None:
        return None

    async def agent(self, episode: Episode) -> None:
        session = self.spec.open(episode.task)
        try:
            with self.spec.credentials.hidden_in_errors():
                await self._play(episode, session.env, self._timeout)
        finally:
            await session.close()


class _NoEnvironment:
    """Stands in where an agent plays with no environment. A task that is not a dict becomes a `prompt`."""

    name = NO_ENVIRONMENT
    task_fields: tuple[str, ...] = ()

    def running(self) -> contextlib.AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()

    async def make_tasks(self, split: str, seed: int, count: int) -> Iterable[Task]:
        return ({} for _ in range(count))

    async def check_tasks(self, rows: list[TaskRow]) -> list[Task]:
        return [row.value if isinstance(row.value, dict) else {"prompt": row.value} for row in rows]

    def open(self, task: Task) -> None:
        return None


class Assignment(NamedTuple):
    """One group's task, and its environment's key in `Sources`."""

    env: str
    task: Task


class _ClassKey(str):
    """An environment's name that carries its class, so that a worker needs nothing else to load it."""

    cls: EnvLike


class Sources:
    """Holds a run's environments by key.

    The main one has the key "", and one that a task names in `env` has that name.
    """

    def __init__(self, env: EnvLike | None, options: RolloutOptions) -> None:
        self._env, self._options = env, options
        self._url = env.rstrip("/") if isinstance(env, str) and "://" in env and not split_scheme(env) else None
        self._own_names = (env, env.rstrip("/").rpartition("/")[2]) if isinstance(env, str) else ()
        self._by_key: dict[str, EnvSource] = {}
        self._running: contextlib.AsyncExitStack | None = None
        self._connecting = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Keep the environments set up for the length of a block. One that is first used inside it is set up then."""
        async with contextlib.AsyncExitStack() as self._running:
            self._running.callback(setattr, self, "_running", None)
            for source in list(self._by_key.values()):
                await self._running.enter_async_context(source.running())
            yield

    async def get(self, key: str = "") -> EnvSource:
        """Return the environment with this key, and connect to it if this is its first use."""
        if key not in self._by_key:
            async with self._connecting:
                if key not in self._by_key:
                    source = await self.connect(key)
                    if self._running:
                        await self._running.enter_async_context(source.running())
                    self._by_key[key] = source
        return self._by_key[key]

    async def connect(self, key: str) -> EnvSource:
        """Make a fresh source, which for a URL proves that the server is up."""
        options, env = self._options, self._env
        split = {self._split_option(name): value for name, value in (options.env_options or {}).items()}
        own = {option: value for (owner, option), value in split.items() if owner == key}
        if isinstance(key, _ClassKey):
            return self._load(key.cls, own)
        if env is None and not key:
            if own:
                raise UsageError("There is no environment to take `env_options`.")
            return _NoEnvironment()
        if not self._url:
            return self._load(key or env or "", own)
        url = f"{self._url.partition('/envs/')[0]}/envs/{quote(key, safe='')}" if key else self._url
        return await resources.connect(url, own, api_key=options.env_api_key, dialect=options.env_dialect)

    def _load(self, env: EnvLike, options: dict[str, Any]) -> EnvSource:
        spec = load(env, options, has_agents=True)
        if not (agent := getattr(spec.cls, "_scheme_agent", None)):
            return _InProcess(spec)
        if self._options.agent:
            raise UsageError(f"{spec.name} brings its own agent, so the run can have no `agent`.")
        return WithOwnAgent(spec, agent, self._options.env_timeout)

    async def key_for(self, env: EnvLike | None) -> str:
        """Return the key of an environment that some tasks are meant for."""
        if env is None or env == self._env:
            return ""
        if isinstance(env, str):
            key = "" if env == (await self.get()).name else env
        else:
            key = _ClassKey(name_of(env))
            key.cls = env
            if any(known == key and getattr(known, "cls", None) is not env for known in self._by_key):
                raise UsageError(f"Two environments are named {key!r}. Give one of them another `name`.")
        await self.get(key)
        return key

    def assignment(self, key: str, task: Task) -> Assignment:
        """Pair a task with its environment. If that is not the main one, the task names it in `env`, as in a file."""
        return Assignment(key, {"env": str(key)} | task if key and "env" not in self._by_key[key].task_fields else task)

    async def assign(self, rows: list[TaskRow], key: str = "") -> list[Assignment]:
        """Check rows, and turn them into tasks.

        Each belongs to the environment of `key`, or else to the one it names.
        """
        keys = [key or await self._key_of(row) for row in rows]
        checked = {}
        for each in dict.fromkeys(keys):
            own_rows = [row for row, row_key in zip(rows, keys, strict=True) if row_key == each]
            checked[each] = iter(await self._by_key[each].check_tasks(own_rows))
        return [self.assignment(each, next(checked[each])) for each in keys]

    def check_options_are_used(self) -> None:
        for name in self._options.env_options or {}:
            if (key := self._split_option(name)[0]) not in self._by_key:
                raise UsageError(f"The option {name!r} is for another environment, {key!r}, and no task names it.")

    def _split_option(self, name: str) -> tuple[str, str]:
        """Split a name such as `helpdesk.level` into environment and option. A bare `level` is for the run's own."""
        key, _, option = name.rpartition(".")
        return "" if key in self._own_names else key, option

    async def _key_of(self, row: TaskRow) -> str:
        main, key = await self.get(), row.env or ""
        is_main = key.lower() in ("", main.name) or key in (main.name, self._env)
        if is_main or "env" in main.task_fields or self._env is None:
            return ""
        try:
            await self.get(key)
        except UsageError as error:
            raise UsageError(f"{row.place}: {error}") from None
        return key
