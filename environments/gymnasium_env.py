"""Defines `GymnasiumEnv`, which runs any tokengym environment under gymnasium's API."""

import copy
import os
import random
from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium
import msgspec

from tokengym.environments.checking.random_calls import random_call
from tokengym.environments.core.background import SyncRunner
from tokengym.environments.core.environment import Environment
from tokengym.environments.core.messages import Message, Opening, Reply, Task, Tool, ToolCall
from tokengym.environments.core.session import LocalSession
from tokengym.environments.core.tools import tool_methods
from tokengym.environments.registry import load
from tokengym.environments.tasks import check_row, check_rows, iter_tasks, read_tasks
from tokengym.errors import UsageError, unknown_name


class GymnasiumEnv(gymnasium.Env[list[Message], Any]):
    """Wraps a tokengym environment as a `gymnasium.Env`, whose observations are the new messages.

    An action is a call as `{"name": ..., "arguments": {...}}`, a list of calls, a string of text, or a `Reply`.
    """

    def __init__(
        self,
        env: str | type[Environment],
        env_options: Mapping[str, Any] | None = None,
        split: str = "train",
        max_steps: int = 30,
        tasks: str | os.PathLike[str] | Iterable[Any] | None = None,
    ) -> None:
        self._spec, self._split, self._max_steps = load(env, env_options), split, max_steps
        self._tasks = None if tasks is None else check_rows(self._spec, read_tasks(tasks, self._spec.task_fields))
        self.action_space = self._calls = _CallSpace([tool.schema for tool in tool_methods(self._spec.cls).values()])
        self.observation_space = _MessageSpace()
        self._runner = SyncRunner()
        self._session: LocalSession | None = None
        self._transcript: list[Message] = []

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[list[Message], dict[str, Any]]:
        """Start an episode, and return its opening messages. `info["tools"]` holds the tools.

        It plays `options["task"]` if you give that. Otherwise it draws from `tasks`, or from the environment's own.
        """
        super().reset(seed=seed)
        self._close_episode()
        for name in (options or {}).keys() - {"task"}:
            raise unknown_name("reset option", name, ["task"])
        if options:
            task = check_row(self._spec, next(iter_tasks([options["task"]])))
        elif self._tasks:
            task = copy.deepcopy(self._tasks[self.np_random.integers(len(self._tasks))])
        else:
            task = next(self._spec.make_tasks(self._split, int(self.np_random.integers(2**63))))
        opening = self._runner.run(self._start(task))
        self._transcript, self._calls.tools = list(opening.messages), opening.tools
        return copy.deepcopy(opening.messages), {"tools": copy.deepcopy(opening.tools)}

    def step(self, action: Any) -> tuple[list[Message], float, bool, bool, dict[str, Any]]:
        """Play one reply. The last step's reward includes the final one, and its `info` has the metrics and notes."""
        if self._session is None:
            raise gymnasium.error.ResetNeeded("The episode is over. Call reset().")
        return self._runner.run(self._step(self._session, _as_reply(action)))

    def close(self) -> None:
        """Close the current episode, and whatever the environment's `set_up_run` made."""
        try:
            self._close_episode()
        finally:
            if self._spec.set_up.is_ready:
                self._runner.run(self._spec.set_up.end())

    async def _start(self, task: Task) -> Opening:
        await self._spec.set_up.begin()
        self._session = self._spec.open(task)
        return await self._session.start()

    def _close_episode(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            self._runner.run(session.close())

    async def _step(
        self, session: LocalSession, reply: Reply
    ) -> tuple[list[Message], float, bool, bool, dict[str, Any]]:
        self._session, earned = None, session.progress.earned
        try:
            step = await session.step(reply)
            self._transcript += [reply.to_message(), *step.messages]
            if not step.done and session.progress.turns < self._max_steps:
                self._session = session
                return copy.deepcopy(step.messages), step.reward, False, False, {}
            outcome = await session.finish(self._transcript)
            info = {**outcome.metrics, **({"notes": outcome.notes} if outcome.notes else {})}
            return copy.deepcopy(step.messages), outcome.reward - earned, step.done, not step.done, info
        finally:
            if self._session is None:
                await session.close()


def _as_reply(action: Any) -> Reply:
    if isinstance(action, Reply | str):
        return Reply(action) if isinstance(action, str) else copy.deepcopy(action)
    try:
        calls = msgspec.to_builtins(action if isinstance(action, list) else [action])
        for call in calls:
            msgspec.convert(call.get("function", call)["name"], str)
        return Reply.from_message({"tool_calls": calls})
    except (AttributeError, KeyError, TypeError, msgspec.ValidationError):
        raise UsageError(
            f'An action is {{"name": ..., "arguments": {{...}}}}, a list of them or a string, not {action!r:.80}.'
        ) from None


class _CallSpace(gymnasium.Space[Any]):
    """Holds any reply, since a wrong call is feedback. A sample is a well-formed call of one of the episode's tools."""

    def __init__(self, tools: list[Tool]) -> None:
        super().__init__()
        self.tools = tools

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        rng = random.Random(int(self.np_random.integers(2**63)))
        call: ToolCall | None = random_call(rng.choice(self.tools), rng) if self.tools else None
        return "Hello." if call is None else {"name": call.name, "arguments": call.arguments}

    def contains(self, x: Any) -> bool:
        try:
            _as_reply(x)
        except UsageError:
            return False
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _CallSpace)


class _MessageSpace(gymnasium.Space[list[Message]]):
    def sample(self, mask: Any = None, probability: Any = None) -> list[Message]:
        return [{"role": "user", "content": str(self.np_random.integers(1000))}]

    def contains(self, x: Any) -> bool:
        return isinstance(x, list) and all(isinstance(message, dict) and "role" in message for message in x)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _MessageSpace)
