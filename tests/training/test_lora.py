"""Where LoRA goes, and that what is saved gives the logprobs of the model that was trained."""

import json

import pytest
import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM

from tests.local.test_images import qwen3_5
from tests.support.models import forward_logprobs, save_tiny_model, tiny_model
from tests.support.tiny_vlms import save_tiny_vlm
from tests.support.tokenizers import hazard_tokenizer
from tests.training.test_gradient import VOCABULARY, random_episodes
from tests.training.toy import toy_config
from tokengym import sdk
from tokengym.sdk.engines.local.model import load
from tokengym.training.grpo.config import Config, Lora
from tokengym.training.grpo.dry_run import rehearse
from tokengym.training.grpo.experience import Experience
from tokengym.training.grpo.learner import Learner
from tokengym.training.grpo.models import add_lora, save_merged, save_trained
from tokengym.training.grpo.sharding import shard

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHAPES = {
    "llama": {"tie_word_embeddings": True},
    "gpt2": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "mlp_only_layers": [0]},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "nemotron_h": EXPERTS | {"n_routed_experts": 4, "hybrid_override_pattern": "M*E"},
}
ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
UNSERVED = [
    ("qwen3_moe", ["q_proj", "gate_proj", "up_proj", "down_proj"]),
    ("mixtral", ["gate", "w1", "w2", "w3"]),
    ("llama", ["q_proj", "lm_head"]),
    ("llama", ["q_proj", "embed_tokens"]),
]


def logprobs(model):
    return torch.tensor(forward_logprobs(model, [*range(VOCABULARY)] * 2))


def trained(model, modules="all-linear", size=0.05):
    torch.manual_seed(0)
    model = add_lora(model, Lora(rank=2, modules=modules)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += size * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        ("llama", ATTENTION | {"gate_proj", "up_proj", "down_proj"}),
        ("gpt2", {"c_attn", "c_proj", "c_fc"}),
        ("mixtral", ATTENTION),
        ("qwen3_moe", ATTENTION),
        ("qwen2_moe", ATTENTION),
        ("nemotron_h", ATTENTION | {"in_proj"}),
    ],
)
def test_the_default_adapter_has_one_rank_and_leaves_experts_and_routers_alone(architecture, expected, tmp_path):
    save_trained(trained(tiny_model(VOCABULARY, architecture, **SHAPES[architecture])), tmp_path)
    saved = json.loads((tmp_path / "adapter_config.json").read_text())
    assert not saved["target_parameters"] and not saved["rank_pattern"]
    resumed = add_lora(tiny_model(VOCABULARY, architecture, **SHAPES[architecture]), Lora(), tmp_path)
    assert {name.split(".")[-4] for name, _ in resumed.named_parameters() if "lora_" in name} == expected


@pytest.mark.parametrize(("architecture", "modules"), [*((name, "all-linear") for name in SHAPES), *UNSERVED])
def test_the_merged_model_is_the_trained_one_and_merging_changes_no_live_weight(architecture, modules, tmp_path):
    base = tiny_model(VOCABULARY, architecture, **SHAPES[architecture])
    before = logprobs(base)
    after = logprobs(model := trained(base, modules))
    assert (after - before).abs().max() > 0.1
    for with_adapter, expected in (True, after), (False, before):
        save_merged(model, hazard_tokenizer(), folder := tmp_path / str(with_adapter), with_adapter=with_adapter)
        assert (logprobs(AutoModelForCausalLM.from_pretrained(folder)) - expected).abs().max() < 1e-4
    assert torch.equal(logprobs(model), after)


def test_a_small_update_of_a_bfloat16_model_is_not_rounded_away(tmp_path):
    model = trained(tiny_model(VOCABULARY).bfloat16(), size=1e-4)
    save_merged(model, hazard_tokenizer(), tmp_path)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path)
    exact = model.float().merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), exact.state_dict(), atol=1e-7, rtol=0)


@pytest.mark.parametrize(("architecture", "modules"), UNSERVED)
def test_modules_that_a_server_cannot_follow_are_refused_before_training(architecture, modules, tmp_path):
    folder = save_tiny_model(tmp_path / "model", hazard_tokenizer(), architecture, **SHAPES[architecture])
    local = ["untrained=null", f"model={folder}", f"lora.modules={modules}"]
    assert Learner.load(folder, toy_config(*local), Accelerator(cpu=True)).parameters
    served = toy_config(*local, "engine=vllm", "url=http://127.0.0.1:1")
    with pytest.raises(sdk.UsageError, match=r"vllm cannot .* `lora\.modules`"):
        Learner.load(folder, served, Accelerator(cpu=True))
    with pytest.raises(sdk.UsageError, match="vllm cannot"):
        next(rehearse(served, tmp_path / "run", resume=False))


def test_an_adapter_that_was_trained_without_a_models_vision_encoder_resumes(tmp_path):
    qwen3_5(save_tiny_vlm(tmp_path / "parts", "qwen3_vl")).save_pretrained(base := tmp_path / "base")
    save_trained(model := trained(AutoModelForCausalLM.from_pretrained(base)), tmp_path / "adapter")
    assert torch.equal(logprobs(add_lora(load(base), Lora(), tmp_path / "adapter").eval()), logprobs(model))


def test_fsdp_with_lora_and_kl_in_bfloat16_takes_the_steps_of_a_whole_model(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    config, accelerator = Config(env="e", model="m", precision="bfloat16", kl_coefficient=0.1), Accelerator(cpu=True)
    experience = Experience.from_batch(sdk.Batch(random_episodes(trained(tiny_model(VOCABULARY)))), config)

    def two_steps(model):
        learner = Learner(model, config, accelerator)
        return [learner.grpo_step(experience, 1e-4)[name] for _ in range(2) for name in ("kl", "grad_norm")]

    expected = two_steps(trained(tiny_model(VOCABULARY)))
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        shard(model := trained(tiny_model(VOCABULARY)), torch.bfloat16, accelerator)
        assert two_steps(model) == pytest.approx(expected, rel=0.1) and min(expected) > 0.01
    finally:
        torch.distributed.destroy_process_group()
