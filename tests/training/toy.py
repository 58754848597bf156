"""An environment in which even a random model's rewards differ, and a run on it that takes a moment."""

import json
from dataclasses import dataclass
from pathlib import Path

from tokengym.environments import Environment, Opening, Reply, Step
from tokengym.training.grpo.config_file import load_config

CONFIG = Path(__file__).with_name("toy.yaml")
TOKENIZER = f"tokenizer={CONFIG.parents[1] / 'fixtures' / 'training_run_format_1' / 'start'}"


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


class Shouted(Letters):
    @dataclass
    class Options:
        bonus: float = 0.0
        judge: str = ""
        judge_api_key: str = ""

    options: Options

    def reward(self, transcript):
        return self.options.bonus


class Uneven(Letters):
    """Only the tasks whose number divides by four are paid, so the other groups are flat."""

    @classmethod
    def tasks(cls, options, split, rng):
        return rng.sample([{"topic": number} for number in range(8)], 8)

    def step(self, reply):
        step = super().step(reply)
        step.reward *= self.task["topic"] % 4 == 0
        return step


async def duel(episode):
    """Two seats write, and the one with more letters wins. It needs no environment."""
    seats, ask = [episode, episode.seat("rival")], [{"role": "user", "content": episode.task.get("prompt", "Write.")}]
    mine, theirs = [sum(map(str.isalpha, (await seat.sample(seat.open(ask))).reply.content)) for seat in seats]
    seats[0].score(10 + (mine > theirs), metrics={"letters": mine})
    seats[1].score(-10 + (theirs > mine))


async def varied(episode):
    """Samples one turn in a way of its own, and the next under a schema."""
    turn = await episode.sample(episode.open((await episode.env.start()).messages), temperature=0.5, top_k=9)
    context = turn.then(*(await episode.env.step(turn.reply)).messages)
    turn = await episode.sample(context, schema={"enum": ["a", "b", "1"]})
    await episode.env.step(turn.reply)


async def idle(episode):
    await episode.env.start()


def toy_config(*overrides):
    return load_config(CONFIG, overrides)


def run(out, *overrides, resume=False):
    from tokengym.training.grpo.loop import train

    train(toy_config(*overrides), out, resume=resume)
    return out


def metrics(out, phase=None):
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if phase in (None, line["phase"])]


def weights(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


def largest_difference(first, second):
    assert first.keys() == second.keys()
    return max((first[name] - second[name]).abs().max().item() for name in first)
