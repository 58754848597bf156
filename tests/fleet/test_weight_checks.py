"""A folder must be a whole copy of the served model. tests/stack/test_weight_checks.py has the real vLLM."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from aiohttp import web
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.models import tiny_model
from tests.support.scripted_engine import ScriptedEngine, serving
from tests.support.scripted_fleet import PausableVllm
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk

DOWN = "model.layers.1.mlp.down_proj.weight"
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
TOWER = {"model.visual.blocks.0.weight": torch.ones(2, 2), "model.visual.blocks.1.weight": torch.ones(2, 2)}
FP8 = {"quantization_config": {"quant_method": "fp8"}}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    tiny_model(64).save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.fixture
def copy(llama, tmp_path):
    """Copies the model, with `change` applied to its tensors and `config` to its config."""

    def make(name, change=lambda tensors: tensors, config=None):
        folder = Path(shutil.copytree(llama, tmp_path / name))
        save_file(change(load_file(llama / "model.safetensors")), folder / "model.safetensors")
        settings = json.loads((llama / "config.json").read_text()) | (config or {})
        (folder / "config.json").write_text(json.dumps(settings))
        return folder

    return make


def unchanged(tensors):
    return tensors


def without(part):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if part not in name}


def adding(more):
    return lambda tensors: tensors | more


def renaming(old, new):
    return lambda tensors: {name.replace(old, new, 1): tensor for name, tensor in tensors.items()}


def cast(dtype, part=""):
    return lambda tensors: {name: tensor.to(dtype) if part in name else tensor for name, tensor in tensors.items()}


def quantized(tensors, dtype=torch.float8_e4m3fn, scale="_scale"):
    return cast(dtype, "proj")(tensors) | {name + scale: torch.ones(1) for name in tensors if "proj" in name}


def vllm(source, **model_config):
    """A worker that started from `source`. With a `model_config`, it shows that as vLLM's dev mode does."""

    async def server_info(_):
        return web.json_response({"vllm_config": {"model_config": {"model": str(source)} | model_config}})

    worker = PausableVllm(ScriptedEngine(hazard_tokenizer(), ["Hi."]), root=str(source))
    if model_config:
        worker.app.router.add_get("/server_info", server_info)
    return worker


@contextlib.contextmanager
def policy_of(*workers):
    with contextlib.ExitStack() as stack:
        urls = [stack.enter_context(serving(worker.app)) for worker in workers]
        yield sdk.Policy.vllm(urls[0], workers=urls)


def assert_refused(folder, cause, *workers):
    with policy_of(*workers) as policy, pytest.raises(sdk.UsageError, match=cause):
        policy.update_weights(folder)
    assert not any(worker.controls.calls for worker in workers)


def assert_loaded(folder, worker):
    with policy_of(worker) as policy:
        policy.update_weights(folder)
    assert worker.controls.folder == str(folder)


@pytest.mark.parametrize(
    ("change", "config", "cause"),
    [
        (without("layers.1."), {"num_hidden_layers": 1}, "num_hidden_layers is 1, not 2"),
        (unchanged, {"model_type": "granite"}, "model_type is granite, not llama"),
        (unchanged, {"rope_theta": 5e5}, "rope_theta is 500000"),
        (unchanged, {"num_attention_heads": 1}, "num_attention_heads is 1"),
        (without("layers.1."), {}, "only part.*layers.1.input_layernorm.weight and 8 more"),
        (without(DOWN), {}, f"only part.*lacks {DOWN}"),
        (without(HEAD), {"tie_word_embeddings": True}, f"lacks {HEAD}"),
        (renaming("model.", ""), {}, "only part"),
        (adding({"v_head.weight": torch.ones(1, 32)}), {}, "no place for v_head.weight"),
        (adding({DOWN: torch.ones(32, 8)}), {}, r"is \[32, 8\], not \[32, 64\]"),
        (cast(torch.int8), {}, r"quantized weights \(I8\)"),
        (cast(torch.int32, "model.norm"), {}, "has the type I32, not F32"),
        (quantized, FP8, r"quantized weights \(fp8\)"),
    ],
)
def test_what_is_not_the_served_model_is_refused_before_any_pause(change, config, cause, copy, llama):
    assert_refused(copy("new", change, config), cause, vllm(llama))


@pytest.mark.parametrize(
    ("change", "config", "cause"),
    [
        (unchanged, {}, "plain weights"),
        (unchanged, FP8, "plain weights"),
        (cast(torch.float8_e4m3fn, "proj"), FP8, "lacks.*weight_scale"),
        (lambda tensors: quantized(tensors, scale="_scale_inv"), FP8, "lacks.*weight_scale"),
        (lambda tensors: quantized(tensors, torch.int8), FP8, "has the type I8, not F8_E4M3"),
        (quantized, {"quantization_config": {"quant_method": "awq"}}, "with awq, not fp8"),
    ],
)
def test_an_fp8_server_takes_only_weights_that_are_quantized_alike(change, config, cause, copy):
    served = copy("served", quantized, FP8)
    assert_refused(copy("new", change, config), cause, vllm(served))
    assert_loaded(copy("alike", quantized, FP8), vllm(served))


