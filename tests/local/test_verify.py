import math

import pytest
import torch
from typer.testing import CliRunner

from tests.support.models import tiny_model
from tokengym.cli.main import app
from tokengym.errors import UsageError
from tokengym.sdk.records.files import encode
from tokengym.sdk.records.trajectory import RunSettings, Segment, Trajectory, Turn
from tokengym.sdk.types import Sampling, Span
from tokengym.sdk.verify import verify

IDS = [3, 1, 4, 1, 5, 9, 2, 6]
MASK = [0, 0, 1, 1, 0, 0, 1, 1]


@pytest.fixture(scope="module")
def model():
    return tiny_model(20)


def record(source, temperature=1.0, **run):
    logprobs = (source(torch.tensor([IDS])).logits[0] / temperature).log_softmax(-1)
    recorded = [logprobs[at - 1, IDS[at]].item() if MASK[at] else 0.0 for at in range(len(IDS))]
    return Trajectory(
        run_id="r",
        env="e",
        task={},
        task_id="t",
        group=4,
        sample=2,
        reward=0.0,
        stop_reason="done",
        on_policy=True,
        run=RunSettings(**run),
        turns=[Turn([Span(0, 2, 4)]), Turn([Span(0, 6, 8)])],
        segments=[Segment(list(IDS), list(MASK), recorded)],
    )


def test_a_true_record_passes_and_one_without_exact_tokens_is_counted_apart(model):
    flattened = record(model)
    flattened.on_policy = False
    result = verify([record(model), flattened], model)
    assert result and (result.episodes, result.skipped, result.tokens) == (1, 1, 4) and result.max_gap < 1e-5
    for nothing in ([], flattened):
        with pytest.raises(UsageError, match="nothing to verify"):
            verify(nothing, model)


@pytest.mark.parametrize("change", [0.002, math.nan])
def test_the_first_wrong_logprob_is_named(model, change):
    wrong = record(model)
    wrong.segments[0].logprobs[6] += change
    wrong.segments[0].logprobs[7] += 1
    result = verify([record(model), wrong], model)
    first = result.mismatch
    assert not result and result.mismatches == 2
    assert (first.episode, first.turn, first.segment, first.position, first.token_id) == (1, 1, 0, 6, 2)


def test_a_changed_context_token_shows_at_the_next_sampled_one(model):
    wrong = record(model)
    wrong.segments[0].token_ids[4] = 7
    assert verify(wrong, model).mismatch.position == 6


@pytest.mark.parametrize(
    ("mode", "passing"), [("raw", [1.0]), ("processed", [0.5]), ("unknown", [1.0, 0.5]), (None, [1.0, 0.5])]
)
def test_the_recorded_mode_decides_whether_temperature_counts(model, mode, passing):
    run = {"sampling": Sampling(temperature=0.5), "logprob_mode": mode}
    assert [scale for scale in (1.0, 0.5, 2.0) if verify(record(model, scale, **run), model)] == passing


def test_records_that_cannot_be_this_models_are_refused(model):
    with pytest.raises(UsageError, match="token 9 is outside"):
        verify(record(model), tiny_model(8))
    with pytest.raises(UsageError, match="context of 4"):
        verify(record(model), tiny_model(20, "gpt2", max_position_embeddings=4))
    with pytest.raises(UsageError, match="--model"):
        verify(record(model))
    with pytest.raises(UsageError, match="not dict"):
        verify({"segments": []}, model)


def test_the_command_takes_the_records_model_and_exits_1_on_another(model, tmp_path):
    model.save_pretrained(tmp_path / "own")
    tiny_model(20, seed=1).save_pretrained(tmp_path / "other")
    (file := tmp_path / "run.jsonl").write_bytes(encode(record(model, model=str(tmp_path / "own"))))
    own = CliRunner().invoke(app, ["verify", str(file)])
    other = CliRunner().invoke(app, ["verify", str(file), "--model", str(tmp_path / "other")])
    assert own.exit_code == 0 and "All 4 sampled tokens agree" in own.output
    assert other.exit_code == 1 and "(group 4, sample 2), turn 0, segment 0, position 2: token 4" in other.output
