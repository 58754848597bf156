"""Agents and checks for kept sets, images and a teacher's scores, which the real servers' tests share."""

import secrets

import torch
from msgspec.structs import replace

from tests.support.tiny_vlms import picture
from tokengym import sdk
from tokengym.environments.core.images import read_image

TOLERANCE = 1e-4
USUAL = {"temperature": 0.7, "top_p": 0.95, "top_k": 20}
COLOUR = {"type": "string", "enum": ["red", "green", "blue"]}


def asking_for(schema):
    async def agent(episode):
        await episode.sample(episode.open([{"role": "user", "content": "Describe an animal in JSON."}]), schema=schema)
        return 1.0

    return agent


async def branching(episode):
    trunk = await episode.sample(episode.open([{"role": "user", "content": f"Repeat {secrets.token_hex(24)}."}]))
    for text in "Again.", "Now backwards.", "Why?":
        await episode.sample(trunk.then({"role": "user", "content": text}))
    return 1.0


async def looking(episode):
    """Play three turns, with a picture in the task and then two from tools."""

    def showing(role, image):
        return {"role": role, "content": [{"type": "image", "image": image}, {"type": "text", "text": "What is it?"}]}

    turn = await episode.sample(episode.open([showing("user", picture(0))]))
    for image in picture(1, (64, 64)), picture(2, (20, 90)):
        turn = await episode.sample(turn.then(showing("tool", image)))
    return 1.0


def logits_of(model, episode, turn):
    """Yield each trained token's ID, its recorded logprob, and its logits from a plain forward pass."""
    for span in turn.spans:
        segment = episode.segments[span.segment]
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([segment.token_ids[: span.end]]), use_cache=False).logits[0]
        for place in range(span.start, span.end):
            yield segment.token_ids[place], segment.logprobs[place], logits[place - 1].double()


def assert_replayed(batch, model):
    """Replay each logprob over its kept set, both by hand and with `verify`, and see that fail without the sets."""
    gaps, without = [], []
    for episode in batch:
        assert episode.reward is not None, episode.error
        for turn in episode.turns:
            sets, temperature = turn.kept.sets(), episode.run.sampling.temperature
            for number, (id_, logprob, logits) in zip(turn.kept.index, logits_of(model, episode, turn), strict=True):
                tempered = logits / temperature
                gaps.append(abs(float(tempered[id_] - tempered[sets[number].tolist()].logsumexp(0)) - logprob))
                without.append(abs(float(tempered.log_softmax(0)[id_]) - logprob))
    print(f"\n{len(gaps)} tokens: largest gap {max(gaps):.1e}, and {max(without):.2g} without their sets")
    assert max(gaps) < TOLERANCE < max(without) / 100 and sdk.verify(batch, model, tolerance=TOLERANCE).ok


def assert_scored(batch, model, top_k):
    """Compare a teacher's scores, and its top k, with a plain forward pass."""
    gaps = []
    for episode in batch:
        assert "teacher_error" not in episode.notes, episode.notes
        for turn in episode.turns:
            scores = zip(turn.teacher.logprobs, turn.teacher.top_ids, turn.teacher.top_logprobs, strict=True)
            for (id_, _, logits), (logprob, ids, top) in zip(logits_of(model, episode, turn), scores, strict=True):
                row = logits.log_softmax(0)
                expected = torch.cat([row[[id_, *ids]], row.topk(top_k).values])
                gaps.append(float((expected - torch.tensor([logprob, *top, *top])).abs().max()))
    print(f"\n{len(gaps)} scored tokens: largest gap {max(gaps):.1e}")
    assert max(gaps) < TOLERANCE


def assert_sees(batch, model):
    """Verify episodes of `looking`, and see that fail when any one picture has other pixels."""
    assert [(episode.error, len(episode.turns), len(episode.images[0])) for episode in batch] == [(None, 3, 3)] * len(
        batch
    )
    checked, wrong = sdk.verify(batch, model, tolerance=TOLERANCE), []
    for index, placed in enumerate(images := batch[0].images[0]):
        other = replace(placed, image=read_image(picture(99, (placed.image.width, placed.image.height))))
        changed = replace(batch[0], images=[[*images[:index], other, *images[index + 1 :]]])
        wrong.append(sdk.verify(changed, model, tolerance=TOLERANCE))
    least = min(each.max_gap for each in wrong)
    print(f"\n{checked.tokens} tokens: largest gap {checked.max_gap:.1e}, and at least {least:.2g} with other pixels")
    assert checked.ok and not any(wrong)
