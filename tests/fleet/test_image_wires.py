"""Images on each server's wire, with the mistakes that a real server answers with 200. tests/stack has real ones."""

import contextlib

import pytest
from aiohttp import web
from msgspec.structs import replace

from tests.fleet.test_routers import smg_before
from tests.support.scripted_engine import ScriptedEngine, VllmWire, assert_exact, serving
from tests.support.scripted_fleet import DynamoBackend, DynamoWire
from tests.support.sglang_wire import SglangWire
from tests.support.tiny_vlms import ARCHITECTURES, picture, save_tiny_processor
from tokengym import sdk, testing
from tokengym.environments.core import background
from tokengym.environments.core.images import read_image
from tokengym.errors import Unsupported
from tokengym.sdk.policy import sampler_of
from tokengym.sdk.templates.tokenizer.processor import ImageExpander, load_processor

PICTURES = [picture(0), picture(1, (64, 64)), picture(2, (20, 90))]
OTHER_SIZES = {
    "idefics3": {"do_image_splitting": True},
    "qwen3_vl": {"size": {"shortest_edge": 256, "longest_edge": 1100}},
}
WIRES = {"vllm": VllmWire, "sglang": SglangWire}


@pytest.fixture(scope="module", params=ARCHITECTURES)
def folder(request, tmp_path_factory):
    save_tiny_processor(folder := tmp_path_factory.mktemp("model") / request.param, request.param)
    return folder


def scripted(folder):
    return ScriptedEngine(load_processor(folder).tokenizer, ["I see."])


@contextlib.contextmanager
def served(folder, kind="vllm", changes=None, **options):
    """`changes(body)` is a proxy that rewrites each request with images."""

    @web.middleware
    async def proxy(request, handler):
        if (
            changes
            and request.can_read_body
            and {"content_parts", "image_data"} & (body := await request.json()).keys()
        ):
            changes(body)
            request.json = lambda: as_awaitable(body)
        return await handler(request)

    async def as_awaitable(value):
        return value

    wire = WIRES[kind](scripted(folder), **{"images": ImageExpander(folder)} | options)
    wire.app.middlewares.append(proxy)
    with serving(wire.app) as url:
        yield getattr(sdk.Policy, kind)(url, tokenizer=str(folder), retries=0), wire


