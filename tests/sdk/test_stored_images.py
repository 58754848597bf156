"""A file holds each image once, and stays whole whatever is done with it."""

import gzip
import json
import os
import subprocess
import sys
import threading

import pytest

from tests.support.tiny_vlms import picture, save_tiny_processor
from tokengym import sdk
from tokengym.environments.core.images import read_image
from tokengym.environments.core.messages import Ending, Reply, Step, images_in
from tokengym.sdk.records import stored_images
from tokengym.sdk.records.files import encode
from tokengym.sdk.records.output import CannotWrite, Output
from tokengym.sdk.records.trajectory import Replay, SavedStep
from tokengym.sdk.templates.tokenizer.loading import load_light_tokenizer
from tokengym.sdk.types import KeptSets

IMAGES = [read_image(picture(seed)) for seed in range(4)]
TASKS = [{"picture": image.url} for image in IMAGES[1:]]


class Engine(sdk.Engine):
    async def generate(self, request):
        return sdk.Generation([40, request.stop_token_ids[0]], [-1.0, -1.0])

    async def require(self, feature):
        pass


async def look(episode):
    """Show the task's picture, and then in each of two branches one that all episodes share."""
    first = await episode.sample(
        episode.open([{"role": "user", "content": [read_image(episode.task["picture"]).part()]}])
    )
    for _ in range(2):
        await episode.sample(first.then({"role": "user", "content": [IMAGES[0].part()]}))
    return 1.0


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    save_tiny_processor(folder := tmp_path_factory.mktemp("processor"), "idefics3")
    policy = sdk.Policy(Engine(), tokenizer=load_light_tokenizer(str(folder)))
    return lambda **options: sdk.rollout(None, policy, TASKS, agent=look, group_size=2, seed=0, **options)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def copies(path):
    return [path.read_text().count(image.url) for image in IMAGES]


def in_order(episodes):
    return sorted(episodes, key=lambda episode: (episode.group, episode.sample))


def assert_whole(path):
    loaded = in_order(sdk.load(path))
    assert copies(path) == [1] * 4 and len(loaded) == 6
    for episode in loaded:
        assert [shown.image for shown in episode.images[1]] == [IMAGES[1 + episode.group], IMAGES[0]]


def test_each_image_is_stored_once_and_loaded_once(play, path):
    batch = play(out=path)
    assert_whole(path)
    assert [json.loads(line)["format"] for line in path.read_text().splitlines()] == [2] * 6
    loaded = in_order(sdk.load(path))
    assert loaded == list(batch) and loaded[0].format == 2
    urls = [shown.image.url for episode in loaded for row in episode.images for shown in row]
    urls += [episode.task["picture"] for episode in loaded]
    urls += [turn.messages[0]["content"][0]["image_url"]["url"] for episode in loaded for turn in episode.turns]
    assert len(set(map(id, urls))) == 4


@pytest.mark.parametrize("form", ["plain", "gzip", "pipe", "twice"])
def test_a_stream_gets_back_images_that_it_no_longer_holds(play, path, form, monkeypatch):
    monkeypatch.setattr(stored_images, "_CACHED_BYTES", len(IMAGES[0].url) + 99)
    (batch := play()).save(path)
    content, other = path.read_bytes(), path.with_name("other")
    content = {"gzip": gzip.compress(content), "twice": content * 2}.get(form, b"\xef\xbb\xbf" + content)
    if form == "pipe":
        os.mkfifo(other)
        threading.Thread(target=other.write_bytes, args=[content]).start()
    else:
        other.write_bytes(content)
    assert list(sdk.load(other, stream=True)) == list(batch) * (2 if form == "twice" else 1)


def test_part_of_a_file_is_saved_whole_and_a_copied_line_says_what_it_lacks(play, path):
    play().save(path)
    last_line, part = path.read_bytes().splitlines()[-1], sdk.load(path)[4:]
    part.save(path, overwrite=True)
    assert list(sdk.load(path)) == list(part) and copies(path) == [1, 0, 0, 1]
    path.write_bytes(last_line)
    with pytest.raises(sdk.UsageError, match=r"lacks an image.*Batch\.save"):
        sdk.load(path)
    path.write_bytes(encode(part[1]))
    assert list(sdk.load(path)) == [part[1]]


