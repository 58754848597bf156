"""Sends the trainer's weights to an engine, so that it samples from exactly the weights that are trained.

A whole model is sent in the precision that the trainer computes in. An adapter is sent as it is, unmerged.
"""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tokengym import sdk
from tokengym.environments.core import background
from tokengym.sdk.engines.base import NoAdapters
from tokengym.sdk.policy import sampler_of
from tokengym.training.grpo.learner import Learner
from tokengym.training.grpo.models import save_merged, save_trained
from tokengym.training.grpo.processes import writing_on_main
from tokengym.training.grpo.run_folder import RunFolder
from tokengym.training.main_process import from_main, publish_weights

MERGING = "The server takes no adapters, so it gets merged float32 weights. That is exact only if it runs in float32."


class LocalCopy:
    """A second model for the local engine, which samples while the first learns. They share what is frozen."""

    def __init__(self, model: Any, make_policy: Callable[[Any], sdk.Policy]) -> None:
        frozen = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
        second = copy.deepcopy(model, frozen)
        self._pairs = [(a, b) for a, b in zip(model.parameters(), second.parameters(), strict=True) if a is not b]
        self.policy = make_policy(second)

    def publish(self, step: int) -> None:
        with self.policy.paused(version=f"step-{step}"), torch.no_grad():
            for trained, sampling in self._pairs:
                sampling.copy_(trained)


class Publisher:
    """Saves the trainer's weights in the run's folder, and has a server load them. All processes call it alike."""

    def __init__(
        self, learner: Learner, tokenizer: Any, folder: RunFolder, policy: sdk.Policy, say: Callable[[str], None]
    ) -> None:
        self._learner, self._tokenizer, self._folder, self._policy, self._say = learner, tokenizer, folder, policy, say
        self._accelerator, self._as_adapter = learner.accelerator, learner.config.lora is not None

    def begin(self, step: int, base_is_new: bool) -> None:
        """Send the first weights. An adapter's base goes too if this run made it, or an earlier update replaced it."""
        if self._as_adapter and (base_is_new or from_main(self._accelerator, self._was_updated)):
            self._send_whole(self._folder.served / "base", with_adapter=False)
        self.publish(step)

    def publish(self, step: int) -> None:
        weights = self._folder.served / f"step-{step}"
        if self._as_adapter:
            with writing_on_main(self._accelerator, self._folder, weights) as draft:
                save_trained(self._learner.model, draft)
            self._as_adapter = self._load_adapter(weights)
        if not self._as_adapter:
            self._send_whole(weights)
        for stale in set(self._folder.served.iterdir()) - {weights} if self._accelerator.is_main_process else ():
            self._folder.remove(stale)

    def _send_whole(self, weights: Path, with_adapter: bool = True) -> None:
        with writing_on_main(self._accelerator, self._folder, weights) as draft:
            save_merged(self._learner.model, self._tokenizer, draft, self._learner.dtype, with_adapter)
        publish_weights(self._accelerator, self._policy, weights, as_adapter=False)

    def _load_adapter(self, weights: Path) -> bool:
        """Send the adapter, and return whether the server took it."""
        try:
            publish_weights(self._accelerator, self._policy, weights, as_adapter=True)
        except NoAdapters:
            if self._learner.dtype != torch.float32:
                raise
            if self._accelerator.is_main_process:
                self._say(f"warning: {MERGING}")
            return False
        return True

    def _was_updated(self) -> bool:
        async def sample() -> sdk.Generation:
            async with sampler.running():
                return await sampler.generate(sdk.Request(prompt_ids=[1, 2, 3], max_tokens=1))

        sampler = sampler_of(self._policy)
        return any(span.version not in (None, "default") for span in background.run(sample()).weight_versions)
