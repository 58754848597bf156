"""Kept sets and schemas in the local engine's own answers."""

import asyncio
import json

import jsonschema
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from tests.support.models import forward_logprobs, tiny_model
from tests.support.tokenizers import small_backend
from tokengym.errors import UsageError
from tokengym.sdk.engines.local import LocalEngine
from tokengym.sdk.engines.local.grammar import Grammar
from tokengym.sdk.types import Request, Sampling

SCHEMA = {
    "type": "object",
    "properties": {"word": {"type": "string", "maxLength": 4}, "mark": {"enum": ["[CALL]", "é ü", 7]}},
    "required": ["word", "mark"],
    "additionalProperties": False,
}
PROMPT = [5, 6, 7]


def byte_level():
    return small_backend(["</s>", "<end>"], ["[CALL]"])


def sentencepiece(adds_space_by="pre_tokenizer"):
    """It puts a space before a text, and spells what it has no piece for in bytes."""
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *'▁{}":,wordmak', '{"', '▁{"', '▁"']
    merges = [("{", '"'), ("▁", '{"'), ("▁", '"')]
    backend = Tokenizer(models.BPE({p: n for n, p in enumerate(pieces)}, merges, unk_token="<unk>", byte_fallback=True))
    if adds_space_by == "pre_tokenizer":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(["<unk>", "</s>", "<end>"])
    backend.add_tokens(["[CALL]"])
    return backend


def requests_for(backend, count, **fields):
    stops = tuple(map(backend.token_to_id, ["</s>", "<end>"]))
    fields = {"max_tokens": 400, "schema": SCHEMA, "tokenizer": backend, "stop_token_ids": stops} | fields
    return [Request(prompt_ids=PROMPT, seed=seed, **fields) for seed in range(count)]


async def generate_all(engine, requests):
    async with engine.running():
        return await asyncio.gather(*map(engine.generate, requests), return_exceptions=True)


def replay_gap(model, request, generation):
    """Each logprob from a forward pass, the temperature and the kept set. It shares no code with the product."""
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([PROMPT + generation.token_ids])).logits[0, len(PROMPT) - 1 : -1]
    rows = zip(
        logits.double() / (request.sampling.temperature or 1), generation.token_ids, generation.kept, strict=True
    )
    found = [row[token] - (row if kept is None else row[kept.tolist()]).logsumexp(0) for row, token, kept in rows]
    return np.abs(np.subtract(found, generation.logprobs)).max()


@pytest.mark.parametrize("build", [byte_level, sentencepiece, lambda: sentencepiece("normalizer")])
async def test_replies_obey_the_schema_and_hold_no_control_token(build):
    backend = build()
    model = tiny_model(backend.get_vocab_size() + 40)  # as real ones do, it has logits that stand for no token
    requests = requests_for(backend, 24)
    done = await generate_all(LocalEngine(model), requests)
    for request, generation in zip(requests, done, strict=True):
        *text, stop = generation.token_ids
        assert stop in request.stop_token_ids and max(text) < backend.get_vocab_size()
        assert backend.get_added_tokens_decoder().keys().isdisjoint(text)
        jsonschema.validate(json.loads(backend.decode(text)), SCHEMA)
        assert replay_gap(model, request, generation) < 1e-4
    assert {json.loads(backend.decode(each.token_ids[:-1]))["mark"] for each in done} == {"[CALL]", "é ü", 7}