@pytest.mark.parametrize("damage", ["torn in an image", "torn later", "the first failed"])
def test_a_resume_keeps_each_image_once(play, path, damage):
    batch = play()
    if damage == "the first failed":  # its line is dropped, and it held images that later lines show
        batch[0].reward, batch[0].stop_reason, batch[0].replay = None, "error", None
    batch.save(path)
    content = path.read_bytes()
    ends = {"torn in an image": content.index(IMAGES[2].url.encode()) + 99, "torn later": len(content) - 9}
    path.write_bytes(content[: ends.get(damage)])
    play(out=path, resume=True)
    assert_whole(path)
    assert all(episode.reward == 1 for episode in sdk.load(path))


def test_overwriting_stores_the_images_again(play, path):
    play(out=path)
    play(out=path, overwrite=True)
    assert_whole(path)


@pytest.mark.parametrize("fault", ["deleted", "full"])
def test_images_that_never_reached_the_file_are_written_later(play, path, fault, monkeypatch):
    batch, output = play(), Output(path)
    with output.held():
        if fault == "deleted":
            output.write(batch[0])
            path.unlink()
        else:
            with open("/dev/full", "wb", buffering=0) as full, monkeypatch.context() as patch:
                patch.setattr(output, "_file", full)
                with pytest.raises(CannotWrite):
                    output.write(batch[0])
        output.write(*batch)
    assert_whole(path)


def test_text_that_spells_an_images_name_or_url_stays_text(play, path):
    (batch := play()).save(path)
    name = json.loads(path.read_text().splitlines()[0])["task"]["picture"]
    said = [{"role": "assistant", "content": text} for text in (name, "image:" + "0" * 64, IMAGES[0].url)]
    batch[1].messages = said
    plain = sdk.rollout("wordle", sdk.Policy.solver(), 1)
    plain[0].messages = said
    (batch + plain).save(path, overwrite=True)
    assert list(sdk.load(path)) == [*batch, *plain]
    assert json.loads(path.read_text().splitlines()[-1])["format"] == 1


def test_only_images_and_kept_sets_make_a_line_format_2(path):
    batch = sdk.rollout("wordle", sdk.Policy.solver(), 3)
    batch[1].turns[0].kept = KeptSets.of([[3, 1]])
    batch[2].messages = [{"role": "user", "content": [IMAGES[0].part()] * 2}]  # as a hosted model's may be
    shown = batch[2].messages
    batch[2].replay = Replay(Ending("done", 1, None, None), shown, [SavedStep(Reply(), Step(shown))])
    batch.save(path)
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert [line["format"] for line in lines] == [1, 2, 2] and copies(path)[0] == 1
    assert list(lines[0]) == list(lines[1]) == list(lines[2])[:-2] and list(lines[0])[-1] == "notes"
    loaded = sdk.load(path)
    assert loaded[1].turns[0].kept.sets()[0].tolist() == [1, 3] and images_in(loaded[2].messages) == [IMAGES[0]] * 2
    assert loaded[2] == batch[2]


_TREE = """
import re, sys
from tokengym import sdk
from tokengym.sdk.records.segment import pack
trunk, known = list(range(10_000, 15_000)), {}
rows = [pack(sdk.Segment([*trunk, n], [0] * 5000 + [1], [0.0] * 5000 + [-1.0]), known) for n in range(500)]
fields = dict(run_id="r", env="e", task={}, task_id="t", group=0, sample=0, reward=0.0, stop_reason="done")
turns = [sdk.Turn(messages=[{"role": "user", "content": " village" * 5000}])] * 500
batch = sdk.Batch([sdk.Trajectory(**fields, on_policy=True, turns=turns, segments=rows)])
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before = peak()
batch.save(sys.argv[1])
print(peak() - before)
loaded = sdk.load(sys.argv[1])
print(peak() - before)
assert list(loaded) == list(batch)
"""


def test_a_tree_of_500_branches_is_saved_and_loaded_in_little_more_memory_than_its_file(path):
    saving, loading = map(int, subprocess.check_output([sys.executable, "-c", _TREE, path]).split())
    assert saving < 0.5 * path.stat().st_size and loading < 1.5 * path.stat().st_size
