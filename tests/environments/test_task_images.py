"""A task's images, from each kind of source and in each of the usual layouts."""

import dataclasses
import json
import os

import datasets
import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest

from tests.support.pictures import base64_of, colour_of, file_of, picture, shown, url_of
from tokengym import sdk
from tokengym.environments import Reply, ToolEnvironment, make_environment
from tokengym.environments.tasks import parquet, read_tasks, reading
from tokengym.errors import UsageError


def answering(env):
    return type("Answering", (env,), {"solve": lambda self, rng: Reply("red")})


def quiz(**options):
    return answering(make_environment(**{"reward": lambda completion: 1} | options))


def openings(tasks, env=None):
    batch = sdk.rollout(env or quiz(), sdk.Policy.solver(), tasks)
    assert all(episode.error is None for episode in batch)
    return [" | ".join(shown(m) for m in episode.messages if m["role"] in ("system", "user")) for episode in batch]


def saved(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "set" / "pics").mkdir(parents=True)
    (folder / "red one.JPG").write_bytes(file_of("red", "JPEG"))
    (folder / "blue.png").write_bytes(file_of("blue"))
    (tmp_path / "private.png").write_bytes(file_of("green"))
    return folder.parent


def test_every_source_gives_the_same_task(folder, monkeypatch):
    data, name = file_of("red", "JPEG"), "pics/red one.JPG"
    row = {"question": "Colour?", "image": name}
    (folder / "a.csv").write_text("question,image\nColour?,pics\\red one.JPG\n")
    (folder / "a.tsv").write_text(f"question\timage\nColour?\t{base64_of('red', 'JPEG')}\n")
    sources = [saved(folder / "a.jsonl", row), folder / "a.csv", folder / "a.tsv"]
    for number, cell in enumerate([data, {"bytes": data, "path": "gone.jpg"}, {"bytes": None, "path": name}, name]):
        sources.append(folder / f"{number}.parquet")
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row | {"image": cell}]), sources[-1])
    stored = datasets.Dataset.from_list([row | {"image": data}]).cast_column("image", datasets.Image())
    sources += stored, pd.DataFrame([row | {"image": data}]), [row | {"image": folder / name}]
    for source in sources:
        assert [each.value for each in read_tasks(source)] == [row | {"image": url_of("red", "JPEG")}], source
    monkeypatch.setattr(reading, "LAZY_BYTES", 1)
    assert openings(saved(folder / "a.jsonl", row, row)) == ["[red]Colour?"] * 2
    by_path = datasets.Dataset.from_list([row | {"image": str(folder / name)}]).cast_column("image", datasets.Image())
    for source in by_path, stored.to_iterable_dataset(), [row | {"image": np.asarray(picture())}]:
        assert openings(source) == ["[red]Colour?"]


def user(*content):
    return [{"role": "user", "content": content[0] if isinstance(content[0], str) else list(content)}]


def text(words):
    return {"type": "text", "text": words}


PLACE, RED, BLUE = {"type": "image"}, picture(), picture("blue")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Which?", "images": [RED, BLUE]}, "[red][blue]Which?"),
        ({"prompt": [{"role": "system", "content": "<image>"}, *user("Hm?")], "Image": RED}, "<image> | [red]Hm?"),
        ({"prompt": user(text("A"), PLACE, text("B"), PLACE), "images": [RED, BLUE]}, "A[red]B[blue]"),
        ({"prompt": user(PLACE | {"text": None}, text("A") | {"image": None}), "image": RED}, "[red]A"),
        (
            {"prompt": user("<image>\nIs it <image>?"), "images": [{"bytes": file_of(RED)}, BLUE]},
            "[red]\nIs it [blue]?",
        ),
        ({"question": "<image 2> or <image 1>?", "image_1": RED, "image_2": BLUE, "image_3": None}, "[blue] or [red]?"),
        ({"question": "See <image 2>.", "image_2": BLUE, "image_1": RED}, "[red]See [blue]."),
        ({"question": "Sum?", "image": "images/1.jpg", "decoded_image": RED}, "[red]Sum?"),
        ({"messages": user({"type": "image", "image": RED}, text("Hm?"))}, "[red]Hm?"),
        ({"responses_create_params": {"input": user({"type": "input_image", "image_url": url_of(RED)})}}, "[red]"),
        ({"responses_create_params": {"input": "Hm?"}, "image": RED}, "[red]Hm?"),
        ({"prompt": "What is <image> in SVG?", "image": None, "images": []}, "What is <image> in SVG?"),
    ],
)
def test_the_usual_layouts(row, expected):
    assert openings([row]) == [expected]


def test_a_data_set_with_a_list_of_images_and_places_in_its_messages():
    rows = [{"prompt": user(PLACE, text("or"), PLACE), "images": [file_of(RED), file_of(BLUE)]}]
    data = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    assert openings(data) == ["[red]or[blue]"]


def test_paths_in_messages_and_in_a_cells_list(folder):
    row = {"prompt": user({"type": "image", "image": "pics/blue.png"}, text("Hm?"))}
    assert openings(saved(folder / "a.jsonl", row)) == ["[blue]Hm?"]
    pd.DataFrame([{"prompt": "Hm?", "images": ["pics/blue.png", "./pics/red one.JPG"]}]).to_csv(folder / "a.csv")
    assert openings(folder / "a.csv") == ["[blue][red]Hm?"]


def test_a_prompt_of_your_own_never_holds_base64():
    row = {"question": "Hm?", "image": RED, "target": BLUE}
    for prompt, expected in (
        ("Q: {question}", "[red]Q: Hm?"),
        ("Make {image} into {target}.", "Make [red] into [blue]."),
        (lambda task: f"See {task['target']}", "See [blue]"),
        (lambda task: ["See", task["target"]], "See[blue]"),
    ):
        assert openings([row], quiz(prompt=prompt)) == [expected]


