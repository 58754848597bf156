"""Calls a reward function with what its parameters' names ask for, so that TRL's and verl's run unchanged."""

import inspect
from collections.abc import Callable
from typing import Any

from tokengym.environments.core.environment import Environment, progress_of
from tokengym.environments.core.images import CHECKED_URL, read_image
from tokengym.environments.core.messages import Message, Task, text_of
from tokengym.environments.core.task_rows import declared_fields
from tokengym.environments.core.threads import call_hook
from tokengym.environments.rewards.trainer_inputs import trl_arguments, verl_arguments
from tokengym.environments.tasks.layouts import ANSWER_COLUMNS, answer_in
from tokengym.errors import EnvError, TokengymError, UsageError

_OURS = ("completion", "answer", "prompt", "task", "transcript", "ending", "env")
_TEXTS = ("completion", "completions", "prompt", "prompts", "solution_str", "transcript", "completion_ids")
_VERLS = ("solution_str", "ground_truth", "extra_info")
_TRLS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra", "environments")


class RewardFunction:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise UsageError(f"The reward {name!r} must be a function, not {type(function).__name__}.")
        self.name, self._function = name, function
        parameters = inspect.signature(function).parameters.values()
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        self._names = {each.name for each in named}
        self._required = [each.name for each in named if each.default is each.empty]
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._is_batched = bool({"completions", "prompts", "environments", "completion_ids"} & self._names)

    def check(self, task: Task) -> None:
        """Raise ValueError for a task that lacks a column which the function needs."""
        given = (*_OURS, *_VERLS, *_TRLS) if not self._is_batched else (*_TRLS, "ending")
        for name in self._required:
            if name in ("answer", "ground_truth") and name not in task:
                if answer_in(task) is None:
                    raise ValueError(f"the reward {self.name!r} needs one of the columns {', '.join(ANSWER_COLUMNS)}.")
            elif name not in task and name not in given:
                raise ValueError(
                    f"the reward {self.name!r} takes {name!r}, which is no column of the task ({', '.join(task)}) "
                    f"and none of {', '.join(_TRLS if self._is_batched else _OURS)}."
                )

    async def __call__(self, env: Environment, transcript: list[Message]) -> Any:
        """What it gave for this episode."""
        try:
            task = _fields_of(env.task)
            self.check(task)
            offered = self._offered(env, task, transcript)
            names = offered.keys() if self._takes_any else self._names & offered.keys()
            arguments = {name: offered[name] if name in _TEXTS else _with_pictures(offered[name]) for name in names}
            result = await call_hook(env, self._function, **arguments)
        except Exception as error:
            cause = error if isinstance(error, TokengymError) else f"{type(error).__name__}: {error}"
            raise EnvError(f"The reward {self.name!r} failed. {cause}") from error
        if not self._is_batched:
            return result
        if not hasattr(result, "__len__") or len(result) != 1:
            raise EnvError(f"The reward {self.name!r} takes a batch, so it must give a list with a reward for each.")
        return result[0]

    def _offered(self, env: Environment, task: Task, transcript: list[Message]) -> dict[str, Any]:
        progress = progress_of(env)
        opening, played = transcript[: progress.opened_with], transcript[progress.opened_with :]
        last = next((message for message in reversed(played) if message.get("role") == "assistant"), {})
        if progress.turns and not last:
            raise EnvError("The transcript holds no reply. A client must send it with `finish`.")
        answer = answer_in(task)
        answers = {} if answer is None else {"answer": answer, "ground_truth": answer}
        if self._is_batched:
            columns = {
                name: [value] for name, value in (answers | task).items() if name not in ("prompt", "completion")
            }
            return columns | trl_arguments(env, task, opening, played) | {"ending": [env.ending]}
        asked = next((message for message in reversed(opening) if message.get("role") == "user"), {})
        is_verls = self._takes_any or not self._names.isdisjoint(_VERLS)
        return (
            answers
            | task
            | (verl_arguments(env, task, played) if is_verls else {})
            | {"completion": text_of(last.get("content"))}
            | {"prompt": text_of(asked.get("content")), "transcript": transcript}
            | {"task": env.task, "ending": env.ending, "env": env}
        )


def _with_pictures(value: Any) -> Any:
    """Return a column's value with each of its images as a PIL image, as TRL gives them."""
    if type(value) is list and value and type(value[0]) in (str, list):
        return list(map(_with_pictures, value))
    return read_image(value).to_pil() if type(value) is str and value.startswith(CHECKED_URL) else value


def _fields_of(task: Any) -> Task:
    if isinstance(task, dict):
        return task
    return {field.name: getattr(task, field.name) for field in declared_fields(task.__class__).values()}
