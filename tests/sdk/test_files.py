import gzip
import json
import random
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.records import essence
from tests.support.scripted_engine import wordle_script
from tokengym import sdk
from tokengym.environments import ToolEnvironment

RUN = {"tasks": 3, "group_size": 2, "seed": 4}


@pytest.fixture
def policy(scripted):
    return scripted(wordle_script())[0]


@pytest.fixture
def out(tmp_path, policy):
    path = tmp_path / "new folder" / "run.jsonl"
    sdk.rollout("wordle", policy, out=path, **RUN)
    return path


def test_a_file_reads_back_whole(tmp_path, policy):
    batch = sdk.rollout("wordle", policy, out=tmp_path / "run.jsonl", **RUN)
    assert sorted(sdk.load(tmp_path / "run.jsonl"), key=lambda e: (e.group, e.sample)) == list(batch)


def test_a_line_has_the_documented_keys(out):
    keys = "format run_id env task task_id group sample reward stop_reason error on_policy metrics messages segments"
    keys += " run turns tools final episode_id seat group_label notes"
    assert json.loads(out.read_text().splitlines()[0]).keys() == set(keys.split())


@pytest.mark.parametrize(
    "save", [gzip.compress, bytes.rstrip, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n")]
)
def test_a_file_saved_again_reads_the_same(out, save):
    expected = list(sdk.load(out))
    out.write_bytes(save(out.read_bytes()))
    assert list(sdk.load(out, stream=True)) == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"format": 3, "all": "new"}\n', "line 7 has format 3.*upgrade"),
        ('{"custom_target": "chump"}', "line 7 is not a trajectory"),
        ('{"format":1,"run_id"\n', "line 7 is not a trajectory"),
    ],
)
def test_a_bad_line_is_refused_by_number(out, line, cause):
    out.write_text(out.read_text() + line)
    with pytest.raises(sdk.UsageError, match=cause):
        sdk.load(out)


def test_a_torn_last_line_is_passed_over_with_a_warning(out):
    out.write_bytes(out.read_bytes()[:-20])
    with pytest.warns(UserWarning, match="line 6.*torn"):
        assert len(sdk.load(out)) == 5


def test_an_existing_file_is_replaced_only_when_asked(out, policy):
    before = out.read_bytes()
    with pytest.raises(sdk.UsageError, match="exists"):
        sdk.rollout("wordle", policy, out=out)
    with pytest.raises(sdk.UsageError, match="Unknown environment"):
        sdk.rollout("wordel", policy, out=out, overwrite=True)
    assert out.read_bytes() == before
    sdk.rollout("wordle", policy, out=out, overwrite=True)
    assert len(sdk.load(out)) == 1


def test_resuming_from_any_cut_ends_with_each_episode_once(out, policy):
    whole, expected = out.read_bytes(), essence(sdk.load(out))
    first_end = whole.index(b"\n")
    for cut in [0, 4, first_end, first_end + 1, len(whole), *random.Random(0).sample(range(len(whole)), 5)]:
        out.write_bytes(whole[:cut])
        assert essence(sdk.rollout("wordle", policy, out=out, resume=True, **RUN)) == expected
        assert len({episode.run_id for episode in sdk.load(out)}) == 1


def test_resuming_plays_only_the_errors_and_finds_the_seed(tmp_path, scripted):
    out, faults = tmp_path / "run.jsonl", [RuntimeError("hiccup")] * 2
    policy, engine = scripted(lambda turn, request: faults.pop() if faults else "Bye.")
    first = sdk.rollout("wordle", policy, tasks=5, out=out)
    assert [episode.stop_reason for episode in first].count("error") == 2
    resumed = sdk.rollout("wordle", policy, tasks=5, out=out, resume=True)
    assert len(engine.log) == 5
    assert essence(resumed) == essence(sdk.rollout("wordle", policy, tasks=5, seed=first[0].run.seed))
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seed": 5}, "seed was 4 and is now 5"),
        ({"group_size": 3}, "group_size was 2"),
        ({"temperature": 0.5}, "sampling was"),
        ({"tasks": 4}, "task_count was 3"),
        ({"env_options": {"hard_mode": True}}, "env_options was"),
        ({"tasks": [{"custom_target": "chump"}] * 3}, "task 1 or its environment has changed"),
    ],
)
def test_resuming_refuses_changed_settings_and_touches_nothing(out, policy, change, cause):
    out.write_bytes(torn := out.read_bytes()[:-20])
    with pytest.raises(sdk.UsageError, match=cause):
        sdk.rollout("wordle", policy, out=out, resume=True, **RUN | change)
    assert out.read_bytes() == torn


def test_resuming_leaves_another_kind_of_file_alone(tmp_path, policy):
    (notes := tmp_path / "notes.txt").write_text("my notes")
    with pytest.raises(sdk.UsageError, match="not a trajectory"):
        sdk.rollout("wordle", policy, out=notes, resume=True)
    assert notes.read_text() == "my notes"


def test_resuming_leaves_a_gzipped_file_alone(out, policy):
    out.write_bytes(packed := gzip.compress(out.read_bytes()))
    with pytest.raises(sdk.UsageError, match="Unpack it first"):
        sdk.rollout("wordle", policy, out=out, resume=True, **RUN)
    assert out.read_bytes() == packed


def test_a_damaged_gzip_file_is_refused(out):
    packed = gzip.compress(out.read_bytes())
    out.write_bytes(packed[:10] + b"\xff" + packed[11:])
    with pytest.raises(sdk.UsageError, match="Cannot read"):
        sdk.load(out)


def test_any_options_that_can_be_recorded_can_be_resumed(tmp_path, policy):
    class Shelves(ToolEnvironment):
        @dataclass
        class Options:
            folders: list[Path]

        options: Options

        def prompt(self):
            return "Go."

    run = {"tasks": [{}], "env_options": {"folders": [tmp_path]}, "out": tmp_path / "run.jsonl", "max_steps": 1}
    assert essence(sdk.rollout(Shelves, policy, **run)) == essence(sdk.rollout(Shelves, policy, resume=True, **run))


def test_two_runs_cannot_write_one_file(tmp_path, policy):
    out = tmp_path / "run.jsonl"
    writing = sdk.stream("wordle", policy, tasks=9, out=out, look_ahead=1)
    next(writing)
    with pytest.raises(sdk.UsageError, match="Another run is writing"):
        sdk.rollout("wordle", policy, out=out, overwrite=True)
    writing.close()


def test_half_a_surrogate_pair_does_not_cost_the_run(tmp_path, policy):
    class Garbled(ToolEnvironment):
        def prompt(self):
            return "caf\udce9"

    sdk.rollout(Garbled, policy, tasks=[{}], out=tmp_path / "run.jsonl", max_steps=1)
    assert sdk.load(tmp_path / "run.jsonl")[0].messages[0]["content"] == "caf?"
