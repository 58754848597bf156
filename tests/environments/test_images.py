"""How a picture is read, and how one that a tool or an environment gives reaches the model."""

import base64
import dataclasses
import json
import struct
import subprocess
import sys
import zlib

import gymnasium
import numpy as np
import PIL.Image
import pytest
from gymnasium import spaces

from tests.support.pictures import base64_of, colour_of, file_of, picture, shown, url_of
from tokengym.environments import (
    Environment,
    Opening,
    Reply,
    Step,
    ToolCall,
    ToolEnvironment,
    read_image,
    text_of,
    tool,
)
from tokengym.environments.core.images import MAX_IMAGE_BYTES, MAX_IMAGES, Image
from tokengym.environments.core.messages import images_in
from tokengym.errors import EnvError, UsageError


def seen(source):
    """Return the pixels that an engine gets, which decodes the URL with no care for rotation or transparency."""
    image = read_image(source)
    assert read_image(base64.b64decode(image.url.partition(",")[2])) == image
    decoded = image.to_pil()
    assert (decoded.mode, decoded.size) == ("RGB", (image.width, image.height))
    return np.asarray(decoded).astype(int)


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_an_upright_rgb_file_is_kept_byte_for_byte(kind):
    assert read_image(file_of("red", kind)).url == read_image(base64_of("red", kind)).url == url_of("red", kind)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_photo_is_turned_upright_once(kind):
    lying, exif = picture("blue", (64, 32)), PIL.Image.Exif()
    lying.paste("red", (0, 0, 32, 32))
    exif[0x0112] = 6  # to be turned clockwise, so that its left half is on top
    pixels = seen(file_of(lying, kind, exif=exif))
    assert pixels.shape == (64, 32, 3) and pixels[8, 8, 0] > 200 and pixels[56, 8, 2] > 200


def test_a_large_photo_that_is_turned_stays_a_jpeg():
    exif = PIL.Image.Exif()
    exif[0x0112] = 8
    image = read_image(file_of(picture("red", (2000, 1200)), "JPEG", exif=exif))
    assert image.url.startswith("data:image/jpeg") and (image.width, image.height) == (1200, 2000)


def palette():
    image = PIL.Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 0, 0, 255])
    return image


