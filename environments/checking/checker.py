"""Plays an environment well and badly, and reports each way in which it breaks the contract."""

import copy
import functools
import itertools
import os
import random
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import msgspec
import numpy as np

from tokengym.environments.checking.plays import Play, finish
from tokengym.environments.checking.random_calls import random_call
from tokengym.environments.core.background import SyncRunner
from tokengym.environments.core.environment import Environment
from tokengym.environments.core.messages import FinalScore, Message, Opening, Reply, Step, Task, Tool, ToolCall
from tokengym.environments.core.scores import bad_metrics
from tokengym.environments.core.session import LocalSession
from tokengym.environments.core.spec import EnvSpec, Snapshot
from tokengym.environments.registry import EnvLike, load
from tokengym.environments.tasks import check_rows, read_tasks
from tokengym.errors import EnvError, TokengymError, UsageError

_Script: TypeAlias = Callable[[list[Tool], random.Random], list[Reply]]
_SAMPLED_TASKS = 100


def check_environment(
    env: EnvLike,
    *,
    env_options: Mapping[str, Any] | None = None,
    tasks: int | str | os.PathLike[str] | Iterable[Any] = 3,
    max_steps: int = 30,
) -> None:
    """Test an environment with no model, and raise an EnvError that lists the problems found.

    It plays text replies, valid and invalid tool calls, and the solver. `tasks` gives the tasks to play, or how many of
    the environment's own. The tools really run, with made-up arguments, so point them at test data.
    """
    spec = load(env, env_options)
    rows = tasks if isinstance(tasks, int) else check_rows(spec, read_tasks(tasks, spec.task_fields))
    if breaches := find_breaches(spec, rows, max_steps):
        raise EnvError(f"{spec.cls.__name__} breaks the contract:" + "".join(f"\n- {breach}" for breach in breaches))


def find_breaches(spec: EnvSpec, tasks: int | list[Task], max_steps: int) -> list[str]:
    """Return the first ten breaches on these tasks, or on this many of the environment's own."""
    before = _global_random_state()
    breaches: dict[str, str] = {}
    if isinstance(tasks, int):
        if tasks < 1:
            raise UsageError("There must be at least one task.")
        rows = _generated_tasks(spec, breaches)[:tasks]
    else:
        rows = tasks
    scripts: dict[str, _Script | None] = dict(_SCRIPTS)
    if spec.cls.solve is not Environment.solve:
        scripts["its own solver"] = None

    async def play_all() -> None:
        async with spec.running():
            for task, (label, script) in itertools.product(rows, scripts.items()):
                try:
                    await _check_episode(spec, task, script, max_steps)
                except TokengymError as error:
                    if script is None and isinstance(error, UsageError):
                        continue  # the solver says that this task has no solution for it to play
                    cause, newline, details = str(error).partition("\n")  # one cause can come with varying output
                    breaches.setdefault(cause, f"{newline}{details} Seen with {label}, on the task {str(task)[:120]}.")

    SyncRunner().run(play_all())
    if _global_random_state() != before:
        breaches["It uses the global random generator. Draw on `rng` in tasks(), or seed your own from the task."] = ""
    return [breach + context for breach, context in list(breaches.items())[:10]]


def _generated_tasks(spec: EnvSpec, breaches: dict[str, str]) -> list[Task]:
    def sample(split: str) -> list[Task]:
        return list(itertools.islice(spec.make_tasks(split, 0), _SAMPLED_TASKS))

    train = sample("train")
    if train != sample("train"):
        breaches["tasks() gives other tasks for the same seed. Draw only on `rng`."] = ""
    try:
        for task in train:
            spec.check_task(task)
    except UsageError as error:
        breaches[f"tasks() gives a task that the environment refuses. {error}"] = ""
        return []
    try:
        if shared := [task for task in sample("validation") if task in train]:
            warnings.warn(f"{spec.name} has {str(shared[0])[:120]} in both of its splits.", stacklevel=4)
    except UsageError as error:
        warnings.warn(str(error), stacklevel=4)
    return train


def _global_random_state() -> object:
    return random.getstate(), [np.asarray(part).tolist() for part in np.random.get_state()]


def _each_tool(tools: list[Tool], rng: random.Random) -> list[Reply]:
    return [Reply(calls=[random_call(tool, rng)]) for tool in tools * 2]


def _wrong_arguments(tools: list[Tool], rng: random.Random) -> list[Reply]:
    calls = [random_call(tool, rng) for tool in tools]
    wrong: list[dict[str, Any]] = [{}, {"no_such_argument": 1}]
    return [
        Reply(calls=[ToolCall(call.name, arguments)])
        for call in calls
        for arguments in (*wrong, {name: [[None]] for name in call.arguments})
    ]


_SCRIPTS: dict[str, _Script] = {
    "no reply at all, as when a limit cuts an episode short": lambda tools, rng: [],
    "text replies": lambda tools, rng: [Reply("Hello."), Reply(""), Reply("Goodbye.")],
    "calls of each tool": _each_tool,
    "several calls in one turn": lambda tools, rng: [Reply(calls=[random_call(tool, rng) for tool in tools * 2])],
    "wrong arguments": _wrong_arguments,
    "an unknown tool": lambda tools, rng: [Reply(calls=[ToolCall("no_such_tool")])],
    "a malformed call": lambda tools, rng: [Reply(errors=["The JSON is cut short."])],
}


