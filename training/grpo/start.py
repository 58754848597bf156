"""The model that GRPO starts from: the user's own, or one that is made, warm-started or both, and kept in the run."""

import itertools
import math
import random
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from msgspec.structs import replace

from tokengym import sdk
from tokengym.errors import unknown_name
from tokengym.sdk.records.trajectory import Segment
from tokengym.sdk.templates.tokenizer.loading import load_tokenizer
from tokengym.training.grpo.config import Config, WarmStart
from tokengym.training.grpo.games import Games
from tokengym.training.grpo.learner import Learner
from tokengym.training.grpo.models import save_merged
from tokengym.training.grpo.monitor import Monitor, summarize
from tokengym.training.grpo.processes import writing_on_main
from tokengym.training.grpo.run_folder import RunFolder
from tokengym.training.grpo.untrained import make_model, make_tokenizer
from tokengym.training.main_process import from_main

_FORMAT_OPTIONS = ("chat_template", "tool_format", "thinking")
_GLANCE = 6


def prepare_start(config: Config, games: Games, folder: RunFolder, monitor: Monitor, accelerator: Accelerator) -> str:
    """The name or folder to load it from."""
    if config.model and not config.warm_start:
        return config.model
    if from_main(accelerator, folder.start.exists):
        return str(folder.start)

    if source := config.tokenizer or config.model:
        tokenizer = load_tokenizer(source)
    else:
        tokenizer = from_main(accelerator, partial(make_tokenizer, partial(games.play, purpose="tokenizer")))
    # Imitation has no KL term, and its checks play the live model, whichever engine GRPO will use.
    plain = replace(config, kl_coefficient=0.0)
    if config.model:
        learner = Learner.load(config.model, plain, accelerator)
    else:
        torch.manual_seed(config.seed)
        learner = Learner(make_model(config.untrained or {}, tokenizer), plain, accelerator)
    if config.warm_start:
        _warm_start(learner, tokenizer, config.warm_start, games, monitor)

    with writing_on_main(accelerator, folder, folder.start) as draft:
        save_merged(learner.model, tokenizer, draft)
    accelerator.wait_for_everyone()
    return str(folder.start)


def demonstrations(games: Games, settings: WarmStart, count: int) -> sdk.Batch:
    """The solver's episodes. Raises if all fail, or if they lack a metric that `until` waits for."""
    batch = games.play(sdk.Policy.solver(), "demonstrations", count)
    summarize(batch)
    known = {"reward"}.union(*(episode.metrics for episode in batch))
    for name in settings.until.keys() - known:
        raise unknown_name("metric in warm_start.until:", name, known)
    return batch


def _warm_start(learner: Learner, tokenizer: Any, settings: WarmStart, games: Games, monitor: Monitor) -> None:
    config, accelerator = learner.config, learner.accelerator
    options = {name: config.policy[name] for name in _FORMAT_OPTIONS if name in config.policy}
    policy = sdk.Policy.local(learner.model, tokenizer=tokenizer, **options)

    def demonstrate() -> list[Segment]:
        monitor.begin("Warm start", 0, settings.steps)
        batch = demonstrations(games, settings, settings.episodes)
        scored = sdk.flatten((episode for episode in batch if episode.reward is not None), tokenizer, **options)
        return [segment for episode in scored for segment in episode.segments]

    def check(step: int, losses: list[float]) -> bool:
        figures, reached = {}, False
        if settings.until:
            # Many small checks would stop on a lucky one, so a small one only decides whether to do a full one.
            batch = games.play(policy, f"glance {step}", max(settings.check_tasks // _GLANCE, 2))
            if _reaches(batch, settings.until, standard_errors=2):
                batch = games.play(policy, f"check {step}", settings.check_tasks)
                reached = _reaches(batch, settings.until)
            figures = summarize(batch)
        monitor.log("warm_start", step, figures | {"loss": statistics.fmean(losses)})
        return reached

    segments = _shuffled_passes(from_main(accelerator, demonstrate), random.Random(config.seed))
    losses = []
    for step in range(1, settings.steps + 1):
        batch = list(itertools.islice(segments, settings.batch_size))
        losses.append(learner.imitation_step(batch, settings.learning_rate))
        if step % settings.check_every == 0 or step == settings.steps:
            if from_main(accelerator, partial(check, step, losses)):
                return
            losses = []
    if settings.until and accelerator.is_main_process:
        monitor.say(f"warning: the warm start took all its {settings.steps} steps without reaching {settings.until}.")


def _reaches(batch: sdk.Batch, goals: dict[str, float], standard_errors: float = 0) -> bool:
    """Whether each goal is at most its mean plus so many standard errors."""
    scores = [episode.metrics | {"reward": episode.reward} for episode in batch if episode.reward is not None]
    for name, goal in goals.items():
        values = [score[name] for score in scores if name in score] or [-math.inf]
        spread = statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else 0
        if statistics.fmean(values) + standard_errors * spread < goal:
            return False
    return True


def _shuffled_passes(segments: list[Segment], rng: random.Random) -> Iterator[Segment]:
    while True:
        yield from rng.sample(segments, len(segments))
