"""Mathematics as an environment: one reply, whose final answer is right or wrong however it is written."""

import contextlib
import random
import zlib
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

from msgspec import Struct

from tokengym.environments.core.messages import Ending, Message, Reply, Task, text_of
from tokengym.environments.core.task_images import with_task_images
from tokengym.environments.integrations.functions import NoState
from tokengym.environments.integrations.prompted import PromptedEnvironment
from tokengym.environments.math.checking import TooHard
from tokengym.environments.math.choices import letters_in, split_label
from tokengym.environments.math.comparing import count_parts, is_equal
from tokengym.environments.math.final_answer import answer_of_reply
from tokengym.environments.math.notation import spelling, tidy
from tokengym.environments.math.problem import Reference, problem_in, reference_in
from tokengym.environments.rewards.rubric import Rubric
from tokengym.environments.tasks.layouts import answer_in
from tokengym.errors import EnvError, require_extra


def correct(
    completion: str, answer: Any, ending: Ending, task: Any = None, transcript: Sequence[Message] = ()
) -> dict[str, Any]:
    """A reward function: 1 for a whole reply whose final answer equals the task's, and else 0."""
    has_row = isinstance(task, dict) and answer_in(task) is not None
    reference = reference_in(task if has_row else {"answer": answer})
    if ending.stop_reason != "done":  # or a box in the middle of the working could pass for the answer
        return {"score": 0}
    asked = [text_of(message.get("content")) for message in transcript if message.get("role") in ("system", "user")]
    for text in asked:
        if len(text.split()) > 1:  # a reply that repeats the prompt has not given the example answer in it
            completion = completion.replace(text.strip(), "")
    given = answer_of_reply(completion, "\n".join(asked), count_parts(reference.answer))
    try:
        return {"score": given is not None and _is_right(reference, given)}
    except TooHard:
        return {"score": 0, "reasons": "The answer could not be worked out within the limits on time and memory."}


def _is_right(reference: Reference, given: str) -> bool:
    if reference.choices:
        return _picked(reference, given) == reference.answer
    right_letter, right_value = split_label(reference.answer)
    letter, value = split_label(given)
    if right_letter and (letter := letter or letters_in(given, {})):
        return letter == right_letter
    # One of the two may be written as "(C) 12", and the other as "12".
    return is_equal(right_value or reference.answer, value or given, reference.margin)


def _picked(reference: Reference, given: str) -> str | None:
    """Return the letters that an answer picks. It may give a letter, a choice's value, or both if they agree."""
    letters, (_, value) = letters_in(given, reference.choices), split_label(given)
    written = spelling(tidy(value)).casefold()
    alike = [letter for letter, text in reference.choices.items() if spelling(tidy(text)).casefold() == written]
    if letters:
        is_contradicted = value != given and written and alike and letters not in alike
        return None if is_contradicted else letters
    if alike:
        return reference.answer if reference.answer in alike else None
    right = reference.choices.get(reference.answer)
    if right is None or not is_equal(right, given):
        return None
    # The choices 10% and 10, or 5 feet and 5 inches, both equal 10 or 5, which then picks neither.
    others = (text for letter, text in reference.choices.items() if letter != reference.answer)
    return None if any(is_equal(text, given) for text in others) else reference.answer


class MathOptions(Struct):
    """The `env_options` of `math`."""

    instruction: str = "Put your final answer in \\boxed{}."
    """The text that is added after a problem. It is not added to a row that has its own messages."""

    def __post_init__(self) -> None:
        require_extra("math", "math_verify")


class Math(PromptedEnvironment):
    """Solve a problem, and give the final answer."""

    options: MathOptions
    state: NoState
    deterministic = True
    reward = Rubric(correct)

    @classmethod
    def tasks(cls, options: MathOptions, split: str, rng: random.Random) -> Iterator[Task]:
        """Yield school exercises, for trying things out. A problem's text decides its split."""
        while True:
            problem, answer = _exercise(rng)
            if (zlib.crc32(problem.encode()) % 8 == 0) == (split == "validation"):
                yield {"problem": problem, "answer": str(answer)}

    @classmethod
    def check_task(cls, task: Task, options: Any) -> None:
        super().check_task(task, options)
        with contextlib.suppress(EnvError):  # a solution with no final answer fails only its own episodes
            reference_in(task)

    def prompt(self) -> list[Message]:
        if isinstance(problem := problem_in(self.task), str):
            problem = [{"role": "user", "content": "\n\n".join(filter(None, (problem, self.options.instruction)))}]
        return with_task_images(problem, self.task)

    def solve(self, rng: random.Random) -> Reply:
        """Return the row's own answer, in a box."""
        return Reply(f"\\boxed{{{reference_in(self.task).answer}}}")

    @classmethod
    def _prompt_of(cls, task: Task) -> str | list[Message]:
        return problem_in(task)


def _exercise(rng: random.Random) -> tuple[str, Fraction]:
    a, b, c, d = (rng.randint(2, 30) for _ in range(4))
    return rng.choice(
        [
            (f"What is {a} * {b} + {c}?", Fraction(a * b + c)),
            (f"What is {a}/{b} + {c}/{d}, as a fraction?", Fraction(a, b) + Fraction(c, d)),
            (f"Solve {a}x + {b} = {c} for x.", Fraction(c - b, a)),
        ]
    )
