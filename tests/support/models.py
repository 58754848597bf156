"""Tiny random models, for any tokenizer."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 8192,
    # Large enough that a wrong context moves a logprob by far more than any tolerance.
    "initializer_range": 0.2,
}
_MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 16}
_CHANGES = {
    "gpt2": {"num_key_value_heads": None, "head_dim": None, "intermediate_size": None},
    "nemotron_h": {"num_hidden_layers": None, "hybrid_override_pattern": "M*-", "use_mamba_kernels": False, **_MAMBA},
}
HYBRID_FOR_VLLM = {"architecture": "nemotron_h", "hidden_size": 64, "head_dim": 32, "ssm_state_size": 256}
"""Its Mamba state is large beside its attention, as the real one's is, so that vLLM's cache blocks are long."""


def tiny_model(tokenizer, architecture="llama", *, seed=0, **config):
    """A float32 model in eval mode. `tokenizer` may be a vocabulary size; `architecture` is a `model_type`."""
    sized = isinstance(tokenizer, int)
    tokens = {f"{n}_token_id": None if sized else getattr(tokenizer, f"{n}_token_id") for n in ("bos", "eos")}
    settings = {k: v for k, v in (_SHAPE | _CHANGES.get(architecture, {}) | config).items() if v is not None}
    settings = {"vocab_size": tokenizer if sized else len(tokenizer), "pad_token_id": None} | tokens | settings
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings)).eval()


def save_tiny_model(folder, tokenizer, architecture="llama", **config):
    """Writes the model with its tokenizer, and gives the folder as a string."""
    tiny_model(tokenizer, architecture, **config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def forward_logprobs(model, token_ids):
    """Each token's logprob from one plain forward pass, with 0 for the first. It shares no code with the product."""
    ids = torch.tensor([token_ids])
    with torch.no_grad():
        logits = model(input_ids=ids, use_cache=False).logits[0, -len(token_ids) : -1]
    return [0.0, *logits.double().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()]
