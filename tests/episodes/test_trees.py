"""Random trees, in every history mode."""

import asyncio
import random

import pytest
from msgspec.structs import replace

from tests.support.scripted_engine import ScriptedEngine, assert_exact, call_text
from tests.support.tokenizers import hazard_tokenizer
from tests.tokens.families import tokenizer_for
from tokengym import sdk, testing
from tokengym.sdk.records.branches import branch_to, conversation

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]


def random_agent(shape, jitter):
    """`shape` seeds the tree, and `jitter` only the order in which concurrent calls arrive."""
    timing = random.Random(jitter)

    async def grow(seat, context, path):
        rng = random.Random(f"{shape}/{path}")
        for _ in range(timing.randrange(4)):
            await asyncio.sleep(0)
        turn = await seat.sample(context, train=rng.random() < 0.8)
        work = []
        for child in range(rng.choice([1, 1, 2, 3]) if len(path) < 4 else 0):
            ask = {"role": "user", "content": f"[{path}{child}]"}
            fresh = rng.random() < 0.15
            results = [call.result("found") for call in turn.reply.calls]
            context = seat.open([ask], rng.choice([TOOLS, []])) if fresh else turn.then(*results, ask)
            work.append(grow(seat, context, f"{path}{child}"))
        await asyncio.gather(*work)

    async def agent(episode):
        seats = {"a": episode, "b": episode, "c": episode.seat("other")}
        await asyncio.gather(*(grow(s, s.open([{"role": "user", "content": n}], TOOLS), n) for n, s in seats.items()))
        episode.seat("other").score(0)
        return 1

    return agent


def play(history, shape, jitter=0):
    def script(turn, request):
        thought = "" if history == "strict" else "Let me see.\n</think>\n\n"
        words = f"Word {request.seed}." if history == "strict" or request.seed % 2 else call_text("look")
        return tokenizer.encode(words + "<|im_end|>") if history == "strict" else thought + words

    tokenizer = tokenizer_for("qwen2_5") if history == "strict" else hazard_tokenizer()
    engine = ScriptedEngine(tokenizer, script)
    policy = sdk.Policy(engine, tokenizer=tokenizer, history=history)
    batch = sdk.rollout(None, policy, agent=random_agent(shape, jitter), seed=shape, max_steps=1000)
    return batch, engine


@pytest.mark.parametrize("shape", range(6))
@pytest.mark.parametrize("history", ["append", "template", "strict"])
def test_each_sampled_token_is_trained_once_after_exactly_its_prompt(history, shape):
    batch, engine = play(history, shape)
    turns = [turn for episode in batch for turn in episode.turns]
    assert [e.error for e in batch] == [None, None] and len(turns) == len(engine.log) > 8
    assert len({sent.seed for sent, _ in engine.log}) == len(turns)
    trained = {
        tuple(episode.segments[turn.spans[0].segment].token_ids[: turn.spans[0].start])
        for episode in batch
        for turn in episode.turns
        if turn.train
    }
    assert len(trained) == sum(turn.train for turn in turns)
    assert_exact(batch, [exchange for exchange in engine.log if tuple(exchange.request.prompt_ids) in trained])
    for episode in batch:
        assert all(segment.loss_mask[-1] for segment in episode.segments)
        for number, turn in enumerate(episode.turns):
            if turn.train:
                shown = engine.tokenizer.decode(
                    episode.segments[turn.spans[0].segment].token_ids[: turn.spans[0].start]
                )
                asked = [
                    m["content"] for m in conversation(episode, branch_to(episode, number))[0] if m["role"] == "user"
                ]
                assert [shown.count(text) for text in asked[1:]] == [1] * len(asked[1:])


@pytest.mark.parametrize("shape", range(3))
def test_the_order_in_which_calls_arrive_changes_nothing(shape):
    (first, one), (second, other) = play("append", shape, 1), play("append", shape, 2)
    assert [sent.seed for sent, _ in one.log] != [sent.seed for sent, _ in other.log]
    assert [(e.segments, e.messages) for e in first] == [(e.segments, e.messages) for e in second]


def test_flatten_trains_each_turn_of_a_tree_once():
    batch, _ = play("append", 1)
    for episode, flat in zip(batch, sdk.flatten(batch, hazard_tokenizer()), strict=True):
        ids = [id_ for s in flat.segments for id_, mask in zip(s.token_ids, s.loss_mask, strict=True) if mask]
        text = hazard_tokenizer().decode(ids)
        said = [
            (turn.messages[-1]["content"], turn.train)
            for turn in episode.turns
            if "Word" in turn.messages[-1]["content"]
        ]
        assert said and [text.count(words.strip()) for words, _ in said] == [int(train) for _, train in said]


@pytest.mark.parametrize("fault", ["another context", "another logprob", "twice", "never"])
def test_the_shipped_assertion_catches(fault):
    engine = testing.ScriptedEngine(["Yes."])
    (episode,) = sdk.rollout("wordle", engine.policy())
    testing.assert_exact([episode], engine.log)
    (segment,) = episode.segments
    episode.segments = {
        "another context": [replace(segment, token_ids=[5, *segment.token_ids[1:]])],
        "another logprob": [replace(segment, logprobs=[*segment.logprobs[:-1], -9.0])],
        "twice": [segment, segment],
        "never": [replace(segment, loss_mask=[*segment.loss_mask[:-1], 0])],
    }[fault]
    with pytest.raises(AssertionError):
        testing.assert_exact([episode], engine.log)
