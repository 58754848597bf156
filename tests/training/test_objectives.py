"""Each named objective against TRL's own loss, and the settings that can be changed alone."""

import copy
import random

import pytest
import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer
from trl.rewards import get_soft_overlong_punishment

from tests.support.models import forward_logprobs, tiny_model
from tests.support.tokenizers import hazard_tokenizer
from tests.training.test_gradient import (
    VOCABULARY,
    config_for,
    episode,
    learner_for,
    random_episodes,
    sampled_by,
    step,
)
from tokengym import sdk
from tokengym.errors import UsageError
from tokengym.sdk.records.trajectory import RunSettings, Segment, Turn
from tokengym.sdk.types import Scores, Span
from tokengym.training.grpo.config import TeacherSettings
from tokengym.training.grpo.experience import Experience, advantages_of
from tokengym.training.grpo.objectives import OBJECTIVES

PROMPT, LONGEST, GROUP = 3, 10, 4
# The papers' settings, in TRL's words.
IN_TRL = {
    "grpo": {"loss_type": "grpo", "epsilon": 0.2},
    "dapo": {"loss_type": "dapo", "epsilon": 0.2, "epsilon_high": 0.28},
    "dr_grpo": {"loss_type": "dr_grpo", "epsilon": 0.2, "scale_rewards": "none"},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
}
RATES = {"gspo": 1e-6, "cispo": 0.02}
"""Learning rates at which one update takes some of the tokens past the clips, and not all."""


def with_turn(record, **fields):
    """Say that a record's trained tokens were all sampled in one turn."""
    (segment,) = record.segments
    record.turns = [Turn(spans=[Span(0, at, at + 1) for at, on in enumerate(segment.loss_mask) if on], **fields)]
    record.run = RunSettings(max_tokens=LONGEST)
    return record


def four_groups(model, scale):
    """Replies of every length, with untrained tokens inside them. The last group is flat."""
    rng, episodes = random.Random(0), []
    for group in range(4):
        prompt = [rng.randrange(VOCABULARY) for _ in range(PROMPT)]
        for sample in range(GROUP):
            reply = [rng.randrange(VOCABULARY) for _ in range(LONGEST - 2 * sample - group % 2 - 2 * (group == 3))]
            mask = [1] * len(reply) if sample == 0 else [1, *(rng.randrange(2) for _ in reply[1:])]
            reward = scale * (rng.random() if group < 3 else 1)
            episodes.append(with_turn(episode(group, reward, sampled_by(model, prompt + reply, [0] * PROMPT + mask))))
    return episodes


def our_second_update(model, reference, episodes, rates=RATES, **settings):
    """The weights after one update, and the loss and the gradient of the next, when tokens have begun to be clipped."""
    learner = learner_for(copy.deepcopy(model), reference, updates_per_step=2, **settings)
    backward, losses, seen = learner._backward, [], []
    learner._backward = lambda loss: losses.append(loss.item()) or backward(loss)

    def note(*_):
        gradient = torch.cat([parameter.grad.flatten() for parameter in learner.parameters])
        seen.append((copy.deepcopy(learner.model.state_dict()), sum(losses), gradient))
        losses.clear()

    learner.optimizers["optimizer.pt"].register_step_pre_hook(note)
    learner.grpo_step(
        Experience.from_batch(sdk.Batch(episodes), learner.config), rates.get(learner.config.objective, 1e-3)
    )
    return seen[1]


def trls_update(model, reference, episodes, folder, overlong, **settings):
    """Have TRL score the same tokens, work out its own advantages, and give its loss and gradient."""
    segments = [record.segments[0] for record in episodes]
    played = {
        "prompt_ids": [segment.token_ids[:PROMPT] for segment in segments],
        "completion_ids": [segment.token_ids[PROMPT:] for segment in segments],
        "logprobs": [segment.logprobs[PROMPT:] for segment in segments],
        "env_mask": [segment.loss_mask[PROMPT:] for segment in segments],
    }

    def reward(**_):
        sampled = [[0] * sum(segment.loss_mask) for segment in segments]
        penalties = get_soft_overlong_punishment(LONGEST, 2)(sampled) if overlong else [0] * len(episodes)
        assert not overlong or {-1, -0.5, 0} == set(penalties)
        return [record.reward + penalty for record, penalty in zip(episodes, penalties, strict=True)]

    sizes = {"per_device_train_batch_size": len(episodes), "num_generations": GROUP, "max_completion_length": LONGEST}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    tokenizer = copy.deepcopy(hazard_tokenizer())
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)
    trainer = GRPOTrainer(
        model,
        reward,
        GRPOConfig(folder, use_bias_correction_kl=False, **sizes | plain | settings),
        train_dataset=Dataset.from_list(rows := [{"prompt": "p"}] * len(episodes)),
        processing_class=tokenizer,
        rollout_func=lambda *_: dict(played),
    )
    model.train()
    inputs = trainer._generate_and_score_completions(rows)
    inputs["old_per_token_logps"] = pad_sequence(list(map(torch.tensor, played["logprobs"])), batch_first=True)
    if reference:
        anchors = [torch.tensor(forward_logprobs(reference, segment.token_ids)[PROMPT:]) for segment in segments]
        trainer.beta, inputs["ref_per_token_logps"] = 0.1, pad_sequence(anchors, batch_first=True)
    trainer.current_gradient_accumulation_steps = 1
    loss = trainer.compute_loss(model, inputs)
    clipped = trainer._metrics["train"][
        "cispo_clip_ratio" if settings["loss_type"] == "cispo" else "clip_ratio/region_mean"
    ][-1]
    return loss.item(), torch.cat([part.flatten() for part in torch.autograd.grad(loss, model.parameters())]), clipped


