"""A trainer's logprobs: under each token's own distribution, in every layout, in chunks, and under wrappers."""

import itertools
import random
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.models import tiny_model
from tests.support.processes import ROOT
from tests.support.ranks import join_ranks, run_ranks
from tokengym import sdk, training
from tokengym.sdk.records import attention, forward, tiled_logprobs
from tokengym.sdk.types import KeptSets, Sampling, Scores

VOCABULARY = 23


def record(segments, turns, **fields):
    fields = {"group": 0, "reward": 1.0, "on_policy": True, "run": sdk.RunSettings(logprob_mode="processed")} | fields
    return sdk.Trajectory(
        run_id="r",
        env="e",
        task={},
        task_id="t",
        sample=0,
        stop_reason="done",
        turns=turns,
        segments=segments,
        **fields,
    )


def random_batch(seed, count=6, prompt=7, vocabulary=VOCABULARY, truncates=True):
    """Episodes of two groups, whose turns differ in temperature, and have small kept sets, large ones or none."""
    rng, episodes = random.Random(seed), []
    openings = [rng.choices(range(vocabulary), k=prompt) for _ in range(2)]
    for number in range(count):
        ids, turns = list(openings[number % 2]), []
        for _ in range(rng.randint(1, 3)):
            ids.append(rng.randrange(2))
            sampled = rng.choices(range(3), k=rng.randint(1, 14))
            sizes = [rng.choice([None, 1, 3, vocabulary - 2]) for _ in sampled]
            sets = [
                size and np.unique([token, *rng.sample(range(vocabulary), size)])
                for token, size in zip(sampled, sizes, strict=True)
            ]
            kept, sampling = rng.choice([None, KeptSets.of(sets)]), Sampling(temperature=rng.choice([0, 0.7, 1, 1.3]))
            kept = kept if truncates else None
            turns.append(sdk.Turn([sdk.Span(0, len(ids), len(ids) + len(sampled))], kept=kept, sampling=sampling))
            ids += sampled
        mask = [int(any(t.spans[0].start <= at < t.spans[0].end for t in turns)) for at in range(len(ids))]
        segment = sdk.Segment(ids, mask, [-1.0 * on for on in mask])
        episodes.append(record([segment], turns, group=number % 2, reward=rng.random()))
    return sdk.Batch([*episodes, episodes[0]])


def distributions(model, episode):
    """Yield each trained position with its logprobs over the vocabulary. This shares no code with the product."""
    ids = episode.segments[0].token_ids
    logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -len(ids) :].double()
    for turn in episode.turns:
        for number, at in enumerate(range(turn.spans[0].start, turn.spans[0].end)):
            ruled_out = torch.zeros_like(logits[0])
            if turn.kept and turn.kept.index[number] >= 0:
                ruled_out[:] = -torch.inf
                ruled_out[turn.kept.sets()[turn.kept.index[number]].tolist()] = 0
            yield at, (logits[at - 1] / (turn.sampling.temperature or 1) + ruled_out).log_softmax(-1)


def plain_loss(model, batch):
    return sum(
        advantage * logprobs[episode.segments[0].token_ids[at]]
        for episode, advantage in zip(batch, batch.advantages(), strict=True)
        for at, logprobs in distributions(model, episode)
    )


def our_loss(model, micro_batches):
    return sum((training.logprobs(model, data) * data["advantages"]).sum() for data in micro_batches)


