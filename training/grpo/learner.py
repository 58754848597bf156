"""A model with its optimizer, and the two updates that it takes: GRPO and imitation.

A loss is a sum over trained tokens, divided by their number in the whole batch. So the gradient does not depend on how
the batch is cut into micro-batches, processes or segments.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from accelerate import Accelerator

from tokengym import sdk
from tokengym.errors import TokengymError
from tokengym.sdk.engines.local.model import load
from tokengym.sdk.records.trajectory import Segment
from tokengym.training.adapting import check_sampling
from tokengym.training.grpo.config import Config
from tokengym.training.grpo.logprobs import Predictions, can_share_prefixes, predict
from tokengym.training.grpo.loss import clipped_loss, k3_divergence
from tokengym.training.grpo.models import add_lora, check_servable, choose_dtype, recompute_activations, save_trained
from tokengym.training.grpo.packing import MicroBatch, pack
from tokengym.training.grpo.processes import shard_count
from tokengym.training.grpo.sharding import is_sharded, shard, sharded_like, whole

_OPTIMIZER = "optimizer.pt"


@dataclass
class Experience:
    """The rows of `Batch.to_torch()` that GRPO can learn from."""

    input_ids: torch.Tensor
    loss_mask: torch.Tensor
    logprobs: torch.Tensor
    advantages: torch.Tensor
    logprob_mode: str
    no_gradient_groups: float
    """The share of groups that were left out, because their rewards are equal or their episodes failed."""

    @classmethod
    def from_batch(cls, batch: sdk.Batch) -> "Experience":
        for episode in batch:
            check_sampling(episode)
        mode: Literal["raw", "processed"] = "processed" if batch[0].run.logprob_mode == "processed" else "raw"
        tensors = batch.to_torch(normalize=True, logprob_mode=mode)
        numbers: dict[tuple[str, int], int] = {}  # each seat has a run ID, and so a baseline, of its own
        keys = [numbers.setdefault((episode.run_id, episode.group), len(numbers)) for episode in batch]
        groups = torch.tensor(keys)[tensors["episode"]]
        mixed = torch.unique(groups[(tensors["advantages"] * tensors["loss_mask"]).any(dim=1)])
        rows = torch.isin(groups, mixed)
        columns = {name: tensors[name][rows] for name in ("input_ids", "loss_mask", "logprobs", "advantages")}
        left_out = 1 - len(mixed) / len(numbers)
        return cls(**columns, logprob_mode=mode, no_gradient_groups=left_out)


class _Anchor(NamedTuple):
    """What all the updates of a step hold fixed for one micro-batch."""

    logprobs: torch.Tensor
    advantages: torch.Tensor
    capped: torch.Tensor
    """How many importance weights were truncated."""


class Learner:
    def __init__(self, model: Any, config: Config, accelerator: Accelerator, reference: Any = None) -> None:
        """`reference` anchors the KL term. A LoRA model needs none: it is its own, with the adapter switched off."""
        self.config, self.accelerator = config, accelerator
        self._is_sharded = is_sharded(next(model.parameters()))
        for each in filter(None, (model, reference)):
            each.eval()  # dropout would part our logprobs from the engine's
            if not self._is_sharded:
                each.to(accelerator.device)
        self.model, self.reference = model, reference
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(
            self.parameters, betas=config.betas, weight_decay=config.weight_decay, fused=True
        )
        self.dtype = choose_dtype(config.precision, accelerator.device)
        self._share_prefixes = can_share_prefixes(model)
        if config.gradient_checkpointing:
            recompute_activations(model)

    @classmethod
    def load(cls, source: str, config: Config, accelerator: Accelerator, checkpoint: Path | None = None) -> "Learner":
        """Weights that are trained stay in float32, where a small step is not rounded away."""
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
            saved = torch.load(checkpoint / _OPTIMIZER, "cpu", weights_only=True, mmap=True)
            for index, state in saved["state"].items():
                state.update({name: sharded_like(learner.parameters[index], value) for name, value in state.items()})
            learner.optimizer.load_state_dict(saved)
        return learner

    def save(self, checkpoint: Path | None) -> None:
        """The model, or under LoRA its adapter, and the optimizer's state. All but one process give None."""
        save_trained(self.model, checkpoint)
        saved = self.optimizer.state_dict()
        for index, state in saved["state"].items():
            gathered = {name: whole(value) for name, value in state.items()}
            saved["state"][index] = checkpoint and {name: value.cpu() for name, value in gathered.items()}
        if checkpoint:
            torch.save(saved, checkpoint / _OPTIMIZER)

    def grpo_step(
        self, experience: Experience, learning_rate: float, before_update: Callable[[float], None] = lambda gap: None
    ) -> dict[str, float | None]:
        """Take `updates_per_step` updates. The figures are those of the first.

        `before_update` gets the mean logprob gap. If it raises, the weights and the optimizer's state are unchanged.
        """
        config, device = self.config, self.accelerator.device
        tokens = int(experience.loss_mask.sum())
        if not tokens:
            return {"loss": 0.0, "kl": None, "logprob_gap": None, "max_logprob_gap": None, "trained_tokens": 0}
        batches, idle = self._own_share(experience.input_ids.tolist(), experience.loss_mask.tolist())
        references = [self._reference_logprobs(batch) if config.kl_coefficient else None for batch in batches]
        for batch in idle if config.kl_coefficient else ():
            self._reference_logprobs(batch)
        anchors: list[_Anchor] = []
        sums, worst_gap, norms = torch.zeros(4, device=device), torch.zeros(1, device=device), []
        for update in range(config.updates_per_step):
            for index, (batch, reference) in enumerate(zip(batches, references, strict=True)):
                predictions = self._predict(self.model, batch)
                logprobs = predictions.logprobs(config.temperature, config.top_p)
                if update == 0:
                    recorded = experience.logprobs[batch.origin].to(device)
                    gaps = self._gaps(recorded, predictions, logprobs, experience.logprob_mode)
                    anchors.append(self._anchor(logprobs.detach(), gaps, experience.advantages[batch.origin]))
                old, advantages, capped = anchors[index]
                losses = clipped_loss(logprobs, old, advantages, config.clip)
                kl = logprobs.new_zeros(()) if reference is None else k3_divergence(logprobs, reference).sum()
                loss = losses.sum() + config.kl_coefficient * kl
                self._backward(loss / tokens)
                if update == 0:
                    sums += torch.stack([loss, kl, gaps.abs().sum(), capped]).detach()
                    worst_gap = torch.maximum(worst_gap, gaps.abs().max())
            # Shards need every process in each pass, so the idle passes come before the processes add up their sums.
            self._run_idle(idle)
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

    def imitation_step(self, segments: Sequence[Segment], learning_rate: float) -> float:
        """One update towards the masked tokens. Gives their mean cross-entropy."""
        tokens = sum(sum(segment.loss_mask) for segment in segments)
        total = torch.zeros((), device=self.accelerator.device)
        batches, idle = self._own_share([s.token_ids for s in segments], [s.loss_mask for s in segments])
        for batch in batches:
            loss = -self._predict(self.model, batch).logprobs().sum() / tokens
            self._backward(loss)
            total += loss.detach()
        self._run_idle(idle)
        self._update(learning_rate)
        return float(self.accelerator.reduce(total, "sum"))

    def _anchor(self, ours: torch.Tensor, gaps: torch.Tensor, advantages: torch.Tensor) -> _Anchor:
        """With importance weights the clip bounds this step alone, and does not silence tokens for being old."""
        advantages = advantages.to(ours.device)
        if (cap := self.config.weight_cap) is None:
            return _Anchor(ours + gaps, advantages, ours.new_zeros(()))
        weights = (-gaps).exp()
        return _Anchor(ours, advantages * weights.clamp(max=cap), (weights > cap).sum().to(ours.dtype))

    @torch.no_grad()
    def _gaps(self, recorded: torch.Tensor, predictions: Predictions, ours: torch.Tensor, mode: str) -> torch.Tensor:
        """The engine's logprobs less ours of the same kind. A raw one is from before temperature and top-p."""
        same_kind = mode == "processed" or self.config.temperature == self.config.top_p == 1
        return recorded - (ours if same_kind else predictions.logprobs())

    @torch.no_grad()
    def _reference_logprobs(self, batch: MicroBatch) -> torch.Tensor:
        with nullcontext() if self.reference else self.model.disable_adapter():
            # peft also freezes the adapter here, and FSDP decides in its first pass which weights will get gradients.
            for parameter in self.parameters:
                parameter.requires_grad_(True)
            return self._predict(self.reference or self.model, batch).logprobs(
                self.config.temperature, self.config.top_p
            )

    def _own_share(
        self, token_ids: list[list[int]], masks: list[list[int]]
    ) -> tuple[list[MicroBatch], list[MicroBatch]]:
        """This process's micro-batches, and some to run for nothing if it has fewer: shards need all in each pass."""
        own, idle = pack(
            token_ids,
            masks,
            self.config.micro_batch_tokens,
            share_prefixes=self._share_prefixes,
            rank=self.accelerator.process_index,
            ranks=self.accelerator.num_processes,
        )
        return own, idle if self._is_sharded else []

    def _backward(self, loss: torch.Tensor) -> None:
        # FSDP takes the mean over the processes, and we want the sum.
        torch.autograd.backward(loss * self.accelerator.num_processes if self._is_sharded else loss)

    def _predict(self, model: Any, batch: MicroBatch) -> Predictions:
        with torch.autocast(self.accelerator.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            return predict(model, batch)

    def _run_idle(self, idle: list[MicroBatch]) -> None:
        for batch in idle:
            self._backward(0 * self._predict(self.model, batch).logprobs().sum())

    def _update(self, learning_rate: float) -> float:
        by_hand = self.accelerator.use_distributed and not self._is_sharded
        # Summed by hand, because DDP needs every process to run as many micro-batches as the others.
        for parameter in self.parameters:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = self.accelerator.reduce(gradient, "sum") if by_hand else gradient
        norm = whole(torch.nn.utils.clip_grad_norm_(self.parameters, self.config.max_grad_norm))
        if not norm.isfinite():
            raise TokengymError("The gradient is not finite, so training stopped. Try a lower learning_rate.")
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(norm)
