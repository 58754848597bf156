"""The model that GRPO starts from: the user's own, or one that is made, warm-started or both, and kept in the run.

If the run plays no episodes, the warm start is its whole job, and this model is its result.
"""

import itertools
import math
import random
import statistics
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from msgspec.structs import replace

from tokengym import sdk
from tokengym.sdk.templates.tokenizer.loading import load_tokenizer
from tokengym.training.grpo.config import Config, WarmStart
from tokengym.training.grpo.games import Games
from tokengym.training.grpo.learner import Learner, learning_rate_at
from tokengym.training.grpo.models import save_merged, save_tokenizer
from tokengym.training.grpo.monitor import Monitor, summarize
from tokengym.training.grpo.processes import writing_on_main
from tokengym.training.grpo.run_folder import RunFolder
from tokengym.training.grpo.supervised_data import Example, check_goals, demonstrations, flattened, read_examples
from tokengym.training.grpo.untrained import make_model, make_tokenizer
from tokengym.training.main_process import from_main

_FORMAT_OPTIONS = ("chat_template", "tool_format", "thinking", "processor_options")
_GLANCE = 6


def prepare_start(config: Config, games: Games, folder: RunFolder, monitor: Monitor, accelerator: Accelerator) -> str:
    """Make or warm-start the starting model if the config asks for that, and return its name or folder."""
    if config.model and not config.warm_start:
        return config.model
    target = folder.start if config.plays else folder.model
    if from_main(accelerator, target.exists):
        return str(target)

    done = from_main(accelerator, lambda: max(folder.warm_start_steps(), default=0))
    checkpoint = folder.warm_start_checkpoint(done) if done else None
    if source := config.tokenizer_source:
        tokenizer = load_tokenizer(source)
    else:
        tokenizer = from_main(accelerator, partial(make_tokenizer, partial(games.play, purpose="tokenizer")))
    from_main(accelerator, partial(games.check_teacher, tokenizer))  # now, and not after hours of imitation
    # Imitation has no KL term, and its checks play the live model, whichever engine GRPO will use.
    plain = replace(config, kl_coefficient=0.0, lora=config.lora if config.model else None)
    if config.model or checkpoint:
        learner = Learner.load(config.model or str(checkpoint), plain, accelerator, checkpoint)
    else:
        torch.manual_seed(config.seed)
        learner = Learner(make_model(config.untrained or {}, tokenizer), plain, accelerator)
    if config.warm_start:
        _WarmStart(learner, tokenizer, config.warm_start, games, folder, monitor).run(done)

    with writing_on_main(accelerator, folder, target) as draft:
        save_merged(learner.model, tokenizer, draft)
    for step in folder.warm_start_steps() if config.plays and accelerator.is_main_process else ():
        folder.remove(folder.warm_start_checkpoint(step))
    accelerator.wait_for_everyone()
    return str(target)


def examples_of(settings: WarmStart, games: Games) -> Iterator[Example]:
    """Yield what the warm start imitates."""
    return read_examples(settings.data, settings.min_reward) if settings.data else demonstrations(games, settings)


def flatten_for(model: Any, tokenizer: Any, config: Config, examples: Iterable[Example]) -> list[sdk.Trajectory]:
    """Return the tokens of some examples, in the chat format that the run plays in."""
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return flattened(examples, lambda chunk: sdk.flatten(chunk, tokenizer, **_format_options(config)), longest)


