"""Whole runs that distil from a teacher, and that train a model which can see."""

import pytest

from tests.support.models import save_tiny_model
from tests.support.tiny_vlms import ARCHITECTURES, picture, save_tiny_vlm
from tests.support.tokenizers import hazard_tokenizer
from tests.training.toy import TOKENIZER, Letters, largest_difference, metrics, run, toy_config
from tokengym import sdk
from tokengym.errors import EngineUnavailable, TokengymError, UsageError
from tokengym.sdk.engines.local.model import load
from tokengym.sdk.policies.sampler import Sampler
from tokengym.training.grpo.dry_run import rehearse


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """A model that has learned the solver's two replies."""
    imitation = "warm_start={steps: 40, episodes: 16, batch_size: 4, learning_rate: 0.03}"
    return f"teacher.model={run(tmp_path_factory.mktemp('teacher'), TOKENIZER, 'steps=0', imitation) / 'model'}"


@pytest.mark.parametrize("max_staleness", [0, 1])
def test_a_student_moves_towards_its_teacher_with_one_episode_a_task(tmp_path, teacher, max_staleness):
    settings = ("group_size=1", "tasks_per_step=16", "steps=10", "kl_coefficient=0", "validation.tasks=32")
    settings += (
        "warm_start={steps: 6, episodes: 8, batch_size: 4, learning_rate: 0.03}",
    )  # or it seldom hits a letter
    before, after = metrics(run(tmp_path, teacher, *settings, f"max_staleness={max_staleness}"), "validation")
    assert after["teacher_kl"] < before["teacher_kl"] / 2


def test_a_teacher_that_goes_down_stops_the_run_and_its_episodes_are_kept(tmp_path, teacher, monkeypatch):
    async def down(*_):
        raise EngineUnavailable("The teacher is down.")

    monkeypatch.setattr(Sampler, "score", down)
    with pytest.raises(TokengymError, match="The teacher is down"):
        run(tmp_path, teacher)
    assert all(episode.segments for episode in sdk.load(tmp_path / "episodes" / "step-1.jsonl.gz"))


def test_a_teacher_with_another_vocabulary_is_refused_before_the_warm_start(tmp_path):
    other = save_tiny_model(tmp_path / "other", hazard_tokenizer())
    with pytest.raises(UsageError, match="another vocabulary"):
        run(tmp_path / "run", TOKENIZER, f"teacher.model={other}", "warm_start.steps=1")
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


class Pictures(Letters):
    """Shows a picture in the opening of most tasks, and another after the first turn."""

    def start(self):
        opening = super().start()
        if self.task["topic"] != "cats":
            opening.messages[0]["content"] = self.shown(self.task["topic"])
        return opening

    def step(self, reply):
        step = super().step(reply)
        if self.task["topic"] != "cats":
            step.messages[0]["content"] = self.shown(reply.content)
        return step

    def shown(self, text):
        return [{"type": "image", "image": picture(sum(text.encode()))}, {"type": "text", "text": "Write."}]


@pytest.mark.parametrize("lora", ["lora=null", "lora.rank=2"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_model_that_can_see_trains_resumes_and_is_saved_with_its_processor(tmp_path, architecture, lora):
    model = save_tiny_vlm(tmp_path / "model", architecture)
    warm = "warm_start={steps: 1, episodes: 4, batch_size: 2}"
    settings = (f"env={__file__}:Pictures", "untrained=null", f"model={model}", lora, warm, "validation.tasks=3")
    assert "fault" not in {finding.status for finding in rehearse(toy_config(*settings), tmp_path / "dry", False)}
    out = run(tmp_path / "run", *settings, "steps=1")
    run(out, *settings, "steps=2", resume=True)
    assert all(line["trained_tokens"] and line["max_logprob_gap"] < 1e-4 for line in metrics(out, "train"))
    assert any(episode.images for episode in sdk.load(out / "episodes" / "step-2.jsonl.gz"))

    for folder in "model", "checkpoints/step-2":
        batch = sdk.rollout(Pictures, sdk.Policy.local(out / folder), [{"topic": "dogs"}], max_tokens=2)
        assert batch[0].images and sdk.verify(batch, str(out / "model")).ok
        assert not sdk.verify(batch, str(out / "start")).ok
    before, after = (load(out / folder).state_dict() for folder in ("start", "model"))
    seeing = [name for name in before if "vis" in name]
    assert (largest_difference(*({n: each[n] for n in seeing} for each in (before, after))) > 0) == (
        lora == "lora=null"
    )
