"""Name the color of a square in a picture. Every task has the same words, so only the picture can give the answer."""

import random
from dataclasses import dataclass

import numpy as np
import PIL.Image

from tokengym.environments import Environment, Opening, Reply, Step

COLORS = {"red": (220, 40, 40), "green": (40, 180, 60), "blue": (50, 70, 220), "yellow": (230, 210, 40)}
SIZE = 32
PICTURES = {"validation": range(1_000), "train": range(1_000, 1_000_000)}


@dataclass(frozen=True)
class Picture:
    number: int


def draw(number):
    """Return a picture's color and the picture: a square of any size, place and shade, on a noisy background."""
    rng = np.random.default_rng(number)
    color, side = list(COLORS)[rng.integers(len(COLORS))], rng.integers(10, 21)
    top, left = rng.integers(SIZE - side + 1, size=2)
    pixels = rng.normal(128, 30, (SIZE, SIZE, 3))
    pixels[top : top + side, left : left + side] = rng.normal(COLORS[color], 20)
    return color, PIL.Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


class Colors(Environment):
    @dataclass
    class Options:
        shuffled: bool = False
        """Show each task another task's picture, as a control. Nothing can then be learned."""

    task: Picture
    options: Options
    blocking = False
    solver_can_lose = True

    @classmethod
    def tasks(cls, options, split, rng):
        return map(Picture, rng.sample(PICTURES[split], 1_000))

    def start(self):
        shown = self.task.number
        if self.options.shuffled:
            shown = random.Random(shown).choice(next(each for each in PICTURES.values() if shown in each))
        content = [{"type": "image", "image": draw(shown)[1]}, {"type": "text", "text": "What color is the square?"}]
        return Opening([{"role": "user", "content": content}])

    def step(self, reply):
        return Step([], float(reply.content.strip() == draw(self.task.number)[0]), done=True)

    def solve(self, rng):
        """A careless teacher: half of the time it guesses, so it is right in five tasks of eight."""
        return Reply(content=draw(self.task.number)[0] if rng.random() < 0.5 else rng.choice(list(COLORS)))
