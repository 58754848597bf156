"""Whole runs over a seeded matrix of settings: what each saves and publishes must give its trainer's logprobs.

The server is a stand-in for vLLM that loads the published files with plain transformers and peft, on the CPU.
`MATRIX=all` runs every combination, and not only enough of them for each pair of settings to occur.
"""

import functools
import itertools
import json
import os
import random
import sys
from pathlib import Path
from typing import NamedTuple

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.models import forward_logprobs, tiny_model
from tests.support.ranks import join_ranks, run_ranks
from tests.support.scripted_engine import serving
from tests.support.scripted_fleet import Controls, PausableVllm
from tests.support.tokenizers import hazard_tokenizer
from tests.training.toy import metrics, toy_config
from tokengym import sdk
from tokengym.training import logprobs as logprobs_of
from tokengym.training.grpo.learner import Learner
from tokengym.training.grpo.loop import train

DEVICE = os.environ.get("DEVICE", "cuda")
STEPS = 3
PROBE = random.Random(0).choices(range(256), k=96)
MODELS = {
    "dense": {"architecture": "llama", "tie_word_embeddings": True},
    "moe": {"architecture": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "nemotron_h": {"architecture": "nemotron_h", "ssm_state_size": 32},
}


class Case(NamedTuple):
    model: str
    method: str
    precision: str
    kl: str
    processes: str


SETTINGS = Case(list(MODELS), ["full", "lora"], ["float32", "bfloat16"], ["kl", "no_kl"], ["one", "several", "fsdp"])
RECIPE_ON_AN_H100 = Case("nemotron_h", "lora", "bfloat16", "kl", "fsdp")


def choose_cases(seed=0):
    """Add the case with the most new pairs of settings, until every pair occurs."""
    every = [Case(*values) for values in itertools.product(*SETTINGS)]
    if os.environ.get("MATRIX") == "all":
        return every
    random.Random(seed).shuffle(every)
    pairs = {case: set(itertools.combinations(case, 2)) for case in every}
    chosen, missing = [RECIPE_ON_AN_H100], set().union(*pairs.values()) - pairs[RECIPE_ON_AN_H100]
    while missing:
        chosen.append(max(every, key=lambda case: len(pairs[case] & missing)))
        missing -= pairs[chosen[-1]]
    return chosen


CASES = choose_cases()


def read(folder, base=None):
    """Load a saved model, or an adapter with its base, in float32."""
    model = AutoModelForCausalLM.from_pretrained(base or folder, dtype=torch.float32)
    return (peft.PeftModel.from_pretrained(model, folder, torch_device="cpu") if base else model).eval()


class Server(sdk.Engine):
    """Samples from the weights or the adapter that it was last sent."""

    max_context = 1024

    def __init__(self, base):
        self.tokenizer, self.model = hazard_tokenizer(), read(base)
        self.with_adapter = functools.cache(lambda name: read(self.controls.adapters[name], base))
        self.wire = PausableVllm(self, root=str(base))
        self.wire.controls = self.controls = Controls(lambda folder: setattr(self, "model", read(folder)))
        self.controls.version = "default"

    async def generate(self, request):
        name = self.controls.asked_for[-1]
        model = self.with_adapter(name) if name in self.controls.adapters else self.model
        generator, ids, logprobs = torch.Generator().manual_seed(request.seed), [], []
        for _ in range(request.max_tokens):
            with torch.no_grad():
                logits = model(input_ids=torch.tensor([[*request.prompt_ids, *ids]]), use_cache=False).logits[0, -1]
            ids.append(torch.multinomial(logits.softmax(-1), 1, generator=generator).item())
            logprobs.append(logits.log_softmax(-1)[ids[-1]].item())
            if ids[-1] in request.stop_token_ids:
                return sdk.Generation(ids, logprobs, "stop")
        return sdk.Generation(ids, logprobs, "length")


def train_and_probe(out, *overrides):
    """Train, and write down the logprobs that the live trainer gives the probe when it saves its last checkpoint."""
    save = Learner.save

    def probe_and_save(learner, checkpoint):
        data = {"input_ids": torch.tensor([PROBE]), "loss_mask": torch.tensor([[0] + [1] * (len(PROBE) - 1)])}
        autocast = torch.autocast(learner.accelerator.device.type, torch.bfloat16, learner.dtype == torch.bfloat16)
        with torch.no_grad(), autocast:
            logprobs = logprobs_of(learner.model, data)[0, 1:].tolist()
        found = {"logprobs": logprobs, "sharded": learner._is_sharded, "device": learner.accelerator.device.type}
        Path(out).with_name(f"rank-{learner.accelerator.process_index}.json").write_text(json.dumps(found))
        save(learner, checkpoint)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Learner, "save", probe_and_save)
        train(toy_config(*overrides), Path(out))


