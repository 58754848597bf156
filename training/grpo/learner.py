"""A model with its optimizer, and the two updates that it takes: a policy gradient and imitation.

A loss is a weighted sum over trained tokens, with weights that are worked out for the whole batch. So the gradient does
not depend on how the batch is cut into micro-batches or processes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator

from tokengym import sdk
from tokengym.errors import TokengymError, UsageError
from tokengym.sdk.engines.local.model import load
from tokengym.sdk.records.attention import can_share_prefixes
from tokengym.sdk.records.forward import predict
from tokengym.sdk.records.layouts import plan, tensors
from tokengym.sdk.records.rows import Rows
from tokengym.training.grpo.config import Config, WarmStart
from tokengym.training.grpo.experience import Experience
from tokengym.training.grpo.models import add_lora, check_servable, choose_dtype, recompute_activations, save_trained
from tokengym.training.grpo.objectives import TrainedTokens, find_objective, k3_divergence
from tokengym.training.grpo.processes import shard_count
from tokengym.training.grpo.sharding import is_sharded, layers_of, shard, sharded_like, whole


class _MicroBatch:
    """Some rows as tensors. Indexing it by name gives one value for each trained token, on the model's device."""

    def __init__(self, data: dict[str, torch.Tensor], device: torch.device) -> None:
        self.data, self._device = data, device
        self._trained = data["loss_mask"].bool().to(device)

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.trained(self.data[name])

    def trained(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self._device)[self._trained]

    def rows(self) -> torch.Tensor:
        return self["seq_idx"].long() if "seq_idx" in self.data else self._trained.nonzero()[:, 0]


class _Anchor(NamedTuple):
    """What all the updates of a step hold fixed for one micro-batch."""

    logprobs: torch.Tensor
    advantages: torch.Tensor
    importance: torch.Tensor
    """The importance weights, before they are truncated. They are all 1 if the run uses none."""
    gaps: torch.Tensor
    """How far the engine's logprobs are from the trainer's of the same kind."""


