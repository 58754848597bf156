"""The loss and its gradient, against sums done by hand and against one plain forward pass a row."""

import copy
import math
import random

import pytest
import torch
from accelerate import Accelerator

from tests.support.models import forward_logprobs, tiny_model
from tokengym import sdk
from tokengym.errors import TokengymError
from tokengym.sdk.records.attention import can_share_prefixes
from tokengym.sdk.records.trajectory import RunSettings, Segment, Turn
from tokengym.sdk.types import Span
from tokengym.training.grpo.config import Config, Lora
from tokengym.training.grpo.experience import Experience
from tokengym.training.grpo.learner import Learner
from tokengym.training.grpo.models import add_lora

VOCABULARY = 11


def episode(group, reward, *segments, mode="raw"):
    return sdk.Trajectory(
        run_id="r",
        env="e",
        task={},
        task_id="t",
        sample=0,
        on_policy=True,
        group=group,
        reward=reward,
        stop_reason="error" if reward is None else "done",
        run=RunSettings(logprob_mode=mode),
        segments=list(segments),
    )


def sampled_by(model, ids, mask):
    return Segment(ids, mask, [logprob * m for logprob, m in zip(forward_logprobs(model, ids), mask, strict=True)])


def random_episodes(model, seed=0):
    """Three groups whose rollouts share a prompt and often more; some have two segments."""
    rng = random.Random(seed)

    def segment(prompt):
        rest = [rng.randrange(2) for _ in range(rng.randrange(2, 9))]
        return sampled_by(model, prompt + rest, [0] * len(prompt) + [1] + [rng.randrange(2) for _ in rest[1:]])

    prompts = [[rng.randrange(VOCABULARY) for _ in range(rng.randrange(1, 12))] for _ in range(3)]
    return [
        episode(group, rng.random(), *(segment(prompt) for _ in range(rng.randrange(1, 3))))
        for group, prompt in enumerate(prompts)
        for _ in range(4)
    ]


def config_for(**settings):
    return Config(**{"env": "e", "model": "m", "precision": "float32", "max_grad_norm": 1e9} | settings)


def learner_for(model, reference=None, **settings):
    return Learner(model, config_for(**settings), Accelerator(cpu=True), reference)


def step(model, episodes, reference=None, **settings):
    """A step's figures, and the gradient that the optimizer was given."""
    learner, seen = learner_for(copy.deepcopy(model), reference, **settings), []
    learner.optimizers["optimizer.pt"].register_step_pre_hook(
        lambda *_: seen.append(torch.cat([parameter.grad.flatten() for parameter in learner.parameters]))
    )
    return learner.grpo_step(Experience.from_batch(sdk.Batch(episodes), learner.config), 1e-3), seen[
        0
    ] if seen else None


def plain_gradient(model, episodes, temperature=1.0):
    """REINFORCE, a row at a time, which is what the clipped loss comes to on fresh data."""
    model, total, count = copy.deepcopy(model), 0, 0
    for trajectory, advantage in zip(episodes, sdk.Batch(episodes).advantages(normalize=True), strict=True):
        for segment in trajectory.segments:
            logits = model(input_ids=torch.tensor([segment.token_ids]), use_cache=False).logits[0]
            for position, token in enumerate(segment.token_ids):
                if segment.loss_mask[position]:
                    total -= advantage * (logits[position - 1] / temperature).log_softmax(-1)[token]
                    count += 1
    return torch.cat([part.flatten() for part in torch.autograd.grad(total / count, list(model.parameters()))])


def constant_model(probabilities):
    model = tiny_model(len(probabilities))
    model.lm_head = torch.nn.Linear(32, len(probabilities))
    model.lm_head.weight.data.zero_()
    model.lm_head.bias.data = torch.tensor(probabilities).log()
    return model


