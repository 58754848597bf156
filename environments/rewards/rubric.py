"""A reward as the weighted sum of named functions. Each one's own score is a metric, and its reasons a note."""

import math
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any, TypeAlias

from tokengym.environments.core.environment import Environment, progress_of
from tokengym.environments.core.messages import Message, Task
from tokengym.environments.core.scores import checked_reward
from tokengym.environments.rewards.functions import RewardFunction
from tokengym.errors import EnvError, UsageError

Part: TypeAlias = Callable[..., Any] | tuple[Callable[..., Any], float]


class Rubric:
    """`Rubric(is_right, style=(judge, 0.2))`: each part is a function, or one with its weight, named by its keyword.

    Give it to `make_environment`, or write `reward = Rubric(...)` in a class. A function gives a number, None where it
    does not apply, or a dict with a `score` and further numbers and texts, which become metrics and notes.

    A function, plain or async, is given what its parameters name:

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
        """The reward of `env`'s episode, for a `reward` method that does more than this.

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
        for function, _ in self._parts:
            function.check(task)

    def _free_name(self, function: Any, reserved: set[str]) -> str:
        inner = getattr(function, "func", function)  # of a partial
        stem = getattr(inner, "__name__", type(inner).__name__.lower()).replace("<lambda>", "score")
        taken = reserved | {each.name for each, _ in self._parts}
        return next(name for name in (stem, *(f"{stem}_{n}" for n in range(2, len(taken) + 3))) if name not in taken)


def _unpacked(env: Environment, name: str, result: Any) -> Any:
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
