"""Packed micro-batches, credit by turn, a user's own advantages, weight steps and saving."""

import itertools
import random

import numpy as np
import pytest
import torch

from tests.support.models import forward_logprobs, tiny_model
from tests.training.toy import Letters
from tokengym import sdk
from tokengym.testing import ScriptedEngine


def episode(reward, turn_rewards=(0,), *, parents=None, steps=None, sample=0, **fields):
    """Each turn is one context token and two sampled ones."""
    count = len(turn_rewards)
    parents, steps = parents or [None, *range(count - 1)], steps or [None] * count
    turns = [
        sdk.Turn([sdk.Span(0, 3 * n + 1, 3 * n + 3, weight_step=steps[n])], reward=earned, parent=parents[n])
        for n, earned in enumerate(turn_rewards)
    ]
    segment = sdk.Segment([1, 2, 3] * count, [0, 1, 1] * count, [0.0, -1.0, -2.0] * count)
    defaults = {"group": 0, "turns": turns, "final": count - 1, "segments": [segment], "on_policy": True}
    return sdk.Trajectory(
        run_id="r", env="e", task={}, task_id="t", sample=sample, reward=reward, stop_reason="done", **defaults | fields
    )


def random_batch(rng, count, model=None):
    def segment():
        ids = [rng.randrange(11) for _ in range(rng.randrange(2, 20))]
        mask = [0, *(rng.randrange(2) for _ in ids[2:]), 1]
        logprobs = forward_logprobs(model, ids) if model else [-rng.random() for _ in ids]
        return sdk.Segment(ids, mask, [logprob * on for logprob, on in zip(logprobs, mask, strict=True)])

    return sdk.Batch(
        episode(rng.random(), group=n // 4, turns=[], segments=[segment() for _ in range(rng.randrange(1, 3))])
        for n in range(count)
    )


def by_turn(batch, **options):
    """The advantage of each turn's first token, for each episode."""
    tensors = batch.to_torch(**options)
    return [
        tensors["advantages"][row, 1 : 3 * len(batch[index].turns) : 3].tolist()
        for row, index in enumerate(tensors["episode"].tolist())
    ]


@pytest.mark.parametrize("seed", range(25))
def test_packing_holds_each_padded_row_once_within_the_budget_and_balanced(seed):
    rng = random.Random(seed)
    batch, budget, ranks = random_batch(rng, rng.randrange(1, 30)), rng.choice([19, 40, 500]), rng.randrange(1, 6)
    names = "input_ids", "loss_mask", "logprobs", "advantages"
    padded, micro_batches = batch.to_torch(), batch.to_packed(budget, ranks=ranks)
    expected = [
        (
            padded["episode"][row].item(),
            padded["weight"][row].item(),
            *(padded[n][row, :length].tolist() for n in names),
        )
        for row, length in enumerate(padded["attention_mask"].sum(1))
    ]
    found, loads = [], [0] * ranks
    for number, packed in enumerate(micro_batches):
        edges = packed["cu_seqlens"].tolist()
        assert packed["input_ids"].shape == (1, edges[-1]) and edges[-1] <= budget
        assert packed["cu_seqlens"].dtype == packed["seq_idx"].dtype == torch.int32
        assert torch.equal(packed["seq_idx"], (packed["position_ids"] == 0).cumsum(1) - 1)
        if packed["episode"].tolist() == [-1]:
            assert not packed["loss_mask"].any()
            continue
        loads[number % ranks] += edges[-1]
        for row, (start, end) in enumerate(itertools.pairwise(edges)):
            assert packed["position_ids"][0, start:end].tolist() == list(range(end - start))
            columns = (packed[name][0, start:end].tolist() for name in names)
            found.append((packed["episode"][row].item(), packed["weight"][row].item(), *columns))
    assert sorted(found) == sorted(expected)
    assert len(micro_batches) % ranks == 0
    assert max(loads) - min(loads) <= padded["input_ids"].shape[1]


def test_micro_batches_are_nearly_full():
    micro_batches = random_batch(random.Random(0), 400).to_packed(64, ranks=4)
    assert sum(packed["input_ids"].numel() for packed in micro_batches) > 0.95 * 64 * len(micro_batches)


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2"])
def test_packed_and_padded_give_the_same_loss_and_gradients(architecture):
    model = tiny_model(11, architecture).eval()
    batch = random_batch(random.Random(0), 12, model)

    def loss_and_gradient(micro_batches, *inputs):
        total = 0
        for tensors in micro_batches:
            logits = model(**{name: tensors[name] for name in inputs}, use_cache=False).logits[:, :-1]
            logprobs = logits.log_softmax(-1).gather(-1, tensors["input_ids"][:, 1:, None])[..., 0]
            ratios = (logprobs - tensors["logprobs"][:, 1:]).exp()
            total -= (ratios * tensors["advantages"][:, 1:] * tensors["loss_mask"][:, 1:]).sum()
        return total.item(), torch.cat([part.flatten() for part in torch.autograd.grad(total, [*model.parameters()])])

    loss, gradient = loss_and_gradient([batch.to_torch()], "input_ids", "attention_mask")
    for packed in batch.to_packed(50, model=model), batch.to_packed(1000), batch.to_packed(50, ranks=32):
        packed_loss, packed_gradient = loss_and_gradient(packed, "input_ids", "position_ids", "seq_idx")
        assert packed_loss == pytest.approx(loss, abs=1e-4)
        assert (packed_gradient - gradient).norm() < 1e-5 * gradient.norm()
    _, leaking = loss_and_gradient(batch.to_packed(1000), "input_ids")
    assert (leaking - gradient).norm() > 1e-2 * gradient.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("architecture", "settings", "refusal"),
    [
        ("llama", {"attention_dropout": 0.5}, None),
        ("mixtral", {"num_local_experts": 4}, None),
        ("nemotron_h", {}, "cannot take packed rows.*causal.conv1d"),  # its plain torch layers take no `seq_idx`
        ("mamba", {}, "run on into the next"),
        ("bloom", {"head_dim": None}, "run on into the next"),  # attention that ignores `position_ids`
    ],
)
def test_packing_is_refused_for_a_model_whose_rows_would_run_on(architecture, settings, refusal, dtype):
    model, batch = tiny_model(11, architecture, **settings).to(dtype).train(), random_batch(random.Random(0), 4)
    model.get_input_embeddings().eval()
    modes = [module.training for module in model.modules()]
    if refusal:
        with pytest.raises(sdk.UsageError, match=refusal):
            batch.to_packed(1000, model=model)
    else:
        assert len(batch.to_packed(1000, model=model)) == 1
    assert [module.training for module in model.modules()] == modes


