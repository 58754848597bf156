"""A trainer's tensors for episodes with images, and the faults that other trainers have had with those."""

import pytest
import torch
from msgspec.structs import replace

from tests.support.tiny_vlms import ARCHITECTURES, picture, save_tiny_vlm
from tokengym import sdk, training
from tokengym.environments.core.images import read_image
from tokengym.environments.core.messages import images_in
from tokengym.sdk.engines.local.model import load
from tokengym.sdk.templates.tokenizer.processor import load_processor

SIZES = [(48, 32), (32, 64), (16, 16)]
TASKS = [{"pictures": [0, 1, 2]}, {"pictures": []}, {"pictures": [3]}, {"pictures": [0]}]


def shows(*seeds):
    images = [{"type": "image", "image": picture(seed, SIZES[seed % 3])} for seed in seeds]
    return {"role": "user", "content": [*images, {"type": "text", "text": "What is this?"}]}


async def agent(episode):
    """Pictures 0 and 3 have the same size, and so the same tokens."""
    seeds = episode.task["pictures"]
    turn = await episode.sample(episode.open([shows(*seeds[:1])]))
    await episode.sample(turn.then(shows(*seeds[1:])))
    return episode.seed % 7


@pytest.fixture(scope="module", params=[*ARCHITECTURES, "idefics3 with tiles"])
def played(request, tmp_path_factory):
    """The model, its processor, and a batch that has been saved and loaded."""
    folder = save_tiny_vlm(tmp_path_factory.mktemp("model"), request.param.split()[0])
    options = {"do_image_splitting": True} if "tiles" in request.param else {}
    policy, file = sdk.Policy.local(folder, processor_options=options), f"{folder}/run.jsonl"
    sdk.rollout(None, policy, TASKS, agent=agent, group_size=2, max_tokens=4, seed=0, temperature=0.7, top_k=9).save(
        file
    )
    return load(folder), load_processor(folder, options), sdk.load(file)


def largest_gap(model, data):
    return (training.logprobs(model, data) - data["logprobs"]).abs().max().item()


def test_every_layout_gives_the_engines_logprobs_and_one_gradient(played):
    model, _, batch = played
    layouts = [[batch.to_torch()], batch.to_packed(9999, model=model), batch.to_packed(9999, ranks=9)]
    layouts += [batch.to_packed(9999, share_prefixes=True, ranks=ranks) for ranks in (1, 3)]
    gradients = []
    for micro_batches in layouts:
        assert max(largest_gap(model, data) for data in micro_batches) < 1e-4
        loss = sum((training.logprobs(model, data) * data["advantages"]).sum() for data in micro_batches)
        parts = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        gradients.append(torch.cat([part.flatten() for part in parts]))
    assert all((each - gradients[0]).norm() < 1e-4 * gradients[0].norm() for each in gradients)
    assert layouts[3][0]["pixel_values"].numel() < layouts[1][0]["pixel_values"].numel()


def test_the_tensors_are_those_of_the_models_own_processor_and_go_straight_into_the_model(played):
    model, processor, batch = played
    data, (packed,) = batch[:1].to_torch(), batch.to_packed(9999)
    pictures = [image.to_pil() for image in images_in(batch[0].messages)]
    for name, tensor in processor.image_processor([pictures], return_tensors="pt").items():
        assert name in ("rows", "cols") or torch.equal(data[name], tensor)
    names = {*processor.model_input_names, "position_ids"}
    alone, together = (
        model(**{n: each[n] for n in names & each.keys()}, use_cache=False).logits for each in (data, packed)
    )
    row = packed["episode"].tolist().index(0)
    start, end = packed["cu_seqlens"][row : row + 2]
    torch.testing.assert_close(together[:, start:end], alone, atol=1e-4, rtol=0)


def test_token_types_and_positions_cover_the_completions_too(played):
    model, _, batch = played
    data = batch.to_torch()
    if not hasattr(model.model, "get_rope_index"):
        assert not {"mm_token_type_ids", "position_ids"} & data.keys()
        return
    assert torch.equal(data["mm_token_type_ids"].bool(), data["input_ids"] == model.config.image_token_id)
    inputs = {name: data[name] for name in ("input_ids", "mm_token_type_ids", "image_grid_thw", "attention_mask")}
    assert torch.equal(data["position_ids"][1:], model.model.get_rope_index(**inputs)[0])
    assert largest_gap(model, data | {"position_ids": data["position_ids"][0]}) > 0.01


