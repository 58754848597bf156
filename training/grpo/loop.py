"""The GRPO loop: play groups of episodes, take a step on them, and hand the new weights to the engine.

A step depends on the config, its own number and the last checkpoint's contents alone, so a resumed run goes on exactly.
Under `max_staleness` it depends on timing too, and a resumed run neither repeats a task nor skips one.
Ctrl-C, SIGTERM, an outage and an engine with other weights all save the last complete step before they end the run.
"""

import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from rich.console import Console

from tokengym import sdk
from tokengym.errors import TokengymError, UsageError
from tokengym.sdk.engines.routers import run_router
from tokengym.sdk.templates.tokenizer.loading import load_tokenizer
from tokengym.training.grpo import health
from tokengym.training.grpo.config import Config
from tokengym.training.grpo.episode_files import EpisodeFiles
from tokengym.training.grpo.experience import Experience
from tokengym.training.grpo.games import Games, make_policy
from tokengym.training.grpo.learner import Learner, learning_rate_at
from tokengym.training.grpo.logprob_gap import GapLimit, engine_is_float32
from tokengym.training.grpo.models import save_merged, save_tokenizer
from tokengym.training.grpo.monitor import Monitor, pass_rates, summarize
from tokengym.training.grpo.processes import on_any_process, shard_count, start_accelerator, writing_on_main
from tokengym.training.grpo.publishing import LocalCopy, Publisher
from tokengym.training.grpo.run_folder import RunFolder
from tokengym.training.grpo.signals import Signals
from tokengym.training.grpo.start import prepare_start
from tokengym.training.grpo.steps import Steps, StreamedSteps
from tokengym.training.main_process import from_main

_SAMPLES = 16


def train(config: Config, out: Path, *, resume: bool = False) -> str | None:
    """Take all the run's steps and save its model. Return why that model is no good, or None if all went well."""
    games, folder, accelerator = Games(config), RunFolder(out), start_accelerator()
    shard_count(config)  # refuses what cannot be sharded, before anything is written
    if config.threads:
        torch.set_num_threads(config.threads)
    with ExitStack() as stack:
        monitor, url = Monitor(folder, Console(stderr=True)), config.url
        if accelerator.is_main_process:
            stack.enter_context(folder.claimed(config, resume))
            stack.enter_context(monitor.running(config))
            if config.router:
                url = stack.enter_context(run_router(config.router, api_key=config.policy.get("api_key")))
        source = prepare_start(config, games, folder, monitor, accelerator)
        if config.plays:
            _Run(config, source, games, folder, monitor, accelerator).run(url)
        else:
            from_main(accelerator, monitor.draw)
        where = f"The model is in {folder.model}, and the curve in {folder.curve}."
        from_main(accelerator, partial(monitor.say, where))
    accelerator.end_training()
    best = health.best_step(monitor.lines, folder.checkpoint_steps())
    return health.what_went_wrong(monitor.lines, folder.checkpoint(best) if best else None)


