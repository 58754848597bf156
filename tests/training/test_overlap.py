"""Runs that play while they learn."""

import json
import threading

import pytest

from tests.training.toy import TOKENIZER, Letters, metrics, run
from tokengym import sdk
from tokengym.errors import UsageError
from tokengym.training.grpo.experience import Experience
from tokengym.training.grpo.learner import Learner

LETTERS = "env=tests.training.toy:Letters"


@pytest.fixture
def trained(monkeypatch):
    """The batch of each step."""
    batches, from_batch = [], Experience.from_batch
    monkeypatch.setattr(Experience, "from_batch", lambda *args: batches.append(args[0]) or from_batch(*args))
    return batches


@pytest.mark.parametrize("kind", [["lora=null"], ["lora.rank=2", "gradient_checkpointing=true", "temperature=0.7"]])
def test_each_token_is_young_enough_and_exact_under_the_weights_of_its_step(tmp_path, trained, kind, capsys):
    run(tmp_path, "max_staleness=2", "steps=6", "checkpoint_every=1", "keep_checkpoints=6", "max_steps=1", *kind)
    lines, folders = metrics(tmp_path, "train"), ["start", *(f"checkpoints/step-{step}" for step in range(1, 6))]
    by_step = {}
    for updates, (batch, line) in enumerate(zip(trained, lines, strict=True)):
        steps = [span.weight_step for episode in batch for span in episode.turns[0].spans]
        assert line["max_staleness"] == updates - min(steps) <= 2
        for step, episode in zip(steps, batch, strict=True):
            by_step.setdefault(step, []).append(episode)
    for step, episodes in by_step.items():
        assert sdk.verify(sdk.Batch(episodes), str(tmp_path / folders[step])).ok
    assert not sdk.verify(sdk.Batch(by_step[max(by_step)]), str(tmp_path / "start")).ok
    assert sdk.verify(tmp_path / "samples" / "step-6.jsonl", str(tmp_path / "model")).ok
    assert all(line["replayed_groups"] == 0 for line in lines) and any(line["staleness"] for line in lines)
    assert "logprobs" not in capsys.readouterr().err


def test_episodes_end_while_the_model_learns(tmp_path, monkeypatch):
    ended, step = threading.Semaphore(0), Learner.grpo_step

    def slow(*args):
        # The first validation, this step's episodes, and all those of the next.
        assert all(ended.acquire(timeout=120) for _ in range(8 + 12 + 12))
        return step(*args)

    monkeypatch.setattr(Letters, "reward", lambda *_: ended.release() or 0.0)
    monkeypatch.setattr(Learner, "grpo_step", slow)
    run(tmp_path, LETTERS, TOKENIZER, "max_staleness=1", "steps=1")


def test_the_reward_rises(tmp_path):
    run(tmp_path, "max_staleness=2", "steps=30", "learning_rate=0.05", "kl_coefficient=0", "validation.tasks=32")
    before, after = metrics(tmp_path, "validation")
    assert after["reward"] > before["reward"] + 1


def test_a_resumed_run_neither_repeats_nor_skips_a_task(tmp_path, trained):
    (tmp_path / "tasks.jsonl").write_text("".join(json.dumps({"topic": str(n)}) + "\n" for n in range(100)))
    settings, out = ("max_staleness=2", f"task_file={tmp_path / 'tasks.jsonl'}"), tmp_path / "run"
    run(out, *settings, "steps=2")
    run(out, *settings, "steps=8", resume=True)
    topics = {group[0].group: group[0].task["topic"] for batch in trained for group in batch.groups}
    assert len(set(topics.values())) == 8 * 3
    place = json.loads((out / "checkpoints" / "step-8" / "stream.json").read_text())
    assert sorted([*topics, *place["pending"]]) == list(range(place["drawn"]))
    assert all(line["max_staleness"] <= 2 for line in metrics(out, "train"))

    (out / "checkpoints" / "step-8" / "stream.json").unlink()
    with pytest.raises(UsageError, match=r"stream\.json"):
        run(out, *settings, "steps=9", resume=True)


def test_steps_with_nothing_to_learn_do_not_stall_the_stream(tmp_path, monkeypatch):
    step = Letters.step

    def unpaid(self, reply):
        (result := step(self, reply)).reward = 0.0
        return result

    monkeypatch.setattr(Letters, "step", unpaid)
    run(tmp_path, LETTERS, "max_staleness=1", "steps=6")
    assert [line["trained_tokens"] for line in metrics(tmp_path, "train")] == [0] * 6


def test_logprobs_that_would_give_wrong_importance_weights_are_refused(tmp_path):
    with pytest.raises(UsageError, match="processed_logprobs"):
        run(tmp_path, TOKENIZER, "max_staleness=2", "temperature=0.7", "policy.logprob_mode=raw")


def test_weights_that_are_mostly_capped_draw_a_warning(tmp_path, capsys):
    run(tmp_path, TOKENIZER, "max_staleness=2", "importance_cap=1")
    assert "above the cap" in capsys.readouterr().err