async def _check_episode(spec: EnvSpec, task: Task, script: _Script | None, max_steps: int) -> None:
    first = await _play(spec, task, script, max_steps)
    if script is None and not (first.steps and first.steps[-1].done):
        raise EnvError(f"The episode is not over after {max_steps} steps.")
    replay = functools.partial(_play, spec, task, lambda tools, rng: first.replies, max_steps)
    if spec.cls.deterministic and (part := _difference(first, await replay())):
        raise EnvError(
            f"The same task and replies gave another {part} the second time. "
            "Share nothing between episodes, or set `deterministic = False`."
        )
    if spec.state_type is not None:
        part = _difference(first, await replay(moving=True))
        if part and spec.cls.deterministic:
            raise EnvError(
                f"An episode that moved between workers gave another {part}. Keep all that changes in `state`."
            )


def _difference(first: Play, second: Play) -> str | None:
    parts = {"opening": "opening", "steps": "step", "outcome": "reward or metric"}
    return next((label for name, label in parts.items() if getattr(first, name) != getattr(second, name)), None)


async def _play(spec: EnvSpec, task: Task, script: _Script | None, max_steps: int, moving: bool = False) -> Play:
    """Play the script's replies, or the solver's. With `moving`, a fresh instance takes each step."""
    session = spec.open(copy.deepcopy(task))
    try:
        opening = _through_json("The opening", await session.start())
        _check_opening(opening)
        planned = script(opening.tools, random.Random(0))[:max_steps] if script else None
        transcript, replies, steps = opening.transcript, [], []
        for turn in range(max_steps if planned is None else len(planned)):
            session = _moved(spec, task, session) if moving else session
            reply = await session.solve(turn) if planned is None else copy.deepcopy(planned[turn])
            replies.append(copy.deepcopy(reply))
            steps.append(step := _through_json("A step", await session.step(reply)))
            _check_step(reply, step)
            transcript += [reply.to_message(), *step.messages]
            if step.done:
                break
        session = _moved(spec, task, session) if moving else session
        outcome = await finish(session, transcript, replies, "done" if steps and steps[-1].done else "max_steps")
        for complaint in bad_metrics(outcome.notes).values():
            raise EnvError(complaint)
        return Play(opening, replies, steps, FinalScore(outcome.reward, outcome.metrics))  # notes may differ
    finally:
        await session.close()


def _moved(spec: EnvSpec, task: Task, session: LocalSession) -> LocalSession:
    try:
        stored = msgspec.json.encode(spec.snapshot(session))
    except (TypeError, ValueError) as error:
        raise EnvError(f"`state` cannot be stored as JSON: {error}. Declare none for a live resource.") from None
    return spec.open(copy.deepcopy(task), msgspec.json.decode(stored, type=Snapshot))


def _through_json(what: str, value: Any) -> Any:
    try:
        return msgspec.json.decode(msgspec.json.encode(value), type=type(value))
    except (TypeError, ValueError, msgspec.MsgspecError) as error:
        raise EnvError(f"{what} cannot be sent as JSON: {error}.") from None


def _check_opening(opening: Opening) -> None:
    _check_messages("The opening", opening.messages, ("system", "user", "assistant", "tool"))
    if not opening.transcript or opening.messages[-1].get("tool_calls"):
        raise EnvError("The opening must end with a message for the model to answer.")
    names = set()
    for tool in opening.tools:
        match tool:
            case {"type": "function", "function": {"name": str(name), **rest}} if name not in names:
                names.add(name)
                parameters = rest.get("parameters", {"type": "object"})
                if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
                    raise EnvError(f"The parameters of the tool {name!r} must be the JSON schema of an object.")
            case _:
                raise EnvError(
                    f"Each tool must be an OpenAI chat tool with a name of its own, unlike {str(tool)[:80]}."
                )


def _check_step(reply: Reply, step: Step) -> None:
    _check_messages("A step", step.messages, ("system", "user", "tool"))
    if not step.messages:
        if step.done:
            return
        raise EnvError("A step that does not end the episode must give the model a message.")
    answered = [message.get("tool_call_id") for message in step.messages if message["role"] == "tool"]
    roles_first = {message["role"] for message in step.messages[: len(answered)]}
    if answered != [call.id for call in reply.calls] or roles_first - {"tool"}:
        raise EnvError("A step must begin with one result for each call, in order. Use `call.result(...)`.")


def _check_messages(what: str, messages: list[Message], roles: tuple[str, ...]) -> None:
    for message in messages:
        if message.get("role") not in roles:
            raise EnvError(f"{what} has a message with the role {message.get('role')!r}. Valid: {', '.join(roles)}.")
        if not isinstance(message.get("content"), str | list) and not message.get("tool_calls"):
            raise EnvError(f"{what} has a message whose content is not text.")
