"""An environment in which even a random model's rewards differ, and a run on it that takes a moment."""

import json
from pathlib import Path

from tokengym.environments import Environment, Opening, Reply, Step
from tokengym.training.config import load_config

CONFIG = Path(__file__).with_name("toy.yaml")


class Letters(Environment):
    """Two turns, each paid for the share of its characters that are letters."""

    blocking = False

    @classmethod
    def tasks(cls, options, split, rng):
        yield {"topic": rng.choice(["cats", "dogs", "rain", "snow"])}

    def start(self):
        self.turns = 0
        return Opening([{"role": "user", "content": f"Write about {self.task['topic']}."}])

    def step(self, reply):
        self.turns += 1
        share = sum(map(str.isalpha, reply.content)) / max(len(reply.content), 1)
        return Step([{"role": "user", "content": "Go on."}], share, self.turns == 2)

    def solve(self, rng):
        return Reply(content=rng.choice(["ab", "cd"]))


class Unsolved(Letters):
    solve = Environment.solve


def toy_config(*overrides):
    return load_config(CONFIG, overrides)


def metrics(out, phase=None):
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if phase in (None, line["phase"])]


def weights(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


def largest_difference(first, second):
    assert first.keys() == second.keys()
    return max((first[name] - second[name]).abs().max().item() for name in first)
