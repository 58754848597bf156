"""Adapters and whole weights on real vLLM, and on Dynamo's own vLLM worker behind its real frontend."""

import copy
import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.alone import alone
from tests.support.chat_env import Chat
from tests.support.dynamo import dynamo_with_vllm
from tests.support.models import HYBRID_FOR_VLLM, save_tiny_model
from tests.support.processes import tokengym
from tests.support.programs import vllm_server
from tests.support.tokenizers import hazard_tokenizer
from tests.training.toy import metrics, toy_config
from tokengym import sdk
from tokengym.training.grpo.config import Lora
from tokengym.training.grpo.loop import train
from tokengym.training.grpo.models import add_lora

LORA = ("--enable-lora", "--max-loras", "2")
LLAMA = {"hidden_size": 64, "head_dim": 32}
PLAY = {"group_size": 2, "seed": 0, "max_tokens": 12, "on_length": "continue"}


def save_adapter(base, folder, seed):
    model = add_lora(AutoModelForCausalLM.from_pretrained(base), Lora(rank=8)).eval()
    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.05)
    model.save_pretrained(folder)
    return model


def sampled_by(version, episodes):
    """The episodes, with only what this version sampled left to be checked."""
    for episode in copy.deepcopy(episodes):
        spans = [span for turn in episode.turns for span in turn.spans]
        for span in spans:
            if span.weight_version != version:
                episode.segments[span.segment].loss_mask[span.start : span.end] = [0] * (span.end - span.start)
        yield episode


def swap_during_play(policy, base, tmp_path):
    adapters = {name: save_adapter(base, tmp_path / name, seed) for seed, name in enumerate("ab")}
    policy.load_adapter(tmp_path / "a")
    groups = sdk.stream(Chat, policy, tasks=48, concurrency=8, look_ahead=48, **PLAY)
    played = [*next(groups)]
    policy.load_adapter(tmp_path / "b")
    played += [episode for group in groups for episode in group]
    versions = [{span.weight_version for turn in episode.turns for span in turn.spans} for episode in played]
    assert {episode.error for episode in played} == {None} and all(v in versions for v in ({"a"}, {"a", "b"}, {"b"}))
    for name, other in "ab", "ba":
        own = sdk.Batch(sampled_by(name, played))
        right, wrong = sdk.verify(own, adapters[name]), sdk.verify(own, adapters[other])
        print(f"adapter {name}: {right} Under the other: {wrong.max_gap:.2g}")
        assert right.ok and wrong.max_gap > 0.5


def test_vllm_swaps_the_adapter_of_a_hybrid_model_during_play_and_doctor_sees_its_long_blocks(tmp_path):
    base = save_tiny_model(tmp_path / "base", hazard_tokenizer(), **HYBRID_FOR_VLLM | {"ssm_state_size": 1024})
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with vllm_server(*LORA, "--enable-prefix-caching", model=base, env=env, hybrid=True) as url:
        swap_during_play(sdk.Policy.vllm(url), base, tmp_path)
        (line,) = (line for line in tokengym("doctor", "--url", url).stdout.splitlines() if "prefix cache" in line)
    print(line)
    assert line.startswith("warning") and "--prefix-match-unit" in line


@pytest.mark.usefixtures("downloads")
@alone
def test_dynamos_own_worker_is_exact_through_a_refit_a_swap_and_training(tmp_path):
    tokenizer = hazard_tokenizer()
    base, new = (save_tiny_model(tmp_path / name, tokenizer, seed=n, **LLAMA) for n, name in enumerate(["base", "new"]))
    stops = [tokenizer.eos_token_id, *range(100, 130)]  # so many that a random model often stops on one
    Path(base, "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    with dynamo_with_vllm(base, "--enable-rl", *LORA) as dynamo:

        def new_policy():
            return sdk.Policy.dynamo(dynamo.url, discovery_url=dynamo.discovery_url, retries=1)

        before = sdk.rollout(Chat, policy := new_policy(), tasks=4, temperature=0.7, **PLAY)
        ends = {e.segments[0].token_ids[t.spans[-1].end - 1] for e in before for t in e.turns}
        assert {episode.error for episode in before} == {None} and ends & {*stops[1:]}
        print("before:", checked := sdk.verify(before, base))
        assert checked.ok and before.logprob_mode == "processed"

        policy.update_weights(new, version="refit")
        after = sdk.rollout(Chat, policy, tasks=4, **PLAY)
        print("after a refit:", checked := sdk.verify(after, new))
        assert checked.ok and not sdk.verify(after, base).ok
        assert {span.weight_version for e in after for turn in e.turns for span in turn.spans} == {"refit"}

        swap_during_play(policy, new, tmp_path)

        fleet = [
            "policy.thinking=false",
            "engine=dynamo",
            f"url={dynamo.url}",
            f"policy.discovery_url={dynamo.discovery_url}",
        ]
        for kind in "lora=null", "lora.rank=4":
            train(toy_config("untrained=null", f"model={base}", *fleet, kind), out := tmp_path / kind)
            print(kind, gaps := [line["max_logprob_gap"] for line in metrics(out, "train")])
            assert gaps == pytest.approx([0] * 4, abs=1e-3)
        assert [file.name for file in (out / "served").glob("*/*.safetensors")] == ["adapter_model.safetensors"]
