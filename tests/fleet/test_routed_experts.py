"""Routed experts, from each engine's wire to the tensors. The scripted ones are a function of the tokens so far."""

import asyncio
import base64
import contextlib
import io
import json

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from tests.support.chat_env import Chat
from tests.support.scripted_engine import ScriptedEngine, VllmWire, serving
from tests.support.sglang_wire import SglangWire
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk
from tokengym.sdk.policy import sampler_of


def experts_of(ids, count=256):
    """For 3 layers and 2 experts a token. It depends on each token and on all before it."""
    return (np.cumsum(ids)[:, None, None] + np.arange(6).reshape(3, 2)) % count


class Routed(ScriptedEngine):
    def __init__(self, script=lambda *_: "Let me think.</think>One. Two.", count=256, spoil=lambda experts: experts):
        super().__init__(hazard_tokenizer(), script)
        self.count, self.spoil = count, spoil

    async def generate(self, request):
        generation = await super().generate(request)
        if request.routed_experts_from is None:
            return generation
        read = request.prompt_ids + generation.token_ids[:-1]
        return replace(
            generation, routed_experts=self.spoil(experts_of(read, self.count)[request.routed_experts_from :])
        )


def policy_of(engine, **options):
    return sdk.Policy(engine, tokenizer=hazard_tokenizer(), routed_experts=True, **options)


def assert_aligned(batch, count=256):
    assert all(episode.reward is not None for episode in batch), batch[0].error
    padded = batch.to_torch(routed_experts=True)
    rows = zip(padded["input_ids"], padded["attention_mask"].sum(1), padded["routed_experts"], strict=True)
    for ids, length, experts in rows:
        assert experts.dtype == torch.int16 and (experts[length - 1 :] == -1).all()
        assert experts[: length - 1].tolist() == experts_of(ids[: length - 1].tolist(), count).tolist()
    for packed in batch.to_packed(2 * padded["input_ids"].shape[1], ranks=3, routed_experts=True):
        assert packed["routed_experts"].shape == (*packed["input_ids"].shape, 3, 2)
        for start, end in packed["cu_seqlens"].unfold(0, 2, 1) if packed["episode"][0] >= 0 else ():
            expected = experts_of(packed["input_ids"][0, start : end - 1].tolist(), count)
            assert packed["routed_experts"][0, start : end - 1].tolist() == expected.tolist()


async def branching(episode):
    ask = {"role": "user", "content": "Go on."}
    trunk = await episode.sample(episode.open([ask]))
    untrained = await episode.sample(trunk.then(ask), train=False)
    await asyncio.gather(*(episode.sample(turn.then(ask)) for turn in (trunk, untrained, untrained)))
    await episode.sample(episode.open([ask, {"role": "assistant", "content": "Well"}]))
    return 1


@pytest.mark.parametrize(
    ("policy_options", "options"),
    [
        ({}, {}),
        ({"history": "template"}, {}),
        ({"thinking_budget": 2}, {}),
        ({}, {"stop": "One"}),
        ({}, {"max_tokens": 1, "on_length": "continue"}),
        ({"thinking": False}, {"agent": branching}),
    ],
)
def test_they_stay_with_their_tokens_in_every_shape_of_episode_and_through_a_file(policy_options, options, tmp_path):
    batch = sdk.rollout(Chat, policy_of(Routed(), **policy_options), 2, out=tmp_path / "run.jsonl", **options)
    assert_aligned(batch)
    assert_aligned(sdk.load(tmp_path / "run.jsonl"))
    assert "routed_experts" not in batch.to_torch()


@pytest.mark.parametrize(("count", "size"), [(256, 1), (512, 2)])
def test_each_position_is_fetched_and_kept_once_in_as_few_bytes_as_will_do(count, size):
    batch = sdk.rollout(Chat, policy_of(engine := Routed(count=count)))
    assert_aligned(batch, count)
    read = len(batch[0].segments[0].token_ids) - 1
    assert sum(len(turn.routed_experts.data) for turn in batch[0].turns) == read * 6 * size
    assert (
        sum(len(sent.prompt_ids) + len(got.token_ids) - 1 - sent.routed_experts_from for sent, got in engine.log[1:])
        == read
    )


@pytest.mark.parametrize("keeps_them", [True, False])
async def test_a_turn_that_an_update_aborts_goes_on_with_them_or_starts_again_without(keeps_them):
    class Aborting(Routed):
        async def generate(self, request):
            whole = await super().generate(request)
            if len(self.log) != 2:
                return whole
            sampler_of(policy).weights.updates += 1  # as an update does that begins now
            experts = whole.routed_experts[: len(request.prompt_ids) + 1] if keeps_them else None
            return sdk.Generation(whole.token_ids[:2], whole.logprobs[:2], "abort", routed_experts=experts)

    batch = await sdk.arollout(Chat, policy := policy_of(Aborting()))
    assert len(batch[0].turns[0].spans) == 1 + keeps_them
    assert_aligned(batch)


@contextlib.contextmanager
def served(kind, folder):
    def add_npy(reply):
        (choice,), start = reply["choices"], wire.requests[-1][1]["routed_experts_prompt_start"]
        np.save(
            file := io.BytesIO(), experts_of(choice["prompt_token_ids"] + choice["token_ids"][:-1])[start:].astype("u1")
        )
        choice["routed_experts"] = base64.b64encode(file.getvalue()).decode()

    hazard_tokenizer().save_pretrained(folder)
    wire = VllmWire(Routed(), tamper=add_npy) if kind == "vllm" else SglangWire(Routed())
    with serving(wire.app) as url:
        yield getattr(sdk.Policy, kind)(url, tokenizer=folder, routed_experts=True)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_each_servers_form_is_read(kind, tmp_path):
    with served(kind, tmp_path) as policy:
        if kind == "sglang":
            with pytest.raises(sdk.UsageError, match="num_experts_per_tok"):
                sdk.rollout(Chat, policy)
        config = {"model_type": "llama", "num_hidden_layers": 3, "num_experts_per_tok": 2}
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert_aligned(sdk.rollout(Chat, policy))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda experts: None, "--enable-return-routed-experts"),
        (lambda experts: experts[1:], "of 2 tokens, and not of 3"),
        (lambda experts: experts.tolist(), "NumPy array"),
        (lambda experts: experts + 40_000, "routed experts from 4"),
    ],
)
def test_an_engine_that_gives_none_or_wrong_ones_is_refused_before_any_episode(spoil, cause):
    with pytest.raises(sdk.UsageError, match=cause):
        sdk.rollout(Chat, policy_of(Routed(spoil=spoil)))


def test_records_without_them_are_refused_and_so_is_a_file_with_some_cut_off(tmp_path):
    plain = sdk.rollout(Chat, sdk.Policy(Routed(), tokenizer=hazard_tokenizer()), out=tmp_path / "plain.jsonl")
    assert "routed_experts" not in (tmp_path / "plain.jsonl").read_text()
    routed = sdk.rollout(Chat, policy_of(Routed()), out=(file := tmp_path / "run.jsonl"))
    with pytest.raises(sdk.UsageError, match="Episode 1 holds no routed experts"):
        (routed + plain).to_torch(routed_experts=True)
    line = json.loads(file.read_text())
    line["turns"][0]["routed_experts"]["data"] = "AAAA"
    file.write_text(json.dumps(line) + "\n")
    with pytest.raises(sdk.UsageError, match=r"line 1.*3 bytes"):
        sdk.load(file)
