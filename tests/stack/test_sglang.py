"""The real SGLang, on a CPU, with a tiny random model. Run with -s to see the gaps."""

import subprocess
import sys
import threading
import time

import httpx
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.chat_env import Chat
from tests.support.models import forward_logprobs, save_tiny_model
from tests.support.programs import sglang_server
from tests.support.replaying import COLOUR, USUAL, asking_for, assert_replayed, assert_scored, branching
from tests.support.scripted_engine import ScriptedEngine
from tests.support.tokenizers import hazard_tokenizer
from tests.training.toy import metrics, toy_config
from tokengym import sdk
from tokengym.environments.core import background
from tokengym.sdk.policy import sampler_of
from tokengym.training.grpo.loop import train

SHAPE = {"head_dim": 32, "hidden_size": 64, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
CONTEXT, ADMIN_KEY = 1024, "for-tests"
PLAY = {"max_tokens": 8, "on_length": "continue"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The served model, and another like it."""
    return [
        save_tiny_model(tmp_path_factory.mktemp("tiny"), hazard_tokenizer(), "qwen3_moe", seed=n, **SHAPE)
        for n in (0, 1)
    ]


@pytest.fixture(scope="module")
def server(folders):
    lora = "--enable-lora", "--lora-backend=torch_native", "--max-lora-rank=8", "--lora-target-modules=o_proj"
    flags = f"--context-length={CONTEXT}", f"--admin-api-key={ADMIN_KEY}", "--enable-return-routed-experts"
    with sglang_server(folders[0], *flags, *lora, "--grammar-backend=llguidance") as url:
        yield url


@pytest.fixture
def url(server, folders, monkeypatch):
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", ADMIN_KEY)
    sdk.Policy.sglang(server).update_weights(folders[0], version="first")
    return server


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def gap(batch, model):
    """The largest, over the spans of the version that `model` is, if it is a dict."""
    gaps = []
    for episode in batch:
        assert episode.reward is not None, episode.error
        for span in (span for turn in episode.turns for span in turn.spans):
            segment, own = (
                episode.segments[span.segment],
                model[span.weight_version] if isinstance(model, dict) else model,
            )
            computed = forward_logprobs(own, segment.token_ids[: span.end])
            gaps += [abs(computed[at] - segment.logprobs[at]) for at in range(span.start, span.end)]
    print(f"\n{len(gaps)} tokens, largest gap {max(gaps):.1e}")
    return max(gaps)


def test_logprobs_are_those_of_a_forward_pass_and_later_turns_hit_the_cache(url, folders):
    batch = sdk.rollout(Chat, sdk.Policy.sglang(url), 2, group_size=2, **PLAY)
    assert gap(batch, load(folders[0])) < 1e-3
    assert all(episode.turns[-1].cached_tokens >= episode.turns[-2].spans[0].start for episode in batch)
    assert (batch[0].run.engine, batch[0].run.max_context) == ("sglang", CONTEXT)


def test_logprobs_come_after_the_temperature_and_are_not_called_processed_under_top_p_alone(url, folders):
    policy = sdk.Policy.sglang(url)
    tempered = sdk.rollout(Chat, policy, temperature=0.6, **PLAY)
    assert tempered.logprob_mode == "processed" and sdk.verify(tempered, folders[0]).ok
    assert gap(tempered, load(folders[0])) > 0.1
    truncated = sdk.rollout(Chat, policy, top_p=0.5, **PLAY)
    assert truncated.logprob_mode == "unknown" and gap(truncated, load(folders[0])) < 1e-3


def test_kept_sets_replay_with_and_without_a_schema(url, folders):
    policy, model = sdk.Policy.sglang(url, thinking=False, **USUAL), load(folders[0])
    assert_replayed(sdk.rollout(Chat, policy, 2, **PLAY), model)
    assert_replayed(batch := sdk.rollout(None, policy, [{}] * 4, agent=asking_for(COLOUR), max_tokens=40), model)
    assert "stop" in [episode.turns[0].finish_reason for episode in batch]  # the policy has checked those replies
    assert sdk.rollout(Chat, policy, top_k=5000, **PLAY)[0].turns[0].kept is None


def test_a_teachers_scores_are_a_forward_passes(url, folders):
    student = ScriptedEngine(hazard_tokenizer(), ["One thing.", "Another."]).policy()
    batch = sdk.rollout(None, student, [{}], agent=branching, teacher=sdk.Policy.sglang(url), teacher_top_k=3)
    assert_scored(batch, load(folders[0]), 3)


def test_a_stop_token_is_kept_and_the_context_is_filled_to_its_end(url):
    def generate(length, **fields):
        request = sdk.Request(prompt_ids=[5] * length, max_tokens=20, sampling=sdk.Sampling(temperature=0), **fields)
        return background.run(sampler_of(sdk.Policy.sglang(url)).generate(request))

    first = generate(4)
    stopped = generate(4, stop_token_ids=(first.token_ids[0],))
    assert (stopped.token_ids, stopped.finish_reason) == (first.token_ids[:1], "stop")
    assert (len((last := generate(CONTEXT - 10)).token_ids), last.finish_reason) == (10, "length")
    with pytest.raises(sdk.ContextOverflow):
        generate(CONTEXT - 2)


def test_an_update_reaches_a_warm_cache_and_the_model_keeps_its_name(url, folders):
    policy = sdk.Policy.sglang(url, model=folders[0])
    sdk.rollout(Chat, policy, seed=0, **PLAY)
    policy.update_weights(folders[1], version="second")
    batch = sdk.rollout(Chat, policy, seed=0, **PLAY)
    assert gap(batch, {"second": load(folders[1])}) < 1e-3 and gap(batch, load(folders[0])) > 0.1
    assert batch[0].run.model == folders[0]


def during_a_long_turn(url, policy, act):
    """Plays one turn, and calls `act` once the server has sampled some of it."""

    def when_sampling():
        while not httpx.get(f"{url}/v1/loads", timeout=60).json()["loads"][0]["num_running_reqs"]:
            time.sleep(0.01)
        act()

    (thread := threading.Thread(target=when_sampling, daemon=True)).start()
    batch = sdk.rollout(Chat, policy, [{"number": 1, "turns": 1}], max_tokens=400, temperature=0, on_length="continue")
    thread.join()
    return batch


@pytest.mark.parametrize("aborts", [False, True])
def test_a_turn_that_an_update_crosses_or_aborts_has_a_span_for_each_version(url, folders, aborts):
    def as_another_trainer_would():
        """SGLang's default pause aborts every request."""
        with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {ADMIN_KEY}"}, timeout=60) as client:
            client.post("/pause_generation", json={})
            client.post("/update_weights_from_disk", json={"model_path": folders[1], "weight_version": "second"})
            client.post("/continue_generation", json={})

    policy = sdk.Policy.sglang(url, retries=0, routed_experts=True)
    update = as_another_trainer_would if aborts else lambda: policy.update_weights(folders[1], version="second")
    batch = during_a_long_turn(url, policy, update)
    assert [span.weight_version for span in batch[0].turns[0].spans] == ["first", "second"]
    assert gap(batch, {"first": load(folders[0]), "second": load(folders[1])}) < 1e-3
    assert batch.to_torch(routed_experts=True)["routed_experts"][0, :-1].min() >= 0


def test_a_wrong_admin_key_changes_nothing(url, folders):
    policy = sdk.Policy.sglang(url, admin_api_key="another key")
    with pytest.raises(sdk.EngineError, match="`admin_api_key`"):
        policy.update_weights(folders[1])
    assert gap(sdk.rollout(Chat, policy, **PLAY), {"first": load(folders[0])}) < 1e-3


def test_a_partial_folder_is_refused_after_an_update_has_renamed_the_model(url, folders, tmp_path):
    policy = sdk.Policy.sglang(url)
    policy.update_weights(folders[1], version="second")
    (worker,) = background.run(sampler_of(policy).engine.list_workers())
    assert background.run(worker.served_model()).source == folders[0]
    model = load(folders[0])
    model.save_pretrained(tmp_path, state_dict={k: v for k, v in model.state_dict().items() if "1.mlp" not in k})
    with pytest.raises(sdk.UsageError, match="only part of the served model"):
        sdk.Policy.sglang(url).update_weights(tmp_path)
    assert gap(sdk.rollout(Chat, policy, **PLAY), {"second": load(folders[1])}) < 1e-3


def test_another_process_sees_a_pause(url):
    engine = sampler_of(sdk.Policy.sglang(url)).engine
    with sdk.Policy.sglang(url).paused():
        assert background.run(engine.is_paused())
    assert not background.run(engine.is_paused())


def test_routed_experts_are_those_of_the_models_own_routers(url, folders):
    batch = sdk.rollout(Chat, sdk.Policy.sglang(url, routed_experts=True), 2, group_size=2, **PLAY)
    tensors, model = batch.to_torch(routed_experts=True), load(folders[0])
    for ids, mask, experts in zip(
        tensors["input_ids"], tensors["attention_mask"], tensors["routed_experts"], strict=True
    ):
        read = ids[: mask.sum() - 1]
        chosen = torch.stack(model(read[None], output_router_logits=True).router_logits, 1).topk(2).indices
        assert torch.equal(experts[: len(read)].sort().values.long(), chosen.sort().values)


def test_an_adapter_samples_and_is_replaced(url, folders, tmp_path):
    policy = sdk.Policy.sglang(url)
    for step in range(2):
        torch.manual_seed(step)
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["o_proj"], init_lora_weights=False)
        (model := peft.get_peft_model(load(folders[0]), config)).save_pretrained(tmp_path / str(step))
        policy.load_adapter(tmp_path / str(step))
        batch = sdk.rollout(Chat, policy, seed=0, **PLAY)
        assert gap(batch, {str(step): model}) < 1e-3 and gap(batch, load(folders[0])) > 0.05
    assert len(httpx.get(f"{url}/v1/models").json()["data"]) == 2


def test_the_commands_take_it(url, tmp_path):
    def run(*words):
        command = [sys.executable, "-m", "tokengym", *words, "--engine", "sglang", "--url", url]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    run("doctor")
    run(
        "rollout",
        "tests.support.chat_env:Chat",
        "--tasks=1",
        "--max-tokens=4",
        "--routed-experts",
        "--out",
        tmp_path / "a.jsonl",
    )
    assert sdk.load(tmp_path / "a.jsonl").to_torch(routed_experts=True)["routed_experts"].shape[2:] == (2, 2)


def test_the_grpo_loop_trains_through_it(url, folders, tmp_path):
    served = "untrained=null", f"model={folders[0]}", "engine=sglang", f"url={url}"
    train(toy_config(*served, "policy.thinking=false", "steps=2"), tmp_path)
    lines = metrics(tmp_path, "train")
    assert len(lines) == 2 and all(line["trained_tokens"] and line["max_logprob_gap"] < 1e-3 for line in lines)
    samples = sdk.load(tmp_path / "samples" / "step-2.jsonl")
    assert gap(samples, {"step-2": load(tmp_path / "model")}) < 1e-3 and gap(samples, load(folders[0])) > 0.02