def test_loss_and_advantages_equal_a_case_worked_by_hand():
    policy, reference = constant_model([0.5, 0.25, 0.25]), constant_model([0.25, 0.25, 0.5])
    log = math.log
    episodes = [
        # Ratios 1 and 2; 1/2, in a segment of its own.
        episode(
            0, 4.0, Segment([2, 0, 1], [0, 1, 1], [0, log(0.5), log(0.125)]), Segment([1, 2], [0, 1], [0, log(0.5)])
        ),
        episode(0, 1.0, Segment([2, 0, 0, 1], [0, 1, 0, 1], [0, log(0.25), 0, log(0.5)])),  # 2 and 1/2
        episode(0, 1.0, Segment([2, 2], [0, 1], [0, log(0.25)])),  # 1
        episode(0, None, Segment([2, 1], [0, 1], [0, -9.0])),
        episode(1, 7.0, Segment([2, 1], [0, 1], [0, -9.0])),
        episode(1, 7.0, Segment([2, 0], [0, 1], [0, -9.0])),
    ]
    # Rewards 4, 1, 1 less the mean of the others are 3, -1.5, -1.5, and their standard deviation is the root of 3.
    good, bad = 3 / 3**0.5, -1.5 / 3**0.5
    experience = Experience.from_batch(sdk.Batch(episodes), config_for())
    assert [row.columns["advantages"][1] for row in experience.rows] == pytest.approx([good, good, bad, bad], abs=1e-5)
    assert experience.no_gradient_groups == 0.5

    gain = good * (1 + 1.2 + 0.5) + bad * (2 + 0.8 + 1)
    # r - log r - 1 with r the reference's probability over the policy's: 1/2 for token 0, 1 for 1, and 2 for 2.
    kl = 2 * (0.5 - log(0.5) - 1) + 2 * 0 + 2 * (2 - log(2) - 1)
    figures, gradient = step(policy, episodes, reference, kl_coefficient=0.1, clip=0.2)
    assert figures["trained_tokens"] == 6
    assert figures["kl"] == pytest.approx(kl / 6, abs=1e-6)
    assert figures["loss"] == pytest.approx((-gain + 0.1 * kl) / 6, abs=1e-5)
    assert figures["logprob_gap"] == pytest.approx(4 * log(2) / 6, abs=1e-6)

    # By token: d loss / d logprob is -ratio * advantage unless clipped, and 0.1 * (1 - r) for each KL term.
    pulls = torch.tensor([-good - 2 * bad + 2 * 0.05, 0.0, -0.5 * good - bad - 2 * 0.1]) / 6
    torch.testing.assert_close(gradient[-3:], pulls - pulls.sum() * torch.tensor([0.5, 0.25, 0.25]), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("settings", "cap"), [({"max_staleness": 1}, 2), ({"importance_cap": 3}, 3), ({"importance_cap": 9}, 9)]
)
def test_an_old_token_is_weighted_up_to_the_cap_and_not_silenced_by_the_clip(settings, cap):
    policy, log = constant_model([0.5, 0.25, 0.25]), math.log
    # The trainer finds token 0 five times as likely as the engine did, 1 one and a half times, and 2 half as likely.
    episodes = [
        episode(0, 1.0, Segment([2, 0, 1], [0, 1, 1], [0, log(0.1), log(0.25 / 1.5)])),
        episode(0, 0.0, Segment([2, 2], [0, 1], [0, log(0.5)])),
    ]
    figures, gradient = step(policy, episodes, **settings)
    pulls = -(2**0.5) * torch.tensor([min(5, cap), 1.5, -0.5]) / 3
    torch.testing.assert_close(gradient[-3:], pulls - pulls.sum() * torch.tensor([0.5, 0.25, 0.25]), atol=1e-5, rtol=0)
    assert figures["capped_tokens"] == pytest.approx((cap < 5) / 3)
    assert not step(policy, episodes)[1].any(), "without weights, all three are past the clip"


@pytest.mark.parametrize(
    ("architecture", "settings", "shares"),
    [
        ("llama", {}, True),
        ("qwen3", {}, True),
        ("gpt2", {}, True),
        ("mistral", {"sliding_window": 3}, False),
        ("gemma2", {"sliding_window": 3, "final_logit_softcapping": 1.0}, False),
        ("nemotron_h", {}, False),
    ],
)
def test_the_gradient_is_the_plain_one_at_any_micro_batch_size(architecture, settings, shares):
    model = tiny_model(VOCABULARY, architecture, **settings)
    assert can_share_prefixes(model) == shares
    episodes = random_episodes(model)
    expected = plain_gradient(model, episodes)
    for budget in (1, 30, 10_000):
        figures, gradient = step(model.train(), episodes, micro_batch_tokens=budget)
        assert figures["max_logprob_gap"] < 1e-4
        assert (gradient - expected).norm() < 1e-4 * expected.norm()


def test_gradient_checkpointing_recomputes_and_changes_nothing():
    model, calls = tiny_model(VOCABULARY, attention_dropout=0.5), []
    episodes = random_episodes(model)
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    _, expected = step(model, episodes)
    passes = len(calls)
    _, gradient = step(model, episodes, gradient_checkpointing=True)
    assert len(calls) == 2 * passes + 1
    torch.testing.assert_close(gradient, expected)


def test_masked_tokens_get_no_gradient():
    # This model ignores its input, so a token can reach the gradient only by being trained on.
    model = constant_model([0.4, 0.3, 0.2, 0.1])

    def bias_gradient(masked):
        rows = [sampled_by(model, [masked, token, masked, token, masked], [0, 1, 0, 1, 0]) for token in (0, 1)]
        return step(model, [episode(0, 1.0, rows[0]), episode(0, 0.0, rows[1])])[1][-4:]

    torch.testing.assert_close(bias_gradient(2), torch.tensor([-1, 1, 0, 0]) / 2**0.5)
    torch.testing.assert_close(bias_gradient(3), bias_gradient(2))


