"""Whole rollouts on the local engine, and checks of them, for tiny models, real ones and a GPU alike."""

import json

import jsonschema
import torch
from msgspec.structs import replace

from tests.support.tiny_vlms import picture
from tokengym import sdk, training
from tokengym.environments.core.images import read_image
from tokengym.environments.core.messages import Reply, ToolCall
from tokengym.environments.core.tools import ToolEnvironment, tool

NARROW = {"temperature": 0.7, "top_p": 0.95, "top_k": 20}
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "blue"]}, "why": {"type": "string", "maxLength": 8}},
    "required": ["colour", "why"],
    "additionalProperties": False,
}


def user(text):
    return {"role": "user", "content": text}


class Album(ToolEnvironment):
    blocking = False

    def prompt(self):
        return [self.task["image"], "What is in this picture?"]

    @tool
    def look(self, page: int):
        """Show a page of the album."""
        return ["Here it is.", picture(page, (32, 32 * page))]

    def reward(self, transcript):
        return 1.0


async def looks_twice(episode):
    """A small model calls no tool by itself, so this agent does it after each reply."""
    turn = await episode.sample(episode.open((await episode.env.start()).messages))
    for page in 1, 2:
        step = await episode.env.step(Reply(calls=[ToolCall("look", {"page": page})]))
        turn = await episode.sample(turn.then(*step.messages))


def play_album(policy, file, **options):
    """Play three turns, with an image in the task and two from a tool, and return the episodes as saved and loaded."""
    sdk.rollout(Album, policy, [{"image": picture(0)}], agent=looks_twice, out=file, seed=0, **options)
    batch = sdk.load(file)
    assert all(len(episode.turns) == 3 for episode in batch), batch[0].error
    return batch


def with_other_pixels(episode, index):
    """Return a record in which one image is another of the same size."""
    images = list(episode.images[0])
    shown = images[index].image
    images[index] = replace(images[index], image=read_image(picture(99, (shown.width, shown.height))))
    return replace(episode, images=[images])


def two_turns(schema=None):
    async def agent(episode):
        turn = await episode.sample(episode.open([user("Pick a colour, and say why.")]), schema=schema)
        await episode.sample(turn.then(user("Pick again.")), schema=schema)
        return 1.0

    return agent


def count_obeying(batch):
    """Check each finished reply against SCHEMA, and return how many there are."""
    replies = [turn.messages[-1]["content"] for e in batch for turn in e.turns if turn.finish_reason == "stop"]
    for reply in replies:
        jsonschema.validate(json.loads(reply), SCHEMA)
    return len(replies)


def replay_gap(model, data, without=()):
    """Return the largest gap between the recorded logprobs and a trainer's, which gets no tensor named in `without`."""
    assert data["loss_mask"].any()
    with torch.no_grad():
        found = training.logprobs(model, {name: value for name, value in data.items() if name not in without})
    return ((found.cpu() - data["logprobs"]) * data["loss_mask"]).abs().max().item()


KEPT = ("kept_ranges", "kept_slices")


async def branches(episode):
    trunk = await episode.sample(episode.open([user("Name a thing. " * 20)]))
    for text in "Left.", "Right.":
        turn = await episode.sample(trunk.then(user(text)))
    await episode.sample(turn.then(user("Go on.")))
    return 1.0


def teacher_gap(teacher, batch):
    """Return the largest gap between a batch's teacher scores, its top k included, and one plain forward pass."""
    data = batch.to_torch()
    trained = data["loss_mask"][:, 1:].bool()
    names = "input_ids", "attention_mask", "pixel_values", "pixel_attention_mask", "image_grid_thw", "mm_token_type_ids"
    with torch.no_grad():
        logits = teacher(**{name: data[name].to(teacher.device) for name in names if name in data}).logits
    own = logits.cpu()[:, :-1][trained].double().log_softmax(-1)
    ids, logprobs, top_ids, top = (
        data[name][:, 1:][trained]
        for name in ("input_ids", "teacher_logprobs", "teacher_top_ids", "teacher_top_logprobs")
    )
    gaps = own.gather(1, ids[:, None])[:, 0] - logprobs, own.gather(1, top_ids) - top, own.topk(top.shape[1])[0] - top
    return max(gap.abs().max().item() for gap in gaps)
