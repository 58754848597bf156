"""SmolLM2 in float32, on multi-turn episodes. Run with -s to see the gaps."""

import functools
import runpy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.chat_env import Chat
from tests.support.exactness import largest_gap, tokenized_again
from tests.support.processes import ROOT
from tests.support.programs import SMALL_MODEL
from tokengym import sdk

# A high temperature makes odd token splits common. Logprobs stay the model's own.
PLAY = {"tasks": 2, "group_size": 3, "seed": 0, "max_tokens": 12, "on_length": "continue", "temperature": 2.0}


@pytest.fixture
def model():
    return AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32)


def check(name, batch, model):
    assert [len(episode.turns) for episode in batch] == [3] * len(batch), batch[0].error
    gap, tokens = largest_gap(model, batch), sum(sum(episode.segments[0].loss_mask) for episode in batch)
    print(f"\n{name}: largest gap {gap:.1e} over {tokens} tokens")
    assert gap < 1e-3


@pytest.mark.parametrize("engine", ["local", "vllm"])
def test_one_pass_gives_every_logprob_unless_odd_splits_are_tokenized_again(engine, model, request):
    local = sdk.Policy.local(SMALL_MODEL, logprob_mode="raw")
    policy = sdk.Policy.vllm(request.getfixturevalue("vllm_url")) if engine == "vllm" else local
    batch = sdk.rollout(Chat, policy, **PLAY)
    check(engine, batch, model)
    assert sdk.verify(batch[:2], model).ok
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    changed = [record for episode in batch if (record := tokenized_again(episode, tokenizer))]
    results = [sdk.verify(record, model) for record in changed]
    print(f"{engine}, tokenized again: largest gaps {[round(result.max_gap, 2) for result in results]}")
    assert results and not any(results)


def test_vllm_reports_cached_tokens_on_later_turns(vllm_url):
    # vLLM caches whole blocks, so the first prompt must be longer than one.
    task = {"number": 7, "input": "Name one thing that you like. " + "Be brief and kind. " * 30}
    (episode,) = sdk.rollout(Chat, sdk.Policy.vllm(vllm_url), [task], max_tokens=4, on_length="continue")
    counts = [(turn.cached_tokens, turn.spans[0].start) for turn in episode.turns]
    print(f"\nvllm, (cached, prompt) tokens by turn: {counts}")
    assert len(counts) == 3 and all(0 < cached < prompt for cached, prompt in counts[1:])


def test_a_live_module_is_exact_after_an_optimizer_step(model):
    policy, play = sdk.Policy.local(model.train()), PLAY | {"tasks": 1, "group_size": 2, "temperature": 1.0}
    before = sdk.rollout(Chat, policy, **play)
    ids = torch.tensor([before[0].segments[0].token_ids])
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1e-2).step()
    after = sdk.rollout(Chat, policy, **play)
    assert model.training
    check("local, after an optimizer step", after, model.eval())
    assert not sdk.verify(before[0], model).ok


def test_compaction_plays_past_the_context_window_on_vllm(vllm_url, model):
    agent = functools.partial(runpy.run_path(ROOT / "examples/agents/compaction.py")["agent"], budget=110)
    policy, play = sdk.Policy.vllm(vllm_url), {"max_context": 200, "max_tokens": 12, "on_length": "continue", "seed": 0}
    assert sdk.rollout(Chat, policy, [{"number": 7, "turns": 10}], **play)[0].stop_reason == "context"
    (episode,) = sdk.rollout(Chat, policy, [{"number": 7, "turns": 10}], agent=agent, **play)
    print(f"\ncompaction, {len(episode.segments)} segments: {(result := sdk.verify(episode, model))}")
    assert episode.stop_reason == "done" and len(episode.segments) > 1 and result.ok