def test_errors_and_equal_groups_cost_no_compute():
    model, computed = tiny_model(VOCABULARY), []
    useful = random_episodes(model)
    row = sampled_by(model, [10] * 40, [0] + [1] * 39)
    useless = [episode(0, None, row), episode(7, 0.3, row), episode(7, 0.3, row), episode(8, 1.0, row)]
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: computed.append(inputs[0].numel()))
    assert torch.equal(step(model, useful)[1], step(model, useful + useless)[1])
    passes = len(computed)
    assert computed[: passes // 2] == computed[passes // 2 :]

    figures, gradient = step(model, useless)
    assert (gradient, figures["trained_tokens"], len(computed)) == (None, 0, passes)


@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_raw_and_processed_logprobs_give_the_gradient_of_what_was_sampled(mode):
    model = tiny_model(VOCABULARY)
    engine = copy.deepcopy(model)
    if mode == "processed":
        engine.lm_head.weight.data /= 0.5
    episodes = random_episodes(engine)
    for record in episodes:
        masks = enumerate(segment.loss_mask for segment in record.segments)
        record.turns = [Turn([Span(n, at, at + 1) for at, on in enumerate(mask) if on]) for n, mask in masks]
        record.run = RunSettings(logprob_mode=mode, sampling=sdk.Sampling(temperature=0.5))
    figures, gradient = step(model, episodes)
    assert figures["max_logprob_gap"] < 1e-4
    torch.testing.assert_close(gradient, plain_gradient(model, episodes, temperature=0.5), atol=1e-4, rtol=1e-3)

    for record in episodes:
        record.run = RunSettings(
            logprob_mode="raw" if mode == "processed" else "processed", sampling=record.run.sampling
        )
    assert step(model, episodes)[0]["logprob_gap"] > 0.1

    episodes[0].run = RunSettings(logprob_mode=mode, sampling=sdk.Sampling(top_p=0.9))
    with pytest.raises(sdk.UsageError, match="--return-sampling-mask"):
        step(model, episodes)


def test_further_updates_stop_at_the_clip():
    model = constant_model([0.5, 0.5])
    episodes = [episode(0, float(token), sampled_by(model, [0, token], [0, 1])) for token in (0, 1)]
    model.requires_grad_(False).lm_head.bias.requires_grad_(True)
    learner_for(model, updates_per_step=60, betas=(0.0, 0.0)).grpo_step(
        Experience.from_batch(sdk.Batch(episodes), config_for()), 0.01
    )
    assert model.lm_head.bias.softmax(0)[1].item() == pytest.approx(0.5 * 1.2, abs=0.01)


def test_the_gradient_norm_is_clipped():
    model = tiny_model(VOCABULARY)
    figures, gradient = step(model, random_episodes(model), max_grad_norm=0.01)
    assert figures["grad_norm"] > 0.1
    assert gradient.norm().item() == pytest.approx(0.01, rel=1e-3)


def test_a_lora_model_is_its_own_reference():
    base = tiny_model(VOCABULARY)
    model = add_lora(copy.deepcopy(base), Lora(rank=2)).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.fill_(0.02)
    episodes = random_episodes(model)
    own, other = (step(model, episodes, reference, kl_coefficient=1.0)[0]["kl"] for reference in (None, base))
    assert own == pytest.approx(other) and own > 1e-3


def test_bfloat16_stays_near_float32():
    model = tiny_model(VOCABULARY)
    episodes = random_episodes(model)
    figures, gradient = step(model, episodes, precision="bfloat16")
    assert 1e-4 < figures["logprob_gap"] < 0.1
    assert torch.cosine_similarity(gradient, plain_gradient(model, episodes), dim=0) > 0.99


def test_a_gradient_that_is_not_finite_stops_the_run():
    model = tiny_model(VOCABULARY)
    episodes = random_episodes(model)
    model.lm_head.weight.data[0, 0] = math.nan
    with pytest.raises(TokengymError, match="not finite"):
        step(model, episodes)


def test_a_group_pays_for_its_prompt_once():
    model, computed = tiny_model(VOCABULARY), []
    rows = [sampled_by(model, [1] * 100 + [sample, 1, 2], [0] * 100 + [1] * 3) for sample in range(8)]
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: computed.append(inputs[0].numel()))
    step(model, [episode(0, float(sample), row) for sample, row in enumerate(rows)])
    assert computed[-1] == 100 + 8 * 3
