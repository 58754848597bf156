"""A segment is held compactly, and behaves as three plain lists."""

import copy
import json
import pickle
import random
import tracemalloc

import msgspec
import pytest

from tests.tokens.families import tokenizer_for
from tokengym import sdk
from tokengym.sdk.records.segment import pack
from tokengym.testing import ScriptedEngine


@pytest.fixture
def out(tmp_path):
    sdk.rollout("wordle", ScriptedEngine(["Yes."]).policy(), 20, seed=0, out=tmp_path / "out.jsonl")
    return tmp_path / "out.jsonl"


def test_its_lists_are_plain_and_a_change_to_them_is_kept(out):
    (segment,) = (episode := sdk.load(out)[0]).segments
    stored = json.loads(out.read_text().splitlines()[0])["segments"]
    assert msgspec.to_builtins(episode)["segments"] == stored == json.loads(msgspec.json.encode(episode))["segments"]
    assert segment == sdk.Segment(**stored[0]) and type(segment.token_ids) is list
    untouched = copy.deepcopy(segment)
    segment.loss_mask[-1], segment.logprobs = 0, [0.0] * len(segment.logprobs)
    assert pickle.loads(pickle.dumps(segment)) == segment != untouched
    tensors = sdk.Batch([episode]).to_torch()
    assert tensors["loss_mask"][0, -2:].tolist() == [1, 0] and not tensors["logprobs"].any()


def test_it_is_the_struct_that_was_released(out):
    episode, packed = sdk.load(out)[0], sdk.load(out)[0]
    assert json.loads(msgspec.json.encode(packed)) == json.loads(out.read_text().splitlines()[0])
    (segment,) = episode.segments
    assert episode == packed == pickle.loads(pickle.dumps(packed)) and repr(episode) == repr(packed)
    assert msgspec.structs.asdict(msgspec.structs.replace(segment, logprobs=[])) == {
        "token_ids": segment.token_ids,
        "loss_mask": segment.loss_mask,
        "logprobs": [],
    }
    episode.segments.append(segment)
    assert episode.segments == [segment, segment] and episode != packed


def test_its_json_is_that_of_its_lists():
    rng = random.Random(0)
    for _ in range(200):
        mask = rng.choices([0, 1], k=rng.randrange(8))
        segment = sdk.Segment(rng.choices(range(10**5), k=len(mask)), mask, [-rng.random() if m else 0.0 for m in mask])
        assert pack(segment).json() == msgspec.json.encode(segment)


def test_rendering_history_again_holds_what_repeats_once():
    async def agent(episode):
        context = episode.open([{"role": "user", "content": "Long. " * 4000}])
        for number in range(40):
            context = (await episode.sample(context)).then({"role": "user", "content": f"Again, {number}."})
        return 0.0

    engine = ScriptedEngine(["<think>Hm.</think> Yes."], tokenizer_for("qwen3"))
    (episode,) = sdk.rollout(None, engine.policy(history="template"), [{}], agent=agent, max_steps=40)
    size = len(pickle.dumps(episode))
    lengths = [len(segment.token_ids) for segment in episode.segments]
    assert len(lengths) == 40 and size < sum(lengths)
    prompts = [segment.token_ids[: segment.loss_mask.index(1)] for segment in episode.segments]
    assert prompts == [request.prompt_ids for request, _ in engine.log]


def test_loading_and_reading_into_tensors_keep_no_object_for_a_token(out):
    sdk.load(out).to_torch()
    tracemalloc.start()
    try:
        (batch := sdk.load(out)).to_torch()
        used = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert used < 12 * sum(len(episode.segments[0].token_ids) for episode in batch)


@pytest.mark.parametrize(
    "odd",
    [{"token_ids": [-1, 2**40]}, {"loss_mask": [0, 2]}, {"loss_mask": [-1, 300]}, {"logprobs": [-0.25, -0.5]}],
    ids=str,
)
def test_an_edited_file_loads_as_it_is(out, odd):
    segment = {"token_ids": [1, 2], "loss_mask": [0, 1], "logprobs": [0.0, -0.5]} | odd
    out.write_text(json.dumps(json.loads(out.read_text().splitlines()[0]) | {"segments": [segment]}))
    assert sdk.load(out)[0].segments == [sdk.Segment(**segment)]


def test_a_segment_that_lacks_a_list_is_refused(out):
    out.write_text(json.dumps(json.loads(out.read_text().splitlines()[0]) | {"segments": [{"token_ids": [1]}]}))
    with pytest.raises(sdk.UsageError, match="loss_mask"):
        sdk.load(out)
