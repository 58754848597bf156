"""Images, kept sets, schemas and a teacher on the device, with small random models."""

import os

import pytest
import torch

from tests.support import local_checks as checks
from tests.support.models import save_tiny_model
from tests.support.tiny_vlms import ARCHITECTURES, save_tiny_vlm
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk
from tokengym.sdk.engines.local.model import load

DEVICE = os.environ.get("DEVICE", "cuda")
EXACT = 1e-4 if DEVICE == "cpu" else 2e-2
"""The largest gap in float32. A GPU may use TF32, as its convolutions do by default."""


@pytest.fixture(autouse=True)
def has_the_device():
    assert torch.cuda.is_available() == (DEVICE == "cuda"), "There is no GPU here. Run `make test-gpu DEVICE=cpu`."


@pytest.fixture
def model(tmp_path):
    return load(save_tiny_model(tmp_path / "model", hazard_tokenizer()), DEVICE, "float32")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_images_verify_and_fail_with_other_pixels(architecture, dtype, tmp_path):
    model = load(save_tiny_vlm(tmp_path / "model", architecture), DEVICE, dtype)
    batch = checks.play_album(sdk.Policy.local(model), tmp_path / "run.jsonl", group_size=4, max_tokens=8)
    right, wrong = sdk.verify(batch, model), sdk.verify([checks.with_other_pixels(e, 0) for e in batch], model)
    assert right.mean_gap < 0.05 and wrong.mean_gap > 3 * right.mean_gap + 0.01
    if dtype == "float32":
        assert max(right.max_gap, checks.replay_gap(model, batch.to_torch())) < EXACT


@pytest.mark.parametrize(("sampling", "schema"), [(checks.NARROW, None), ({}, checks.SCHEMA)])
def test_logprobs_are_replayed_and_not_without_the_kept_sets(model, sampling, schema):
    options = {"agent": checks.two_turns(schema), "group_size": 4, "seed": 0, "max_tokens": 400 if schema else 16}
    batch = sdk.rollout(None, sdk.Policy.local(model, thinking=False), [{}], **options | sampling)
    data = batch.to_torch()
    assert checks.replay_gap(model, data) < EXACT and checks.replay_gap(model, data, without=checks.KEPT) > 0.1
    assert schema is None or checks.count_obeying(batch) == 8


def test_a_teachers_logprobs_equal_a_forward_pass_on_a_tree(model, tmp_path):
    student = sdk.Policy.local(save_tiny_model(tmp_path / "student", hazard_tokenizer(), seed=1), device=DEVICE)
    options = {"agent": checks.branches, "group_size": 2, "seed": 0, "max_tokens": 6, "teacher_top_k": 4}
    assert (
        checks.teacher_gap(model, sdk.rollout(None, student, [{}], teacher=sdk.Policy.local(model), **options)) < EXACT
    )
