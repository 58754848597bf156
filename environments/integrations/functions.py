"""Defines `make_environment`, which builds an environment class from tools, prompts and a reward function."""

import functools
import inspect
import random
import re
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec

from tokengym.environments.core.environment import Environment
from tokengym.environments.core.messages import Message, Task
from tokengym.environments.core.spec import SPLITS, file_rules
from tokengym.environments.core.task_rows import TaskFields
from tokengym.environments.core.tools import ToolEnvironment, ToolMark, check_limits, tool_methods
from tokengym.environments.integrations.mcp_shapes import McpServer
from tokengym.environments.integrations.prompted import PromptedEnvironment, PromptRules
from tokengym.environments.rewards.rubric import Part, Rubric
from tokengym.environments.tasks import TaskRow
from tokengym.environments.tasks.reading import Source, open_tasks
from tokengym.errors import UsageError, unknown_name

Prompt = str | Callable[[Task], str | list[Message]]


class NoState(msgspec.Struct):
    """An empty `state`. Declaring it lets a server move an episode between workers."""


def make_environment(
    *,
    reward: Rubric | Callable[..., Any] | Sequence[Part],
    tools: Iterable[Callable[..., Any] | str | McpServer] = (),
    tasks: Source | Mapping[str, Source] | None = None,
    prompt: Prompt | None = None,
    system: str | None = None,
    name: str = "custom",
    tool_timeout: float | None = 60.0,
    max_tool_output: int | None = 20_000,
) -> type[ToolEnvironment]:
    """Make an environment class from plain functions. The model answers a task's prompt, and is then scored.

    The model may call `tools` first. The episode ends with its first reply that calls none.

    Args:
        reward: A reward function, a list of them or a `Rubric`. `Rubric` lists the arguments that one may take.
        tools: Typed, documented functions. One whose first parameter is an `Environment` is given its episode.
            `mcp:URL` or `mcp:COMMAND` stands for all the tools of that server, as does an `McpServer`.
        tasks: The environment's own tasks, as a list, a file or a data set, or a dict of those by split.
            A run's `tasks=N` draws N of these.
        prompt: A format string over the task's columns, or a function of the task. By default the task's `prompt`,
            `messages`, `question` or `problem`. The pictures in its `image` or `images` are shown with it.
        system: A system message, for tasks that bring none.
        name: Its name in records and URLs.
        tool_timeout: The most seconds that a call may take, unless its tool has `@tool(timeout=...)`.
        max_tool_output: The most characters of a result, unless its tool has `@tool(max_output=...)`.
    """
    check_limits(tool_timeout, max_tool_output)
    members: dict[str, Any] = {"name": name, "_system": system, "reward": _as_rubric(reward)}
    has_state = False
    servers: list[McpServer] = []
    for function in [tools] if callable(tools) or isinstance(tools, str) else tools:
        if isinstance(function, str) and function.startswith("mcp:"):
            function = McpServer(function.removeprefix("mcp:").strip())
        if isinstance(function, McpServer):
            servers.append(function)
            continue
        method, takes_episode = _as_method(function, tool_timeout, max_tool_output)
        if members.setdefault(f"_tool_{vars(method)['tool_mark'].name}", method) is not method:
            raise UsageError(f"Two tools are called {method.__name__!r}. Rename one with @tool(name=...).")
        has_state |= takes_episode
    base = PromptedEnvironment
    if servers:
        from tokengym.environments.integrations.mcp_tools import WithMcpTools

        base = WithMcpTools
        members |= {"_servers": servers, "_limits": (tool_timeout, max_tool_output)}
    elif not has_state:
        members["__annotations__"] = {"state": NoState}
    if prompt is not None:
        members["_prompt_of"] = staticmethod(prompt if callable(prompt) else functools.partial(_filled_in, prompt))
    if isinstance(prompt, str):
        members["_file_rules"] = rules = PromptRules()
        rules.may_be_blank = tuple(re.findall(r"{([^{}!:]+)", prompt))
    if tasks is not None:
        members["tasks"] = classmethod(_own_tasks(tasks))
    made = type(name, (base,), members | {"__module__": "__main__", "__doc__": ""})
    tool_methods(made)  # so that a tool which cannot be offered is refused here
    return made


