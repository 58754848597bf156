"""Images on the local engine, held to the model's own forward pass over the pixels."""

import asyncio
import functools
import json
import random
from pathlib import Path

import peft
import pytest
import torch
import transformers
from msgspec.structs import replace

from tests.support.models import tiny_model
from tests.support.tiny_vlms import ARCHITECTURES, picture, save_tiny_vlm
from tokengym.environments.core.images import read_image
from tokengym.errors import EngineError, Unsupported
from tokengym.sdk.engines.base import ScoreRequest
from tokengym.sdk.engines.local import LocalEngine, packed, probe
from tokengym.sdk.engines.local.model import load
from tokengym.sdk.pixels import pixel_inputs
from tokengym.sdk.types import PromptImage, Request, Vision

SIZES = [(48, 32), (32, 64), (64, 64)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda architecture: save_tiny_vlm(tmp_path_factory.mktemp("vlm"), architecture))


@pytest.fixture(params=ARCHITECTURES)
def vlm(request, saved):
    return Vlm(saved(request.param))


class Vlm:
    """A live model, with prompts that are built without the renderer."""

    def __init__(self, folder, model=None):
        self.folder, self.model = folder, model or load(folder, "cpu")
        self.pixel = self.model.config.image_token_id
        settings = json.loads(Path(folder, "preprocessor_config.json").read_text())
        settings["image_processor_type"] = settings["image_processor_type"].removesuffix("Pil") + "Pil"
        self.vision = Vision(self.pixel, self.pixel, settings)

    def prompt(self, *parts):
        """A list is tokens, and a number is the seed of a picture."""
        ids, images = [], []
        for part in parts:
            if isinstance(part, int):
                image = read_image(picture(part, SIZES[part % 3]))
                grid = pixel_inputs(self.vision, [[image]]).get("image_grid_thw")
                part = [7, *[self.pixel] * (4 if grid is None else int(grid.prod()) // 4), 8]
                images.append(PromptImage(image, len(ids), len(ids) + len(part)))
            ids += part
        return ids, {"images": tuple(images), "vision": self.vision}

    def request(self, *parts, **fields):
        ids, shown = self.prompt(*parts)
        return Request(prompt_ids=ids, **{"max_tokens": 4, "stop_token_ids": (self.pixel,)} | shown | fields)

    def forward(self, ids, images):
        inputs = {"input_ids": torch.tensor([ids[:-1]])}
        if images:
            arrays = pixel_inputs(self.vision, [[shown.image for shown in images]])
            inputs |= {name: torch.tensor(array) for name, array in arrays.items()}
        if "image_grid_thw" in inputs:
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == self.pixel).int()
        with torch.no_grad():
            return self.model(**inputs).logits[0].float().log_softmax(-1)[range(len(ids) - 1), ids[1:]]

    def gap(self, request, generation):
        found = self.forward(request.prompt_ids + generation.token_ids, request.images)[len(request.prompt_ids) - 1 :]
        return (found - torch.tensor(generation.logprobs)).abs().max()

    def encodings(self):
        """A list that gains an item for each pass of the vision encoder."""
        calls, base = [], self.model.base_model
        (getattr(base, "visual", None) or base.vision_model).register_forward_hook(lambda *_: calls.append(1))
        return calls


def text(count, seed=0):
    return random.Random(seed).choices(range(200), k=count)


async def episode(vlm, engine, number):
    """All share their first image and pairs share their second. The third turn has two new images side by side."""
    parts, log = [text(3), 0, text(2)], []
    for turn, new in enumerate([[], [text(1), 1 + number // 2, text(2)], [10 + number, 20, text(1)]]):
        request = vlm.request(*(parts := parts + new), seed=10 * number + turn, session=str(number))
        log.append((request, generation := await engine.generate(request)))
        parts.append([token for token in generation.token_ids if token != vlm.pixel])
    return log


async def play(vlm, engine, count=4):
    async with engine.running():
        logs = await asyncio.gather(*(episode(vlm, engine, number) for number in range(count)))
    return [turn for log in logs for turn in log]


@pytest.mark.parametrize("way", ["batched", "in pieces", "small cache", "one by one", "no cache"])
async def test_logprobs_equal_a_forward_pass_over_the_pixels(vlm, way, monkeypatch, caplog):
    if way == "one by one":
        monkeypatch.setattr(probe, "_attends_only", lambda _: False)
    if way == "no cache":
        monkeypatch.setattr(probe, "_agrees", lambda *_: False)
    engine = LocalEngine(vlm.model, cache_tokens=100 if way == "small cache" else None)
    await engine.require("images")
    if way == "in pieces":
        monkeypatch.setattr(packed, "_PROMPT_TOKENS_A_STEP", 2)
    turns = await play(vlm, engine)
    assert max(vlm.gap(*turn) for turn in turns) < 1e-4
    assert ("one by one" in caplog.text) == (way in ("one by one", "no cache"))


async def test_each_image_is_encoded_once_and_none_outlives_the_weights(vlm):
    engine = LocalEngine(vlm.model)
    await play(vlm, engine, 1)
    calls = vlm.encodings()
    turns = await play(vlm, engine)
    assert len(calls) == len({0, 1, 2, 10, 11, 12, 13, 20})
    assert all(
        after.cached_tokens > len(before.prompt_ids)
        for (before, _), (_, after) in zip(turns[::3], turns[1::3], strict=True)
    )
    async with engine.running():
        before = await engine.generate(request := vlm.request(text(3), 0, text(2)))
        for name, parameter in vlm.model.named_parameters():
            if "vis" in name:
                parameter.data.mul_(1.5)
        after = await engine.generate(request)
    assert vlm.gap(request, after) < 1e-4 and vlm.gap(request, before) > 1e-2


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("opening", [0, 3])
async def test_equal_tokens_with_other_pixels_share_only_what_comes_before(vlm, opening, batched, monkeypatch):
    monkeypatch.setattr(probe, "_attends_only", lambda _: batched)
    engine = LocalEngine(vlm.model)
    first, other = (
        vlm.request(text(opening), seed, text(n), max_tokens=1, session="s") for seed, n in [(0, 2), (3, 4)]
    )
    assert other.prompt_ids[:-2] == first.prompt_ids
    async with engine.running():
        await engine.generate(first)
        generation = await engine.generate(other)
    assert vlm.gap(other, generation) < 1e-4 and generation.cached_tokens == (opening if batched else 0)


async def test_scores_with_images_equal_a_forward_pass(vlm):
    ids, shown = vlm.prompt(text(3), 0, text(5), 1, text(4))
    engine = LocalEngine(vlm.model)
    async with engine.running():
        for start in len(ids) - 2, 5, 1:
            scores = await engine.score(ScoreRequest(token_ids=ids, start=start, **shown))
            assert scores.logprobs == pytest.approx(vlm.forward(ids, shown["images"])[start - 1 :].tolist(), abs=1e-4)


async def test_a_placeholder_in_a_text_prompt_disturbs_no_image_beside_it(vlm):
    requests = [vlm.request([5, vlm.pixel, 6]), vlm.request(text(2), 1, text(2)), vlm.request([vlm.pixel])]
    async with (engine := LocalEngine(vlm.model)).running() as info:
        done = await asyncio.gather(*map(engine.generate, requests))
    assert getattr(vlm.model.base_model, "rope_deltas", None) is None, "the module is left as it was found"
    assert max(map(vlm.gap, requests, done)) < 1e-4
    assert set(info.placeholder_ids) == {vlm.pixel, getattr(vlm.model.config, "video_token_id", vlm.pixel)}


async def test_a_request_whose_tokens_do_not_fit_its_images_fails_alone(vlm):
    good = vlm.request(text(2), 1, text(2))
    (shown,), ids = good.images, good.prompt_ids
    bad = {
        "and the prompt has": replace(good, prompt_ids=ids[:4] + ids[3:], images=(replace(shown, end=shown.end + 1),)),
        "none of its images": replace(good, prompt_ids=[*ids, vlm.pixel]),
        "overlaps": replace(good, images=(shown, shown)),
        "processor its own": replace(good, vision=Vision(3, 3, vlm.vision.image_processor)),
    }
    for requests in [*bad.values(), good], [good, *bad.values()]:  # the first image is also the one that is tried
        async with (engine := LocalEngine(vlm.model)).running():
            done = await asyncio.gather(*map(engine.generate, requests), return_exceptions=True)
        assert vlm.gap(good, done.pop(requests.index(good))) < 1e-4
        assert all(
            isinstance(error, EngineError) and cause in str(error) for cause, error in zip(bad, done, strict=True)
        )


async def test_a_folder_and_a_folder_of_adapters_load_with_their_vision_encoder(vlm, tmp_path):
    request = vlm.request(text(2), 1, text(2))
    assert vlm.gap(request, await LocalEngine(vlm.folder).generate(request)) < 1e-4
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    (adapted := peft.get_peft_model(vlm.model, lora)).save_pretrained(tmp_path)
    for source in tmp_path, adapted:
        assert vlm.gap(request, await LocalEngine(source).generate(request)) < 1e-4


async def test_half_precision_passes_the_trial(vlm):
    request = vlm.request(text(2), 1, text(2))
    assert vlm.gap(request, await LocalEngine(vlm.folder, dtype="bfloat16").generate(request)) < 0.5


def qwen3_5(folder):
    """Qwen3-VL's encoder on a hybrid language model, which also loads as a text-only class."""
    parts = transformers.AutoConfig.from_pretrained(folder).to_dict()
    hybrid = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
    hybrid |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
    parts["text_config"]["rope_parameters"]["partial_rotary_factor"] = 1.0
    for config in parts, parts["text_config"], parts["vision_config"]:
        del config["model_type"]
    config = transformers.Qwen3_5Config(**parts | {"text_config": parts["text_config"] | hybrid})
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


async def test_a_hybrid_model_sees_too_and_an_adapter_of_its_text_class_still_loads(saved, tmp_path):
    vlm = Vlm(saved("qwen3_vl"), qwen3_5(saved("qwen3_vl")))
    vlm.model.save_pretrained(base := tmp_path / "base")
    assert max(vlm.gap(*turn) for turn in await play(vlm, LocalEngine(base), 2)) < 1e-4
    for auto in transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText:
        lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        vlm.model = peft.get_peft_model(auto.from_pretrained(base), lora)
        vlm.model.save_pretrained(tmp_path / "adapter")
        request = vlm.request(text(9))
        assert vlm.gap(request, await LocalEngine(tmp_path / "adapter").generate(request)) < 1e-4


async def test_a_text_only_model_and_one_whose_images_look_ahead_are_refused(saved):
    request = Vlm(saved("idefics3")).request(text(2), 1)
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    language = small | {"vocab_size": 800, "num_key_value_heads": 1, "head_dim": 16}
    gemma = transformers.AutoModelForImageTextToText.from_config(
        transformers.Gemma3Config(text_config=language, vision_config=small)
    )
    for model, cause in (tiny_model(800), "text-only"), (gemma, "attend to later ones"):
        engine = LocalEngine(model)
        with pytest.raises(Unsupported, match=cause):
            await engine.require("images")
        with pytest.raises(Unsupported, match=cause):
            await engine.generate(request)
        assert (await engine.generate(Request(prompt_ids=text(3), max_tokens=1))).token_ids


async def test_a_model_that_reads_an_image_in_some_other_way_is_found_out(vlm):
    def invert_pixels(_, args, inputs):
        return args, {name: -value if name == "pixel_values" else value for name, value in inputs.items()}

    vlm.model.register_forward_pre_hook(invert_pixels, with_kwargs=True)
    with pytest.raises(Unsupported, match="own forward pass"):
        await LocalEngine(vlm.model).generate(vlm.request(text(2), 1, text(2)))