def gradient(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([part.grad.flatten() for part in model.parameters() if part.requires_grad])


def assert_same_gradient(model, batch, *layouts):
    expected = plain_loss(model, batch)
    expected_gradient = gradient(model, expected)
    for micro_batches in layouts:
        found = our_loss(model, micro_batches)
        assert found.item() == pytest.approx(expected.item(), abs=2e-4)
        assert (gradient(model, found) - expected_gradient).norm() < 2e-5 * expected_gradient.norm()


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(forward, "_CHUNK_LOGITS", 1)
    monkeypatch.setattr(attention, "_CPU_BLOCK", 5)
    monkeypatch.setattr(tiled_logprobs, "_CPU_TILE_SIDE", 10)


in_chunks_and_in_tiles = pytest.mark.parametrize("truncates", [True, False])


@pytest.mark.parametrize("seed", range(3))
def test_each_token_is_under_its_own_temperature_and_kept_set(seed):
    model, batch = tiny_model(VOCABULARY), random_batch(seed)
    data = batch.to_torch()
    expected, entropy = torch.zeros_like(data["logprobs"]), torch.zeros_like(data["logprobs"])
    for row, episode in enumerate(batch):
        for at, logprobs in distributions(model, episode):
            expected[row, at] = logprobs[data["input_ids"][row, at]]
            entropy[row, at] = torch.special.entr(logprobs.exp()).sum()
    found = forward.predict(model, data, "entropy")
    torch.testing.assert_close(found, {"logprobs": expected, "entropy": entropy}, atol=2e-5, rtol=0)
    for rows in slice(2, 4), [5, 0]:
        some = {name: tensor[rows] for name, tensor in data.items()}
        torch.testing.assert_close(training.logprobs(model, some), expected[rows], atol=2e-5, rtol=0)
    without = {name: tensor for name, tensor in data.items() if not name.startswith("kept")}
    assert (training.logprobs(model, without) - expected).abs().max() > 0.1


@in_chunks_and_in_tiles
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2"])
def test_every_layout_gives_the_gradient_of_plain_passes(architecture, truncates):
    model, batch = tiny_model(VOCABULARY, architecture), random_batch(1, truncates=truncates)
    layouts = [[batch.to_torch()], batch.to_packed(90), batch.to_packed(90, ranks=9)]
    layouts += [batch.to_packed(size, share_prefixes=True, ranks=ranks) for size, ranks in [(999, 1), (60, 3)]]
    assert_same_gradient(model, batch, *layouts)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("gemma2", {"final_logit_softcapping": 1.5}),
        ("granite", {"logits_scaling": 3.0}),
        ("cohere", {"logit_scale": 0.3}),
    ],
)
@in_chunks_and_in_tiles
def test_models_that_scale_or_cap_their_logits(architecture, settings, truncates):
    model, batch = tiny_model(VOCABULARY, architecture, **settings), random_batch(2, truncates=truncates)
    assert_same_gradient(model, batch, [batch.to_torch()], batch.to_packed(90))
    assert forward._scales_and_caps[model] not in (None, (1, None))


def test_a_model_that_does_something_else_to_its_logits_is_still_right():
    model, batch = tiny_model(VOCABULARY), random_batch(2)
    model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits + torch.arange(VOCABULARY) / 9))
    assert_same_gradient(model, batch, [batch.to_torch()], batch.to_packed(999, share_prefixes=True))


@pytest.mark.parametrize("modules", [["q_proj"], ["q_proj", "lm_head"]])
def test_lora_with_gradient_checkpointing(modules):
    settings = peft.LoraConfig(target_modules=modules, init_lora_weights=False, task_type="CAUSAL_LM")
    model, batch = peft.get_peft_model(tiny_model(VOCABULARY), settings).train(), random_batch(3, truncates=False)
    model.activation_checkpointing_enable()
    assert_same_gradient(model, batch, [batch.to_torch()], batch.to_packed(999, share_prefixes=True))


@in_chunks_and_in_tiles
def test_the_backward_pass_may_come_after_autocast(truncates):
    model, batch = tiny_model(VOCABULARY), random_batch(1, truncates=truncates)
    with torch.autocast("cpu", torch.bfloat16):
        loss = our_loss(model, batch.to_packed(999, share_prefixes=True))
    assert torch.cosine_similarity(gradient(model, loss), gradient(model, plain_loss(model, batch)), dim=0) > 0.99


def test_a_pass_without_gradients_takes_none_from_the_next_under_one_autocast():
    model, batch = tiny_model(VOCABULARY), random_batch(1)
    with torch.autocast("cpu", torch.bfloat16):
        with torch.no_grad():
            our_loss(model, [batch.to_torch()])
        loss = our_loss(model, [batch.to_torch()])
    assert torch.cosine_similarity(gradient(model, loss), gradient(model, plain_loss(model, batch)), dim=0) > 0.99


def test_prompt_tuning():
    settings = peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")
    model, batch = peft.get_peft_model(tiny_model(VOCABULARY), settings), random_batch(3)
    assert_same_gradient(model, batch, [batch.to_torch()])
    assert not attention.can_share_prefixes(model)