def test_packing_is_accepted_for_mamba_layers_that_obey_seq_idx():
    """Mamba's kernels need a GPU, so here a layer does what they do by running on each row alone."""
    model, batch = tiny_model(11, "nemotron_h"), random_batch(random.Random(0), 4)
    mixer = model.model.layers[0].mixer
    on_one_row = mixer.forward

    def on_each_row(hidden, seq_idx=None, **_):
        lengths = hidden.shape[1] if seq_idx is None else seq_idx[0].bincount().tolist()
        return torch.cat([on_one_row(row) for row in hidden.split(lengths, 1)], 1)

    mixer.forward = on_each_row
    (packed,) = batch.to_packed(1000, model=model)
    logits = model(**{name: packed[name] for name in ("input_ids", "position_ids", "seq_idx")}, use_cache=False).logits
    for start, end in itertools.pairwise(packed["cu_seqlens"].tolist()):
        alone = model(input_ids=packed["input_ids"][:, start:end], use_cache=False).logits
        torch.testing.assert_close(logits[:, start:end], alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", ["a/name", torch.nn.Identity()])
def test_packing_is_checked_only_on_a_transformers_model(model):
    with pytest.raises(sdk.UsageError, match="`model` must be"):
        sdk.Batch([episode(1)]).to_packed(9, model=model)


def test_a_row_that_does_not_fit_names_its_episode():
    batch = sdk.Batch([episode(1), episode(0, [0, 0, 0], sample=5)])
    assert len(batch.to_packed(9)) == 2
    with pytest.raises(sdk.UsageError, match=r"Episode 1 \(task t, group 0, sample 5\) has a row of 9 tokens"):
        batch.to_packed(8)
    with pytest.raises(sdk.UsageError, match="`ranks` must be a whole number"):
        batch.to_packed(9, ranks=0)
    assert sdk.Batch().to_packed(9, ranks=2) == []


def test_a_turn_gets_its_reward_to_go_against_the_others_at_that_depth():
    # To go: 7, 6, 4; then 3, 0, with a final reward of 0; then 1, with a final reward of 1.
    batch = sdk.Batch([episode(7, [1, 2, 4]), episode(3, [3, 0]), episode(1, [0]), episode(None, [9])])
    assert by_turn(batch, credit="turn") == [[5, 5.5, 3.5], [-1, -3.5], [-4]]
    assert batch.to_packed(100, credit="turn")[0]["advantages"][0, :9].tolist() == [0, 5, 5, 0, 5.5, 5.5, 0, 3.5, 3.5]


@pytest.mark.parametrize("normalize", [False, True])
def test_with_no_turn_rewards_both_credits_agree(normalize):
    batch = sdk.Batch([episode(2, [0, 0, 0]), episode(0, [0]), episode(0.5, [0, 0])])
    assert by_turn(batch, credit="turn", normalize=normalize) == by_turn(batch, normalize=normalize)


def test_a_branch_goes_by_what_its_own_line_had_earned():
    tree = episode(10, [1, 2, 5, 0, 0], parents=[None, 0, 0, 2, 1])
    assert by_turn(sdk.Batch([tree, episode(0)]), credit="turn")[0] == [10, 9, 9, 4, 7]


def test_a_seats_turns_are_not_charged_with_what_the_main_seat_is_paid():
    async def helped(episode):
        helper = episode.seat("helper")
        context = helper.open((await episode.env.start()).messages)
        for _ in range(2):
            turn = await helper.sample(context)
            context = turn.then(*(await episode.env.step(turn.reply)).messages)
        helper.score(1)

    texts = itertools.cycle(["ab", "ab", "12", "12"])
    policy = ScriptedEngine(lambda prompt: next(texts)).policy()
    batch = sdk.rollout(Letters, policy, 1, group_size=2, agent=helped, concurrency=1)
    assert sorted(episode.reward for episode in batch.seat(None)) == [0, 2]
    assert not batch.seat("helper").to_torch(credit="turn")["advantages"].any()


def test_credit_by_turn_is_refused_where_it_would_be_wrong():
    ranked = sdk.Batch([episode(1, [0.5], run=sdk.RunSettings(score_group="rank")), episode(0)])
    with pytest.raises(sdk.UsageError, match="from score_group"):
        ranked.to_torch(credit="turn")
    flattened = sdk.Batch([episode(1, turns=[sdk.Turn()], on_policy=False)])
    with pytest.raises(sdk.UsageError, match="which turn each token"):
        flattened.to_torch(credit="turn", off_policy=True)
    with pytest.raises(sdk.UsageError, match="turn"):
        flattened.to_torch(credit="turns", off_policy=True)


def test_a_user_gives_advantages_by_episode_or_by_turn():
    batch = sdk.Batch([episode(1, [0, 0]), episode(None), episode(0, [0, 0])])
    assert by_turn(batch, advantages=[2, None, np.array([3, -4])]) == [[2, 2], [3, -4]]
    assert by_turn(batch, advantages=torch.tensor([1.0, 9, -1])) == [[1, 1], [-1, -1]]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"advantages": [1]}, "1 advantages for 2 episodes"),
        ({"advantages": [1, [1, 2, 3]]}, "episode 1 has 3 values for 2 turns"),
        ({"advantages": [float("nan"), 1]}, "advantage of episode 0"),
        ({"advantages": [1, 1], "normalize": True}, "used as they are"),
    ],
)
def test_wrong_advantages_are_refused(options, cause):
    with pytest.raises(sdk.UsageError, match=cause):
        sdk.Batch([episode(1), episode(0, [0, 0])]).to_torch(**options)