class _WarmStart:
    def __init__(
        self, learner: Learner, tokenizer: Any, settings: WarmStart, games: Games, folder: RunFolder, monitor: Monitor
    ) -> None:
        self.learner, self.tokenizer, self.settings = learner, tokenizer, settings
        self.games, self.folder, self.monitor = games, folder, monitor
        self.on_main = partial(from_main, learner.accelerator)
        flatten = partial(flatten_for, learner.model, tokenizer, learner.config)
        self.held_out: list[sdk.Trajectory] = []
        if source := settings.validation_data:
            self.held_out = self.on_main(
                lambda: flatten(read_examples(source, settings.min_reward if settings.data else None))
            )
        self.examples: list[sdk.Trajectory] = self.on_main(lambda: flatten(examples_of(settings, games)))
        self.policy = sdk.Policy.local(learner.model, tokenizer=tokenizer, **_format_options(learner.config))

    def run(self, done: int) -> None:
        """Take the steps after `done`, or as many as `until` needs."""
        settings, config, size = self.settings, self.learner.config, self.settings.batch_size
        steps = math.ceil(settings.epochs * len(self.examples) / size) if settings.epochs else settings.steps
        examples = itertools.islice(_shuffled_passes(self.examples, random.Random(config.seed)), done * size, None)
        self.on_main(partial(self.monitor.begin, "Warm start", done, steps))
        losses = []
        for step in range(done + 1, steps + 1):
            batch = list(itertools.islice(examples, size))
            losses.append(self.learner.imitation_step(batch, learning_rate_at(settings, step, steps)))
            if step % settings.check_every and step != steps:
                continue
            figures = {"loss": statistics.fmean(losses)}
            if self.held_out:
                figures["validation_loss"] = self.learner.cross_entropy(self.held_out)
            if self.on_main(partial(self.check, step, figures)):
                return
            # Saving only at a check lets a resumed run log the same mean losses. Where imitation is the whole job, the
            # last step is saved too, since only a checkpoint holds an adapter on its own.
            if (not config.plays) if step == steps else step - done >= config.checkpoint_every:
                self.save(done := step)
            losses = []
        if settings.until:
            warning = f"warning: the warm start took all its {steps} steps without reaching {settings.until}."
            self.on_main(partial(self.monitor.say, warning))

    def check(self, step: int, losses: dict[str, float]) -> bool:
        """Log a step, and tell whether the model has reached `until`."""
        settings, figures, reached = self.settings, {}, False
        if settings.until:
            # Many small checks would stop on a lucky one, so a small one only decides whether to do a full one.
            batch = self.games.play(self.policy, f"glance {step}", max(settings.check_tasks // _GLANCE, 2))
            if _reaches(batch, settings.until, standard_errors=2):
                batch = self.games.play(self.policy, f"check {step}", settings.check_tasks)
                reached = _reaches(batch, settings.until)
            figures = summarize(batch)
            if settings.data:  # no solver's episodes have shown which metrics there are
                check_goals(batch, settings)
        self.monitor.log("warm_start", step, figures | losses)
        return reached

    def save(self, step: int) -> None:
        """Save a checkpoint in place of the last."""
        folder = self.folder
        with writing_on_main(self.learner.accelerator, folder, folder.warm_start_checkpoint(step)) as draft:
            self.learner.save(draft)
            if draft:
                save_tokenizer(self.tokenizer, self.learner.model, draft)
        for older in folder.warm_start_steps()[:-1] if self.learner.accelerator.is_main_process else ():
            folder.remove(folder.warm_start_checkpoint(older))


def _format_options(config: Config) -> dict[str, Any]:
    return {name: config.policy[name] for name in _FORMAT_OPTIONS if name in config.policy}


def _reaches(batch: sdk.Batch, goals: dict[str, float], standard_errors: float = 0) -> bool:
    """Tell whether each metric's mean, plus that many standard errors, reaches its goal."""
    scores = [episode.metrics | {"reward": episode.reward} for episode in batch if episode.reward is not None]
    for name, goal in goals.items():
        values = [score[name] for score in scores if name in score] or [-math.inf]
        spread = statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else 0
        if statistics.fmean(values) + standard_errors * spread < goal:
            return False
    return True


def _shuffled_passes(examples: list[sdk.Trajectory], rng: random.Random) -> Iterator[sdk.Trajectory]:
    while True:
        yield from rng.sample(examples, len(examples))
