"""What a run reports: `metrics.jsonl`, and the progress display, the charts and the curve that are drawn from it.

The lines hold no timings, so those of a resumed run equal those of an undisturbed one.
"""

import itertools
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from tokengym import sdk
from tokengym.errors import TokengymError
from tokengym.sdk.report.scores import Scores, pass_at_k
from tokengym.sdk.report.summary import WIN_METRICS
from tokengym.training.failures import FailureWatch, error_of
from tokengym.training.grpo.config import Config
from tokengym.training.grpo.curve import draw_curve
from tokengym.training.grpo.experience import teacher_error
from tokengym.training.grpo.run_folder import RunFolder
from tokengym.training.grpo.weights_and_biases import logging_to_wandb

Phase = Literal["warm_start", "train", "validation"]
_SHOWN = (
    *("reward", "own_reward", "won", "exact"),
    *("loss", "validation_loss", "teacher_kl", "entropy", "kl", "logprob_gap", "staleness", "no_gradient_groups"),
)
_SECONDS_BETWEEN_LINES = 10
_SHORT_RUN = 50
"""A run of at most this many steps prints every one."""
_MANY_CAPPED = 0.05


def summarize(batch: sdk.Batch, by_env: bool = False) -> dict[str, float]:
    """Return the mean metrics of the main seat's scored episodes. Raise if none has a reward."""
    batch = batch.seat(None)
    scored = [episode for episode in batch if episode.reward is not None]
    if not scored:
        raise TokengymError(f"All {len(batch)} episodes failed. The first: {batch[0].error}")
    segments = [segment for episode in scored for segment in episode.segments]
    sampled = sum(sum(segment.loss_mask) for segment in segments)
    figures = _scores(scored) | {
        "reward_std": statistics.pstdev(episode.reward or 0.0 for episode in scored),
        "errors": len(batch) - len(scored),
        "truncated": statistics.fmean(episode.stop_reason != "done" for episode in scored),
        "sampled_tokens": sampled / len(scored),
        "entropy": -sum(sum(segment.logprobs) for segment in segments) / max(sampled, 1),
    }
    if own_rewards := [episode.metrics["own_reward"] for episode in scored if "own_reward" in episode.metrics]:
        figures["own_reward_std"] = statistics.pstdev(own_rewards)
    if divergences := _teacher_divergences(scored):
        figures["teacher_kl"] = statistics.fmean(divergences)
    for env in sorted({episode.env for episode in scored}) if by_env else ():
        figures |= {f"{env}/{name}": mean for name, mean in _scores([e for e in scored if e.env == env]).items()}
    return figures


def pass_rates(batch: sdk.Batch) -> dict[str, float]:
    """Return pass@k. In an environment that has no win metric, a reward of 1 or more passes."""
    batch = batch.seat(None)
    known = {(episode.env, name) for episode in batch for name in episode.metrics}

    def passed(episode: sdk.Trajectory) -> float | None:
        if episode.reward is None:
            return None
        metric = next((name for name in WIN_METRICS if (episode.env, name) in known), None)
        return float((episode.metrics.get(metric, 0) if metric else episode.reward) >= 1)

    tasks: list[list[Scores]] = [[list(map(passed, group))] for group in batch.groups]
    return {f"pass@{k}": estimate.mean for k, estimate in pass_at_k(tasks).items()}


def staleness(batch: sdk.Batch, weight_step: int) -> dict[str, float]:
    """Return the mean and the largest number of updates since the batch's tokens were sampled."""
    spans = [span for episode in batch for turn in episode.turns for span in turn.spans]
    ages = [(weight_step - span.weight_step, span.end - span.start) for span in spans if span.weight_step is not None]
    return {
        "staleness": sum(age * count for age, count in ages) / max(sum(count for _, count in ages), 1),
        "max_staleness": max((age for age, _ in ages), default=0),
    }


def _teacher_divergences(episodes: list[sdk.Trajectory]) -> list[float]:
    """Return each sampled token's logprob less the teacher's. Their mean estimates KL(student, teacher)."""
    differences: list[float] = []
    for episode in episodes:
        for turn in episode.turns:
            if turn.teacher:
                own = (p for span in turn.spans for p in episode.segments[span.segment].logprobs[span.start : span.end])
                differences += (ours - theirs for ours, theirs in zip(own, turn.teacher.logprobs, strict=True))
    return differences


def _scores(scored: list[sdk.Trajectory]) -> dict[str, float]:
    names = sorted({name for episode in scored for name in episode.metrics})
    return {name: statistics.fmean(e.metrics[name] for e in scored if name in e.metrics) for name in names} | {
        "reward": statistics.fmean(episode.reward or 0.0 for episode in scored),
        "episodes": len(scored),
    }


