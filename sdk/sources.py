"""Where a run's environments and tasks come from. Every task is checked, with its place named, before it is played."""

import asyncio
import itertools
import os
from collections.abc import AsyncIterator, Iterable, Mapping, Sized
from typing import Any, NamedTuple, Protocol, Self, TypeAlias
from urllib.parse import quote

import msgspec

from tokengym.environments.environment import Environment
from tokengym.environments.messages import Task
from tokengym.environments.registry import load
from tokengym.environments.session import Session
from tokengym.environments.spec import SPLITS, EnvSpec
from tokengym.environments.task_files import check_rows, read_tasks
from tokengym.errors import UsageError, unknown_name
from tokengym.sdk import remote
from tokengym.sdk.options import RolloutOptions

EnvLike: TypeAlias = str | type[Environment]
"""A name, a class, `module:Class`, or the URL of an environment on a resource server."""

TasksLike: TypeAlias = int | str | os.PathLike[str] | Iterable[Any]
"""How many tasks the environment should make, a task file, or the tasks."""


class EnvSource(Protocol):
    @property
    def name(self) -> str: ...
    async def make_tasks(self, split: str, seed: int, count: int) -> Iterable[Task]: ...
    async def check_tasks(self, rows: list[tuple[str, Task]]) -> list[Task]: ...
    def open(self, task: Task) -> Session: ...


class _InProcess:
    def __init__(self, spec: EnvSpec) -> None:
        self.spec = spec
        self.name = spec.name

    async def make_tasks(self, split: str, seed: int, count: int) -> Iterable[Task]:
        return itertools.islice(self.spec.make_tasks(split, seed), count)

    async def check_tasks(self, rows: list[tuple[str, Task]]) -> list[Task]:
        return check_rows(self.spec, rows)

    def open(self, task: Task) -> Session:
        return self.spec.open(task)


class Assignment(NamedTuple):
    """One group's task, and its environment's key in `Sources`."""

    env: str
    task: Task


class Sources:
    """A run's environments: the one that was named, under the key "", and those that tasks name in `env`."""

    def __init__(self, env: EnvLike, options: RolloutOptions) -> None:
        self._env, self._options = env, options
        self._by_key: dict[str, EnvSource] = {}

    async def get(self, key: str = "") -> EnvSource:
        if key not in self._by_key:
            self._by_key[key] = await self.connect(key)
        return self._by_key[key]

    async def connect(self, key: str) -> EnvSource:
        """A fresh source, which for a URL proves that the server is up."""
        options, env = self._options, self._env
        own = {
            name.rpartition(".")[2]: value
            for name, value in (options.env_options or {}).items()
            if name.rpartition(".")[0] == key
        }
        if not (isinstance(env, str) and "://" in env):
            return _InProcess(load(key or env, own))
        if key:
            env = f"{env.rstrip('/').partition('/envs/')[0]}/envs/{quote(key, safe='')}"
        return await remote.connect(env, own, api_key=options.env_api_key, dialect=options.env_dialect)

    async def assign(self, rows: list[tuple[str, Task]]) -> list[Assignment]:
        """Labelled rows, each checked by its own environment."""
        keys = [await self._key_of(label, row) for label, row in rows]
        checked = {}
        for key in dict.fromkeys(keys):
            own_rows = [row for row, row_key in zip(rows, keys, strict=True) if row_key == key]
            checked[key] = iter(await self._by_key[key].check_tasks(own_rows))
        return [Assignment(key, next(checked[key])) for key in keys]

    async def _key_of(self, label: str, row: Task) -> str:
        main = await self.get()
        key = str(row.get("env") or "").strip()
        if key.lower() in ("", main.name) or (isinstance(main, _InProcess) and "env" in main.spec.task_fields):
            return ""
        try:
            await self.get(key)
        except UsageError as error:
            raise UsageError(f"{label}: {error}") from None
        return key


class TaskList:
    """A run's tasks in order. All but an iterator's are checked at the start, and can be gone through again."""

    def __init__(self, sources: Sources, split: str, seed: int) -> None:
        if split not in SPLITS:
            raise unknown_name("split", split, SPLITS)
        self._sources, self._split, self._seed = sources, split, seed
        self._given: list[Assignment] | None = None
        self._lazy: Iterable[Any] | None = None
        self.count: int | None = None

    async def read(self, tasks: TasksLike, *, lazily: bool) -> Self:
        if isinstance(tasks, str | os.PathLike):
            self._given = await self._sources.assign(await asyncio.to_thread(read_tasks, tasks))
        elif isinstance(tasks, Iterable) and not isinstance(tasks, Mapping):
            if lazily and not isinstance(tasks, Sized):
                self._lazy = tasks
                return self
            self._given = await self._sources.assign([_row(index, task) for index, task in enumerate(tasks)])
        elif hasattr(tasks, "__index__") and not isinstance(tasks, bool):
            self.count = tasks.__index__()
        else:
            raise UsageError(f"`tasks` must be a count, a list or a file, not {type(tasks).__name__}.")
        if self._given is not None:
            self.count = len(self._given)
        if (self.count or 0) < 1:
            raise UsageError("There must be at least one task.")
        await anext(aiter(self))  # an environment that makes no tasks says so now
        return self

    async def __aiter__(self) -> AsyncIterator[Assignment]:
        if self._given is not None:
            for assignment in self._given:
                yield assignment
        elif self._lazy is not None:
            tasks = enumerate(self._lazy)
            # On a thread, since an iterator may wait, as a curriculum does for results.
            while item := await asyncio.to_thread(next, tasks, None):
                yield (await self._sources.assign([_row(*item)]))[0]
        else:
            for task in await (await self._sources.get()).make_tasks(self._split, self._seed, self.count or 0):
                yield Assignment("", task)


def _row(index: int, task: Any) -> tuple[str, Task]:
    """A copy as JSON holds it, so that a task is the same in process, over HTTP and in the record."""
    label = f"tasks[{index}]"
    try:
        return label, msgspec.json.decode(msgspec.json.encode(task, enc_hook=_from_numpy), type=Task)
    except (msgspec.MsgspecError, TypeError, UnicodeError) as error:
        raise UsageError(f"{label} must be a dict or a dataclass that JSON can hold: {error}") from None


def _from_numpy(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()