class _Run:
    def __init__(
        self, config: Config, source: str, games: Games, folder: RunFolder, monitor: Monitor, accelerator: Accelerator
    ) -> None:
        self.config, self.games, self.folder, self.monitor = config, games, folder, monitor
        self.accelerator, self.source = accelerator, source
        self.done = from_main(accelerator, lambda: max(folder.checkpoint_steps(), default=0))
        if self.done > config.steps:
            raise UsageError(f"{folder.path} is already at step {self.done}, past steps={config.steps}.")
        checkpoint = folder.checkpoint(self.done) if self.done else None
        self.tokenizer = load_tokenizer(config.tokenizer or source)
        self.learner = Learner.load(source, config, accelerator, checkpoint)
        self.signals = Signals()
        self.steps: Steps | None = None
        """Only the main process has this, and `files`."""
        if accelerator.is_main_process:
            self.files = EpisodeFiles(folder, config.episodes_gb, monitor.say)
        self.place: dict[str, Any] | None = None
        """The run's place among its tasks at the end of step `done`."""
        self.has_unsaved_step = False
        """Whether the weights are those of the end of step `done`, and no checkpoint holds them yet."""

    def run(self, url: str | None) -> None:
        config, is_main = self.config, self.accelerator.is_main_process
        with self.signals.deferred(), ExitStack() as stack:
            self.connect(from_main(self.accelerator, lambda: url))
            self.choose_gap_limit()
            stack.enter_context(self.saving_on_stop())
            if is_main:
                self.monitor.begin("GRPO", self.done, config.steps)
            # The run that saved this step may have stopped before its validation.
            self.validate_if_due()
            if is_main:
                self.steps = (StreamedSteps if config.max_staleness else Steps)(config, self.games, self.policy)
                self.steps.start(self.done, self.folder.checkpoint(self.done) if self.done else None)
                stack.enter_context(closing(self.steps))
            while self.done < config.steps:
                self.take_step(self.done + 1)

        with writing_on_main(self.accelerator, self.folder, self.folder.model) as draft:
            save_merged(self.learner.model, self.tokenizer, draft)

    @contextmanager
    def saving_on_stop(self) -> Iterator[None]:
        """Save the last complete step if the block raises KeyboardInterrupt or TokengymError, which all processes
        get."""
        try:
            try:
                yield
            except (KeyboardInterrupt, TokengymError) as error:
                if self.has_unsaved_step and not self.signals.forced:
                    if self.accelerator.is_main_process:
                        self.monitor.say(f"Saving step {self.done}. Ctrl-C leaves without it.")
                    # After an error the older checkpoints stay, since these weights may be its cause.
                    self.save_checkpoint(prune=isinstance(error, KeyboardInterrupt))
                raise
        except (TokengymError, OSError):
            if self.accelerator.is_main_process:
                self.monitor.say(self.folder.describe_progress())
            raise

    def connect(self, url: str | None) -> None:
        """Make the policy, and what sends it the weights.

        A local policy samples from the live model, or under `max_staleness` from a copy. Only the main process plays.
        """
        config, model = self.config, self.learner.model
        self.publisher: Publisher | LocalCopy | None = None
        if config.engine != "local":
            self.policy = make_policy(config, model, self.tokenizer, url)
            self.publisher = Publisher(self.learner, self.tokenizer, self.folder, self.policy, self.monitor.say)
            self.publisher.begin(self.done, base_is_new=self.source != config.model)
        elif config.max_staleness and self.accelerator.is_main_process:
            self.publisher = LocalCopy(model, lambda copy: make_policy(config, copy, self.tokenizer, None))
            self.policy = self.publisher.policy
        else:
            self.policy = make_policy(config, model, self.tokenizer, None)

    def choose_gap_limit(self) -> None:
        config, learner = self.config, self.learner
        is_float32 = learner.dtype == torch.float32 and from_main(self.accelerator, partial(engine_is_float32, config))
        has_experts = any(hasattr(module, "experts") for module in learner.model.modules())
        self.gap_limit = GapLimit(config, is_float32=is_float32, has_experts=has_experts, say=self.monitor.say)
        # A resumed run keeps its limit, or it would accept the very server that stopped it.
        for line in self.monitor.lines:
            if line.get("logprob_gap") is not None and not line.get("max_staleness"):
                self.gap_limit.settle(line["logprob_gap"])

    def take_step(self, step: int) -> None:
        config = self.config
        if on_any_process(self.signals.received):
            raise KeyboardInterrupt
        figures, experience = from_main(self.accelerator, partial(self.play, step))

        def before_update(gap: float) -> None:
            # Old tokens are further away because of the updates since. A gap that is not finite is a divergence.
            if not figures.get("max_staleness") and math.isfinite(gap):
                from_main(self.accelerator, partial(self.gap_limit.check, step, gap))
            # From here until the checks have passed, the weights are not to be saved or published.
            self.has_unsaved_step = False

        learning_rate = learning_rate_at(config, step, config.steps)
        figures |= self.learner.grpo_step(experience, learning_rate, before_update) | {"learning_rate": learning_rate}
        health.check_finite(step, figures)
        from_main(self.accelerator, partial(self.monitor.log, "train", step, figures))
        self.done, self.has_unsaved_step = step, True

        try:
            # A stream counts steps by updates, so it must hear of one that changed nothing too.
            if figures["trained_tokens"] or config.max_staleness:
                self.publish()
        finally:
            self.place = self.steps.state_dict() if self.steps else None
        self.validate_if_due()
        if step % config.checkpoint_every == 0 or step == config.steps or from_main(self.accelerator, self.is_best):
            self.save_checkpoint()

    def is_best(self) -> bool:
        """Tell whether step `done` has a better validation than the start and every checkpoint."""
        if not self.monitor.has_logged("validation", self.done):
            return False
        return self.done == health.best_step(self.monitor.lines, [*self.folder.checkpoint_steps(), self.done])

    def publish(self) -> None:
        if isinstance(publisher := self.publisher, Publisher):
            publisher.publish(self.done)
        else:
            from_main(self.accelerator, lambda: publisher.publish(self.done) if publisher else None)

    def play(self, step: int) -> tuple[dict[str, Any], Experience]:
        assert self.steps is not None
        with self.signals.interruptible():
            batch, about_tasks = self.steps.play()
        self.files.save_training(step, batch)  # before any check, since a step that stops the run is the one to read
        self.monitor.check_failures("train", step, batch)
        figures = summarize(batch, by_env=bool(self.config.mix)) | about_tasks
        experience = Experience.from_batch(batch, self.config)
        return figures | {"no_gradient_groups": experience.no_gradient_groups}, experience

    def validate_if_due(self) -> None:
        config = self.config
        if self.done % config.validation.every and self.done != config.steps:
            return
        samples = from_main(self.accelerator, self.validate)
        if config.max_staleness and self.has_unsaved_step:
            # A stream's tokens are seldom fresh, so only a validation's can show that the engine has other weights.
            self.has_unsaved_step = False
            gap = self.learner.logprob_gap(Experience.of_all_tokens(samples))
            from_main(self.accelerator, partial(self.gap_limit.check, self.done, gap))
            self.has_unsaved_step = True

    def validate(self) -> sdk.Batch:
        """Play and log the validation of step `done`, unless an earlier launch did. Return a few of its episodes."""
        if self.monitor.has_logged("validation", step := self.done):
            return sdk.Batch()
        with self.signals.interruptible():
            batch = self.games.validate(self.policy)
        self.monitor.check_failures("validation", step, batch)
        figures = summarize(batch, by_env=bool(self.config.mix))
        if (self.config.validation.group_size or 1) > 1:
            figures |= pass_rates(batch)
        self.files.save_validation(step, batch[:_SAMPLES])
        self.monitor.log("validation", step, figures)
        self.monitor.draw()
        if best := health.validation_before_collapse(self.monitor.lines):
            self.monitor.say(f"Validation has collapsed since step {best['step']}. Unless it recovers, the run fails.")
        return batch[:_SAMPLES]

    def save_checkpoint(self, prune: bool = True) -> None:
        with writing_on_main(self.accelerator, self.folder, self.folder.checkpoint(self.done)) as draft:
            self.learner.save(draft)
            if draft:
                save_tokenizer(self.tokenizer, self.learner.model, draft)
            if draft and self.steps:
                (draft / self.steps.file_name).write_text(json.dumps(self.place))
        self.has_unsaved_step = False
        # The others wait here, since a launcher ends all its processes soon after one of them has left.
        from_main(self.accelerator, lambda: self.remove_old_checkpoints() if prune else None)

    def remove_old_checkpoints(self) -> None:
        """Keep the newest ones, and the one with the best validation."""
        steps = self.folder.checkpoint_steps()
        for step in set(steps[: -self.config.keep_checkpoints]) - {health.best_step(self.monitor.lines, steps)}:
            self.folder.remove(self.folder.checkpoint(step))