def test_a_recurrent_model_takes_padded_rows_and_refuses_the_others():
    model, batch = tiny_model(VOCABULARY, "mamba"), random_batch(4, count=3)
    assert_same_gradient(model, batch, [batch.to_torch()])
    with pytest.raises(sdk.UsageError, match="run on into the next"):
        our_loss(model, batch.to_packed(999))
    with pytest.raises(sdk.UsageError, match="cannot share prefixes"):
        our_loss(model, batch.to_packed(999, share_prefixes=True))
    with pytest.raises(sdk.UsageError, match="cannot share prefixes"):
        batch.to_packed(999, share_prefixes=True, model=model)


def test_ddp_and_fsdp_give_the_whole_batchs_gradient():
    run_ranks(2, __name__)


def check_on_this_rank():

    join_ranks()
    forward._CHUNK_LOGITS, tiled_logprobs._CPU_TILE_SIDE = 1, 10
    for truncates in True, False:
        check_wrappers(torch.distributed.get_rank(), random_batch(5, count=9, truncates=truncates))
    torch.distributed.destroy_process_group()


def check_wrappers(rank, batch):
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    # The ranks have different numbers of chunks, and one has a micro-batch that trains nothing.
    micro_batches = [*batch.to_packed(999, ranks=2, share_prefixes=True), *batch[:1].to_packed(999, ranks=2)][rank::2]
    for wrapper in "ddp", "fsdp", "fsdp with the output layer apart", "fsdp 1":
        plain, model = (tiny_model(VOCABULARY, "granite", logits_scaling=2.0) for _ in range(2))
        plain_loss(plain, batch).backward()
        if wrapper == "ddp":
            model = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        elif wrapper == "fsdp 1":
            model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
        else:
            for module in *model.model.layers, *([model.lm_head] if "apart" in wrapper else []), model:
                fully_shard(module, reshard_after_forward=True)
                module.set_force_sum_reduction_for_comms(True)  # or torch 2.8 does not take the mean on a CPU
        for data in micro_batches:
            (2 * our_loss(model, [data])).backward()
        with FullyShardedDataParallel.summon_full_params(model, with_grads=True):
            for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
                whole = ours.grad.full_tensor() if hasattr(ours.grad, "full_tensor") else ours.grad
                torch.testing.assert_close(whole, theirs.grad, atol=1e-3, rtol=1e-4, msg=wrapper)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_neither_pass_holds_all_logits_or_a_dense_mask(monkeypatch):
    monkeypatch.setattr(attention, "_CPU_BLOCK", 64)
    model, batch = tiny_model(4000), random_batch(0, count=40, prompt=1000, vocabulary=4000)
    (data,) = batch.to_packed(3000, share_prefixes=True)
    tokens, distinct = int(data["loss_mask"].sum()), len(data["same_as"].unique())
    assert data["input_ids"].numel() > 40_000 and distinct < 3000 and tokens > 500
    kept = {}
    hooks = lambda tensor: kept.setdefault(id(tensor), tensor), lambda tensor: tensor
    with LargestTensor() as largest:
        with torch.autograd.graph.saved_tensors_hooks(*hooks):
            loss = our_loss(model, [data])
        loss.backward()
    assert largest.size < min(tokens * 4000, distinct**2) / 8
    assert not [tensor.shape for tensor in kept.values() if 4000 in tensor.shape]


def test_a_plain_output_layer_never_has_a_tokens_whole_logits(monkeypatch):
    monkeypatch.setattr(tiled_logprobs, "_CPU_TILE_SIDE", 100)
    model, ids = tiny_model(4000).requires_grad_(False), torch.arange(100)[None]  # attention stays small too
    model.model.norm.requires_grad_(True)
    with torch.profiler.profile(profile_memory=True) as profile:
        training.logprobs(model, {"input_ids": ids, "loss_mask": ids > 0}).sum().backward()
    assert max(event.self_cpu_memory_usage for event in profile.events() if event.name.startswith("aten")) < 200_000


