"""Defines the environments that a server hosts, and one session of such an environment."""

import collections
import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from tokengym.environments import registry
from tokengym.environments.core.messages import Ending, FinalScore, Message, Opening, Task, ToolCall
from tokengym.environments.core.session import LocalSession
from tokengym.environments.core.spec import EnvSpec
from tokengym.environments.core.wire import Failure, MakeTasks
from tokengym.errors import UsageError, unknown_name
from tokengym.server.resources.settings import Settings
from tokengym.serving.guards import Refusal

MAKING_SECONDS = 1.0
_MAX_PAUSED = 16
_MAX_VARIANTS = 64


class HostedEnv:
    """One environment on the server. Each client may ask for it with options of its own."""

    def __init__(self, spec: EnvSpec) -> None:
        self.name = spec.name
        self.spec = spec
        self._paused: dict[bytes, tuple[int, Iterator[Task] | None]] = {}
        self._variant = functools.lru_cache(_MAX_VARIANTS)(
            lambda options: spec.with_remote_options(msgspec.json.decode(options))
        )
        self._set_up: dict[bytes, EnvSpec] = {}

    def with_options(self, options: dict[str, Any]) -> EnvSpec:
        """Return the environment as it is with a client's options."""
        if not options:
            return self.spec
        key = msgspec.json.encode(options)
        return self._set_up.get(key) or self._variant(key)

    async def ready(self, options: dict[str, Any]) -> EnvSpec:
        """Return the environment with these options, once its `set_up_run` has run. It stays set up until shutdown."""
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
        """Make as many of the tasks as a second allows. A request for the rest continues where this one stopped."""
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


def load_environments(settings: Settings) -> dict[str, HostedEnv]:
    """Load the environments that the settings name, each with its options, and return them by name."""
    by_env: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for key, value in settings.env_options.items():
        name, _, option = key.rpartition(".")
        by_env[name][option] = value
    hosted: dict[str, HostedEnv] = {}
    for env in settings.envs:
        name = registry.name_of(env)
        if name in hosted:
            raise UsageError(f"Two environments are named {name!r}. Give one of the classes another `name`.")
        if "/" in name:
            raise UsageError(f"The environment name {name!r} goes in a URL, so it may hold no slash.")
        hosted[name] = HostedEnv(registry.load(env, by_env.pop("", {}) | by_env.pop(name, {})))
    if by_env:
        raise unknown_name("environment in the options:", next(iter(by_env)), hosted)
    return hosted


class SessionRecord(msgspec.Struct, omit_defaults=True):
    """All that is known of a session besides its environment's state.

    Shared stores keep it, so fields may only be added.
    """

    env: str
    task: Task = {}
    options: dict[str, Any] = {}
    answers: dict[str, msgspec.Raw] = {}
    """The replies already given, by what identifies their request. A repeated request gets the same one."""
    transcript: list[Message] = []
    """The conversation so far. It is kept only for protocols whose clients do not send it at the end."""
    tools: list[str] = []
    calls: list[ToolCall] = []
    """The calls that came one at a time, through NeMo Gym's route for each tool."""
    follows_another: bool = False
    """Whether it was begun by a request that carried an earlier session's cookie."""
    steps_on_cut_off: bool = False
    sampled_tokens: int | None = None
    """How many tokens the model has sampled so far, for a client that reports each turn's count."""
    outcome: FinalScore | None = None
    failure: Failure | None = None
    ended: bool = False


@dataclass(eq=False, slots=True)
class HostedSession:
    """One episode on the server: its live environment, and the record that answers a repeated request."""

    host: HostedEnv
    record: SessionRecord
    session: LocalSession | None = None

    @property
    def spec(self) -> EnvSpec:
        return self.host.with_options(self.record.options)

    async def start(self) -> Opening:
        self.check_open()
        self.session = (await self.host.ready(self.record.options)).open(self.record.task)
        return await self.session.start()

    def check_open(self) -> None:
        if failure := self.record.failure:
            raise Refusal(failure.code, failure.error)
        if self.record.ended:
            raise Refusal("conflict", "This session has ended.")

    def live(self) -> LocalSession:
        """Return the environment's session, or refuse the request if the episode has ended."""
        self.check_open()
        assert self.session is not None
        return self.session

    async def finish(self, transcript: list[Message], ending: Ending | None = None) -> FinalScore:
        """Score the episode and end it. Asked again, it gives the same outcome."""
        if self.record.outcome is None:
            self.end(await self.live().finish(transcript, ending))
        assert self.record.outcome is not None
        return self.record.outcome

    def end(self, outcome: FinalScore | None = None, failure: Failure | None = None) -> None:
        """End the episode, and keep only its score or its failure. The store then closes the environment."""
        if not self.record.ended:
            self.record = SessionRecord(self.record.env, outcome=outcome, failure=failure, ended=True)


async def close(episode: HostedSession) -> bytes:
    """End an episode unscored. This is an action to pass to `Store.apply`."""
    episode.end()
    return b"{}"