class Learner:
    def __init__(self, model: Any, config: Config, accelerator: Accelerator, reference: Any = None) -> None:
        """`reference` is the model for the KL term. With LoRA, it is `model` itself with the adapter switched off."""
        self.config, self.accelerator = config, accelerator
        self._is_sharded = is_sharded(next(model.parameters()))
        for each in filter(None, (model, reference)):
            each.eval()  # dropout would make our logprobs differ from the engine's
            if not self._is_sharded:
                each.to(accelerator.device)
        self.model, self.reference = model, reference
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizers = _make_optimizers(model, config)
        self.dtype = choose_dtype(config.precision, accelerator.device)
        self._layout: Any = "shared" if can_share_prefixes(model) else "padded"
        self._loss = find_objective(config.objective)[0]
        if config.gradient_checkpointing:
            recompute_activations(model)

    @classmethod
    def load(cls, source: str, config: Config, accelerator: Accelerator, checkpoint: Path | None = None) -> "Learner":
        """Load a model to train. Trained weights stay in float32, where a small step is not rounded away."""
        frozen, sharded = choose_dtype(config.precision, accelerator.device), shard_count(config) > 1

        def read(place: str | Path, dtype: torch.dtype) -> Any:
            return load(place, "cpu", "auto") if sharded else load(place, accelerator.device, dtype)

        torch.manual_seed(config.seed)
        if config.lora:
            model, reference = add_lora(read(source, frozen), config.lora, checkpoint), None
            check_servable(model, config.engine)
        else:
            reference = read(source, frozen).requires_grad_(False) if config.kl_coefficient else None
            model = read(checkpoint or source, torch.float32)
        for each in filter(None, (model, reference)) if sharded else ():
            shard(each, frozen, accelerator)
        learner = cls(model, config, accelerator, reference)
        if checkpoint:
            for file, optimizer in learner.optimizers.items():
                saved = torch.load(checkpoint / file, "cpu", weights_only=True, mmap=True)
                parameters = optimizer.param_groups[0]["params"]
                for index, state in saved["state"].items():
                    state.update({name: sharded_like(parameters[index], value) for name, value in state.items()})
                optimizer.load_state_dict(saved)
        return learner

    def save(self, checkpoint: Path | None) -> None:
        """Save the model, or its LoRA adapter, and the optimizer's state. Only the main process gives a folder."""
        save_trained(self.model, checkpoint)
        for file, optimizer in self.optimizers.items():
            saved = optimizer.state_dict()
            for index, state in saved["state"].items():
                gathered = {name: whole(value) for name, value in state.items()}
                saved["state"][index] = checkpoint and {name: value.cpu() for name, value in gathered.items()}
            if checkpoint:
                torch.save(saved, checkpoint / file)

    def grpo_step(
        self, experience: Experience, learning_rate: float, before_update: Callable[[float], None] = lambda gap: None
    ) -> dict[str, float | None]:
        """Take `updates_per_step` updates, and return the metrics of the first.

        `before_update` gets the mean logprob gap. If it raises, the weights and the optimizer's state are unchanged.
        """
        config, device, rows = self.config, self.accelerator.device, experience.rows
        if not (tokens := _trained_tokens(rows)):
            return {"loss": 0.0, "kl": None, "logprob_gap": None, "max_logprob_gap": None, "trained_tokens": 0}
        share, cap = self._own_share(rows), config.weight_cap or 1.0
        references = list(map(self._reference_logprobs, self._batches(rows, share))) if config.kl_coefficient else []
        anchors: list[_Anchor] = []
        sums, worst_gap, norms = torch.zeros(4, device=device), torch.zeros(1, device=device), []
        for update in range(config.updates_per_step):
            for index, batch in enumerate(self._batches(rows, share)):
                logprobs, like_recorded = self._logprobs(self.model, batch, experience.has_raw_logprobs and not update)
                if update == 0:
                    anchors.append(self._anchor(batch, logprobs.detach(), like_recorded.detach()))
                if not len(logprobs):  # a filler
                    self._backward(logprobs.sum())
                    continue
                anchor = anchors[index]
                kl = k3_divergence(logprobs, references[index]) if references else torch.zeros_like(logprobs)
                losses = anchor.importance.clamp(max=cap) * self._token_losses(batch, logprobs, anchor)
                loss = (batch["loss_weight"] * (losses + config.kl_coefficient * kl)).sum()
                self._backward(loss)
                if update == 0:
                    capped = (anchor.importance > cap).sum()
                    sums += torch.stack([loss * tokens, kl.sum(), anchor.gaps.sum(), capped]).detach()
                    worst_gap = torch.maximum(worst_gap, anchor.gaps.max())
            if update == 0:
                mean_loss, mean_kl, mean_gap, capped_share = (self.accelerator.reduce(sums, "sum") / tokens).tolist()
                before_update(mean_gap)
            norms.append(self._update(learning_rate))
        return {
            "loss": mean_loss,
            "kl": mean_kl if config.kl_coefficient else None,
            "logprob_gap": mean_gap,
            "max_logprob_gap": self.accelerator.gather(worst_gap).max().item(),
            "trained_tokens": tokens,
            "grad_norm": norms[0],
        } | ({"capped_tokens": capped_share} if config.weight_cap else {})

    def imitation_step(self, episodes: Sequence[sdk.Trajectory], learning_rate: float) -> float:
        """Take one update towards the trained tokens of flattened episodes, and return their mean cross-entropy."""
        loss = self.cross_entropy(episodes, learns=True)
        self._update(learning_rate)
        return loss

    def cross_entropy(self, episodes: Sequence[sdk.Trajectory], learns: bool = False) -> float:
        """Return the mean over the trained tokens of flattened episodes. With `learns`, add up its gradient too."""
        rows = Rows(episodes, off_policy=True, advantages=[0.0] * len(episodes))
        tokens, total = _trained_tokens(rows), torch.zeros((), device=self.accelerator.device)
        for batch in self._batches(rows, self._own_share(rows)):
            with torch.set_grad_enabled(learns):
                loss = -self._logprobs(self.model, batch)[0].sum() / tokens
            if learns:
                self._backward(loss)
            total += loss.detach()
        return float(self.accelerator.reduce(total, "sum"))

    @torch.no_grad()
    def logprob_gap(self, experience: Experience) -> float | None:
        """Return the mean distance from the engine's logprobs to the trainer's, or None if no token is trained."""
        rows, total = experience.rows, torch.zeros((), device=self.accelerator.device)
        if not (tokens := _trained_tokens(rows)):
            return None
        for batch in self._batches(rows, self._own_share(rows)):
            total += (batch["logprobs"] - self._logprobs(self.model, batch, experience.has_raw_logprobs)[1]).abs().sum()
        return float(self.accelerator.reduce(total, "sum")) / tokens

    def _anchor(self, batch: _MicroBatch, ours: torch.Tensor, like_recorded: torch.Tensor) -> _Anchor:
        """Return what stays fixed over a step's updates.

        With importance weights, the ratio is taken to the trainer's logprobs at the start of the step. The clip then
        limits only this step's change, and does not drop a token just for being old.
        """
        gaps, advantages = batch["logprobs"] - like_recorded, batch["advantages"]
        if self.config.teacher and len(ours):
            advantages = advantages + self.config.teacher.weight * (batch["teacher_logprobs"] - ours)
        if self.config.weight_cap is None:
            return _Anchor(ours + gaps, advantages, torch.ones_like(ours), gaps.abs())
        return _Anchor(ours, advantages, (-gaps).exp(), gaps.abs())

    def _token_losses(self, batch: _MicroBatch, logprobs: torch.Tensor, anchor: _Anchor) -> torch.Tensor:
        config = self.config
        clips = config.clip or 0.0, config.clip_high or config.clip or 0.0
        losses = self._loss(TrainedTokens(logprobs, anchor.logprobs, anchor.advantages, batch.rows(), *clips))
        if not (isinstance(losses, torch.Tensor) and losses.shape == logprobs.shape and losses.requires_grad):
            raise UsageError(
                f"The objective {config.objective} must return a tensor with one loss for each of the {len(logprobs)} "
                f"tokens, computed from `tokens.logprobs`. The trainer averages them. It returned {losses!r:.80}."
            )
        return losses

    @torch.no_grad()
    def _reference_logprobs(self, batch: _MicroBatch) -> torch.Tensor:
        with nullcontext() if self.reference else self.model.disable_adapter():
            # peft also freezes the adapter here, and FSDP decides in its first pass which weights will get gradients.
            for parameter in self.parameters:
                parameter.requires_grad_(True)
            return self._logprobs(self.reference or self.model, batch)[0]

    def _own_share(self, rows: Rows) -> list[list[int]]:
        """Return the rows of each of this process's micro-batches.

        A sharded model needs every process in each pass, so a process with fewer micro-batches gets empty ones.
        """
        if self._is_sharded and any(row.images for row in rows):
            raise UsageError("A sharded model cannot train on images. Launch with --multi_gpu in place of --use_fsdp.")
        shares = plan(rows, self.config.micro_batch_tokens, self.accelerator.num_processes, self._layout)
        return [numbers for numbers in shares[self.accelerator.process_index] if numbers or self._is_sharded]

    def _batches(self, rows: Rows, share: Iterable[list[int]]) -> Iterator[_MicroBatch]:
        """Make each micro-batch only when it is needed, since its pixels may be large."""
        return (_MicroBatch(tensors(rows, numbers, self._layout), self.accelerator.device) for numbers in share)

    def _logprobs(self, model: Any, batch: _MicroBatch, raw: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the logprobs under the distribution that sampled, and those that compare with the recorded ones."""
        with torch.autocast(self.accelerator.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            found = predict(model, batch.data, "raw_logprobs") if raw else predict(model, batch.data)
        logprobs = batch.trained(found["logprobs"])
        return logprobs, batch.trained(found["raw_logprobs"]) if raw else logprobs

    def _backward(self, loss: torch.Tensor) -> None:
        # FSDP takes the mean over the processes, and we want the sum.
        torch.autograd.backward(loss * self.accelerator.num_processes if self._is_sharded else loss)

    def _update(self, learning_rate: float) -> float:
        by_hand = self.accelerator.use_distributed and not self._is_sharded
        # Summed by hand, because DDP needs every process to run as many micro-batches as the others.
        for parameter in self.parameters:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = self.accelerator.reduce(gradient, "sum") if by_hand else gradient
        norm = whole(torch.nn.utils.clip_grad_norm_(self.parameters, self.config.max_grad_norm))
        if not norm.isfinite():
            raise TokengymError("The gradient is not finite, so training stopped. Try a lower learning_rate.")
        for optimizer in self.optimizers.values():
            optimizer.param_groups[0]["lr"] = learning_rate
            optimizer.step()
            optimizer.zero_grad()
        return float(norm)


def _make_optimizers(model: Any, config: Config) -> dict[str, torch.optim.Optimizer]:
    """Return the optimizers that share the trained weights, each under the name of its file in a checkpoint."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizers: dict[str, torch.optim.Optimizer] = {}
    if config.optimizer == "muon":
        if not hasattr(torch.optim, "Muon"):
            raise UsageError(f"`optimizer: muon` needs torch 2.9 or later, and this is {torch.__version__}.")
        in_layers = {id(parameter) for layer in layers_of(model) for parameter in layer.parameters()}
        matrices = {id(each): each for each in trained if id(each) in in_layers and each.ndim == 2}
        if not matrices:
            raise UsageError("`optimizer: muon` trains the matrices of a model's layers, and this run trains none.")
        # Its updates are scaled to the size of AdamW's, so that one learning rate serves both.
        optimizers["muon.pt"] = torch.optim.Muon(
            list(matrices.values()), weight_decay=config.weight_decay, adjust_lr_fn="match_rms_adamw"
        )
        trained = [each for each in trained if id(each) not in matrices]
    if trained:
        optimizers["optimizer.pt"] = torch.optim.AdamW(
            trained, betas=config.betas, weight_decay=config.weight_decay, fused=True
        )
    return optimizers


def learning_rate_at(settings: Config | WarmStart, step: int, steps: int) -> float:
    """Return the rate at a step, counted from 1. It rises over the warm-up, holds, and falls over the decay."""
    rising = step / (settings.warmup_steps + 1)
    falling = (steps + 1 - step) / (settings.decay_share * steps + 1)
    return settings.learning_rate * min(rising, 1, falling)


def _trained_tokens(rows: Rows) -> int:
    return sum(int(row.columns["loss_mask"].sum()) for row in rows)
