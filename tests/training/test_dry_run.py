import re
import sys
import types

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM
from typer.testing import CliRunner

from tests.support.models import save_tiny_model, tiny_model
from tests.support.processes import ROOT, free_port
from tests.support.scripted_engine import ScriptedEngine, serving
from tests.support.scripted_fleet import PausableVllm
from tests.support.tokenizers import hazard_tokenizer
from tests.training.toy import CONFIG, toy_config
from tokengym import sdk
from tokengym.cli.main import app
from tokengym.training.grpo.config import Lora
from tokengym.training.grpo.config_file import load_config
from tokengym.training.grpo.dry_run import _mamba_kernels, rehearse
from tokengym.training.grpo.loop import train
from tokengym.training.grpo.memory import estimate
from tokengym.training.grpo.models import add_lora

NANO_9B = {"hidden_size": 4480, "intermediate_size": 15680, "vocab_size": 131072, "num_attention_heads": 40}
NANO_9B |= {"num_key_value_heads": 8, "head_dim": 128, "mamba_num_heads": 128, "mamba_head_dim": 80}
NANO_9B |= {"hybrid_override_pattern": "M-" * 25 + "MM****"}


@pytest.fixture
def server(tmp_path):
    """The overrides that train a tiny hybrid model through a scripted vLLM, and that server's controls."""
    model = save_tiny_model(tmp_path / "model", hazard_tokenizer(), "nemotron_h")
    engine = ScriptedEngine(hazard_tokenizer(), lambda _, request: ["ab", "a1"][request.seed % 2], max_context=400)
    wire = PausableVllm(engine, root=model)
    with serving(wire.app) as url:
        yield ["untrained=null", f"model={model}", "engine=vllm", f"url={url}", "policy.thinking=false"], wire.controls


def dry_run(out, *overrides):
    result = CliRunner().invoke(app, ["train", str(CONFIG), *overrides, "--out", str(out), "--dry-run"])
    assert not out.exists(), "a dry run leaves nothing"
    return " ".join(result.stdout.split()), result.exit_code


def test_a_sound_recipe_has_no_fault(tmp_path):
    said, code = dry_run(tmp_path / "runs" / "new")
    assert code == 0 and all(f"ok {topic}" in said for topic in ("config", "episodes", "memory", "disk"))
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("kind", "calls"),
    [("lora=null", ["pause", "flush", "resume"]), ("lora.rank=2", ["load adapter", "unload adapter"])],
)
def test_the_weight_route_is_tried_and_the_server_left_as_it_was(server, kind, calls, tmp_path):
    overrides, controls = server
    assert "ok weight route" in dry_run(tmp_path / "run", *overrides, kind)[0]
    assert (controls.calls, controls.adapters, controls.paused) == (calls, {}, False)


@pytest.mark.parametrize(
    ("overrides", "broken", "words"),
    [
        ([], "pause", "fault weight route .* VLLM_SERVER_DEV_MODE"),
        (["lora.rank=2", "precision=bfloat16"], "load adapter", "fault weight route .* --enable-lora"),
        (["max_context=9"], None, "fault episodes .* max_context"),
        (["agent=tests.training.toy:idle"], None, "fault episodes The agent gave no turn to train"),
        (["max_context=900"], None, "warning engine That is less than max_context"),
        (["micro_batch_tokens=1000000000"], None, "fault memory .* --use_fsdp"),
        ([f"url=http://127.0.0.1:{free_port()}"], None, "fault engine No reply .* ok memory"),
    ],
    ids=["dev mode", "adapters", "prompt", "idle", "context", "memory", "down"],
)
def test_each_fault_is_named(server, overrides, broken, words, tmp_path):
    server[1].faults[broken] = 404
    said, code = dry_run(tmp_path / "run", *server[0], *overrides)
    assert re.search(words, said) and code == 1, said


