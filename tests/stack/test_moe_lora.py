"""LoRA on a mixture of experts, trained through real SGLang."""

from transformers import AutoModelForCausalLM

from tests.support.models import save_tiny_model
from tests.support.programs import sglang_server
from tests.support.tokenizers import hazard_tokenizer
from tests.training.toy import metrics, toy_config
from tokengym import sdk
from tokengym.training.grpo.loop import train

SHAPE = {"head_dim": 32, "hidden_size": 64, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def test_sglang_samples_from_the_default_adapter_and_the_saved_model_is_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "for-tests")
    base, out = save_tiny_model(tmp_path / "base", hazard_tokenizer(), "qwen3_moe", **SHAPE), tmp_path / "run"
    lora = "--enable-lora", "--lora-backend=torch_native", "--max-lora-rank=8", "--admin-api-key=for-tests"
    with sglang_server(base, *lora, "--lora-target-modules", "q_proj", "k_proj", "v_proj", "o_proj") as url:
        served = "untrained=null", f"model={base}", "engine=sglang", f"url={url}", "policy.thinking=false"
        train(toy_config(*served, "lora.rank=8", "steps=3"), out)
    gaps = [line["max_logprob_gap"] for line in metrics(out, "train")]
    last = sdk.load(out / "samples" / "step-3.jsonl")
    saved, start = (sdk.verify(last, AutoModelForCausalLM.from_pretrained(folder)) for folder in (out / "model", base))
    print("to the trainer:", gaps, "to model/:", saved.max_gap, "to the start:", start.max_gap)
    assert (out / "served" / "step-3" / "adapter_config.json").exists()
    assert max(gaps) < 1e-4 and saved.max_gap < 1e-4 and start.max_gap > 0.1
