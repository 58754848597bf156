"""The local engine behind `rollout()`."""

import pytest
import torch

from tests.support.chat_env import Chat
from tests.support.exactness import largest_gap, tokenized_again
from tests.support.models import tiny_model
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk

PLAY = {"tasks": 3, "group_size": 4, "seed": 0, "max_tokens": 5, "on_length": "continue"}


@pytest.mark.parametrize("architecture", ["llama", "nemotron_h"])
def test_a_live_module_is_exact_before_and_after_an_optimizer_step(architecture):
    model = tiny_model(hazard_tokenizer(), architecture)
    policy, play = sdk.Policy.local(model, tokenizer=hazard_tokenizer()), PLAY | {"tasks": 1}
    before = sdk.rollout(Chat, policy, **play)
    assert largest_gap(model, before) < 1e-3
    ids = before.to_torch()["input_ids"]
    model(ids, labels=ids).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.01).step()
    after = sdk.rollout(Chat, policy, **play)
    assert largest_gap(model, after) < 1e-3 < largest_gap(model, before)
    for episode in after:
        first, second, _ = episode.turns
        assert second.cached_tokens >= first.spans[0].end - 1


def test_a_file_verifies_and_fails_once_its_odd_splits_are_tokenized_again(tmp_path):
    tokenizer, folder = hazard_tokenizer(), tmp_path / "model"
    model = tiny_model(tokenizer, "phi")  # Its output layer has a bias, to keep it to letters.
    model.lm_head.bias.data += torch.tensor([30 * tokenizer.decode([t]).isalpha() for t in range(len(tokenizer))])
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    batch = sdk.rollout(Chat, sdk.Policy.local(folder), out=tmp_path / "run.jsonl", temperature=0.7, **PLAY)
    assert sdk.verify(tmp_path / "run.jsonl").episodes == 12 and sdk.verify(batch).ok
    changed = [record for episode in batch if (record := tokenized_again(episode, tokenizer))]
    results = [sdk.verify(record) for record in changed]
    assert results and not any(results)
    assert results[0].mismatch.text == tokenizer.decode([results[0].mismatch.token_id])


def test_a_seed_gives_the_same_bits_and_other_concurrency_the_same_tokens():
    policy = sdk.Policy.local(tiny_model(hazard_tokenizer()), tokenizer=hazard_tokenizer())
    runs = [[e.segments[0] for e in sdk.rollout(Chat, policy, concurrency=n, **PLAY)] for n in (5, 5, 12)]
    assert runs[0] == runs[1]
    assert [segment.token_ids for segment in runs[0]] == [segment.token_ids for segment in runs[2]]
