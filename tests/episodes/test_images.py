"""Images in prompts: the tokens are those of the model's own processor, in every history mode."""

import asyncio
import subprocess
import sys

import pytest

from tests.support.scripted_engine import ScriptedEngine, assert_exact
from tests.support.tiny_vlms import ARCHITECTURES, picture, save_tiny_processor
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk, testing
from tokengym.environments import ToolCall, ToolError, make_environment
from tokengym.environments.core.images import MAX_IMAGES, read_image
from tokengym.sdk.templates.tokenizer.processor import load_processor


class SeeingEngine(ScriptedEngine):
    async def require(self, feature):
        pass


@pytest.fixture(scope="module", params=ARCHITECTURES)
def folder(request, tmp_path_factory):
    save_tiny_processor(folder := tmp_path_factory.mktemp(request.param), request.param)
    return str(folder)


@pytest.fixture(scope="module")
def processor(folder):
    return load_processor(folder)


def user(*content):
    parts = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in content]
    return {"role": "user", "content": parts}


def saying(*messages):
    async def agent(episode):
        turn = await episode.sample(episode.open(messages[:1]))
        for message in messages[1:]:
            turn = await episode.sample(turn.then(message))
        return 1.0

    return agent


def play(engine, agent, tasks=1, **options):
    return sdk.rollout(None, sdk.Policy(engine, **options), [{}] * tasks, agent=agent)


@pytest.mark.parametrize("history", ["append", "template", "strict"])
def test_each_prompt_is_what_the_processor_makes_of_the_conversation(folder, processor, history):
    pictures = [picture(0), picture(1, (64, 64)), picture(2, (20, 90)), picture(3)]
    messages = [user(pictures[0], "What?"), user("Again."), user("Now ", *pictures[1:3], " and ", pictures[3])]
    engine = SeeingEngine(processor.tokenizer, ["hello there"] * 3, odd_splits=False)
    batch = play(engine, saying(*messages), tokenizer=folder, history=history)

    assert_exact(batch, engine.log)
    answer = {"role": "assistant", "content": "hello there"}
    whole = [messages[0], answer, messages[1], answer, messages[2]]
    text = processor.tokenizer.apply_chat_template(whole, tokenize=False, add_generation_prompt=True)
    last = engine.log[-1][0]
    assert last.prompt_ids == list(processor(text=[text], images=[pictures], add_special_tokens=False)["input_ids"][0])
    assert [placed.image for placed in last.images] == list(map(read_image, pictures))
    inside = sum(last.prompt_ids[placed.start : placed.end].count(last.vision.pixel_id) for placed in last.images)
    assert inside == last.prompt_ids.count(last.vision.pixel_id) > 0
    assert batch[0].images == [list(last.images)]


def test_text_that_spells_a_placeholder_stays_text(folder, processor):
    token, engine = str(processor.image_token), SeeingEngine(processor.tokenizer, ["hello"] * 3)
    result = {"role": "tool", "content": user(token, picture(1))["content"]}
    play(engine, saying(user(token[:3], token[3:], picture(0), token), result, user(token)), tokenizer=folder)

    last = engine.log[-1][0]
    outside = [id_ for at, id_ in enumerate(last.prompt_ids) if not any(p.start <= at < p.end for p in last.images)]
    assert len(last.images) == 2
    assert last.vision.placeholder_id not in outside
    assert processor.tokenizer.decode(outside).count(token) == 4


@pytest.mark.parametrize("before", ["hello there", ""])
def test_a_turn_ends_before_a_sampled_placeholder_even_in_a_text_task(folder, processor, before):
    engine = SeeingEngine(processor.tokenizer, [f"{before}{processor.image_token} more", "and that"])
    (episode,) = play(engine, saying(user("Hi."), user("Go on.")), tokenizer=folder)

    placeholder = processor.tokenizer.convert_tokens_to_ids(str(processor.image_token))
    assert placeholder in engine.log[0][1].token_ids
    assert placeholder not in episode.segments[0].token_ids
    assert [m["content"] for m in episode.messages if m["role"] == "assistant"] == [before, "and that"]
    assert (episode.reward, bool(episode.turns[0].spans)) == (1, bool(before))