@pytest.mark.parametrize(
    ("overrides", "shards", "gigabytes", "disk"), [([], 1, 178, 498), ([], 4, 52, 498), (["lora.rank=32"], 1, 19, 39)]
)
def test_the_memory_of_the_9b_recipe(overrides, shards, gigabytes, disk):
    config = load_config(ROOT / "examples" / "grpo_wordle_nemotron_nano_v2_9b.yaml", overrides)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("nemotron_h", **NANO_9B))
        assert model.num_parameters() == pytest.approx(8.89e9, rel=0.002)
        model = add_lora(model, config.lora) if config.lora else model
    print(needs := estimate(model, config, torch.bfloat16, shards))
    assert needs.weights / 1e9 == pytest.approx(gigabytes, abs=1)
    assert needs.disk / 1e9 == pytest.approx(disk, abs=0.5)


def test_lora_covers_a_hybrid_models_projections_but_for_those_of_the_fused_kernel():
    model = add_lora(tiny_model(11, "nemotron_h"), Lora())
    adapted = {name.split(".")[-4] for name, _ in model.named_parameters() if "lora_" in name}
    assert adapted == {"in_proj", "q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj"}


@pytest.mark.parametrize(
    ("kind", "file", "dtype"),
    [("lora=null", "model.safetensors", torch.bfloat16), ("lora.rank=2", "adapter_model.safetensors", torch.float32)],
)
def test_a_server_gets_bfloat16_weights_or_the_adapter_unrounded(server, kind, file, dtype, tmp_path):
    scripted = "logprob_gap_limit=100"  # this server's logprobs come from no model
    train(toy_config(*server[0], kind, scripted, "precision=bfloat16", "steps=1"), out := tmp_path / "run")
    assert {tensor.dtype for tensor in load_file(out / "served" / "step-1" / file).values()} == {dtype}
    assert sdk.load(out / "samples" / "step-1.jsonl")[0].turns[0].spans[0].weight_version == "step-1"
    assert ("pause" in server[1].calls) == (kind == "lora=null")


def test_an_adapter_gets_its_base_back_after_another_run_and_is_never_merged_into_bfloat16(server, tmp_path):
    overrides, controls = server
    controls.version, controls.faults["load adapter"] = "step-9", 404
    with pytest.raises(sdk.EngineError, match="--enable-lora"):
        train(toy_config(*overrides, "lora.rank=2", "precision=bfloat16"), tmp_path / "run")
    assert controls.version == "base"


def test_missing_mamba_kernels_are_named_and_matter_only_on_a_gpu(server, tmp_path, monkeypatch):
    hybrid, gpu = tiny_model(11, "nemotron_h"), torch.device("cuda")
    for package in "mamba_ssm", "causal_conv1d":
        monkeypatch.setitem(sys.modules, package, None)
    assert re.search("ok kernels Cannot import mamba_ssm .* causal_conv1d", dry_run(tmp_path / "run", *server[0])[0])
    assert not list(_mamba_kernels(tiny_model(11), gpu))

    monkeypatch.setitem(sys.modules, "mamba_ssm", types.ModuleType("mamba_ssm"))
    ((status, _, text),) = _mamba_kernels(hybrid, gpu)
    assert status == "warning" and text.startswith("Cannot import causal_conv1d")
    monkeypatch.setitem(sys.modules, "causal_conv1d", types.ModuleType("causal_conv1d"))
    assert [finding.status for finding in _mamba_kernels(hybrid, gpu)] == ["ok"]


def test_the_local_engine_is_refused_under_fsdp(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    monkeypatch.setenv("WORLD_SIZE", "2")
    result = CliRunner().invoke(app, ["train", str(CONFIG), "--out", str(tmp_path), "--dry-run"])
    assert "cannot sample from a sharded model" in str(result.exception)


@pytest.mark.parametrize(
    ("out", "overrides", "words"),
    [("file/run", [], "is no folder"), ("run", ["warm_start.until.rewad=1"], "Did you mean 'reward'")],
)
def test_what_would_stop_the_run_at_its_start_stops_the_dry_run(out, overrides, words, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(sdk.UsageError, match=words):
        list(rehearse(toy_config(*overrides), tmp_path / out, resume=False))


def test_null_empties_a_block():
    assert load_config(ROOT / "examples" / "wordle_tiny.yaml", ["env_options=null"]).env_options == {}