class Monitor:
    def __init__(self, folder: RunFolder, console: Console) -> None:
        self._folder, self._console = folder, console
        self._progress = Progress(
            TextColumn("{task.description}"),
            BarColumn(20),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[figures]}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=2,
            disable=not console.is_terminal,
        )
        self._bar = self._progress.add_task("", figures="", visible=False)
        self._events = folder.tensorboard / f"events.out.tfevents.{time.time_ns()}"
        self._upload: Callable[[dict[str, Any]], None] | None = None
        self._last_printed, self._is_short = 0.0, False
        self._capped_limit = _MANY_CAPPED
        self._failures: defaultdict[Phase, FailureWatch] = defaultdict(FailureWatch)
        self.lines: list[dict[str, Any]] = []
        """The lines of `metrics.jsonl`. Only the main process has them."""

    @contextmanager
    def running(self, config: Config) -> Iterator[None]:
        """Report during the block. Lines from after the last checkpoint are dropped, since those steps run again."""
        with ExitStack() as stack:
            if self._folder.metrics.exists():
                self.lines = self._lines_that_stand(config)
                with self._folder.writing(self._folder.metrics) as file:
                    file.write_text("".join(json.dumps(line) + "\n" for line in self.lines))
            self._folder.remove(self._folder.tensorboard)
            if config.wandb:
                self._upload = stack.enter_context(logging_to_wandb(config.wandb, config, self._folder))
            for line in self.lines:
                self._chart(line)
            stack.enter_context(self._progress)
            yield

    def begin(self, description: str, done: int, total: int) -> None:
        self._progress.reset(self._bar, description=description, completed=done, total=total, visible=True, figures="")
        self._is_short = total - done <= _SHORT_RUN

    def log(self, phase: Phase, step: int, figures: dict[str, Any]) -> None:
        line: dict[str, Any] = {"phase": phase, "step": step}
        line |= {name: value for name, value in figures.items() if name not in line}
        self.lines.append(line)
        with self._folder.appending(self._folder.metrics) as file:
            file.write(json.dumps(line).encode() + b"\n")
        self._chart(line)
        shown = [*_SHOWN, *[name for name in line if name.startswith("pass@")][-1:]]
        text = "  ".join(f"{name} {line[name]:.3g}" for name in shown if line.get(name) is not None)
        if phase != "validation":
            self._progress.update(self._bar, completed=step, figures=text)
        line_is_due = not self._console.is_terminal and time.monotonic() > self._last_printed + _SECONDS_BETWEEN_LINES
        if phase == "validation" or self._is_short or line_is_due:
            self.say(f"{phase:<10} step {step:<5} {text}")
            self._last_printed = time.monotonic()
        if (capped := line.get("capped_tokens") or 0) > self._capped_limit:
            self.say(
                f"warning: at step {step}, {capped:.0%} of the tokens had an importance weight above the cap. Lower "
                "max_staleness or learning_rate, and check that the engine gets the trainer's weights."
            )
            self._capped_limit = 2 * capped

    def check_failures(self, phase: Phase, step: int, batch: sdk.Batch) -> None:
        """Say how many of a batch's episodes failed, and raise if failures have become a large share."""
        outcomes = [error_of(episode) or teacher_error(episode) for episode in batch.seat(None)]
        self._failures[phase].check(outcomes)
        if errors := [error for error in outcomes if error is not None]:
            self.say(
                f"warning: at step {step}, {len(errors)} episodes failed and were left out, such as: {errors[0]!r}"
            )

    def has_logged(self, phase: Phase, step: int) -> bool:
        return any((line["phase"], line["step"]) == (phase, step) for line in self.lines)

    def draw(self) -> None:
        with self._folder.writing(self._folder.curve) as file:
            draw_curve(self.lines, file)

    def say(self, text: str) -> None:
        self._console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def _chart(self, line: dict[str, Any]) -> None:
        """Write the line for TensorBoard, without its own writer, whose thread prints a traceback on a full disk."""
        event = Event(wall_time=time.time(), step=line["step"])
        for name, value in line.items():
            if name not in ("phase", "step") and value is not None:
                event.summary.value.add(tag=f"{line['phase']}/{name}", simple_value=value)
        with self._folder.appending(self._events) as file:
            records = RecordWriter(file)
            if not file.tell():
                records.write(Event(wall_time=event.wall_time, file_version="brain.Event:2").SerializeToString())
            records.write(event.SerializeToString())
        if self._upload:
            self._upload(line)

    def _lines_that_stand(self, config: Config) -> list[dict[str, Any]]:
        *whole, _torn = self._folder.metrics.read_text().split("\n")
        last_step = max(self._folder.checkpoint_steps(), default=-1)
        is_started = (self._folder.start if config.plays else self._folder.model).exists()
        last_warm_step = max(self._folder.warm_start_steps(), default=0)

        def stands(line: dict[str, Any]) -> bool:
            if line["phase"] == "warm_start":
                return is_started or bool(line["step"] <= last_warm_step)
            return bool(line["step"] <= last_step)

        return list(itertools.takewhile(stands, map(json.loads, filter(str.strip, whole))))
