"""A whole environment. Try it: tokengym rollout examples/guess_number.py:GuessNumber --url http://127.0.0.1:8000"""

from dataclasses import dataclass

from tokengym.environments import ToolEnvironment, tool


@dataclass
class Secret:
    number: int


class GuessNumber(ToolEnvironment):
    task: Secret

    @classmethod
    def tasks(cls, options, split, rng):
        yield Secret(rng.choice([n for n in range(1, 101) if (n % 10 == 3) == (split == "validation")]))

    def prompt(self):
        return "I am thinking of a number from 1 to 100. Find it in as few guesses as you can."

    @tool
    def guess(self, number: int) -> str:
        """Guess the number, and learn whether it is higher or lower."""
        if number == self.task.number:
            self.end_episode()
        self.add_reward(1.0 if number == self.task.number else -0.02)
        return "correct" if number == self.task.number else "higher" if number < self.task.number else "lower"
