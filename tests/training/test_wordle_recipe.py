"""The recipe for the whole Wordle list keeps the held-out words out of its secrets, and is scored on ordinary games."""

import random

import msgspec

from tests.support.processes import ROOT
from tokengym import sdk
from tokengym.environments.core.importing import import_named
from tokengym.environments.wordle import Wordle
from tokengym.environments.wordle.settings import WordleOptions
from tokengym.training.grpo.config_file import load_config

CONFIG = load_config(ROOT / "examples" / "wordle_whole_list.yaml")


def test_every_allowed_guess_but_the_held_out_words_is_a_training_secret():
    env = import_named(CONFIG.env)
    options = WordleOptions()
    tasks = msgspec.to_builtins(env.tasks(options, "train", random.Random(0)))
    held_out = {task.custom_target for task in Wordle.tasks(options, "validation", random.Random(0))}
    assert sorted(task["custom_target"] for task in tasks) == sorted(options.lexicon(5).guesses - held_out)
    assert len(tasks) <= CONFIG.warm_start.episodes and len(held_out) == CONFIG.validation.tasks


def test_the_teacher_plays_alike_whichever_words_are_held_out_and_stops_once_no_target_fits():
    tasks = [{"custom_target": word} for word in ("howdy", "crane", "cakes")]

    def games(**options):
        batch = sdk.rollout(CONFIG.env, sdk.Policy.solver(), tasks, env_options=options)
        return [(episode.messages, episode.metrics["won"]) for episode in batch]

    usual = games()
    assert usual == games(validation_share=0.9)
    assert [won for _, won in usual] == [True, True, False]
    assert sum(message["role"] == "tool" for message in usual[2][0]) < 6
