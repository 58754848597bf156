"""Defines `Rubric`, which adds up reward functions. They may be written in our style, TRL's or verl's."""

import inspect
import math
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any, TypeAlias

from tokengym.environments.core.environment import Environment, progress_of
from tokengym.environments.core.images import CHECKED_URL, read_image
from tokengym.environments.core.messages import Message, Task, text_of
from tokengym.environments.core.scores import checked_reward
from tokengym.environments.core.task_rows import declared_fields
from tokengym.environments.core.threads import call_hook
from tokengym.environments.rewards.trainer_inputs import trl_arguments, verl_arguments
from tokengym.environments.tasks.layouts import ANSWER_COLUMNS, answer_in
from tokengym.errors import EnvError, TokengymError, UsageError

Part: TypeAlias = Callable[..., Any] | tuple[Callable[..., Any], float]

_OURS = ("completion", "answer", "prompt", "task", "transcript", "ending", "env")
_TEXTS = ("completion", "completions", "prompt", "prompts", "solution_str", "transcript", "completion_ids")
_VERLS = ("solution_str", "ground_truth", "extra_info")
_TRLS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra", "environments")


class Rubric:
    """A reward that is the weighted sum of several functions, as in `Rubric(is_right, style=(judge, 0.2))`.

    Give it to `make_environment`, or write `reward = Rubric(...)` in a class. Each part is a function, or a pair of a
    function and its weight. Its score is also a metric, named after its keyword or else after the function.

    A function may be plain or async. It returns a number, None if it does not apply, or a dict with a `score` whose
    other numbers and texts become metrics and notes. It gets the arguments that its parameters name:

    - `completion` and `prompt`: the text of the last reply, and of the opening's last user message.
    - `answer`: the task's `final_answer`, `answer`, `ground_truth`, `expected_answer`, `correct_answer` or `solution`,
      or verl's `reward_model.ground_truth`.
    - `task`, `transcript`, `ending`, `env`, or any column of the task.
    - `solution_str`, `ground_truth` and `extra_info`, as for verl's `compute_score`.
    - `completions` and `prompts`, as for TRL, where every argument and the result is a list of one. `completion_ids`
      holds the sampled tokens, or on a server only their count.

    TRL's and verl's functions get the text as the model sampled it.
    """

    def __init__(self, /, *parts: Part, **named: Any) -> None:
        self._parts: list[tuple[RewardFunction, float]] = []
        listed: list[tuple[str, Any]] = [*(("", part) for part in parts), *named.items()]
        for name, part in listed:
            function, weight = part if isinstance(part, tuple) else (part, 1.0)
            name = name or self._free_name(function, set(named))
            if not (isinstance(weight, int | float) and math.isfinite(weight)):
                raise UsageError(f"The weight of the reward {name!r} must be a finite number, not {weight!r:.60}.")
            self._parts.append((RewardFunction(name, function), weight))
        if not self._parts:
            raise UsageError("A rubric needs at least one reward function.")

    def __get__(self, env: Environment | None, owner: type | None = None) -> Any:
        return self if env is None else MethodType(self.score, env)

    async def score(self, env: Environment, transcript: list[Message]) -> float:
        """Return the reward of `env`'s episode. Call this from a `reward` method that has more to do.

        If a part fails, the others are still scored and kept as metrics, and then its error is raised.
        """
        scores, errors = [], []
        for function, weight in self._parts:
            try:
                if (score := _unpacked(env, function.name, await function(env, transcript))) is not None:
                    score = checked_reward(score, f"The reward {function.name!r}")
                    progress_of(env).scores[function.name] = score
                    scores.append(weight * score)
            except EnvError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        if not scores:
            raise EnvError("Every reward function gave None, so this episode has no reward. Is a `return` missing?")
        return math.fsum(scores)

    def check_task(self, task: Task) -> None:
        """Raise ValueError if a task lacks a column that one of the functions needs."""
        for function, _ in self._parts:
            function.check(task)

    def _free_name(self, function: Any, reserved: set[str]) -> str:
        inner = getattr(function, "func", function)  # of a partial
        stem = getattr(inner, "__name__", type(inner).__name__.lower()).replace("<lambda>", "score")
        taken = reserved | {each.name for each, _ in self._parts}
        return next(name for name in (stem, *(f"{stem}_{n}" for n in range(2, len(taken) + 3))) if name not in taken)


def _unpacked(env: Environment, name: str, result: Any) -> Any:
    """Return a function's score. If it gave a dict, keep the other entries as notes and metrics."""
    if not isinstance(result, Mapping):
        return result
    if "score" not in result:
        raise EnvError(f"The reward {name!r} gave a dict with no `score`.")
    for key, value in result.items():
        if isinstance(value, str | list | dict):
            env.add_note(name if key == "reasons" else f"{name}.{key}", value)
        elif key != "score" and value is not None:
            progress_of(env).scores[f"{name}.{key}"] = value
    return result["score"]


class RewardFunction:
    """Calls a user's function with the arguments that its parameters name, so TRL's and verl's run unchanged."""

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
        """Call the function for one episode, and return its result."""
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
