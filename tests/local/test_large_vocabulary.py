"""A sure model with a large vocabulary has a tail of tokens that are each too unlikely to count in a float32 sum."""

import math

import pytest
import torch

from tests.support.models import tiny_model
from tokengym import sdk
from tokengym.sdk.engines.local.sampling import sample
from tokengym.sdk.records.tiled_logprobs import tiled_logprobs
from tokengym.sdk.records.trajectory import RunSettings, Segment
from tokengym.training import logprobs

SIZE, DROP = 131_072, 17.0
LOGITS = torch.tensor([5.0] + [5.0 - DROP] * (SIZE - 1))
RIGHT = -math.log1p((SIZE - 1) * math.exp(-DROP))


@pytest.mark.parametrize("processed", [False, True])
def test_the_local_engine_counts_the_tail(processed):
    assert sample(LOGITS[None], [sdk.Sampling()], [0], [0], processed) == ([0], [pytest.approx(RIGHT, abs=2e-6)], {})


def test_tiles_count_the_tail():
    found = tiled_logprobs(torch.ones(1, 1), LOGITS[:, None], torch.tensor([0]), None)
    assert found.item() == pytest.approx(RIGHT, abs=2e-6)


def test_verify_and_the_trainer_count_the_tail():
    model = tiny_model(SIZE)
    model.lm_head = torch.nn.Linear(32, SIZE)
    model.lm_head.weight.data.zero_()
    model.lm_head.bias.data = LOGITS
    names = {"run_id": "r", "env": "e", "task": {}, "task_id": "t", "group": 0, "sample": 0, "reward": 0.0}
    segments = [Segment([1, 0], [0, 1], [0.0, RIGHT])]
    record = sdk.Trajectory(**names, stop_reason="done", on_policy=True, run=RunSettings(), segments=segments)
    assert sdk.verify(record, model).max_gap < 2e-6
    assert logprobs(model, sdk.Batch([record]).to_torch())[0, 1].item() == pytest.approx(RIGHT, abs=2e-6)
