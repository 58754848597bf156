"""Kept sets, schemas and scores on each server's wire. tests/stack/test_sampling.py has the real servers."""

import asyncio
import contextlib

import numpy as np
import pytest
from aiohttp import web

from tests.support.chat_env import Chat
from tests.support.scripted_engine import ScriptedEngine, VllmWire, assert_exact, serving
from tests.support.scripted_fleet import DynamoBackend, DynamoWire
from tests.support.sglang_wire import SglangWire
from tests.support.tokenizers import hazard_tokenizer
from tests.support.vllm_rules import TableEngine
from tokengym import sdk
from tokengym.errors import Unsupported
from tokengym.sdk.engines.base import ScoreRequest
from tokengym.sdk.engines.dynamo import DynamoEngine
from tokengym.sdk.engines.sglang import SglangEngine
from tokengym.sdk.engines.vllm import VllmEngine
from tokengym.sdk.types import Request, Sampling

TABLE = np.random.default_rng(0).normal(0, 1.5, (31, 60))
USUAL = Sampling(temperature=0.7, top_p=0.95, top_k=20)
SCHEMA = {"type": "object", "properties": {"b": {}, "a": {}}}
SERVERS = {
    "raw": {},
    "raw, no generate route": {"scale_out": False},
    "processed": {"processed": True},
    "processed, no generate route": {"processed": True, "scale_out": False},
    "masks": {"masks": True},
    "masks, no generate route": {"masks": True, "scale_out": False},
    "dynamo": {"kind": "dynamo", "processed": True},
    "dynamo with masks": {"kind": "dynamo", "masks": True},
    "sglang": {"kind": "sglang"},
}
MASKS = [name for name in SERVERS if "masks" in name]


@contextlib.asynccontextmanager
async def served(table=TABLE, kind="vllm", tamper=None, **flags):
    """Give a running engine, the model behind its server, and the wire between them."""
    model = TableEngine(table, hazard_tokenizer(), grammar=range(5, 17))
    if kind == "dynamo":
        wire = DynamoWire(DynamoBackend(model, **flags), tamper=tamper)
    else:
        wire = (VllmWire if kind == "vllm" else SglangWire)(model, tamper=tamper, **flags)
    with wire.serving() if kind == "dynamo" else serving(wire.app) as url:
        engine = {"vllm": VllmEngine, "dynamo": DynamoEngine, "sglang": SglangEngine}[kind](url)
        async with engine.running():
            yield engine, model, wire


def request(sampling, max_tokens=40, **fields):
    return Request(prompt_ids=[4, 5], max_tokens=max_tokens, sampling=sampling, session="one", **fields)


def assert_true_sets(generation, model):
    truth = model.log[-1].generation
    assert generation.token_ids == truth.token_ids
    assert [sorted(kept) for kept in generation.kept] == [list(kept) for kept in truth.kept]
    assert generation.logprobs == pytest.approx(truth.logprobs, abs=1e-5)


@pytest.mark.parametrize("server", SERVERS)
async def test_the_sets_and_logprobs_are_those_that_sampled(server):
    samplings = [USUAL, Sampling(top_k=1), Sampling(temperature=1.6, top_k=7), Sampling(top_p=0.4, top_k=19)]
    async with served(**SERVERS[server]) as (engine, model, _):
        for seed, sampling in enumerate(samplings):
            for schema in None, SCHEMA:
                assert_true_sets(await engine.generate(request(sampling, seed=seed, schema=schema)), model)
                assert str(model.log[-1].request.schema) == str(schema)  # with its keys in their order


@pytest.mark.parametrize("server", SERVERS)
async def test_without_a_small_top_k_only_a_mask_gives_sets(server):
    asked = [request(Sampling(top_p=0.9)), request(Sampling(), schema=SCHEMA), request(Sampling(top_k=5000))]
    async with served(**SERVERS[server]) as (engine, model, _):
        for each in asked:
            generation = await engine.generate(each)
            assert model.log[-1].request.sampling == each.sampling
            if server in ("masks", "dynamo with masks"):
                assert_true_sets(generation, model)
            else:
                assert generation.kept is None


