"""The trainer's logprobs of a micro-batch's trained tokens. Logits are computed only where one is predicted."""

from dataclasses import dataclass
from typing import Any

import torch

from tokengym.training.grpo.packing import MicroBatch


@dataclass
class Predictions:
    logits: torch.Tensor
    """[places, vocabulary]: one line for each distinct prefix."""
    places: torch.Tensor
    targets: torch.Tensor

    def logprobs(self, temperature: float = 1.0, top_p: float = 1.0) -> torch.Tensor:
        """Of each trained token, under the distribution that these settings sample from."""
        logits = self.logits if temperature == 1 else self.logits / temperature
        # Not log_softmax, which on a CPU rounds a large vocabulary's tail away.
        top = logits.detach().amax(-1)
        weights = (logits - top[:, None]).exp_()
        total = weights.sum(-1)
        chosen = logits[self.places, self.targets] - top[self.places] - total.log()[self.places]
        if top_p == 1:
            return chosen
        ranked = (weights / total[:, None]).sort(-1, descending=True).values
        nucleus = (ranked * (ranked.cumsum(-1) - ranked < top_p)).sum(-1)
        return chosen - nucleus.log()[self.places]


def predict(model: Any, batch: MicroBatch) -> Predictions:
    device = model.device
    sources, places = torch.unique(batch.sources.to(device), return_inverse=True)
    inputs = {"input_ids": batch.input_ids.to(device)}
    if batch.subtree_ends is not None:
        index = torch.arange(batch.input_ids.shape[1], device=device)
        sees = (index <= index[:, None]) & (index[:, None] < batch.subtree_ends.to(device)[:, None, None, :])
        inputs |= {"attention_mask": sees, "position_ids": batch.position_ids.to(device)}

    # A hook, and not a call of the head, keeps whatever the model does to its logits afterwards, such as capping.
    def keep_sources(_: torch.nn.Module, hidden: tuple[torch.Tensor]) -> torch.Tensor:
        return hidden[0].flatten(0, 1)[None, sources]

    with model.get_output_embeddings().register_forward_pre_hook(keep_sources):
        logits = model(**inputs, use_cache=False).logits[0]
    return Predictions(logits.float(), places, batch.targets.to(device))


def can_share_prefixes(model: Any) -> bool:
    """Whether tokens meet only through attention that obeys our mask: no recurrent state, convolution or window."""
    config = model.config.get_text_config()
    return bool(
        getattr(model, "_supports_attention_backend", False)
        and not getattr(model, "_is_stateful", False)
        and config._attn_implementation == "sdpa"  # noqa: SLF001
        and not getattr(config, "sliding_window", None)
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention"}
    )