def test_some_rows_give_their_own_logprobs_or_are_refused(played):
    model, _, batch = played
    data = batch.to_torch()
    for rows in slice(1, 5), slice(2, 4):  # the second has no image
        some = {name: tensor[rows] for name, tensor in data.items()}
        if "image_grid_thw" in data:
            with pytest.raises(sdk.UsageError, match="Slice the batch before"):
                training.logprobs(model, some)
        else:
            assert largest_gap(model, some) < 1e-4
    with pytest.raises(sdk.UsageError, match="no 'pixel_values'"):
        training.logprobs(model, {name: data[name] for name in ("input_ids", "loss_mask")})


def test_verify_passes_and_fails_with_other_pixels(played):
    model, _, batch = played
    assert sdk.verify(batch, model, tolerance=1e-4)
    *others, last = batch[0].images[0]
    changed = replace(batch[0], images=[[*others, replace(last, image=read_image(picture(9, SIZES[2])))]])
    assert sdk.verify(changed, model).mismatch.turn == 1


@pytest.mark.parametrize("fault", ["a sampled placeholder", "expanded twice", "compact offsets", "tokenized again"])
def test_image_tokens_that_are_not_where_the_images_are_never_reach_a_model(played, fault):
    episode = played[2][0]
    ids, images, pixel = list(episode.segments[0].token_ids), episode.images[0], episode.vision.pixel_id
    if fault == "a sampled placeholder":
        ids[-1] = pixel
    elif fault == "expanded twice":
        first = ids.index(pixel)
        ids[first : first + 1] = ids[images[0].start : images[0].end]
    elif fault == "compact offsets":
        shrunk = images[0].end - images[0].start - 1
        images = [images[0], *(replace(i, start=i.start - shrunk, end=i.end - shrunk) for i in images[1:])]
    else:
        ids[:0] = [40] * 3
    segment = sdk.Segment(ids, [0] * len(ids), [0.0] * len(ids))
    with pytest.raises(sdk.UsageError, match="not where its images are"):
        sdk.Batch([replace(episode, segments=[segment], images=[images], turns=[])]).to_torch()


def test_a_trainer_cuts_images_as_the_engine_did_and_mixes_no_two_ways(played):
    model, _, batch = played
    settings = batch[0].vision.image_processor
    other = {"size": {"shortest_edge": 256, "longest_edge": 512}}
    other = {"do_image_splitting": not settings["do_image_splitting"]} if "do_image_splitting" in settings else other
    shrunk = replace(batch[0], vision=replace(batch[0].vision, image_processor=settings | other))
    with pytest.raises(sdk.UsageError, match="different `processor_options`"):
        sdk.Batch([shrunk, batch[1]]).to_torch()
    with pytest.raises((sdk.UsageError, ValueError), match="its processor gives|do not match"):  # noqa: RUF043
        training.logprobs(model, sdk.Batch([shrunk]).to_torch())


def test_a_conversation_with_images_is_flattened_as_the_processor_would(played):
    model, processor, batch = played
    messages = [
        shows(0),
        {"role": "assistant", "content": "Noise."},
        shows(1, 2),
        {"role": "assistant", "content": "More."},
    ]
    flat = sdk.flatten([*messages, shows(3)], processor)
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False).rstrip()
    expected = processor(text=[text], images=[[picture(n, SIZES[n]) for n in range(3)]], return_tensors="pt")
    data = sdk.Batch([flat]).to_torch(off_policy=True)
    assert all(torch.equal(data[name], expected[name]) for name in ("input_ids", "pixel_values"))
    assert processor.tokenizer.decode(data["input_ids"][data["loss_mask"] == 1]) == "Noise.<|im_end|>More.<|im_end|>"
    again = sdk.flatten(batch)
    assert again[0].vision == batch[0].vision and again[0].format == 2 and again[2].format == 1
    assert training.logprobs(model, again.to_torch(off_policy=True)).isfinite().all()


def test_reordered_rows_never_get_each_others_pixels(played):
    model, _, batch = played
    data = batch.to_torch()
    rows = len(data["episode"])
    backwards = {name: tensor.flip(0) if len(tensor) == rows else tensor for name, tensor in data.items()}
    if "row_number" in data:
        with pytest.raises(sdk.UsageError, match="no row dimension"):
            training.logprobs(model, backwards)
    else:
        assert (training.logprobs(model, backwards) - backwards["logprobs"]).abs().max() < 1e-4
