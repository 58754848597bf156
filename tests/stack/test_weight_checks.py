"""A real vLLM is sent folders that it would load wrongly, and plays on with the weights that it had."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.chat_env import Chat
from tests.support.models import save_tiny_model, tiny_model
from tests.support.processes import tokengym
from tests.support.programs import SMALL_MODEL, vllm_server
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk

SHAPE = {"hidden_size": 64, "head_dim": 32}
PLAY = {"seed": 0, "on_length": "continue", "max_tokens": 4}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("served"), hazard_tokenizer(), **SHAPE)


@pytest.fixture(scope="module")
def url(served):
    with vllm_server("--served-model-name", "a", "b", "--kv-cache-memory-bytes", "100000000", model=served) as url:
        yield url


def versions(batch):
    return {span.weight_version for episode in batch for turn in episode.turns for span in turn.spans}


def test_a_partial_folder_and_a_wrong_type_are_refused_and_play_goes_on_with_the_old_weights(url, served, tmp_path):
    model = tiny_model(hazard_tokenizer(), seed=1, **SHAPE)
    weights = model.state_dict()
    bad = {
        "num_hidden_layers is 1, not 2": tiny_model(hazard_tokenizer(), seed=1, num_hidden_layers=1, **SHAPE),
        "hidden_size is 32, not 64": tiny_model(hazard_tokenizer(), seed=1),
    }
    changed = {
        "lacks model.layers.1": {name: value for name, value in weights.items() if "layers.1." not in name},
        "lacks model.norm.weight": {name: value for name, value in weights.items() if name != "model.norm.weight"},
        "F8_E4M3": {name: value.to(torch.float8_e4m3fn) for name, value in weights.items()},
        "I8": {name: value.to(torch.int8) for name, value in weights.items()},
    }
    folders = {cause: tmp_path / str(number) for number, cause in enumerate([*bad, *changed])}
    for cause, folder in folders.items():
        bad.get(cause, model).save_pretrained(folder, state_dict=changed.get(cause))

    policy = sdk.Policy.vllm(url, model="a", thinking=False, retries=0)
    with ThreadPoolExecutor() as pool:
        playing = pool.submit(sdk.rollout, Chat, policy, tasks=8, concurrency=1, **PLAY)
        for cause, folder in folders.items():
            with pytest.raises(sdk.UsageError, match=cause):
                policy.update_weights(folder)
    for batch in playing.result(), sdk.rollout(Chat, policy, tasks=8, **PLAY):
        print(checked := sdk.verify(batch, served))
        assert (checked.ok, checked.episodes, versions(batch)) == (True, 8, {"default"})

    # Another plain type is no fault: the server casts it.
    model.bfloat16().save_pretrained(whole := tmp_path / "whole")
    policy.update_weights(whole)
    batch = sdk.rollout(Chat, policy, tasks=8, **PLAY)
    print(checked := sdk.verify(batch, AutoModelForCausalLM.from_pretrained(whole, dtype=torch.float32)))
    assert (checked.ok, versions(batch)) == (True, {"whole"})


def test_two_served_names_are_one_model(url):
    done = tokengym("doctor", "--url", url, timeout=900)
    assert "a, b are one model" in done.stdout, done.stdout + done.stderr


def test_a_model_that_is_served_by_its_hub_name_is_compared(vllm_url, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(SMALL_MODEL)
    model.save_pretrained(tmp_path, state_dict={k: v for k, v in model.state_dict().items() if "layers.7." not in k})
    with pytest.raises(sdk.UsageError, match=rf"{SMALL_MODEL}\): it lacks model.layers.7"):
        sdk.Policy.vllm(vllm_url).update_weights(tmp_path)
    assert httpx.get(f"{vllm_url}/weight_info", timeout=60).json()["weight_version"] == "default"
