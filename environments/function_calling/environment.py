"""Function calling as an environment. The first reply ends the episode, and no tool is really run."""

import random
from collections import Counter
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from tokengym.environments.core.environment import Environment
from tokengym.environments.core.messages import Message, Opening, Reply, Step, ToolCall, example_turn, text_of
from tokengym.environments.function_calling.bfcl import AnswersBeside
from tokengym.environments.function_calling.generator import EASY_TOOLS, make_task
from tokengym.environments.function_calling.scoring import count_matches, one_answer
from tokengym.environments.function_calling.task import FunctionTask, read_problem

# The calls get no results, because a small model that is shown one writes a result instead of a call.
_EXAMPLE = [
    {"role": "user", "content": "Set a timer for 100 minutes."},
    example_turn(0, ToolCall("set_timer", {"minutes": 100}), None)[0],
    {"role": "user", "content": "What is the weather in Rome?"},
    example_turn(1, ToolCall("get_weather", {"city": "Rome"}), None)[0],
]


class FunctionOptions(Struct):
    """The `env_options` of `function_calling`."""

    level: Literal["easy", "medium", "hard", "mixed"] = "mixed"
    """How hard generated tasks are. `easy` has two fixed tools and one call, `medium` three tools and at most one call,
    and `hard` five tools and up to three calls. Validation tasks use other cities, numbers and goods."""
    reward: Literal["exact", "partial"] = "exact"
    """`partial` pays the share of the calls that are right."""
    examples: bool = False
    """Open the tasks of the easy level with an example call of each tool, for small models. The calls have no results,
    which hosted APIs and some chat templates refuse."""

    def __post_init__(self) -> None:
        if self.examples and self.level != "easy":
            raise ValueError("`examples` shows a call of the easy level's tools, so it needs `level=easy`.")


class Attempt(Struct):
    calls: list[ToolCall] | None = None
    """None until the model has replied."""
    malformed: int = 0
    is_blank: bool = False
    """Whether the reply has no text of its own: it is empty, or only repeats the prompt."""


class FunctionCalling(Environment):
    """Answer a request with the right calls, or with none."""

    task: FunctionTask
    options: FunctionOptions
    state: Attempt
    blocking = False
    _file_rules = AnswersBeside()

    def __init__(self) -> None:
        self.problem = read_problem(self.task)

    @classmethod
    def tasks(cls, options: FunctionOptions, split: str, rng: random.Random) -> Iterator[FunctionTask]:
        while True:
            level = rng.choice(["easy", "medium", "hard"]) if options.level == "mixed" else options.level
            yield make_task(level, split, rng)

    @classmethod
    def check_task(cls, task: FunctionTask, options: FunctionOptions) -> None:
        problem = read_problem(task)
        if options.examples and any(tool not in problem.tools for tool in EASY_TOOLS):
            raise ValueError("`examples` shows a tool that this row lacks. Put your own example turns in `request`.")

    def start(self) -> Opening:
        return Opening((_EXAMPLE if self.options.examples else []) + self.problem.messages, self.problem.tools)

    def step(self, reply: Reply) -> Step:
        own_text = reply.content
        for message in self.problem.messages:
            own_text = own_text.replace(text_of(message.get("content")).strip(), "", 1)
        self.state = Attempt(reply.calls, len(reply.errors), is_blank=not own_text.strip())
        return Step([call.result({"received": True}) for call in reply.calls] + reply.error_messages(), done=True)

    def reward(self, transcript: list[Message]) -> float:
        share = self._share_right()
        return share if self.options.reward == "partial" else float(share == 1)

    def metrics(self) -> dict[str, float]:
        calls, expected = self.state.calls, self.problem.expected
        exact = self._share_right() == 1
        same_tools = Counter(call.name for call in calls or ()) == Counter(call.name for call in expected or ())
        return {"exact": exact, "right_tools": exact or (bool(calls) and same_tools), "called": bool(calls)}

    def solve(self, rng: random.Random) -> Reply:
        """Return the calls that the row expects."""
        expected = self.problem.expected
        if expected is None:
            expected = [ToolCall(tool["function"]["name"]) for tool in self.problem.tools[:1]]
        calls = [ToolCall(call.name, one_answer(call.arguments)) for call in expected]
        return Reply("" if calls else "None of my tools can do that.", calls)

    def _share_right(self) -> float:
        """Return the right calls' share of the expected or the attempted calls, whichever are more."""
        calls, (_, tools, expected, is_bfcl) = self.state.calls, self.problem
        if calls is None:
            return 0.0
        attempted = len(calls) + self.state.malformed
        if expected is None:
            offered = {tool["function"]["name"] for tool in tools}
            return sum(call.name in offered for call in calls) / max(attempted, 1)
        if not expected:
            return float(attempted == 0 and not self.state.is_blank)
        return count_matches(calls, expected, tools, is_bfcl) / max(attempted, len(expected))
