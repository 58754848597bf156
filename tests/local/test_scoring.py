"""The local engine as a teacher."""

import asyncio

import pytest
import torch

from tests.local.test_engine import VOCAB, gap, ids, passes, play
from tests.support.models import forward_logprobs, tiny_model
from tokengym.errors import ContextOverflow, EngineError, UsageError
from tokengym.sdk.engines.base import ScoreRequest
from tokengym.sdk.engines.local import LocalEngine, jobs
from tokengym.sdk.types import Request


def assert_exact(model, request, scores):
    expected = forward_logprobs(model, request.token_ids)[request.start :]
    assert scores.logprobs == pytest.approx(expected, abs=1e-4)
    if not request.top_k:
        assert scores.top_ids == scores.top_logprobs == []
        return
    logits = model(input_ids=torch.tensor([request.token_ids])).logits[0, request.start - 1 : -1]
    values, top = logits.log_softmax(-1).topk(request.top_k)
    assert scores.top_ids == top.tolist() and (torch.tensor(scores.top_logprobs) - values).abs().max() < 1e-4


@pytest.mark.parametrize("architecture", ["llama", "nemotron_h"])
@pytest.mark.parametrize("limits", [{}, {"max_batch": 3, "cache_tokens": 100}])
async def test_scores_equal_a_forward_pass_while_others_are_sampled(architecture, limits, monkeypatch):
    monkeypatch.setattr(jobs, "_SCORED_LOGITS_A_STEP", 16 * VOCAB)
    engine = LocalEngine(model := tiny_model(VOCAB, architecture), **limits)
    # They overlap in every way: the same tokens from other starts, a prefix, and the opening of the sampled episodes.
    cases = [(ids(20), 17), (ids(20), 9), (ids(20)[:12], 11), (ids(20), 1), (ids(20) + ids(40, 1), 5), (ids(60, 2), 59)]
    requests = [ScoreRequest(token_ids=t, start=start, top_k=n % 2 * 3) for n, (t, start) in enumerate(cases * 2)]
    async with engine.running():
        await engine.require("scoring")
        turns, *scored = await asyncio.gather(play(engine, 2), *map(engine.score, requests))
    for request, scores in zip(requests, scored, strict=True):
        assert_exact(model, request, scores)
    assert max(gap(model, *turn) for turn in turns) < 1e-4


async def test_known_tokens_run_again_around_those_that_the_pass_has_already():
    engine = LocalEngine(model := tiny_model(VOCAB))
    requests = [ScoreRequest(token_ids=ids(30)[:end], start=start) for start, end in [(8, 11), (20, 21), (2, 30)]]
    async with engine.running():
        await engine.generate(Request(prompt_ids=ids(25), max_tokens=1))
        sizes = passes(model)
        scored = await asyncio.gather(*map(engine.score, requests))
    assert sizes == [28]
    for request, scores in zip(requests, scored, strict=True):
        assert_exact(model, request, scores)


async def test_a_trunk_is_computed_once_and_logits_come_in_chunks(monkeypatch):
    monkeypatch.setattr(jobs, "_SCORED_LOGITS_A_STEP", 50 * VOCAB)
    engine, trunk, rows = LocalEngine(model := tiny_model(VOCAB)), ids(2400), []
    requests = [
        ScoreRequest(token_ids=trunk + [branch] * 10, start=2400 if branch else 2200, session="one")
        for branch in range(3)
    ]
    async with engine.running():
        sizes = passes(model)
        model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[1]))
        scored = [await engine.score(request) for request in requests]
    assert sum(sizes) == 2409 + 10 + 10 and max(rows) == 50
    for request, scores in zip(requests, scored, strict=True):
        assert_exact(model, request, scores)


async def test_scoring_starts_again_when_the_weights_change(monkeypatch):
    monkeypatch.setattr(jobs, "_SCORED_LOGITS_A_STEP", 10 * VOCAB)
    engine, request = LocalEngine(model := tiny_model(VOCAB)), ScoreRequest(token_ids=ids(40), start=3, top_k=2)

    def change(*_):
        hook.remove()
        model.get_input_embeddings().weight.data.mul_(2)

    async with engine.running():
        hook = model.lm_head.register_forward_hook(change)
        scores = await engine.score(request)
    assert_exact(model, request, scores)


@pytest.mark.parametrize(
    ("fields", "error", "cause"),
    [
        ({"start": 0}, EngineError, "start from 1 to 4"),
        ({"start": 5}, EngineError, "start from 1 to 4"),
        ({"top_k": VOCAB + 1}, UsageError, "top_k"),
        ({"token_ids": [5, VOCAB]}, EngineError, "vocabulary"),
        ({"token_ids": ids(51)}, ContextOverflow, "51 tokens"),
        ({"token_ids": [1, 5, 6]}, EngineError, "NaN"),
    ],
)
async def test_mistakes_are_named(fields, error, cause):
    model = tiny_model(VOCAB)
    model.get_input_embeddings().weight.data[1] = torch.nan
    with pytest.raises(error, match=cause):
        await LocalEngine(model, cache_tokens=50).score(ScoreRequest(**{"token_ids": [5] * 5, "start": 1} | fields))