_LONG_ROW = """
import re, torch
from tests.support.models import tiny_model
from tokengym import training
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
model, ids = tiny_model(150_000), torch.arange(1500)[None]
model.lm_head = torch.nn.Sequential(model.lm_head)  # so that it is computed in chunks, and not in tiles
before = peak()
training.logprobs(model, {"input_ids": ids, "loss_mask": ids > 0})
print(peak() - before)
"""


def test_the_process_really_stays_far_below_the_whole_logits():
    """Chunks that are freed can still add up, in the holes that they leave in the heap."""
    assert int(subprocess.check_output([sys.executable, "-c", _LONG_ROW], cwd=ROOT)) < 1500 * 150_000 * 4 / 3


def test_the_mean_gradient_is_the_true_one_where_tokens_were_left_out():
    """Two tokens are drawn at temperature 0.7 from the top 3, so that every outcome can be listed."""
    model, rewards = tiny_model(5), torch.rand(5, 5, generator=torch.Generator().manual_seed(0))

    def drawn(ids):
        top = (model(input_ids=torch.tensor([ids])).logits[0, -1] / 0.7).topk(3)
        return [(token, chance, top.indices.numpy()) for token, chance in zip(top.indices, top.values.softmax(0))]  # noqa: B905

    expected_reward, episodes, weights = 0, [], []
    for first, first_chance, first_set in drawn([1]):
        for second, second_chance, second_set in drawn([1, first]):
            expected_reward += (weight := first_chance * second_chance * rewards[first, second])
            kept, sampling = KeptSets.of([first_set, second_set]), Sampling(temperature=0.7, top_k=3)
            segment = sdk.Segment([1, int(first), int(second)], [0, 1, 1], [0.0, -1.0, -1.0])
            episodes.append(record([segment], [sdk.Turn([sdk.Span(0, 1, 3)], kept=kept, sampling=sampling)]))
            weights.append(weight.item())
    found = gradient(model, our_loss(model, [sdk.Batch(episodes).to_torch(advantages=weights)]))
    torch.testing.assert_close(found, gradient(model, expected_reward), atol=1e-5, rtol=0)


def test_a_grammars_large_sets_take_little_room():
    nearly_all = np.delete(np.arange(150_000), [5, 70_000])
    turns = [sdk.Turn([sdk.Span(0, at, at + 1)], kept=KeptSets.of([nearly_all])) for at in (1, 2)]
    data = sdk.Batch([record([sdk.Segment([1, 2, 3], [0, 1, 1], [0.0, -1.0, -1.0])], turns)]).to_torch()
    assert data["kept_ranges"].tolist() == [[[0, 5], [6, 70_000], [70_001, 150_000]]]
    assert data["kept_slices"].tolist() == [[[0, 0], [0, 3], [0, 3]]]


def two_turns(teacher=(None, None), **fields):
    turns = [sdk.Turn([sdk.Span(0, 1, 3)], teacher=teacher[0]), sdk.Turn([sdk.Span(0, 4, 5)], teacher=teacher[1])]
    return record([sdk.Segment([1, 2, 3, 4, 5], [0, 1, 1, 0, 1], [0.0, -1.0, -1.0, 0.0, -1.0])], turns, **fields)


@pytest.mark.parametrize(
    ("sampling", "mode", "flag"),
    [
        (Sampling(temperature=0.7), "raw", "--logprobs-mode processed_logprobs"),
        (Sampling(temperature=0.7), "unknown", "--logprobs-mode processed_logprobs"),
        (Sampling(top_p=0.9), "processed", "--return-sampling-mask"),
        (Sampling(top_k=5), "raw", "--return-sampling-mask"),
    ],
)
def test_logprobs_that_are_not_the_samplers_own_are_refused_unless_the_user_names_their_kind(sampling, mode, flag):
    batch = sdk.Batch([two_turns(run=sdk.RunSettings(sampling=sampling, logprob_mode=mode))])
    for make in batch.to_torch, lambda: batch.to_packed(9):
        with pytest.raises(sdk.UsageError, match=flag):
            make()
    if mode != "unknown":
        assert batch.to_torch(logprob_mode=mode)["temperature"].tolist() == [[1] * 5]
    for turn, count in zip(batch[0].turns, [2, 1], strict=True):
        turn.kept = KeptSets.of([None] * count)
    assert batch.to_torch()["temperature"][0, 1] == sampling.temperature and batch.logprob_mode == "processed"
    with pytest.raises(sdk.UsageError, match="cannot be taken as raw"):
        batch.to_torch(logprob_mode="raw")


