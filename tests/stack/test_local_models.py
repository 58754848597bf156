"""Real models on the local engine, in float32: SmolVLM with images, and SmolLM2 under samplers. -s shows the gaps."""

import pytest

from tests.support import local_checks as checks
from tests.support.programs import SMALL_MODEL
from tokengym import sdk
from tokengym.sdk.engines.local.model import load

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def model():
    return load(SMALL_MODEL, "cpu")


def test_smolvlm_verifies_after_loading_and_fails_with_other_pixels(tmp_path):
    policy = sdk.Policy.local(SMOLVLM, device="cpu", processor_options={"do_image_splitting": False})
    batch = checks.play_album(policy, tmp_path / "run.jsonl", max_tokens=10)
    right = sdk.verify(batch, model := load(SMOLVLM, "cpu"), tolerance=1e-4)
    wrong = sdk.verify(checks.with_other_pixels(batch[0], 1), model, tolerance=1e-4)
    print(f"\n{right}\nWith other pixels: {wrong}")
    assert len(batch[0].images[0]) == 3 and right.ok and wrong.max_gap > 1e-2


@pytest.mark.parametrize(("sampling", "schema"), [(checks.NARROW, None), ({}, checks.SCHEMA)])
def test_every_trained_logprob_is_replayed_and_not_without_the_kept_sets(model, sampling, schema):
    options = {"agent": checks.two_turns(schema), "group_size": 3, "seed": 0, "max_tokens": 24} | sampling
    data = sdk.rollout(None, sdk.Policy.local(model), [{}], **options).to_torch()
    right, wrong = checks.replay_gap(model, data), checks.replay_gap(model, data, without=checks.KEPT)
    print(f"\n{int(data['loss_mask'].sum())} tokens: largest gap {right:.1e}, and {wrong:.2f} without the kept sets")
    assert right < 1e-4 and wrong > 0.05


def test_a_hundred_of_a_hundred_replies_obey_the_schema(model):
    options = {"agent": checks.two_turns(checks.SCHEMA), "group_size": 50, "seed": 0}
    assert checks.count_obeying(sdk.rollout(None, sdk.Policy.local(model), [{}], **options)) == 100