@pytest.mark.parametrize("processed", [False, True])
@pytest.mark.parametrize("sampling", [USUAL, Sampling(top_k=20), Sampling(top_k=3), Sampling(top_p=0.6, top_k=12)])
async def test_ties_in_half_precision_give_the_true_sets_or_none(sampling, processed):
    async with served(np.round(TABLE * 8) / 8, processed=processed) as (engine, model, _):
        unknown = 0
        for previous in range(len(TABLE)):
            generation = await engine.generate(Request(prompt_ids=[previous], max_tokens=1, sampling=sampling))
            if generation.kept is None:
                unknown += 1
            else:
                assert_true_sets(generation, model)
    assert unknown or processed


async def test_plain_sampling_takes_one_request_on_the_completions_route():
    async with served(processed=True) as (engine, _, wire):
        for sampling in Sampling(), Sampling(temperature=0.7), Sampling(temperature=0, top_k=5):
            assert (await engine.generate(request(sampling))).kept is None
    assert [(body["logprobs"], body["prompt"]) for _, body in wire.requests] == [(0, [4, 5])] * 3


async def test_a_temperature_that_vllm_would_raise_gets_no_sets():
    async with served() as (engine, _, _):
        assert (await engine.generate(request(Sampling(temperature=0.001, top_k=5)))).kept is None


@pytest.mark.parametrize("server", MASKS)
async def test_a_server_with_masks_samples_the_whole_vocabulary_in_pieces(server, caplog):
    async with served(**SERVERS[server]) as (engine, model, _):
        generations = await asyncio.gather(*(engine.generate(request(Sampling(), 300)) for _ in range(3)))
    assert max(asked.max_tokens for asked, _ in model.log) == 128
    truth = await model.generate(request(Sampling(), 300))
    for generation in generations:
        assert (generation.token_ids, generation.kept) == (truth.token_ids, None)
        assert generation.logprobs == pytest.approx(truth.logprobs, abs=1e-5)
    assert caplog.text.count("--return-sampling-mask") == 1


@pytest.mark.parametrize("server", MASKS)
async def test_a_server_with_masks_samples_greedily_and_says_why_its_logprobs_are_0(server):
    async with served(**SERVERS[server]) as (engine, model, _):
        generation = await engine.generate(request(Sampling(temperature=0)))
    assert generation.token_ids == (await model.generate(request(Sampling(temperature=0)))).token_ids
    assert ([list(kept) for kept in generation.kept], set(generation.logprobs)) == (
        [[id_] for id_ in generation.token_ids],
        {0},
    )


def test_the_empty_500_of_a_server_with_masks_costs_a_rollout_no_retry():
    wire = VllmWire(ScriptedEngine(hazard_tokenizer(), ["Hello."]), masks=True)
    with serving(wire.app) as url:
        batch = sdk.rollout(Chat, sdk.Policy.vllm(url, tokenizer=hazard_tokenizer(), retries=0), 4)
    assert_exact(batch, [exchange for exchange in wire.engine.log if exchange.request.session])
    assert {turn.kept for episode in batch for turn in episode.turns} == {None}


@pytest.mark.parametrize("failures", [1, 99])
async def test_an_empty_500_from_another_server_is_still_an_outage(failures):
    def fail(_):
        return web.Response(status=500) if len(wire.requests) <= failures else None

    async with served(tamper=fail) as (engine, _, wire):
        with pytest.raises(sdk.EngineUnavailable):
            await engine.generate(request(Sampling()))
    assert not engine.needs_top_k


@pytest.mark.parametrize(
    ("flags", "mode"), [({}, "raw"), ({"processed": True}, "processed"), ({"masks": True}, "processed")]
)
def test_kept_sets_do_not_hide_the_servers_logprob_mode(flags, mode):
    wire = VllmWire(TableEngine(TABLE, hazard_tokenizer()), **flags)
    with serving(wire.app) as url:
        policy = sdk.Policy.vllm(url, tokenizer=hazard_tokenizer(), temperature=0.7, max_tokens=3, retries=0)
        assert sdk.rollout(Chat, policy).logprob_mode == mode


