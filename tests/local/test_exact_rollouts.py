"""What a trainer gets from the local engine is exact: with images, under any sampler, and with a teacher."""

import pytest
import torch

from tests.local.test_engine import passes
from tests.support import local_checks as checks
from tests.support.chat_env import Chat
from tests.support.models import save_tiny_model, tiny_model
from tests.support.tiny_vlms import ARCHITECTURES, save_tiny_vlm
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk
from tokengym.sdk.engines.local.model import load


@pytest.fixture(scope="module", params=ARCHITECTURES)
def folder(request, tmp_path_factory):
    return save_tiny_vlm(tmp_path_factory.mktemp("vlm"), request.param)


def local(model):
    return sdk.Policy.local(model, tokenizer=hazard_tokenizer(), thinking=False)


@pytest.mark.parametrize("options", [{}, {"do_image_splitting": True}])
def test_three_turns_with_images_verify_after_loading_and_fail_with_other_pixels(folder, options, tmp_path):
    model = load(folder, "cpu")
    if options and model.config.model_type == "qwen3_vl":
        options = {"size": {"shortest_edge": 256, "longest_edge": 1024}}
    policy = sdk.Policy.local(folder, processor_options=options)
    batch = checks.play_album(policy, tmp_path / "run.jsonl", group_size=3, max_tokens=5)
    assert sdk.verify(tmp_path / "run.jsonl", tolerance=1e-4).ok
    assert max(checks.replay_gap(model, data) for data in [batch.to_torch(), *batch.to_packed(4096)]) < 1e-4
    assert len(batch[0].images[0]) == 3
    for index in range(3):
        assert sdk.verify(checks.with_other_pixels(batch[0], index), model).max_gap > 1e-2


def test_a_teacher_sees_the_images_too(folder, tmp_path):
    teacher = load(folder, "cpu")
    for parameter in teacher.parameters():
        parameter.data.mul_(1.2)
    options = {"teacher": sdk.Policy.local(teacher), "teacher_top_k": 3, "group_size": 2, "max_tokens": 5}
    batch = checks.play_album(sdk.Policy.local(folder), tmp_path / "run.jsonl", **options)
    assert checks.teacher_gap(teacher, batch) < 1e-4 < checks.teacher_gap(load(folder, "cpu"), batch)


def test_a_model_that_samples_placeholders_breaks_nothing(folder, tmp_path):
    model = load(folder, "cpu")
    placeholders = [model.config.image_token_id, getattr(model.config, "video_token_id", model.config.image_token_id)]
    head = torch.nn.Linear(*model.lm_head.weight.shape[::-1])
    head.weight, head.bias.data = model.lm_head.weight, torch.zeros_like(head.bias)
    head.bias.data[placeholders] = 6.5
    model.lm_head = head
    policy = sdk.Policy.local(model, max_tokens=30)
    with_images = checks.play_album(policy, tmp_path / "run.jsonl", group_size=6)
    for batch in with_images, sdk.rollout(Chat, policy, 1, group_size=6, seed=0):
        assert [episode.error for episode in batch] == [None] * 6
        lengths = [sum(span.end - span.start for span in turn.spans) for episode in batch for turn in episode.turns]
        assert len(lengths) == 18 and min(lengths) == 0 < max(lengths) < 30
        data = batch.to_torch()
        assert not torch.isin(data["input_ids"][data["loss_mask"].bool()], torch.tensor(placeholders)).any()
        assert checks.replay_gap(model, data) < 1e-4 and sdk.verify(batch, model, tolerance=1e-4).ok


@pytest.mark.parametrize(
    ("sampling", "schema"), [(checks.NARROW, None), ({}, checks.SCHEMA), (checks.NARROW, checks.SCHEMA)]
)
def test_every_trained_logprob_is_replayed_and_not_without_the_kept_sets(sampling, schema, tmp_path):
    model, file = tiny_model(hazard_tokenizer()), tmp_path / "run.jsonl"
    options = {"group_size": 4, "seed": 0, "max_tokens": 24, "out": file} | sampling
    sdk.rollout(None, local(model), [{}], agent=checks.two_turns(schema), **options)
    batch = sdk.load(file)
    assert all(turn.kept and not turn.untrained_tokens for episode in batch for turn in episode.turns)
    for data in batch.to_torch(), *batch.to_packed(4096):
        assert checks.replay_gap(model, data) < 1e-4 and checks.replay_gap(model, data, without=checks.KEPT) > 0.05
    assert sdk.verify(batch, model, tolerance=1e-4).ok


def test_a_hundred_of_a_hundred_replies_obey_the_schema():
    policy, agent = local(tiny_model(hazard_tokenizer())), checks.two_turns(checks.SCHEMA)
    assert checks.count_obeying(sdk.rollout(None, policy, [{}], agent=agent, group_size=50, seed=0)) == 100


def test_a_teachers_logprobs_equal_a_forward_pass_on_a_tree_whose_trunk_it_computes_once(tmp_path):
    student, teacher = (tiny_model(hazard_tokenizer(), seed=seed) for seed in (0, 1))
    policy = sdk.Policy.local(save_tiny_model(tmp_path, hazard_tokenizer()))
    options = {"agent": checks.branches, "group_size": 2, "seed": 0, "max_tokens": 6}
    batch = sdk.rollout(None, policy, [{}], teacher=(teaching := local(teacher)), teacher_top_k=4, **options)
    assert [len(episode.segments) for episode in batch] == [2, 2]
    assert checks.teacher_gap(teacher, batch) < 1e-4 and checks.teacher_gap(student, batch) > 0.1
    sizes = passes(teacher)
    again = teaching.score(batch[:1], top_k=4)
    rows = [segment.token_ids for segment in batch[0].segments]
    assert sum(sizes) <= len({tuple(ids[:end]) for ids in rows for end in range(1, len(ids) + 1)})
    assert checks.teacher_gap(teacher, again) < 1e-4