@pytest.mark.parametrize("kl", [0, 0.1])
@pytest.mark.parametrize("name", IN_TRL)
def test_the_loss_and_the_gradient_are_trls(name, kl, tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    model, reference = tiny_model(VOCABULARY), tiny_model(VOCABULARY, seed=1) if kl else None
    # TRL adds 1e-4 to a deviation and we add 1e-6, so rewards that are divided by theirs must be far above both.
    episodes = four_groups(model, scale=1 if name == "dr_grpo" else 200)
    settings = {"objective": name, "kl_coefficient": kl, "max_tokens": LONGEST, "micro_batch_tokens": 30}
    weights, loss, gradient = our_second_update(model, reference, episodes, **settings)

    model.load_state_dict(weights)
    # TRL has no dynamic sampling, so it is given DAPO's batch without the flat group.
    given = episodes[:-GROUP] if name == "dapo" else episodes
    expected_loss, expected, clipped = trls_update(model, reference, given, tmp_path, name == "dapo", **IN_TRL[name])
    assert 0.05 < clipped < 0.95 and expected.abs().max() > 0.01
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    assert (gradient - expected).abs().max() < 1e-5


@pytest.mark.parametrize("architecture", ["llama", "nemotron_h"])
@pytest.mark.parametrize("name", OBJECTIVES)
def test_the_gradient_does_not_depend_on_micro_batches(name, architecture):
    model = tiny_model(VOCABULARY, architecture)
    episodes = random_episodes(model)
    rates = RATES | {"gspo": 1e-4}  # after a smaller first update its loss is so near 0 that rounding shows
    apart, together = (
        our_second_update(model, None, episodes, rates, objective=name, micro_batch_tokens=size) for size in (1, 10_000)
    )
    assert apart[1] == pytest.approx(together[1], rel=1e-3)
    assert (apart[2] - together[2]).norm() < 1e-3 * together[2].norm()


def test_a_setting_overrules_its_objective_and_leaves_the_others():
    config = config_for(objective="dapo", clip_high=0.5, normalize=False)
    assert (config.clip, config.clip_high, config.normalize, config.refill) == (0.2, 0.5, False, 3)


def test_credit_by_turn_does_not_pay_a_turn_for_what_came_before_it():
    def two_turns(first, second):
        record = episode(0, first + second, Segment([1, 2, 3], [0, 1, 1], [0, -1, -1]))
        said = [{"role": "assistant", "content": "a"}]
        record.turns = [
            Turn([Span(0, 1, 2)], reward=first, messages=said),
            Turn([Span(0, 2, 3)], reward=second, messages=said, parent=0),
        ]
        record.final = 1
        return record

    batch = sdk.Batch([two_turns(3, 0), two_turns(0, 1)])
    assert advantages_of(batch, config_for(credit="turn", normalize=False)) == [[2, -1], [-2, 1]]
    assert advantages_of(batch, config_for(normalize=False)) == [2, -2]


def reinforce(tokens):
    return -tokens.advantages * tokens.logprobs


def averaged(tokens):
    return reinforce(tokens).mean()


def test_a_users_function_is_the_loss_and_must_give_one_for_each_token():
    model = tiny_model(VOCABULARY)
    episodes = random_episodes(model)
    own, built_in = step(model, episodes, objective=f"{__file__}:reinforce"), step(model, episodes)
    torch.testing.assert_close(own[1], built_in[1])
    assert abs(own[0]["loss"] - built_in[0]["loss"]) > 0.01
    with pytest.raises(UsageError, match="one loss for each"):
        step(model, episodes, objective=f"{__file__}:averaged")


def scored_by(teacher, record):
    (segment,) = record.segments
    logprobs = sampled_by(teacher, segment.token_ids, segment.loss_mask).logprobs
    return with_turn(record, teacher=Scores([p for p, on in zip(logprobs, segment.loss_mask, strict=True) if on]))


def test_distillation_follows_the_gradient_of_the_reverse_kl():
    student, teacher = tiny_model(3), tiny_model(3, seed=1)
    ours, theirs = (model(input_ids=torch.tensor([[2]])).logits[0, 0].log_softmax(0) for model in (student, teacher))
    divergence = (ours.exp() * (ours - theirs.detach())).sum()
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(divergence, student.parameters())])

    found = 0
    for token in range(3):
        record = scored_by(teacher, episode(0, 1.0, sampled_by(student, [2, token], [0, 1])))
        found += ours[token].exp().item() * step(student, [record], teacher=TeacherSettings(model="t"))[1]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_the_teachers_pull_and_the_rewards_add_up_and_an_unscored_episode_is_left_out():
    student, teacher = tiny_model(VOCABULARY), tiny_model(VOCABULARY, seed=1)
    episodes = [scored_by(teacher, record) for record in four_groups(student, scale=1)]
    _, taught = step(student, episodes, teacher=TeacherSettings(model="t"))
    _, rewarded = step(student, episodes, drop_flat_groups=False)
    _, both = step(student, episodes, teacher=TeacherSettings(model="t", weight=0.5, reward_weight=2))
    torch.testing.assert_close(both, 0.5 * taught + 2 * rewarded, atol=1e-5, rtol=0)

    missed = with_turn(episode(9, 1.0, sampled_by(student, [1, 2], [0, 1])))
    missed.notes = {"teacher_error": "It is down."}
    assert torch.equal(step(student, [missed, *episodes], teacher=TeacherSettings(model="t"))[1], taught)