@pytest.mark.parametrize("given", [{0: 0.5, 1: -0.5}, {0.5, -0.5}, b"ab", 0.5, torch.tensor(0.5)], ids=repr)
def test_advantages_that_are_no_list_are_refused(given):
    with pytest.raises(sdk.UsageError, match="in the batch's order"):
        sdk.Batch([episode(1), episode(0)]).to_torch(advantages=given)


def test_a_turns_advantage_may_be_a_tensor():
    assert by_turn(sdk.Batch([episode(1, [0, 0])]), advantages=[list(torch.tensor([1.0, 2.0]))]) == [[1, 2]]


def test_packing_takes_every_option_of_padding_and_names_a_wrong_one():
    batch = sdk.Batch([episode(1)])
    assert batch.to_packed(9, pad_token_id=7)[0]["input_ids"].tolist() == [[1, 2, 3]]
    with pytest.raises(sdk.UsageError, match="Did you mean 'normalize'"):
        batch.to_packed(9, normalise=True)


def test_each_token_has_its_weight_step():
    batch = sdk.Batch([episode(1, [0, 0], steps=[0, 2]), episode(0)])
    assert batch.to_torch(weight_steps=True)["weight_step"].tolist() == [[-1, 0, 0, -1, 2, 2], [-1] * 6]
    assert batch.to_packed(9, weight_steps=True)[0]["weight_step"].tolist() == [[-1, 0, 0, -1, 2, 2, -1, -1, -1]]


def test_a_saved_batch_loads_as_it_was_and_replaces_nothing_unasked(tmp_path):
    batch, path = sdk.rollout("wordle", sdk.Policy.solver(), 2) + [episode(1, [0, 1])], tmp_path / "new" / "a.jsonl"  # noqa: RUF005
    batch.save(path)
    assert list(sdk.load(path)) == list(batch)
    with pytest.raises(sdk.UsageError, match="overwrite=True"):
        batch[:1].save(path)
    with pytest.raises(AttributeError):
        sdk.Batch([batch[0], episode(1, segments=[None])]).save(path, overwrite=True)
    assert list(sdk.load(path)) == list(batch)
    batch[:1].save(path, overwrite=True)
    assert len(sdk.load(path)) == 1 and list(path.parent.iterdir()) == [path]


def test_a_save_that_fails_leaves_no_file_to_load_as_an_empty_batch(tmp_path):
    with pytest.raises(AttributeError):
        sdk.Batch([episode(1), episode(1, segments=[None])]).save(tmp_path / "a.jsonl")
    assert not list(tmp_path.iterdir())
