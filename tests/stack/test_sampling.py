"""Kept sets, schemas and a teacher's scores on the real vLLM. Run with -s to see the gaps."""

import json
import re
import secrets

import httpx
import jsonschema
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.chat_env import Chat
from tests.support.programs import SMALL_MODEL, vllm_server
from tests.support.replaying import USUAL, asking_for, assert_replayed, assert_scored, branching
from tests.support.routers import router_config
from tests.support.scripted_engine import ScriptedEngine
from tokengym import sdk

PLAY = {"max_tokens": 12, "on_length": "continue", "seed": 0}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "colour": {"enum": ["red", "green", "blue"]},
        "legs": {"type": "integer", "minimum": 0, "maximum": 8},
    },
    "required": ["name", "colour", "legs"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype="float32")


@pytest.fixture(scope="module")
def masks_url():
    with vllm_server("--return-sampling-mask", "--logprobs-mode", "processed_logprobs") as url:
        yield url


@pytest.fixture(params=["vllm_url", "masks_url"])
def url(request):
    return request.getfixturevalue(request.param)


def policy_at(url, **options):
    return sdk.Policy.vllm(url, retries=0, **options)


def test_every_trained_logprob_is_replayed_and_without_the_sets_it_is_not(url, model, tmp_path):
    sdk.rollout(Chat, policy_at(url), 2, group_size=2, out=tmp_path / "run.jsonl", **USUAL, **PLAY)
    assert_replayed(sdk.load(tmp_path / "run.jsonl"), model)


def test_tokens_under_a_schema_are_replayed_too(url, model):
    assert_replayed(
        sdk.rollout(None, policy_at(url), [{}] * 4, agent=asking_for(SCHEMA), max_tokens=40, **USUAL), model
    )


def test_a_mask_also_gives_the_sets_of_top_p_alone_and_of_a_schema_alone(masks_url, model):
    assert_replayed(sdk.rollout(Chat, policy_at(masks_url), top_p=0.9, **PLAY), model)
    assert_replayed(sdk.rollout(None, policy_at(masks_url), [{}], agent=asking_for(SCHEMA), max_tokens=30), model)


def test_a_stock_server_leaves_those_untrained_or_refused(vllm_url):
    with pytest.raises(sdk.UsageError, match="--return-sampling-mask"):
        sdk.rollout(Chat, policy_at(vllm_url), top_p=0.9, **PLAY).to_torch()
    (episode,) = sdk.rollout(None, policy_at(vllm_url), [{}], agent=asking_for(SCHEMA), max_tokens=30)
    assert episode.turns[0].untrained_tokens and not episode.turns[0].spans


def test_100_finished_replies_obey_the_schema(vllm_url):
    batch = sdk.rollout(None, policy_at(vllm_url), [{}] * 110, agent=asking_for(SCHEMA), max_tokens=60, seed=0)
    assert [episode.error for episode in batch if episode.error] == []
    finished = [episode.messages[-1]["content"] for episode in batch if episode.turns[0].finish_reason == "stop"]
    print(f"\n{len(finished)} of {len(batch)} replies finished, and {len(set(finished))} differ")
    assert len(finished) >= 100
    for reply in finished:
        jsonschema.validate(json.loads(reply), SCHEMA)


def test_a_server_with_masks_samples_plainly_and_greedily_as_any_other_does(vllm_url, masks_url, model):
    for sampling in {}, {"temperature": 0}:
        stock, masked = (sdk.rollout(Chat, policy_at(url), **sampling, **PLAY) for url in (vllm_url, masks_url))
        assert masked[0].segments[0].token_ids == stock[0].segments[0].token_ids
        assert sdk.verify(masked, model, tolerance=1e-4).ok


def cache_hits(url):
    return float(re.search(r"^vllm:prefix_cache_hits_total\S* (\S+)", httpx.get(f"{url}/metrics").text, re.M)[1])


def student():
    """It says something new each time, so the teacher's server has none of it cached."""
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    return ScriptedEngine(tokenizer, lambda *_: f"The code is {secrets.token_hex(24)}.", odd_splits=False).policy()


def test_a_teachers_scores_are_a_forward_passes_and_the_trunk_is_computed_once(url, model):
    batch, before = sdk.rollout(None, student(), [{}], agent=branching), cache_hits(url)
    (episode,) = policy_at(url).score(batch, top_k=5)
    assert_scored([episode], model, 5)
    trunk, hits = episode.turns[0].spans[0].end, cache_hits(url) - before
    print(f"{len(episode.segments)} branches of a trunk of {trunk} tokens: {hits:.0f} tokens came from the cache")
    assert len(episode.segments) == 3 and hits >= 2 * (trunk // 32 * 32) > 0  # the cache holds blocks of 32


@pytest.mark.parametrize("backend", ["vllm_router", "smg"])
def test_sets_schemas_and_scores_cross_each_router(backend, url, model):
    with sdk.run_router(router_config(backend, [url])) as routed:
        policy = policy_at(routed, tokenizer=SMALL_MODEL)
        assert sdk.verify(sdk.rollout(Chat, policy, **PLAY), model, tolerance=1e-4).ok
        assert_replayed(sdk.rollout(None, policy, [{}], agent=asking_for(SCHEMA), max_tokens=30, **USUAL), model)
        assert_scored(sdk.rollout(None, student(), [{}], agent=branching, teacher=policy, teacher_top_k=2), model, 2)
