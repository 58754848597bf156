import contextlib
import itertools

import pytest
from aiohttp import web

from tests.support.scripted_engine import ScriptedEngine, assert_exact, wordle_script
from tests.support.scripted_fleet import DynamoBackend, DynamoWire
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk

CHUMP = [{"custom_target": "chump"}]


@contextlib.contextmanager
def dynamo(script=None, *, wire=None, tamper=None, **options):
    engine = ScriptedEngine(hazard_tokenizer(), script or wordle_script())
    frontend = DynamoWire(DynamoBackend(engine), tamper=tamper, **wire or {})
    with frontend.serving() as url:
        yield sdk.Policy.dynamo(url, tokenizer=hazard_tokenizer(), thinking=False, **options), frontend, engine


def data(reply):
    return reply["nvext"]["engine_data"]


def drop_last_token(reply):
    data(reply)["completion_token_ids"].pop()
    data(reply)["completion_logprobs"].pop()
    reply["usage"]["completion_tokens"] -= 1


def test_tokens_are_exact_and_only_engine_data_is_asked_for():
    with dynamo() as (policy, wire, engine):
        batch = sdk.rollout("wordle", policy, tasks=CHUMP, group_size=3)
    assert_exact(batch, engine.log)
    assert [(len(episode.turns), len(episode.segments), episode.run.engine) for episode in batch] == [
        (6, 1, "dynamo")
    ] * 3
    for _, body in wire.requests:
        assert body["nvext"]["extra_fields"] == ["engine_data"]
        assert body["messages"] == [{"role": "user", "content": "."}]
        assert body.items() >= {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}.items()
        assert not {"return_token_ids", "stop"} & body.keys()


@pytest.mark.parametrize("header", ["X-Dynamo-Session-ID", "X-Session-ID", "X-SMG-Routing-Key"])
def test_every_turn_of_an_episode_has_its_own_episodes_key(header):
    with dynamo() as (policy, wire, _):
        for _ in range(2):
            sdk.rollout("wordle", policy, tasks=CHUMP, group_size=2, seed=0)
    keys = [headers[header] for headers, _ in wire.requests]
    assert [keys.count(key) for key in set(keys)] == [6] * 4


def test_the_choices_own_logprobs_are_never_read():
    with dynamo(tamper=lambda reply: reply["choices"][0]["logprobs"]["content"].pop()) as (policy, _, engine):
        assert_exact(sdk.rollout("wordle", policy, tasks=CHUMP), engine.log)


@pytest.mark.parametrize(
    ("tamper", "cause"),
    [
        (lambda r: r.pop("nvext"), "DYN_DISABLE_FRONTEND_NVEXT"),
        (lambda r: r.update(nvext={}), "dynamo.vllm"),
        (lambda r: data(r).pop("completion_token_ids"), "no token IDs"),
        (lambda r: data(r).pop("prompt_token_ids"), "no token IDs"),
        (lambda r: data(r).update(prompt_token_ids=[1, 2]), "another prompt"),
        (lambda r: data(r).pop("completion_logprobs"), "but 0 logprobs"),
        (lambda r: data(r)["completion_logprobs"].pop(), "logprobs in `engine_data`"),
        (lambda r: data(r)["completion_logprobs"].__setitem__(0, -1e30), "not finite"),
        (lambda r: r["usage"].update(completion_tokens=999), "counted 999"),
        (lambda r: data(r).update(finished=False), "did not finish"),
        (lambda r: data(r).update(completion_token_ids=[], completion_logprobs=[]), "cancelled"),
        (drop_last_token, "cancelled"),
        (lambda r: web.Response(status=404), "no worker"),
        (lambda r: web.Response(status=400, text="Unsupported parameter(s): `no_stop_trim`"), "DYN_IGNORE_OPENAI"),
    ],
)
def test_a_reply_that_cannot_be_trusted_is_an_error_that_names_the_cause(tamper, cause):
    with dynamo(tamper=tamper, retries=0) as (policy, _, _):
        (episode,) = sdk.rollout("wordle", policy, tasks=CHUMP)
    assert (episode.stop_reason, episode.reward, episode.segments) == ("error", None, [])
    assert cause in episode.error


@pytest.mark.parametrize("fault", [drop_last_token, lambda r: web.Response(status=404)])
def test_a_cancellation_or_a_moment_without_workers_is_tried_again(fault):
    faults = [fault]
    with dynamo(["Bye."], tamper=lambda r: faults.pop()(r) if faults else None) as (policy, wire, engine):
        batch = sdk.rollout("wordle", policy)
    assert len(wire.requests) == 2
    assert_exact(batch, engine.log[1:])


def test_a_back_end_that_leaves_the_stop_token_out_gets_one_untrained_and_is_marked():
    with dynamo(tamper=drop_last_token, allow_missing_stop_token=True) as (policy, _, _):
        (episode,) = sdk.rollout("wordle", policy, tasks=CHUMP)
    (segment,), eos = episode.segments, hazard_tokenizer().eos_token_id
    assert episode.metrics["won"] == 1 and all(turn.missing_stop_token for turn in episode.turns)
    for turn, following in itertools.pairwise(episode.turns):
        between = slice(turn.spans[0].end, following.spans[0].start)
        assert segment.token_ids[between].count(eos) == 1
        assert not any(segment.loss_mask[between] + segment.logprobs[between])


@pytest.mark.parametrize("reason", ["length", "stop", "tool_calls"])
def test_a_turn_that_used_all_its_tokens_is_cut_off_whatever_it_is_called(reason):
    with dynamo(tamper=lambda r: r["choices"][0].update(finish_reason=reason), max_tokens=4) as (policy, _, _):
        assert sdk.rollout("wordle", policy)[0].stop_reason == "length"


@pytest.mark.parametrize("states_context", [True, False])
def test_an_episode_uses_the_whole_context_and_ends_there(states_context):
    with dynamo(wire={"context_length": 600, "states_context": states_context}) as (policy, _, engine):
        batch = sdk.rollout("wordle", policy, tasks=CHUMP)
    assert (batch[0].stop_reason, batch[0].reward) == ("context", 0) and len(batch[0].turns) > 1
    assert_exact(batch, engine.log)


def test_cached_tokens_are_recorded():
    with dynamo(["Bye."], tamper=lambda r: data(r).update(kv_cache_hit={"reused_tokens": 64})) as (policy, _, _):
        assert sdk.rollout("wordle", policy)[0].turns[0].cached_tokens == 64


def test_a_frontend_with_no_workers_stops_the_run_before_any_episode():
    with DynamoWire().serving() as url, pytest.raises(sdk.EngineUnavailable, match="workers are up"):
        sdk.rollout("wordle", sdk.Policy.dynamo(url, tokenizer=hazard_tokenizer()))
