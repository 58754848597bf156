import pytest

from tokengym import sdk

ONE = sdk.Segment([5, 6, 7], [0, 1, 1], [0.0, -0.5, -0.25])
TWO = sdk.Segment([8, 9], [0, 1], [0.0, -2.0])


def episode(reward, *, group=0, run_id="a", segments=(ONE,), on_policy=True):
    return sdk.Trajectory(
        run_id=run_id,
        env="e",
        task={},
        task_id="t",
        group=group,
        sample=0,
        reward=reward,
        stop_reason="error" if reward is None else "done",
        on_policy=on_policy,
        segments=list(segments),
    )


def test_advantages_leave_one_out():
    batch = sdk.Batch(map(episode, [0, 1, 5]))
    assert batch.advantages() == [-3, -1.5, 4.5]
    assert batch.advantages(normalize=True) == pytest.approx([value / 7**0.5 for value in (-3, -1.5, 4.5)], rel=1e-5)


def test_an_error_is_in_no_baseline():
    assert sdk.Batch(map(episode, [1, 1, None])).advantages() == [0, 0, 0]
    assert sdk.Batch(map(episode, [3, None, 1])).advantages() == [2, 0, -2]
    assert sdk.Batch(map(episode, [3, None])).advantages(normalize=True) == [0, 0]


def test_equal_rewards_give_exactly_no_gradient():
    assert sdk.Batch(map(episode, [0.1] * 7)).advantages(normalize=True) == [0] * 7


def test_groups_and_runs_never_share_a_baseline():
    batch = sdk.Batch([episode(1), episode(9, group=1), episode(0)]) + sdk.Batch([episode(5, run_id="b")])
    assert batch.advantages() == [1, 0, -1, 0]
    assert [len(group) for group in batch.groups] == [2, 1, 1]


def test_tensors_have_a_row_for_each_segment_and_count_an_episode_once():
    batch = sdk.Batch([episode(1, segments=[ONE, TWO]), episode(None), episode(0, segments=[TWO])])
    assert {name: tensor.tolist() for name, tensor in batch.to_torch(pad_token_id=3).items()} == {
        "input_ids": [[5, 6, 7], [8, 9, 3], [8, 9, 3]],
        "attention_mask": [[1, 1, 1], [1, 1, 0], [1, 1, 0]],
        "loss_mask": [[0, 1, 1], [0, 1, 0], [0, 1, 0]],
        "logprobs": [[0, -0.5, -0.25], [0, -2, 0], [0, -2, 0]],
        "advantages": [[0, 1, 1], [0, 1, 0], [0, -1, 0]],
        "temperature": [[1, 1, 1]] * 3,
        "episode": [0, 0, 2],
        "weight": [0.5, 0.5, 1],
    }


def test_a_batch_of_errors_gives_no_rows():
    with pytest.warns(UserWarning, match="every episode failed"):
        assert sdk.Batch([episode(None)]).to_torch()["input_ids"].shape == (0, 0)


def test_tensors_from_inexact_records_are_refused():
    with pytest.raises(sdk.UsageError, match="holds no tokens"):
        sdk.Batch([episode(1, segments=[], on_policy=False)]).to_torch(off_policy=True)
    flattened = sdk.Batch([episode(1, on_policy=False)])
    with pytest.raises(sdk.UsageError, match="off_policy=True"):
        flattened.to_torch()
    assert flattened.to_torch(off_policy=True)["input_ids"].tolist() == [ONE.token_ids]