@pytest.mark.parametrize(
    ("source", "colour"),
    [
        (lambda: file_of(PIL.Image.new("RGBA", (8, 8), (0, 0, 0, 0))), (255, 255, 255)),
        (lambda: PIL.Image.new("RGBA", (8, 8), (255, 0, 0, 128)), (255, 127, 127)),
        (lambda: file_of(PIL.Image.new("LA", (8, 8), (0, 0))), (255, 255, 255)),
        (lambda: file_of(picture("black"), transparency=(0, 0, 0)), (255, 255, 255)),
        (lambda: file_of(palette(), "GIF"), (0, 0, 255)),
        (lambda: file_of(palette(), transparency=1), (255, 255, 255)),
        (lambda: file_of(PIL.Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (lambda: file_of(PIL.Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", icc_profile=b"bad"), (255, 0, 0)),
        (lambda: file_of(PIL.Image.fromarray(np.full((8, 8), 32_896, np.uint16))), (128, 128, 128)),
        (lambda: file_of(PIL.Image.new("I", (8, 8), 32_896), "TIFF"), (128, 128, 128)),
        (lambda: PIL.Image.new("F", (8, 8), 0.5), (128, 128, 128)),
        (lambda: PIL.Image.new("1", (8, 8), 1), (255, 255, 255)),
        (lambda: file_of("blue", "BMP"), (0, 0, 255)),
        (lambda: np.full((8, 8, 1), 7, np.uint8), (7, 7, 7)),
    ],
)
def test_every_kind_of_pixel_looks_as_it_does_to_a_person(source, colour):
    assert np.abs(seen(source()) - colour).max() <= 2


def png_claiming(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return (small := file_of("red"))[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]


NOISE = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (lambda: file_of(NOISE)[:4000], "damaged"),
        (lambda: file_of(NOISE, "JPEG")[:1500], "damaged"),
        (lambda: b"", "damaged"),
        (lambda: b"<svg/>", "none of PNG"),
        (lambda: "data:image/png;base64,é", "damaged"),
        (lambda: png_claiming(6000, 6000), "6,000 by 6,000 pixels"),
        (lambda: png_claiming(60_000, 60_000), "limit of 25,000,000 pixels"),
        (lambda: picture(size=(0, 0)), "0 by 0"),
        (lambda: file_of("red") + bytes(MAX_IMAGE_BYTES), "the limit is 20,971,520"),
        (lambda: "http://127.0.0.1:1/a.png", "No path or address is opened"),
        (lambda: __file__, "No path or address is opened"),
        (lambda: np.zeros((8, 8, 7), np.uint8), "an array of uint8"),
    ],
)
def test_what_is_damaged_too_large_or_only_a_name_is_refused(source, words):
    with pytest.raises(UsageError, match=words):
        read_image(source())


def camera(result, **limits):
    class Camera(ToolEnvironment):
        def prompt(self):
            return "Look."

        @tool(**limits)
        def look(self):
            return result

    return Camera


async def result_of(start, result, **limits):
    game = await start(camera(result, **limits), {})
    (message,) = (await game.session.step(Reply(calls=[ToolCall("look")]))).messages
    return message


@pytest.mark.parametrize("is_damaged", [False, True])
async def test_a_picture_is_shown_even_if_the_call_looks_like_base64(start, is_damaged):
    class Browser(ToolEnvironment):
        def prompt(self):
            return "Look."

        @tool
        def visit(self, url: str):
            return file_of("red")[:40] if is_damaged else picture()

    game = await start(Browser, {})
    (message,) = (await game.session.step(Reply(calls=[ToolCall("visit", {"url": "/photos/9j/1"})]))).messages
    assert ("An image is damaged" if is_damaged else "[red]") in shown(message)


@dataclasses.dataclass
class Page:
    view: object


RED = {
    "pil": picture(),
    "png": file_of("red"),
    "jpeg": file_of("red", "JPEG"),
    "array": np.asarray(picture()),
    "url": url_of("red"),
    "base64": base64_of("red"),
    "jpeg base64": base64_of("red", "JPEG"),
    "webp base64": base64_of("red", "WEBP"),
    "base64 as bytes": base64_of("red").encode(),
    "checked": read_image(picture()),
}


@pytest.mark.parametrize("form", RED)
async def test_a_picture_in_any_form_is_shown_as_an_image_wherever_it_is_in_a_result(start, form):
    red = RED[form]
    assert shown(await result_of(start, red)) == "[red]"
    assert shown(await result_of(start, {"page": 2, "view": [red]})) == '{"page": 2, "view": ["[red]"]}'
    assert shown(await result_of(start, ("A", "cat:", red, {"n": 1}, picture("blue")))) == 'A\ncat:[red]{"n": 1}[blue]'
    if not isinstance(red, Image | np.ndarray):
        assert shown(await result_of(start, Page(red))) == '{"view": "[red]"}'


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image", "image": picture()},
        {"type": "image_url", "image_url": {"url": url_of("red")}},
        {"type": "input_image", "image_url": url_of("red")},
        {"type": "image", "data": base64_of("red"), "mimeType": "image/png"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": base64_of("red")}},
    ],
)
async def test_a_result_may_be_the_parts_of_any_api(start, part):
    assert shown(await result_of(start, [{"type": "text", "text": "Here:"}, part])) == "Here:[red]"
    assert shown(await result_of(start, part)) == "[red]"


async def test_text_that_is_mostly_an_image_shows_it_and_other_text_stays(start):
    assert shown(await result_of(start, json.dumps({"screen": base64_of("red")}))) == '{"screen": "[red]"}'
    assert shown(await result_of(start, f"Done. {url_of('red')}")) == "Done. [red]"
    assert shown(await result_of(start, base64.encodebytes(file_of("red")).decode())).strip() == "[red]"
    page, cut = f'<img src="{url_of("red")}">' + "<p>Words.</p>" * 30, f"$ head a.txt\n{base64_of(NOISE)[:400]}"
    for text in page, cut, "data:image/png;base64,AAAA", "see /9j/4 and iVBORw0KGgo", "a.png":
        assert (await result_of(start, text))["content"] == text
    for data in [{"type": "image", "url": "a.png"}], np.ones((7, 7, 3), np.uint8):
        assert json.loads((await result_of(start, data))["content"]) == (data if type(data) is list else data.tolist())


async def test_an_output_limit_cuts_the_text_and_keeps_the_images(start):
    message = await result_of(start, ["abc", NOISE, "defgh", picture("blue"), "ijk"], max_output=5)
    assert shown(message).endswith("]de\n[Cut off: these are the first 5 of 11 characters.][blue]")
    assert read_image(message["content"][1]["image_url"]["url"]) == read_image(NOISE)


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (file_of(NOISE)[:4000], "damaged"),
        (base64_of(NOISE)[:4000], "damaged"),
        ({"view": base64_of(NOISE)[:4000]}, "damaged"),
        ([picture()] * (MAX_IMAGES + 1), "257 images"),
        ([{"type": "image_url", "image_url": {"url": "a.png"}}], "No path or address"),
    ],
    ids=range(5),
)
async def test_a_result_that_cannot_be_shown_is_an_error_and_never_text(start, result, words):
    with pytest.raises(EnvError, match=rf"Camera\.look .*{words}"):
        await result_of(start, result)