async def test_each_request_of_a_mixed_batch_gets_its_own_kept_sets_or_none():
    backend = byte_level()
    model = tiny_model(size := backend.get_vocab_size())
    narrow, short = Sampling(temperature=0.7, top_p=0.95, top_k=20), {"max_tokens": 12, "schema": None}
    kinds = [
        short,
        short | {"sampling": Sampling(temperature=0.7)},
        short | {"sampling": Sampling(temperature=0, top_k=3)},
        short | {"sampling": Sampling(top_k=size)},
        short | {"sampling": narrow},
        {"sampling": narrow, "max_tokens": 40},
        {"sampling": Sampling(temperature=0), "max_tokens": 40},
    ]
    requests = [requests_for(backend, 1, **kind)[0] for kind in kinds]
    done = await generate_all(LocalEngine(model), requests)
    assert [each.kept for each in done[:4]] == [None, None, None, [None] * 12]
    assert all(len(kept) <= 20 for each in done[4:6] for kept in each.kept)
    assert max(map(replay_gap, [model] * 4, requests[3:], done[3:])) < 1e-4
    for processed, raw in zip(done, await generate_all(LocalEngine(model, logprob_mode="raw"), requests), strict=True):
        assert raw.token_ids == processed.token_ids and raw.kept is None
        assert raw.logprobs == pytest.approx(forward_logprobs(model, PROMPT + raw.token_ids)[3:], abs=1e-4)


async def test_a_model_that_all_but_rules_out_the_schema_still_draws_from_it():
    backend = byte_level()
    model = tiny_model(backend.get_vocab_size(), "phi")
    model.lm_head.bias.data[backend.token_to_id("x")] = 500
    requests = requests_for(backend, 16, schema={"enum": [1, 2]})
    done = await generate_all(LocalEngine(model), requests)
    assert {backend.decode(each.token_ids) for each in done} == {"1", "2"}


async def test_a_reply_starts_its_schema_again_when_the_weights_change():
    backend, passes = byte_level(), []
    engine = LocalEngine(model := tiny_model(backend.get_vocab_size()))
    (request,) = requests_for(backend, 1, schema={"const": "ab"})

    def change_at_the_stop_token(*_):
        passes.append(None)
        if len(passes) == len(before.token_ids):
            model.get_input_embeddings().weight.data.mul_(2)

    async with engine.running():
        before = await engine.generate(request)
        model.lm_head.register_forward_hook(change_at_the_stop_token)
        after = await engine.generate(request)
    assert engine.weight_changes == 1 and backend.decode(after.token_ids) == '"ab"'
    assert replay_gap(model, request, after) < 1e-4


async def test_a_placeholder_never_ends_a_reply():
    backend = byte_level()
    model = tiny_model(backend.get_vocab_size(), image_token_id=backend.token_to_id("<end>"))
    (generation,) = await generate_all(LocalEngine(model), requests_for(backend, 1, schema={"const": True}))
    assert generation.kept[-1].tolist() == [backend.token_to_id("</s>")]


def test_white_space_cannot_go_on_for_ever():
    backend = byte_level()
    grammar, space = Grammar(SCHEMA, backend, (backend.token_to_id("</s>"),)), backend.token_to_id("Ġ")
    grammar.add(backend.token_to_id("{"))
    count = 0
    while count < 100 and grammar.allowed(backend.get_vocab_size())[space]:
        grammar.add(space)
        count += 1
    assert 8 < count < 100


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "cannot enforce this schema.*uniqueItems"),
        ({"schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "cannot enforce this schema"),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot enforce this schema"),
        ({"schema": {"$ref": "#/$defs/missing"}}, "cannot enforce this schema.*missing"),
        ({"tokenizer": Tokenizer(models.WordLevel({"a": 0}, "a")), "stop_token_ids": (0,)}, "with this tokenizer"),
        ({"tokenizer": None}, "needs its `tokenizer`"),
    ],
)
async def test_a_schema_that_cannot_be_enforced_is_refused_alone(fields, cause):
    backend = byte_level()
    requests = requests_for(backend, 1, **fields) + requests_for(backend, 1, schema={"const": 3})
    bad, good = await generate_all(LocalEngine(tiny_model(backend.get_vocab_size())), requests)
    assert backend.decode(good.token_ids) == "3"
    with pytest.raises(UsageError, match=cause):
        raise bad