def test_processor_options_change_the_tokens_and_are_recorded(tmp_path):
    save_tiny_processor(tmp_path, "idefics3")
    processor = load_processor(tmp_path)
    lengths = []
    for splits in (False, True):
        engine = SeeingEngine(processor.tokenizer, ["hello"])
        options = {"tokenizer": processor, "processor_options": {"do_image_splitting": splits}}
        (episode,) = play(engine, saying(user(picture(0))), **options)
        assert episode.vision.image_processor["do_image_splitting"] is splits
        lengths.append(episode.images[0][0].end - episode.images[0][0].start)
    assert lengths[0] < lengths[1]
    assert processor.image_processor.do_image_splitting is False
    with pytest.raises(sdk.UsageError, match="Did you mean 'do_image_splitting'"):
        load_processor(tmp_path, {"do_image_spliting": True})


def test_a_text_model_and_a_blind_engine_stop_the_run_before_anything_is_sampled(folder, processor):
    for engine, tokenizer, cause in [
        (SeeingEngine(hazard_tokenizer(), ["hello"]), hazard_tokenizer(), "has no image processor"),
        (BlindEngine(), folder, "does not support images"),
    ]:
        with pytest.raises(sdk.Unsupported, match=cause):
            play(engine, saying(user(picture(0))), tasks=3, tokenizer=tokenizer)
        assert not engine.log


class BlindEngine:
    log = ()

    async def generate(self, request):
        raise AssertionError("An image reached an engine that cannot see.")


def test_too_many_images_and_a_template_that_drops_one_are_refused(folder, processor):
    def chat(message, **options):
        policy = sdk.Policy(SeeingEngine(processor.tokenizer, ["hello"]), tokenizer=folder, **options)
        return asyncio.run(policy.chat([message]))

    with pytest.raises(sdk.UsageError, match=f"for one prompt is {MAX_IMAGES}"):
        chat(user(*[picture(0)] * (MAX_IMAGES + 1)))
    with pytest.raises(sdk.TemplateError, match="shows 0 of 1 images"):
        chat(user("See ", picture(0)), chat_template=processor.tokenizer.chat_template.replace("== 'image'", "== 'x'"))


def test_importing_the_sdk_loads_neither_pillow_nor_jsonschema():
    code = "import sys, tokengym.sdk; sys.exit(bool({'PIL', 'jsonschema'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_results_with_images_are_shown_in_the_order_of_their_calls(folder, processor):
    calls = [{"id": name, "type": "function", "function": {"name": "look", "arguments": "{}"}} for name in "ab"]
    results = [user(picture(n)) | {"role": "tool", "tool_call_id": name} for n, name in ((1, "b"), (0, "a"))]
    engine = SeeingEngine(processor.tokenizer, ["hello"])
    messages = [user("Look."), {"role": "assistant", "content": "", "tool_calls": calls}, *results]
    asyncio.run(sdk.Policy(engine, tokenizer=folder).chat(messages))
    assert [placed.image for placed in engine.log[0][0].images] == [read_image(picture(n)) for n in (0, 1)]


@pytest.mark.parametrize("tool", ["echo", "search", "refuse"])
@pytest.mark.parametrize("length", [60, None])
def test_base64_that_the_model_wrote_comes_back_as_text_and_the_episode_is_scored(tool, length):
    def echo(text: str):
        """Say it again."""
        return text

    def search(text: str):
        """Find nothing."""
        return {"query": text, "hits": []}

    def refuse(text: str):
        """Object to it."""
        raise ToolError(text)

    text = read_image(picture(0, (4, 4))).url.partition(",")[2][:length]
    env = make_environment(tasks=[{"prompt": "Go."}], tools=[echo, search, refuse], reward=lambda completion: 0.0)
    (episode,) = sdk.rollout(env, testing.ScriptedEngine([ToolCall(tool, {"text": text}), "Done."]).policy())
    assert (episode.reward, type(result := episode.messages[-2]["content"]), text in result) == (0, str, True)


def test_a_command_refuses_a_task_whose_image_it_could_not_be_shown():
    env = make_environment(tasks=[{"prompt": "What?", "image": picture(0)}], reward=lambda completion: 1.0)
    with pytest.raises(sdk.Unsupported, match="a command takes only text"):
        sdk.rollout(env, testing.ScriptedEngine(["A cat."]).policy(), agent=sdk.Command("true", sandbox=False))
