"""Which groups a step plays, and what a run keeps of them."""

import json
from collections import Counter

import pytest

from tests.support.tiny_vlms import picture
from tests.training.toy import TOKENIZER, Uneven, largest_difference, metrics, run, toy_config, weights
from tokengym import sdk
from tokengym.errors import UsageError
from tokengym.training.grpo.experience import has_gradient
from tokengym.training.grpo.monitor import pass_rates

UNEVEN = ("env=tests.training.toy:Uneven", TOKENIZER, "max_steps=1", "group_size=6", "kl_coefficient=0")


def played(out, step):
    return sdk.load(out / "episodes" / f"step-{step}.jsonl.gz")


def useful(batch):
    return sum(len({episode.reward for episode in group}) > 1 for group in batch.groups)


def test_a_step_is_refilled_until_it_has_enough_groups_with_a_gradient_or_reaches_its_bound(tmp_path):
    out = run(tmp_path / "enough", *UNEVEN, "refill=20")
    for line in metrics(out, "train"):
        batch = played(out, line["step"])
        assert useful(batch) >= 3 and line["episodes"] == len(batch)
        assert line["no_gradient_groups"] == pytest.approx(1 - useful(batch) / len(batch.groups))
        rewards = [{episode.reward for episode in group} for group in batch.groups for _ in group]
        sampled = [sum(episode.segments[0].loss_mask) for group in batch.groups for episode in group]
        assert line["trained_tokens"] == sum(n for n, seen in zip(sampled, rewards, strict=True) if len(seen) > 1)
    assert {line["episodes"] for line in metrics(run(tmp_path / "bound", *UNEVEN, "refill=0.3"), "train")} == {4 * 6}


@pytest.mark.parametrize("source", ["made", "file"])
def test_a_run_that_refills_and_skips_resumes_bit_for_bit(tmp_path, source):
    (file := tmp_path / "tasks.jsonl").write_text("".join(json.dumps({"topic": n}) + "\n" for n in range(8)))
    settings = (*UNEVEN, "refill=1", "curriculum=true", "objective=gspo", *[f"task_file={file}"] * (source == "file"))
    whole, cut = run(tmp_path / "whole", *settings, "steps=8"), run(tmp_path / "cut", *settings, "steps=3")
    run(cut, *settings, "steps=8", resume=True)
    assert metrics(cut, "train") == metrics(whole, "train")
    assert largest_difference(weights(cut / "model"), weights(whole / "model")) == 0
    counts = Counter(group[0].task["topic"] for step in range(1, 9) for group in played(whole, step).groups)
    assert min(counts[0], counts[4]) > 2 * max(counts[topic] for topic in (1, 2, 3, 5, 6, 7))
    assert sum(line["skipped_tasks"] for line in metrics(whole, "train")) > 20

    (cut / "checkpoints" / "step-8" / "tasks.json").write_text("{}")
    with pytest.raises(UsageError, match=r"tasks\.json"):
        run(cut, *settings, "steps=9", resume=True)


def test_a_path_in_a_task_that_an_environment_made_is_not_opened(tmp_path, monkeypatch):
    picture(0).save(private := tmp_path / "private.png")
    monkeypatch.setattr(Uneven, "tasks", classmethod(lambda *_: [{"topic": 0, "image": str(private)}]))
    with pytest.raises(UsageError, match="needs them in a `task_file`"):
        run(tmp_path / "run", *UNEVEN, "curriculum=true")


def test_a_run_that_plays_while_it_learns_refills_and_skips_too(tmp_path):
    settings = (*UNEVEN, "refill=20", "curriculum=true", "max_staleness=1")
    run(tmp_path, *settings, "steps=3")
    run(tmp_path, *settings, "steps=6", resume=True)
    batches = [played(tmp_path, step) for step in range(1, 7)]
    assert [useful(batch) for batch in batches] == [3] * 6 and len(batches[0].groups) > 3
    state = json.loads((tmp_path / "checkpoints" / "step-6" / "stream.json").read_text())["curriculum"]
    assert len(state["tasks"]) == 8
    assert 0 < sum(line["skipped_tasks"] for line in metrics(tmp_path, "train")) <= state["skipped"]


def test_every_training_episode_is_kept_and_a_resume_drops_those_of_the_abandoned_attempt(tmp_path, capsys):
    run(tmp_path, TOKENIZER, "validation.every=1", "steps=3")
    assert capsys.readouterr().err.count("train      step") == 3, "a short run prints each step"
    for line in metrics(tmp_path, "train"):
        batch = played(tmp_path, line["step"])
        assert len(batch) == 12 and sum(episode.reward for episode in batch) / 12 == pytest.approx(line["reward"])
    assert sdk.verify(played(tmp_path, 3), str(tmp_path / "checkpoints" / "step-2")).ok

    (tmp_path / "checkpoints" / "step-3").rename(tmp_path / "lost")
    run(tmp_path, TOKENIZER, "steps=2", resume=True)
    assert sorted(file.name for file in (tmp_path / "episodes").iterdir()) == ["step-1.jsonl.gz", "step-2.jsonl.gz"]
    assert sorted(file.stem for file in (tmp_path / "samples").iterdir()) == ["step-0", "step-1", "step-2"]

    budget = 2.5 * (tmp_path / "episodes" / "step-2.jsonl.gz").stat().st_size
    run(tmp_path, TOKENIZER, "steps=5", f"episodes_gb={budget / 1e9}", resume=True)
    assert sorted(file.name for file in (tmp_path / "episodes").iterdir()) == ["step-4.jsonl.gz", "step-5.jsonl.gz"]
    assert capsys.readouterr().err.count("the oldest are deleted") == 1


def test_validation_in_groups_reports_pass_at_k(tmp_path):
    run(tmp_path, TOKENIZER, "steps=0", "validation={tasks: 4, group_size: 4}")
    (line,) = metrics(tmp_path)
    passes = [[e.reward >= 1 for e in group] for group in sdk.load(tmp_path / "samples" / "step-0.jsonl").groups]
    assert line["pass@1"] == pytest.approx(sum(map(sum, passes)) / 16) and line["pass@4"] == sum(map(any, passes)) / 4
    assert 0 < line["pass@1"] < line["pass@2"] < line["pass@4"]


def record(reward, length=1, env="a", **fields):
    turn, place = sdk.Turn([sdk.Span(0, 1, 1 + length)], max_tokens=10), {"group": 0, "sample": 0, "run_id": env}
    return sdk.Trajectory(
        env=env, task={}, task_id="", reward=reward, stop_reason="done", on_policy=True, turns=[turn], **place, **fields
    )


def test_a_group_that_differs_only_in_length_is_flat_to_dapo():
    config = toy_config("objective=dapo")
    assert not has_gradient(sdk.Batch([record(0.0, 1), record(0.0, 10)]), config)
    assert has_gradient(sdk.Batch([record(0.0), record(1.0)]), config)


def test_pass_at_k_in_a_mix_uses_each_environments_own_metric():
    batch = sdk.Batch([record(0.5, metrics={"won": 1.0}), record(1.0, env="b")] * 2)
    assert pass_rates(batch) == {"pass@1": 1, "pass@2": 1}


def test_the_latest_steps_episodes_stay_even_past_the_budget(tmp_path):
    out = run(tmp_path / "run", "steps=2", "episodes_gb=1e-9")
    assert [file.name for file in (out / "episodes").iterdir()] == ["step-2.jsonl.gz"]