@pytest.mark.parametrize("change", [list.pop, lambda masks: masks[3].clear()])
async def test_masks_that_are_not_the_tokens_own_are_an_error(change):
    def tamper(reply):
        if len(masks := reply["choices"][0]["sampling_mask"]) > 1:
            change(masks)

    async with served(masks=True, tamper=tamper) as (engine, _, _):
        with pytest.raises(sdk.EngineError, match="are not those of its 40 tokens"):
            await engine.generate(request(USUAL))


async def test_a_schema_holds_from_the_first_token_even_with_a_reasoning_parser():
    async with served() as (engine, _, wire):
        await engine.generate(request(Sampling(), schema=SCHEMA))
    assert wire.requests[-1][1]["reasoning_ended"] is True


async def test_sglang_without_a_grammar_backend_is_refused():
    async with served(kind="sglang", grammar_backend="none") as (engine, _, _):
        with pytest.raises(Unsupported, match="--grammar-backend none"):
            await engine.require("schemas")


@pytest.mark.parametrize("server", SERVERS)
async def test_scores_are_the_models_own_with_its_top_k(server):
    async with served(**SERVERS[server]) as (engine, model, _):
        await engine.require("scoring")
        for start, top_k in (1, 0), (6, 3), (9, 20):
            asked = ScoreRequest(token_ids=list(range(20, 30)), start=start, top_k=top_k, session="one")
            assert await engine.score(asked) == await model.score(asked)


async def test_scoring_reads_the_prefix_cache_up_to_its_first_token():
    async with served() as (engine, _, wire):
        await engine.score(ScoreRequest(token_ids=list(range(10)), start=6))
    values = wire.requests[-1][1]["sampling_params"]
    assert (values["prompt_logprob_start"], values["skip_reading_prefix_cache"], values["max_tokens"]) == (5, False, 1)


async def test_a_top_k_past_the_servers_limit_names_its_flag():
    async with served() as (engine, _, _):
        with pytest.raises(Unsupported, match="--max-logprobs 21"):
            await engine.score(ScoreRequest(token_ids=[1, 2], start=1, top_k=21))


@pytest.mark.parametrize(
    ("kind", "tamper", "cause"),
    [
        ("vllm", lambda reply: reply.pop("prompt_logprobs"), "did not score every token"),
        ("vllm", lambda reply: reply["prompt_logprobs"].insert(0, None), "did not score every token"),
        ("vllm", lambda reply: reply["prompt_logprobs"][-1]["9"].update(logprob=7.5), "logits"),
        ("vllm", lambda reply: reply["prompt_logprobs"][-1].pop("10"), "the 2 likeliest"),
        ("vllm", lambda reply: reply["prompt_token_ids"].reverse(), "another prompt"),
        ("vllm", lambda reply: reply["choices"][0].update(finish_reason="abort"), "abort"),
        ("dynamo", lambda reply: reply["nvext"]["engine_data"].pop("prompt_logprobs"), "did not score every token"),
        ("sglang", lambda reply: reply["meta_info"]["input_token_logprobs"].pop(0), "are not those of the 4 tokens"),
        ("sglang", lambda reply: reply["meta_info"].pop("input_top_logprobs"), "the 2 likeliest"),
        ("sglang", lambda reply: reply["meta_info"].update(finish_reason={"type": "abort"}), "did not finish"),
    ],
)
async def test_scores_that_cannot_be_trusted_are_an_error(kind, tamper, cause):
    async with served(kind=kind, tamper=tamper) as (engine, _, _):
        with pytest.raises(sdk.EngineError, match=cause):
            await engine.score(ScoreRequest(token_ids=list(range(10)), start=6, top_k=2))
