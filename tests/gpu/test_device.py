"""What only a GPU can get wrong, on small random models and with no network. `make test-gpu` runs it."""

import os

import pytest
import torch
from accelerate import Accelerator
from safetensors.torch import load_file

from tests.support.models import HYBRID_FOR_VLLM, save_tiny_model
from tests.support.tokenizers import hazard_tokenizer
from tests.training.toy import Letters, metrics, toy_config
from tokengym import sdk
from tokengym.sdk.engines.local.model import load
from tokengym.training.grpo.experience import Experience
from tokengym.training.grpo.learner import Learner
from tokengym.training.grpo.loop import train
from tokengym.training.grpo.models import save_merged, save_trained
from tokengym.training.grpo.sharding import shard

DEVICE = os.environ.get("DEVICE", "cuda")
SHAPES = {"llama": {}, "qwen3": {"architecture": "qwen3"}, "nemotron_h": HYBRID_FOR_VLLM | {"ssm_state_size": 32}}
PLAY = {"tasks": 2, "group_size": 4, "seed": 0, "max_tokens": 8, "on_length": "continue"}
ROUNDING = 0.05
"""The most that bfloat16 may move these models' logprobs on average. Other weights move them several times as far."""


@pytest.fixture(scope="module", params=SHAPES)
def folder(request, tmp_path_factory):
    assert torch.cuda.is_available() == (DEVICE == "cuda"), "There is no GPU here. Run `make test-gpu DEVICE=cpu`."
    return save_tiny_model(tmp_path_factory.mktemp("model"), hazard_tokenizer(), **SHAPES[request.param])


def config_for(folder, *overrides):
    half = ["precision=bfloat16", "gradient_checkpointing=true", "policy.thinking=false"]
    return toy_config("untrained=null", f"model={folder}", *half, *overrides)


def play(model, **options):
    batch = sdk.rollout(
        Letters, sdk.Policy.local(model, tokenizer=hazard_tokenizer(), thinking=False, **options), **PLAY
    )
    assert [episode.error for episode in batch] == [None] * 8
    return batch


def gap(batch, model, **options):
    return sdk.verify(batch, model, **options).mean_gap


def test_logprobs_equal_a_forward_pass(folder):
    assert gap(play(folder, dtype="float32"), folder, dtype="float32") < 5e-3  # a GPU may use TF32
    half = play(folder, dtype="bfloat16")
    print("bfloat16:", found := gap(half, folder, dtype="bfloat16"))
    assert found < ROUNDING and all(episode.turns[1].cached_tokens for episode in half)


def test_an_update_in_the_middle_of_a_stream_reaches_the_next_episode(folder):
    model = load(folder, DEVICE, "bfloat16")
    policy = sdk.Policy.local(model, tokenizer=hazard_tokenizer())
    groups = sdk.stream(Letters, policy, look_ahead=1, **PLAY | {"tasks": 4})
    before = next(groups)
    with policy.paused(version=1):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        torch.optim.AdamW(model.parameters(), lr=0.05, fused=True).step()
    *_, after = groups
    assert gap(after, model) < ROUNDING < gap(before, model) / 3


def test_published_weights_are_bfloat16_and_sample_as_the_trainer_computes(folder, tmp_path):
    learner = Learner.load(folder, config_for(folder), Accelerator(cpu=DEVICE == "cpu"))
    learner.grpo_step(Experience.from_batch(play(folder), learner.config), 0.05)
    save_merged(learner.model, hazard_tokenizer(), tmp_path, learner.dtype)
    assert {tensor.dtype for tensor in load_file(tmp_path / "model.safetensors").values()} == {torch.bfloat16}
    served = play(tmp_path, dtype="bfloat16")
    assert (
        learner.grpo_step(Experience.from_batch(served, learner.config), 0)["logprob_gap"]
        < ROUNDING
        < gap(served, folder) / 3
    )


def test_a_saved_adapter_samples_as_the_trainer_computes(folder, tmp_path):
    learner = Learner.load(folder, config_for(folder, "lora.rank=8"), Accelerator(cpu=DEVICE == "cpu"))
    learner.grpo_step(Experience.from_batch(play(folder), learner.config), 0.05)
    save_trained(learner.model, tmp_path)
    served = play(tmp_path, dtype="bfloat16")
    assert (
        learner.grpo_step(Experience.from_batch(served, learner.config), 0)["logprob_gap"]
        < ROUNDING
        < gap(served, folder) / 3
    )


def test_fsdp_takes_the_step_that_a_whole_model_takes(folder):
    accelerator, config = Accelerator(cpu=DEVICE == "cpu"), config_for(folder, "kl_coefficient=0")
    experience = Experience.from_batch(play(folder), config)
    expected = Learner.load(folder, config, accelerator).grpo_step(experience, 0.01)
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        shard(model := load(folder, "cpu"), torch.bfloat16, accelerator)
        found = Learner(model, config, accelerator).grpo_step(experience, 0.01)
    finally:
        torch.distributed.destroy_process_group()
    assert found["logprob_gap"] < ROUNDING and found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.1)


@pytest.mark.parametrize("kind", ["learning_rate=0.02", "lora.rank=8"])
def test_a_few_grpo_steps_follow_the_engine_and_can_be_resumed(folder, kind, tmp_path):
    for steps in 2, 4:
        train(config_for(folder, kind, f"steps={steps}"), tmp_path, resume=True)
    lines = metrics(tmp_path, "train")
    print("logprob gaps:", [line["logprob_gap"] for line in lines])
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    assert all(line["grad_norm"] > 0 and line["logprob_gap"] < ROUNDING for line in lines)
    assert lines[-1]["kl"] > 5 * lines[0]["kl"]