def test_every_pair_of_settings_occurs():
    for first, second in itertools.combinations(range(len(SETTINGS)), 2):
        found = {(case[first], case[second]) for case in CASES}
        assert found == set(itertools.product(SETTINGS[first], SETTINGS[second]))


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_the_saved_and_the_published_weights_give_the_trainers_logprobs(case, tmp_path):
    assert torch.cuda.is_available() == (DEVICE == "cuda"), "There is no GPU here. Run `make test-gpu DEVICE=cpu`."
    base, out, is_lora = tmp_path / "base", tmp_path / "run", case.method == "lora"
    tiny_model(hazard_tokenizer(), **MODELS[case.model]).bfloat16().save_pretrained(base)  # as real ones are saved
    hazard_tokenizer().save_pretrained(base)
    count = 1 if case.processes == "one" else 2
    # NCCL needs a GPU for each process.
    device = DEVICE if torch.cuda.device_count() >= count else "cpu"

    with serving(Server(base).wire.app) as url:
        overrides = [
            *("untrained=null", f"model={base}", "engine=vllm", f"url={url}", "policy.thinking=false"),
            *(f"steps={STEPS}", f"checkpoint_every={STEPS}", "validation.tasks=2", "micro_batch_tokens=100"),
            *("gradient_checkpointing=true", f"precision={case.precision}", "lora.rank=8" if is_lora else "lora=null"),
            f"kl_coefficient={0.1 if case.kl == 'kl' else 0}",
        ]
        if count == 1:
            train_and_probe(out, *overrides)
        else:
            env = {"ACCELERATE_USE_FSDP": str(case.processes == "fsdp").lower()}
            env |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
            run_ranks(count, "tests.gpu.test_matrix", out, *overrides, env=env)

    ranks = [json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(count)]
    assert {(rank["sharded"], rank["device"]) for rank in ranks} == {(case.processes == "fsdp", device)}
    trainers = torch.tensor([rank["logprobs"] for rank in ranks])
    models = {
        "start": read(base),
        "model": read(out / "model"),
        "checkpoint": read(out / "checkpoints" / f"step-{STEPS}", base if is_lora else None),
        "published": read(out / "served" / f"step-{STEPS}", base if is_lora else None),
    }
    logprobs = {name: torch.tensor(forward_logprobs(model, PROBE)[1:]) for name, model in models.items()}
    gaps = {name: (found - trainers).abs().mean().item() for name, found in logprobs.items()}
    lines = metrics(out, "train")
    gaps["sampled"] = max(line["logprob_gap"] for line in lines)
    print(f"{'-'.join(case)} on {device}:", *(f"{name} {gap:.1e}" for name, gap in gaps.items()))

    exact = 1e-4 if device == "cpu" else 5e-3  # a GPU may use TF32
    rounding = exact if case.precision == "float32" else 0.05
    assert gaps.pop("start") > 0.25, "the run must move the model far more than rounding does"
    assert max(gaps.values()) < rounding
    assert (logprobs["model"] - logprobs["checkpoint"]).abs().max() < 1e-4, "saving rounds nothing in any precision"
    assert len(lines) == STEPS and all(line["grad_norm"] > 0 for line in lines)
    assert (lines[-1]["kl"] or 0) > 0.01 if case.kl == "kl" else lines[-1]["kl"] is None


if __name__ == "__main__":
    join_ranks()
    train_and_probe(*sys.argv[1:])
