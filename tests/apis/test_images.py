"""Images through the three chat APIs, the gateway's token fields and its memory, and hosted policies."""

import httpx
import pytest

from tests.support.clients import APIS, Chat, Messages, Responses
from tests.support.gateway import as_record, bare, extends, gateway, listening, tokens
from tests.support.pictures import base64_of, colour_of, picture, shown, url_of
from tests.support.scripted_engine import ScriptedEngine, assert_exact
from tests.support.tiny_vlms import picture as noise
from tests.support.tiny_vlms import save_tiny_processor
from tokengym import sdk
from tokengym.environments import ToolCall
from tokengym.sdk.templates import ChatFormat
from tokengym.sdk.templates.tokenizer.processor import load_processor


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    save_tiny_processor(folder := tmp_path_factory.mktemp("vlm"), "qwen3_vl")
    return load_processor(folder)


@pytest.fixture
def seeing(processor):
    return lambda *script: {"engine": ScriptedEngine(processor.tokenizer, script), "tokenizer": processor}


def image(api, colour):
    if api is Messages:
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": base64_of(colour)}}
    if api is Responses:
        return {"type": "input_image", "image_url": url_of(colour), "detail": "auto"}
    return {"type": "image_url", "image_url": {"url": url_of(colour), "detail": "low"}}


def text(api, words):
    return {"type": "input_text" if api is Responses else "text", "text": words}


def colours(request):
    return [colour_of(placed.image.to_pil()) for placed in request.images]


def test_every_api_gives_the_same_exact_tokens_and_another_image_is_an_edit(seeing, tmp_path):
    prompts, options = [], seeing(ToolCall("look", {"word": "a"}), "It is blue.")
    with listening(**options, out=tmp_path / "out.jsonl") as (url, engine):
        for api in APIS:
            client = api(session := f"{url}/sessions/{api.__name__}")
            heard = client.say([text(api, "What"), text(api, "is"), image(api, "red"), text(api, "?")]).ask()
            client.answer(heard, lambda *_, api=api: [image(api, "blue"), text(api, "found")]).ask()
            prompts.append(engine.log[-1].request.prompt_ids[: len(engine.log[-2].request.prompt_ids)])
            assert colours(engine.log[-1].request) == ["red", "blue"]
            client.history[0]["content"][2] = image(api, "green")
            client.say("And now?").ask()
            assert colours(engine.log[-1].request) == ["green", "blue"]
            record = as_record(httpx.post(f"{session}/finish", json={"reward": 1}))
            assert_exact([record], engine.log[-3:])
            assert [len(images) for images in record.images] == [2, 2]
            assert [shown(m) for m in record.messages[:3:2]] == ["What\nis[green]?", "[blue]found"]
    assert prompts[0] == prompts[1] == prompts[2]
    assert len(sdk.load(tmp_path / "out.jsonl")) == 3 and (tmp_path / "out.jsonl").read_text().count(url_of("red")) == 1


def test_an_image_in_a_system_or_assistant_message_and_too_many_are_refused(seeing):
    with listening(**seeing("Hi.")) as (url, engine):
        for api in APIS:
            for role in "system", "assistant":
                client = api(url)
                client.history.append({"role": role, "content": [image(api, "red")]})
                with pytest.raises(api.maker.BadRequestError, match="an image"):
                    client.say("Hm?").ask()
            with pytest.raises(api.maker.BadRequestError, match="limit for one prompt is 256"):
                api(url).say([image(api, "red")] * 200).say([image(api, "red")] * 57).ask()
    assert not engine.log


@pytest.mark.parametrize("history", ["append", "template", "strict"])
async def test_token_fields_continue_a_conversation_with_its_images(seeing, history):
    opening, more = ({"role": "user", "content": [image(Chat, colour)]} for colour in ("red", "blue"))
    options = seeing("hello") | {"policy": {"history": history}}
    options["engine"].odd_splits = False
    async with gateway(**options) as agent:
        first = await agent.chat([opening], tools=[])
    async with gateway(**options) as other:  # which must check the tokens, and the next time remembers them
        second = await other.chat([opening, first, more], tools=[])
        third = await other.chat([opening, bare(first), more, second, more], tools=[])
        assert other.prefix == ("new" if history == "template" else "continued")
    sent = other.engine.log[-1].request
    assert (
        extends(second, first) and extends(third, second) and tokens(third)[: len(sent.prompt_ids)] == sent.prompt_ids
    )
    assert colours(sent) == ["red", "blue", "blue"]
    inside = [id_ for placed in sent.images for id_ in sent.prompt_ids[placed.start : placed.end]]
    assert inside.count(sent.vision.pixel_id) == sent.prompt_ids.count(sent.vision.pixel_id)


async def test_an_image_counts_once_towards_the_gateways_memory(seeing):
    async def size_with(shown_image):
        part = {"type": "image_url", "image_url": {"url": url_of(shown_image)}}
        async with gateway(**seeing("hello")) as agent:
            messages = [{"role": "user", "content": [part]}]
            messages += [await agent.chat(messages, "a"), {"role": "user", "content": "More."}]
            await agent.chat(messages, "a")
            lines = (await agent.http.get("/metrics")).text.splitlines()
        return next(float(line.split()[-1]) for line in lines if "bytes" in line and line.startswith("tokengym"))

    plain, large = picture(size=(200, 200)), noise(0, (200, 200))
    assert await size_with(large) - await size_with(plain) == len(url_of(large)) - len(url_of(plain))


def test_a_hosted_model_sees_a_results_images_in_a_message_after_all_the_results(seeing):
    calls = [ToolCall("submit_guess", {"guess": word}) for word in ("crane", "chump")]
    options = seeing()
    both = ChatFormat(options["engine"].tokenizer).style.format.render_calls(calls[:1] * 2)
    options["engine"].script = lambda _, request: calls[1] if request.images else both
    with listening(**options) as (url, engine):
        policy = sdk.Policy.openai(f"{url}/v1", api_key="none")
        (episode,) = sdk.rollout("wordle", policy, [{"custom_target": "chump"}], env_options={"board": "picture"})
    sent = engine.log[-1].request
    prompt = engine.tokenizer.decode(sent.prompt_ids)
    assert episode.metrics["won"] and len(sent.images) == 2, episode.messages
    assert prompt.index("[Image 1 follows.]") < prompt.index("[Image 2 follows.]") < prompt.index("Image 1 of those")
    assert [message["role"] for message in episode.messages if isinstance(message["content"], list)] == ["tool"] * 3
