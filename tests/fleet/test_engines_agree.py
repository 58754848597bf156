"""One model gives the same records on every engine."""

import contextlib
import json
import warnings

import pytest
import torch

from tests.support.chat_env import Chat
from tests.support.models import forward_logprobs, tiny_model
from tests.support.scripted_engine import ScriptedEngine, VllmWire, serving
from tests.support.scripted_fleet import DynamoBackend, DynamoWire
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk

SECOND_STOP = hazard_tokenizer().pad_token_id


@contextlib.contextmanager
def served(kind, script, **options):
    engine = ScriptedEngine(hazard_tokenizer(), script)
    with serving(VllmWire(engine).app) if kind == "vllm" else DynamoWire(DynamoBackend(engine)).serving() as url:
        yield getattr(sdk.Policy, kind)(url, **{"tokenizer": hazard_tokenizer(), "retries": 0} | options)


def assert_every_turn_stops_on_the_second(policy):
    (episode,) = sdk.rollout(Chat, policy, max_tokens=5)
    assert [(turn.finish_reason, turn.missing_stop_token) for turn in episode.turns] == [("stop", False)] * 3
    assert [message["content"] for message in episode.messages if message["role"] == "assistant"] == [""] * 3
    (segment,) = episode.segments
    assert [id_ for id_, mask in zip(segment.token_ids, segment.loss_mask, strict=True) if mask] == [SECOND_STOP] * 3


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
@pytest.mark.parametrize("kind", ["vllm", "dynamo"])
def test_a_server_stops_at_each_token_that_the_model_declares(kind, file, tmp_path):
    hazard_tokenizer().save_pretrained(tmp_path)
    declared = {"model_type": "llama", "eos_token_id": [hazard_tokenizer().eos_token_id, SECOND_STOP]}
    (tmp_path / file).write_text(json.dumps(declared))
    with served(kind, [[SECOND_STOP]], tokenizer=tmp_path, thinking=False) as policy:
        assert_every_turn_stops_on_the_second(policy)


def test_so_does_the_local_engine():
    model = tiny_model(hazard_tokenizer(), "phi")
    model.lm_head.bias.data[SECOND_STOP] = 50
    model.generation_config.eos_token_id = [hazard_tokenizer().eos_token_id, SECOND_STOP]
    assert_every_turn_stops_on_the_second(sdk.Policy.local(model, tokenizer=hazard_tokenizer(), thinking=False))


@pytest.mark.parametrize(("kind", "stand_in"), [("vllm", -9999.0), ("dynamo", -1e30)])
def test_a_stand_in_for_minus_infinity_is_never_recorded(kind, stand_in):
    with served(kind, [sdk.Generation([hazard_tokenizer().eos_token_id], [stand_in])]) as policy:
        (episode,) = sdk.rollout(Chat, policy)
    assert (episode.reward, episode.segments) == (None, []) and "not finite" in episode.error


def test_nor_is_one_trained_on_from_an_older_file():
    with served("vllm", ["Hi."]) as policy:
        batch = sdk.rollout(Chat, policy, tasks=2)
    batch[1].segments[0].logprobs[batch[1].turns[0].spans[0].start] = -9999.0
    with pytest.raises(sdk.UsageError, match="Episode 1 has a logprob that is not finite"):
        batch.to_torch()


def play_locally(mode, **sampling):
    policy = sdk.Policy.local(model := tiny_model(hazard_tokenizer()), tokenizer=hazard_tokenizer(), logprob_mode=mode)
    return model, sdk.rollout(Chat, policy, group_size=2, seed=0, max_tokens=4, on_length="continue", **sampling)


@pytest.mark.parametrize(("mode", "other"), [("raw", "processed"), ("processed", "raw")])
def test_the_batch_says_how_a_trainer_gets_its_logprobs_and_refuses_the_other_way(mode, other):
    model, batch = play_locally(mode, temperature=0.7)
    assert batch.logprob_mode == mode and sdk.verify(batch, model).ok
    tensors = batch.to_torch(logprob_mode=mode)
    ids, trained = tensors["input_ids"], tensors["loss_mask"][:, 1:].bool()
    logits = model(ids).logits[:, :-1] / tensors["temperature"][:, 1:, None]
    own = logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    torch.testing.assert_close(own[trained], tensors["logprobs"][:, 1:][trained], atol=1e-4, rtol=0)
    if mode == "raw":
        with pytest.raises(sdk.UsageError, match="logprobs are raw"):
            batch.to_torch()
    with pytest.raises(sdk.UsageError, match=f"cannot be taken as {other}"):
        batch.to_torch(logprob_mode=other)


def test_where_sampling_changes_nothing_the_modes_agree_in_silence():
    model, batch = play_locally("processed")
    (segment,) = batch[0].segments
    plain = torch.tensor(forward_logprobs(model, segment.token_ids)) * torch.tensor(segment.loss_mask)
    assert segment.logprobs == pytest.approx(plain.tolist(), abs=1e-4)
    with warnings.catch_warnings(action="error"):
        assert all(batch.to_torch(logprob_mode=mode) for mode in (None, "raw", "processed"))


@pytest.mark.filterwarnings("ignore:With top_p")
def test_processed_logprobs_are_renormalised_over_what_top_k_and_top_p_leave():
    model, batch = play_locally("processed", top_k=5, top_p=0.8)
    assert sdk.verify(batch, model).ok
    assert min(batch[0].segments[0].logprobs) > -3 > min(play_locally("raw", top_k=5)[1][0].segments[0].logprobs)