def test_a_teachers_scores_line_up_with_the_logprobs():
    scores = Scores([-1, -2], [[7, 8], [9, 6]], [[-0.5, -1], [-1, -3]]), Scores([-3], [[1, 0]], [[-1, -2]])
    batch, model = sdk.Batch([two_turns(scores), two_turns(reward=None)]), tiny_model(VOCABULARY)
    for data in batch.to_torch(), batch.to_packed(9)[0]:
        assert data["teacher_logprobs"].tolist() == [[0, -1, -2, 0, -3]]
        assert data["teacher_top_ids"].tolist() == [[[0, 0], [7, 8], [9, 6], [0, 0], [1, 0]]]
        assert data["teacher_top_logprobs"][0, 2].tolist() == [-1, -3]
        found = forward.predict(model, data | {"temperature": data["temperature"] / 2}, "raw_logprobs")
        plain = model(data["input_ids"]).logits[0, 1].log_softmax(-1)
        torch.testing.assert_close(found["raw_logprobs"][0, 2], plain[3])
    with pytest.raises(sdk.UsageError, match=r"Episode 2 lacks its teacher.*teacher\.score\(batch\).*was down"):
        (batch + [two_turns(notes={"teacher_error": "It was down."})]).to_torch()  # noqa: RUF005
    with pytest.raises(sdk.UsageError, match="top_k of 2 and 0"):
        (batch + [two_turns((Scores([-1, -2]), Scores([-3])))]).to_torch()  # noqa: RUF005


def test_advantages_for_each_token():
    batch, expected = sdk.Batch([two_turns(), two_turns(reward=None), two_turns()]), [[0, 1, 2, 0, 3], [0, 4, 4, 0, 5]]
    like_logprobs = torch.tensor([[torch.nan, 1, 2, 9, 3], [9, 4, 4, 9, 5]], requires_grad=True)
    for given in [[1, 2, 3], None, [4, 5]], [[[1, 2], 3], None, [np.array([4, 4]), [5]]], like_logprobs:
        assert batch.to_torch(advantages=given)["advantages"].tolist() == expected
        assert batch.to_packed(10, advantages=given)[0]["advantages"].tolist() == [list(itertools.chain(*expected))]
    with pytest.raises(sdk.UsageError, match="has 3 advantages for a turn of 2"):
        batch.to_torch(advantages=[[[1, 2, 3], 3], 0, 0])
    with pytest.raises(sdk.UsageError, match="episode 0 must be a finite number"):
        batch.to_torch(advantages=like_logprobs.roll(1, 1))


def test_one_list_of_tokens_is_refused_where_turns_and_segments_have_different_orders():
    episode = two_turns()
    episode.segments.append(sdk.Segment([1, 2], [0, 1], [0.0, -1.0]))
    episode.turns.insert(1, sdk.Turn([sdk.Span(1, 1, 2)]))
    with pytest.raises(sdk.UsageError, match="a list for each turn"):
        sdk.Batch([episode]).to_torch(advantages=[[1, 2, 3, 4]])


def test_data_that_has_lost_a_part_is_refused():
    model, batch = tiny_model(VOCABULARY), random_batch(0)
    data, packed = batch.to_torch(), batch.to_packed(999)
    for wrong, cause in [
        (packed, "not a list"),
        ({name: tensor for name, tensor in packed[0].items() if name != "seq_idx"}, "no 'seq_idx'"),
        ({name: tensor for name, tensor in data.items() if name != "kept_slices"}, "no 'kept_slices'"),
        (data | {"kept_ranges": data["kept_ranges"][:, :3]}, "cut short"),
        (data | {"pixel_values": torch.ones(1)}, "takes none"),
    ]:
        with pytest.raises(sdk.UsageError, match=cause):
            training.logprobs(model, wrong)


def test_importing_the_package_does_not_import_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, tokengym.training; sys.exit('torch' in sys.modules)"], check=True
    )


if __name__ == "__main__":
    check_on_this_rank()
