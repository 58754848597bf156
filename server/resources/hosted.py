"""The environments that a server hosts, each with the options that its clients ask for."""

import collections
import functools
import time
from collections.abc import Iterator
from typing import Any

import msgspec

from tokengym.environments import registry
from tokengym.environments.core.messages import Task
from tokengym.environments.core.spec import EnvSpec
from tokengym.environments.core.wire import MakeTasks
from tokengym.errors import UsageError, unknown_name
from tokengym.server.resources.settings import Settings

MAKING_SECONDS = 1.0
_MAX_PAUSED = 16
_MAX_VARIANTS = 64


class Hosted:
    def __init__(self, spec: EnvSpec) -> None:
        self.name = spec.name
        self.spec = spec
        self._paused: dict[bytes, tuple[int, Iterator[Task] | None]] = {}
        self._variant = functools.lru_cache(_MAX_VARIANTS)(
            lambda options: spec.with_remote_options(msgspec.json.decode(options))
        )
        self._set_up: dict[bytes, EnvSpec] = {}

    def with_options(self, options: dict[str, Any]) -> EnvSpec:
        if not options:
            return self.spec
        key = msgspec.json.encode(options)
        return self._set_up.get(key) or self._variant(key)

    async def ready(self, options: dict[str, Any]) -> EnvSpec:
        """Return the spec with its `set_up_run` done. For each set of options, that lasts until the server stops."""
        spec = self.with_options(options)
        if options and spec.set_up.is_needed and spec not in self._set_up.values():
            if len(self._set_up) >= _MAX_VARIANTS:
                raise UsageError(f"{self.name} is set up for its limit of {_MAX_VARIANTS} sets of options already.")
            self._set_up[msgspec.json.encode(options)] = spec
        await spec.set_up.begin()
        return spec

    async def shut_down(self) -> None:
        for spec in (*self._set_up.values(), self.spec):
            await spec.set_up.end()

    def make_tasks(self, asked: MakeTasks) -> list[Task]:
        """Make as many tasks as a moment allows. Asking for the rest goes on from there, and repeats no work."""
        key = msgspec.json.encode([asked.split, asked.seed, asked.options])
        made, run = self._paused.pop(key, (0, None))
        if run is None or made > asked.skip:
            made, run = 0, self.with_options(asked.options).make_tasks(asked.split, asked.seed)
        tasks: list[Task] = []
        deadline = time.monotonic() + MAKING_SECONDS
        while len(tasks) < asked.count:
            task = next(run)
            if (made := made + 1) > asked.skip:
                tasks.append(task)
            if time.monotonic() > deadline:
                self._paused[key] = made, run
                for oldest in list(self._paused)[:-_MAX_PAUSED]:
                    self._paused.pop(oldest, None)
                break
        return tasks


def load_environments(settings: Settings) -> dict[str, Hosted]:
    by_env: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for key, value in settings.env_options.items():
        name, _, option = key.rpartition(".")
        by_env[name][option] = value
    hosted: dict[str, Hosted] = {}
    for env in settings.envs:
        name = registry.name_of(env)
        if name in hosted:
            raise UsageError(f"Two environments are named {name!r}. Give one of the classes another `name`.")
        if "/" in name:
            raise UsageError(f"The environment name {name!r} goes in a URL, so it may hold no slash.")
        hosted[name] = Hosted(registry.load(env, by_env.pop("", {}) | by_env.pop(name, {})))
    if by_env:
        raise unknown_name("environment in the options:", next(iter(by_env)), hosted)
    return hosted