@pytest.mark.parametrize(
    ("served", "config", "new"),
    [
        (unchanged, {}, cast(torch.bfloat16)),
        (cast(torch.bfloat16), {}, unchanged),
        (without(HEAD), {"tie_word_embeddings": True}, unchanged),
        (unchanged, {"tie_word_embeddings": True}, without(HEAD)),
        (adding(TOWER), {}, unchanged),
        (lambda tensors: renaming("model.", "model.language_model.")(tensors) | TOWER, {}, unchanged),
        (adding(TOWER), {}, adding(renaming("model.", "")(TOWER))),
        (adding({"mtp.fc.weight": torch.ones(2, 2)}), {}, unchanged),
        (adding({"model.layers.2.eh_proj.weight": torch.ones(2, 2)}), {"num_nextn_predict_layers": 1}, unchanged),
        (adding({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}), {}, unchanged),
        (renaming("model.", "backbone."), {}, unchanged),
    ],
)
def test_what_a_trainer_rightly_changes_or_leaves_out_is_loaded(served, config, new, copy):
    assert_loaded(copy("new", new, config), vllm(copy("served", served, config)))


def test_a_tied_head_cannot_be_untied_or_stand_for_the_embedding(copy):
    tied = {"tie_word_embeddings": True}
    served = copy("served", without(HEAD), tied)
    assert_refused(copy("untied"), "a head of its own", vllm(served))
    assert_refused(copy("head", without(EMBEDDING), tied), f"lacks {EMBEDDING}", vllm(served))


def test_a_tower_comes_whole_or_not_at_all(copy):
    half = adding(without("blocks.1")(TOWER))
    assert_refused(copy("new", half), "tower has 4 values, not 8", vllm(copy("served", adding(TOWER))))


@pytest.mark.parametrize(("architecture", "config"), [("qwen3_moe", EXPERTS), ("nemotron_h", {}), ("gpt2", {})])
def test_a_model_that_was_loaded_and_saved_again_in_shards_is_loaded(architecture, config, tmp_path):
    tiny_model(64, architecture, **config).save_pretrained(served := tmp_path / "served")
    AutoModelForCausalLM.from_pretrained(served).save_pretrained(new := tmp_path / "new", max_shard_size="20KB")
    assert_loaded(new, vllm(served))
    assert_loaded(new, vllm("/only/on/the/worker"))


def test_a_pickled_folder_is_compared_too(copy, llama):
    def pickled(folder):
        torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
        return folder

    assert_refused(pickled(copy("part", without(DOWN))), f"lacks {DOWN}", vllm(llama))
    assert_loaded(pickled(copy("whole")), vllm(llama))


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    """A Hub with one model, `acme/tiny`, and an empty cache. Yields the requests for its weights."""
    asked = []

    async def resolve(request):
        file = llama / request.match_info["file"]
        if not file.exists():
            return web.Response(status=404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": "a" * 40})
        if file.suffix == ".safetensors" and request.method == "GET":
            asked.append(request.headers.get("Range"))
        headers = {"X-Repo-Commit": "a" * 40, "ETag": file.stem}
        return web.Response(body=file.read_bytes()[request.http_range], headers=headers)

    app = web.Application()
    app.router.add_get("/acme/tiny/resolve/{revision}/{file}", resolve)
    with serving(app) as url:
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        yield asked


def test_a_hub_model_is_compared_by_its_headers_which_are_fetched_once(hub, copy):
    with policy_of(worker := vllm("acme/tiny")) as policy:
        with pytest.raises(sdk.UsageError, match=rf"acme/tiny\): it lacks {DOWN}"):
            policy.update_weights(copy("part", without(DOWN)))
        assert worker.controls.calls == []
        policy.update_weights(copy("whole"))
    assert len(hub) == 1 and hub[0].startswith("bytes=0-")


def test_every_worker_is_compared(copy, llama):
    workers = vllm(llama, quantization=None), vllm(copy("fp8", quantized, FP8), quantization="fp8")
    assert_refused(copy("new"), "plain weights", *workers)


def test_a_server_that_quantizes_as_it_loads_takes_plain_weights(copy, llama):
    assert_loaded(plain := copy("new"), vllm(llama, quantization="fp8"))
    assert_refused(plain, "plain weights", vllm(llama, quantization="fp8", hf_overrides=FP8))


@pytest.mark.parametrize(
    ("change", "quantization", "cause"),
    [
        (without("layers.1."), None, "lacks layer 1"),
        (without(DOWN), None, "only part of the model in its config.json"),
        (quantized, None, "quantized weights"),
        (unchanged, "fp8", "plain weights"),
    ],
)
def test_without_the_served_files_the_config_and_the_worker_still_tell(change, quantization, cause, copy):
    assert_refused(copy("new", change), cause, vllm("/only/on/the/worker", quantization=quantization))


def test_a_folder_saved_over_the_served_one_is_not_compared_with_itself(copy):
    folder = copy("served", without(DOWN))
    assert_refused(folder, "only part", vllm(folder))


@pytest.mark.parametrize("was_readable", [True, False])
def test_the_served_model_is_remembered_once_its_files_are_gone(was_readable, copy, caplog):
    served = copy("served")
    with policy_of(vllm(served if was_readable else "/only/on/the/worker")) as policy:
        policy.update_weights(copy("first"))
        shutil.rmtree(served)
        with pytest.raises(sdk.UsageError, match="num_hidden_layers is 1, not 2"):
            policy.update_weights(copy("second", without("layers.1."), {"num_hidden_layers": 1}))
    assert ("was not compared" in caplog.text) != was_readable


def test_a_smaller_model_that_was_saved_over_the_served_folder_is_refused(copy):
    served = copy("served")
    with policy_of(vllm(served)) as policy:
        hazard_tokenizer().save_pretrained(served)
        sdk.rollout("wordle", policy, max_steps=1)
        tiny_model(64, num_hidden_layers=1).save_pretrained(served)
        with pytest.raises(sdk.UsageError, match="num_hidden_layers is 1, not 2"):
            policy.update_weights(served)
        policy.update_weights(copy("right"))
