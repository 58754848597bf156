"""Two controls for the tiny recipes. From the repository's root, with `safe` or `wordle`:

python -m tests.training.controls shuffled-rewards safe runs/shuffled [KEY=VALUE...]   # trains, and must not learn
python -m tests.training.controls other-feedback safe runs/safe/model                  # plays, and must lose
"""

import json
import random
import sys
from pathlib import Path
from unittest import mock

from tokengym import sdk
from tokengym.environments.core.importing import import_named
from tokengym.environments.wordle import Wordle
from tokengym.environments.wordle.rules import feedback
from tokengym.training.grpo.config_file import load_config
from tokengym.training.grpo.experience import Experience
from tokengym.training.grpo.loop import train
from tokengym.training.grpo.monitor import summarize

EXAMPLES = Path(__file__).parents[2] / "examples"
Safe, hints = (import_named(f"{EXAMPLES / 'safe.py'}:{name}") for name in ("Safe", "hints"))


class OtherCodesHints(Safe):
    """The secret still wins, but the hints lead to a code drawn at random."""

    async def step(self, reply):
        step = await super().step(reply)
        decoy = f"{random.Random(self.task.code).randrange(10_000):04}"
        for call, message in zip(reply.calls, step.messages, strict=False):
            if "hints" in (result := json.loads(message["content"])):
                message["content"] = call.result(result | {"hints": hints(call.arguments["code"], decoy)})["content"]
        return step


class OtherWordsFeedback(Wordle):
    """The secret still wins, but other guesses are marked against the word before it in the list."""

    async def step(self, reply):
        step = await super().step(reply)
        words = self.lexicon.targets
        decoy = words[words.index(self.task.custom_target) - 1]
        for call, message in zip(reply.calls, step.messages, strict=False):
            result = json.loads(message["content"])
            if result.get("feedback") and not result["won"]:
                marks = feedback(call.arguments["guess"].lower().strip(), decoy)
                message["content"] = call.result(result | {"feedback": marks})["content"]
        return step


def shuffle_within_groups(batch, rng):
    for group in batch.groups:
        rewards = rng.sample([episode.reward for episode in group], len(group))
        for episode, reward in zip(group, rewards, strict=True):
            episode.reward = reward
    return batch


def shuffled_rewards(recipe, out, *overrides):
    config = load_config(EXAMPLES / f"{recipe}_tiny.yaml", overrides)
    rng, honest = random.Random(config.seed), Experience.from_batch
    with mock.patch.object(
        Experience, "from_batch", lambda batch, _: honest(shuffle_within_groups(batch, rng), config)
    ):
        train(config, Path(out))


def other_feedback(recipe, model, *overrides):
    config, policy = load_config(EXAMPLES / f"{recipe}_tiny.yaml", overrides), sdk.Policy.local(model)
    limits = {name: getattr(config, name) for name in ("env_options", "max_steps", "max_tokens", "max_context")}
    for env in {"safe": (Safe, OtherCodesHints), "wordle": (Wordle, OtherWordsFeedback)}[recipe]:
        batch = sdk.rollout(env, policy, config.validation.tasks, split="validation", seed=config.seed, **limits)
        figures = summarize(batch)
        print(f"{env.__name__}: won {figures['won']:.1%} of {figures['episodes']} games")


if __name__ == "__main__":
    {"shuffled-rewards": shuffled_rewards, "other-feedback": other_feedback}[sys.argv[1]](*sys.argv[2:])