async def test_an_environment_shows_pictures_in_its_prompt_its_answers_and_its_own_messages(start):
    class Quiz(ToolEnvironment):
        def prompt(self):
            return [picture(), "Which colour?"]

        def on_text(self, text):
            return ["And this?", picture("blue")]

    class Plain(Environment):
        def start(self):
            return Opening([{"role": "user", "content": [{"type": "image", "image": picture()}]}])

        def step(self, reply):
            return Step([{"role": "user", "content": picture("blue")}])

    for env, expected in (Quiz, ["[red]Which colour?", "And this?[blue]"]), (Plain, ["[red]", "[blue]"]):
        game = await start(env, {})
        step = await game.session.step(Reply("Red."))
        assert list(map(shown, game.opening.messages + step.messages)) == expected
    assert colour_of(read_image(step.messages[0]["content"][0]["image_url"]["url"]).to_pil()) == "blue"


def test_a_text_episode_needs_no_pillow_and_an_image_names_the_extra():
    program = """
import sys
sys.modules["PIL"] = None
from tokengym import sdk
from tokengym.environments import read_image
assert sdk.rollout("wordle", sdk.Policy.solver(), [{"custom_target": "crane"}])[0].reward
read_image(b"GIF89a")
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert "`images` extra" in ran.stderr.splitlines()[-1]


async def test_wordles_feedback_is_only_in_its_picture(start):
    async def results(target):
        game = await start("wordle", {"custom_target": target}, board="picture", examples=True, hard_mode=True)
        calls = [ToolCall("submit_guess", {"guess": "crane"}), ToolCall("get_game_state")]
        calls.append(ToolCall("check_word_validity", {"word": "moist"}))
        return game.opening.messages + (await game.session.step(Reply(calls=calls))).messages

    first, second = await results("caper"), await results("chump")
    assert [text_of(m["content"]) for m in first] == [text_of(m["content"]) for m in second]
    *practice, guessed, state = images_in(first)
    assert len(practice) == 2 and guessed == state != images_in(second)[-1]
    tiles = [guessed.to_pil().getpixel((48 * column + 4, 4)) for column in range(5)]
    marks = ["_" if red == green else "G" if green > red else "Y" for red, green, _ in tiles]
    assert "".join(marks) == "GYY_Y"


class Lamp(gymnasium.Env):
    """Shows red, and blue after action 1."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012
    action_space = spaces.Discrete(2)

    def __init__(self, space, render_mode=None):
        self.observation_space, self.render_mode = space, render_mode

    def reset(self, *, seed=None, options=None):
        return self.step(0)[0], {}

    def step(self, action):
        self.frame = np.array(picture("blue" if action else "red"))
        return (
            {spaces.Discrete: 3, spaces.Dict: {"goal": "go", "at": [0.5]}}.get(
                type(self.observation_space), self.frame
            ),
            0,
            False,
            False,
            {},
        )

    def render(self):
        return self.frame


@pytest.mark.parametrize(
    ("space", "mode", "words"),
    [
        (spaces.Discrete(4), "rgb_array", "3"),
        (spaces.Box(0, 1, (4,)), "rgb_array", ""),
        (spaces.Dict(goal=spaces.Text(5), at=spaces.Box(0, 1, (1,))), "rgb_array", '{"goal": "go"}'),
        (spaces.Box(0, 255, (32, 40, 3), np.uint8), None, ""),
    ],
)
async def test_a_gymnasium_game_shows_its_frame_after_what_can_be_read(start, space, mode, words):
    game = await start(Lamp(space, mode), {"seed": 0})
    step = await game.session.step(Reply("1"))
    assert [shown(game.opening.messages[-1]), shown(step.messages[0])] == [f"{words}[red]", f"{words}[blue]"]


async def test_wordle_under_gymnasium_draws_its_board(start):
    game = await start("gymnasium:Wordle-v0", {"seed": 0}, render_mode="rgb_array")
    empty, played = images_in(game.opening.messages + (await game.session.step(Reply("crane"))).messages)
    assert empty != played and (played.width, played.height) == (240, 288)