def showing(image):
    return {"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "And this?"}]}


async def looking(episode):
    turn = await episode.sample(episode.open([showing(PICTURES[0])]))
    for message in showing(PICTURES[1]), {"role": "user", "content": "Sure?"}, showing(PICTURES[2]):
        turn = await episode.sample(turn.then(message))
    return 1.0


def play(policy, **options):
    return sdk.rollout(None, policy, [{}], agent=looking, **options)


def urls_sent(wire):
    return [["url" in part for part in body["content_parts"]] for _, body in wire.requests if "content_parts" in body]


@pytest.mark.parametrize("kind", WIRES)
def test_the_server_reads_the_recorded_tokens_and_pictures(folder, kind):
    with served(folder, kind) as (policy, wire):
        batch = play(policy)
    assert_exact(batch, wire.engine.log)
    assert batch[0].images == [list(wire.engine.log[-1].request.images)]
    assert [placed.image for placed in batch[0].images[0]] == list(map(read_image, PICTURES))


def test_the_public_check_notices_another_picture(folder):
    (episode,) = play((engine := scripted(folder)).policy(tokenizer=str(folder)))
    testing.assert_exact([episode], engine.log)
    episode.images[0][2] = replace(episode.images[0][2], image=read_image(picture(9, (20, 90))))
    with pytest.raises(AssertionError, match="did not sample it"):
        testing.assert_exact([episode], engine.log)


def test_a_turn_sends_only_its_new_images(folder):
    with served(folder) as (policy, wire):
        play(policy)
    assert urls_sent(wire) == [[True], [False, True], [False, False], [False, False, True]]


@pytest.mark.parametrize("status", [400, 500])
def test_images_that_the_server_has_dropped_are_sent_again(folder, status):
    def forget(_):
        if len(urls_sent(wire)) == 2:
            wire.image_cache.clear()
        return web.Response(status=500) if (status, len(urls_sent(wire))) == (500, 2) else None

    with served(folder, tamper=forget) as (policy, wire):
        (episode,) = play(policy)
    assert (episode.reward, [True, True] in urls_sent(wire), urls_sent(wire)[-1]) == (1, True, [False, False, True])


@pytest.mark.parametrize("kind", WIRES)
def test_a_teacher_reads_the_images_too(folder, kind):
    with served(folder, kind) as (teacher, wire):
        (episode,) = play(scripted(folder).policy(tokenizer=str(folder)), teacher=teacher, teacher_top_k=2)
    (direct,) = wire.engine.policy(tokenizer=str(folder)).score([episode], top_k=2)
    assert episode.turns[-1].teacher and [t.teacher for t in episode.turns] == [t.teacher for t in direct.turns]


@pytest.mark.parametrize(("kind", "flag"), [("vllm", "--mm-processor-kwargs"), ("sglang", "--mm-process-config")])
def test_a_server_that_resizes_or_tiles_otherwise_is_an_error(folder, kind, flag):
    with served(folder, kind, images=ImageExpander(folder, OTHER_SIZES[folder.name])) as (policy, _):
        (episode,) = play(policy)
    assert episode.reward is None and flag in episode.error


def mistakes(expanded):
    """What a client or a proxy can get wrong about a prompt with one image, whose right form is `expanded`."""
    return {
        "expanded twice": (lambda body: body.update(token_ids=expanded), "to other tokens"),
        "expanded, and no image": (lambda body: body.update(token_ids=expanded, content_parts=None), "read 0 images"),
        "image dropped": (lambda body: body.pop("content_parts"), "ignored the prompt's images"),
        "another type": (lambda body: body["content_parts"][0].update(type="image"), "ignored the prompt's images"),
        "more images than placeholders": (lambda body: body["content_parts"].extend(body["content_parts"]), "400"),
    }


@pytest.mark.parametrize("mistake", mistakes([]))
def test_each_mistake_on_the_way_to_vllm_is_an_error(folder, mistake):
    play((direct := scripted(folder)).policy(tokenizer=str(folder)))
    changes, cause = mistakes(direct.log[0].request.prompt_ids)[mistake]
    with served(folder, changes=changes) as (policy, _):
        (episode,) = play(policy)
    assert (episode.reward, episode.segments) == (None, []) and cause in episode.error


def test_a_span_at_its_unexpanded_offset_is_an_error(folder):
    def compact(reply):
        for span in (reply["mm_placeholders"] or {}).get("image", [])[1:]:
            span["offset"] = reply["mm_placeholders"]["image"][0]["offset"]

    with served(folder, tamper=compact) as (policy, _):
        assert "1 in their places" in play(policy)[0].error


def test_sglangs_tokenizing_again_is_an_error(folder):
    with served(folder, "sglang", tamper=lambda reply: reply["prompt_token_ids"].insert(1, 7)) as (policy, _):
        assert "to other tokens" in play(policy)[0].error


@pytest.mark.parametrize("kind", WIRES)
def test_more_placeholders_than_images_are_never_sent(folder, kind):
    play((direct := scripted(folder)).policy(tokenizer=str(folder)))
    first = direct.log[0].request
    stray = replace(first, prompt_ids=[*first.prompt_ids, first.vision.placeholder_id])
    with served(folder, kind) as (policy, wire), pytest.raises(sdk.EngineError, match="2 image placeholders for 1"):
        background.run(sampler_of(policy).generate(stray))
    assert not wire.engine.log


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"scale_out": False}, "--enable-scale-out"),
        ({"images": None}, "a model that can see"),
        ({"kind": "sglang", "images": None}, "a model that can see"),
    ],
)
def test_a_server_that_takes_no_images_is_refused_with_the_remedy(folder, options, remedy):
    with served(folder, **options) as (policy, wire), pytest.raises(Unsupported, match=remedy):
        play(policy)
    assert not wire.engine.log


def test_dynamo_and_smg_refuse_images_with_the_remedy(folder):
    engine = scripted(folder)
    with DynamoWire(DynamoBackend(engine)).serving() as url, pytest.raises(Unsupported, match=r"Policy\.vllm"):
        play(sdk.Policy.dynamo(url, tokenizer=str(folder)))
    with serving(smg_before(engine, reads_ids=True)) as url, pytest.raises(Unsupported, match="use vLLM Router"):
        play(sdk.Policy.vllm(url, tokenizer=str(folder)))
    assert all(request.max_tokens == 1 for request, _ in engine.log)