def test_the_built_in_environments_show_a_rows_image():
    row = {"problem": "How many? <image>", "image": RED, "choices": ["one", "two"], "answer": "A"}
    assert openings([row], "math")[0].startswith("How many? [red]\n\nA. one\nB. two\n\nPut your final")
    assert openings([row | {"problem": user(PLACE, text("Hm?"))}], "math") == ["[red]Hm?\n\nA. one\nB. two"]
    row = {"request": "Call it.", "image": RED, "tools": [], "expected_calls": []}
    assert openings([row], "function_calling") == ["[red]Call it."]


def test_a_class_decides_when_to_show_an_image_that_it_reads():
    @dataclasses.dataclass
    class Card:
        image: str

    class Hiding(ToolEnvironment):
        task: Card

        @classmethod
        def tasks(cls, options, split, rng):
            yield Card(BLUE)

        def prompt(self):
            return "Guess."

    class Showing(Hiding):
        def prompt(self):
            return f"Guess {self.task.image}."

    assert openings(1, answering(Hiding)) + openings(1, answering(Showing)) == ["Guess.", "Guess [blue]."]
    assert openings([{"image": "python:3.12"}], answering(Showing)) == ["Guess python:3.12."]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": "<image> <image>", "image": RED}, "2 places for an image, and it has 1"),
        ({"prompt": "<image>", "images": [RED, BLUE]}, "1 places for an image, and it has 2"),
        ({"prompt": "<image 3>", "images": [RED, BLUE]}, "count from 1 to 2"),
        ({"prompt": user(PLACE)}, "holds no image"),
        ({"prompt": "Hm?", "image": "http://127.0.0.1:1/a.png"}, "No address is fetched"),
        ({"prompt": "Hm?", "images": [RED, "cat"]}, "no picture"),
        ({"prompt": user({"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a"}})}, "No path or address"),
        ({"prompt": "Hm?", "image": file_of(RED)[:60]}, "damaged"),
        ({"prompt": "Hm?", "image": {"bytes": b"text", "path": None}}, "damaged"),
        ({"prompt": "Hm?", "image": "missing.png"}, "no such file"),
        ({"prompt": "Hm?", "images": [url_of(RED)] * 257}, "257 images"),
        ({"prompt": "Hm?", "photo": RED}, "would not see the picture in `photo`"),
        ({"prompt": "Hm?", "image_path": "a.png"}, "would not see the picture in `image_path`"),
        ({"prompt": "Hm?", "video": "a.mp4"}, "only text and images"),
    ],
)
def test_a_task_whose_picture_would_be_lost_is_refused_before_any_episode(row, words):
    with pytest.raises(UsageError, match=f"Task 2.*{words}"):
        openings([{"prompt": "Fine."}, row])


def test_a_task_file_cannot_reach_outside_its_folder(folder):
    (folder / "link.png").symlink_to(private := folder.parent / "private.png")
    os.mkfifo(folder / "pipe.png")
    for name in "../private.png", str(private), f"file://{private}", "link.png", "pics/../../private.png":
        for row in {"prompt": "Hm?", "image": name}, {"prompt": user({"type": "image", "path": name})}:
            with pytest.raises(UsageError, match=r"line 1: .*outside the task file's folder"):
                read_tasks(saved(folder / "a.jsonl", row))
    with pytest.raises(UsageError, match="no such file"):
        read_tasks(saved(folder / "a.jsonl", {"image": "pipe.png"}))
    assert openings(saved(folder / "a.jsonl", {"prompt": "Hm?", "image": str(folder / "pics/blue.png")}))


def test_a_download_in_hugging_faces_cache_is_read_through_its_links(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshots" / "main").mkdir(parents=True)
    (blobs / "1").write_bytes(file_of("blue"))
    (snapshot / "a.png").symlink_to(blobs / "1")
    (snapshot / "a.jsonl").symlink_to(saved(blobs / "2", {"prompt": "Hm?", "image": "a.png"}))
    assert openings(snapshot / "a.jsonl") == ["[blue]Hm?"]


def test_only_the_images_of_the_chosen_tasks_are_read(folder, monkeypatch):
    path = saved(folder / "a.jsonl", {"prompt": "Hm?", "image": "pics/blue.png"}, {"prompt": "?", "image": "gone.png"})
    assert openings(sdk.Tasks(path).limit(1)) == ["[blue]Hm?"]
    rows = [{"prompt": str(number), "image": file_of(picture(size=(number + 1, 1)))} for number in range(9)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "a.parquet")
    whole = openings(sdk.Tasks(folder / "a.parquet").shuffle(1))
    monkeypatch.setattr(parquet, "_BYTES_AT_ONCE", 200)
    assert openings(sdk.Tasks(folder / "a.parquet").shuffle(1)) == whole and len(set(whole)) == 9


def test_reward_functions_get_pictures_and_text_but_no_base64():
    got = {}

    def ours(prompt, image, answer):
        got["ours"] = prompt, colour_of(image), colour_of(answer)
        return 1

    def trls(prompts, completions, **columns):
        first, second = prompts[0][0]["content"]
        got["trl"] = first["type"], colour_of(first["image"]), second, colour_of(columns["image"][0])
        return [1]

    openings([{"prompt": user("Hm?"), "image": RED, "answer": BLUE}], quiz(reward=[ours, trls]))
    assert got == {"ours": ("Hm?", "red", "blue"), "trl": ("image", "red", text("Hm?"), "red")}