def _as_rubric(reward: Any) -> Rubric:
    if isinstance(reward, Rubric):
        return reward
    return Rubric(*reward) if isinstance(reward, list | tuple) else Rubric(reward)


def _as_method(function: Any, timeout: float | None, max_output: int | None) -> tuple[Callable[..., Any], bool]:
    """Wrap a function as a `@tool` method, and say whether it takes its episode. The function itself is unchanged."""
    inner, bound = getattr(function, "func", function), getattr(function, "keywords", {})  # of a partial
    if not (inspect.isroutine(inner) and inner.__name__.isidentifier()):
        raise UsageError(f"A tool must be a function with a name, a docstring and types, not {function!r:.60}.")
    try:
        hints = typing.get_type_hints(inner, include_extras=True)
    except NameError as error:
        raise UsageError(f"Cannot read the annotations of tool {inner.__name__!r}: {error}") from None
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in bound]
    first = hints.get(parameters[0].name) if parameters else None
    takes_episode = isinstance(first, type) and issubclass(first, Environment)

    def call(self: Environment, /, **arguments: Any) -> Any:
        return function(self, **arguments) if takes_episode else function(**arguments)

    async def call_async(self: Environment, /, **arguments: Any) -> Any:
        return await call(self, **arguments)

    method: Any = call_async if inspect.iscoroutinefunction(function) else call
    own = inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)
    method.__signature__ = inspect.Signature([own, *parameters[takes_episode:]])
    method.__name__ = method.__qualname__ = inner.__name__
    method.__doc__, method.__annotations__ = inspect.getdoc(inner), hints
    mark = getattr(inner, "tool_mark", ToolMark(inner.__name__))
    method.tool_mark = mark._replace(timeout=mark.timeout or timeout, max_output=mark.max_output or max_output)
    return method, takes_episode


def _filled_in(template: str, task: Task) -> str:
    try:
        return template.format_map(task)
    except (KeyError, IndexError, ValueError) as error:
        raise ValueError(
            f"the prompt's format needs {error}, and the task has {', '.join(task)}. Write a plain brace twice."
        ) from None


def _own_tasks(given: Source | Mapping[str, Source]) -> Callable[..., Iterable[Task]]:
    sources = dict(given) if isinstance(given, Mapping) else {"train": given}
    if isinstance(given, Mapping) and "test" in sources:  # as many data sets call it
        sources.setdefault("validation", sources.pop("test"))
    for split in sources.keys() - set(SPLITS):
        raise unknown_name("split in `tasks`", split, SPLITS)
    for split, source in sources.items():
        if isinstance(source, int):
            raise UsageError(
                "An environment's own `tasks` are a list, a file or a data set. A count goes to rollout()."
            )
        if isinstance(source, typing.Iterator):
            sources[split] = list(source)

    def tasks(cls: type[Environment], options: Any, split: str, rng: random.Random) -> Iterable[Task]:
        """Return each task of the split once, in random order."""
        if split not in sources:
            raise UsageError(
                f"This environment has no {split} tasks. Give it tasks={{'train': ..., 'validation': ...}}."
            )
        found = open_tasks(sources[split], TaskFields((), file_rules(cls)))
        rows = (_checked(cls, row) for row in found.shuffled(rng.getrandbits(63)).scan())
        return list(rows) if found.kind == "held" else rows

    return tasks


def _checked(cls: type[Environment], row: TaskRow) -> Task:
    task = row.value if isinstance(row.value, dict) else {"prompt": row.value}
    try:
        cls.check_task(task, None)
    except ValueError as error:
        raise UsageError(f"{row.place}: Not a valid {cls.name} task: {error}") from None
    return task
