"""An environment that lasts several turns whatever the model says, so that a random model can play it."""

from dataclasses import dataclass

from tokengym.environments.core.tools import ToolEnvironment


@dataclass
class Topic:
    number: int
    turns: int = 3


class Chat(ToolEnvironment):
    task: Topic
    blocking = False

    def __init__(self):
        self.said = []

    @classmethod
    def tasks(cls, options, split, rng):
        yield Topic(rng.randrange(10**6))

    def prompt(self):
        return f"Name one thing that costs about {self.task.number} dollars."

    def on_text(self, text):
        self.said.append(text)
        return f"That was answer {len(self.said)}. Name another." if len(self.said) < self.task.turns else None

    def reward(self, transcript):
        return len("".join(self.said)) / 10

    def metrics(self):
        return {"answers": len(self.said)}
