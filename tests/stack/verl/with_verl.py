"""Runs in verl's environment: its config, dataset, workers, client and advantages are real.

Ray and the inference servers are not. A tiny model answers where a server's actor would.
"""

import asyncio
import os
import random
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transfer_queue
import transformers
import verl
import yaml
from hydra import compose, initialize_config_dir
from verl import DataProto
from verl.experimental.agent_loop import AgentLoopWorker
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopWorkerTQ
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer
from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories
from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn
from verl.utils.tensordict_utils import get_tensordict
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import TokenOutput

from tests.support.models import forward_logprobs, save_tiny_model, tiny_model
from tests.support.scripted_engine import wordle_script
from tests.support.tiny_vlms import picture, save_tiny_vlm
from tests.support.tokenizers import hazard_tokenizer
from tokengym.errors import TokengymError, UsageError
from tokengym.sdk.templates.tokenizer.processor import load_processor
from tokengym.training.verl import dataset

CHAT = {"env": "tests.support.chat_env:Chat", "on_length": "continue", "max_tokens": 4}


def remote(function):
    return SimpleNamespace(remote=lambda *args, **kwargs: asyncio.ensure_future(function(*args, **kwargs)))


class Server:
    """Both verl's load balancer and the one server behind it. `script` replaces the model."""

    def __init__(self, script=None, aborts=0, room=2**32):
        self.room = room
        self.model, self.script, self.aborts, self.log = tiny_model(hazard_tokenizer()), script, aborts, []
        self.require_acquire_fields = self.require_release_fields = remote(lambda: asyncio.sleep(0, []))
        self.acquire_server = remote(lambda **_: asyncio.sleep(0, ("only", self)))
        self.release_server = remote(lambda **_: asyncio.sleep(0))
        self.generate = remote(self._generate)

    async def _generate(self, prompt_ids, sampling_params, request_id, image_data=None, video_data=None):
        if self.aborts:
            self.aborts -= 1
            return TokenOutput(token_ids=[], stop_reason="aborted")
        assert sampling_params["logprobs"] and sampling_params["top_k"] == -1
        ids, limit = list(prompt_ids), min(sampling_params["max_tokens"], self.room)
        if self.script:
            said = self.script[hazard_tokenizer().decode(ids).count('feedback":')]
            ids += [*hazard_tokenizer().encode(said, add_special_tokens=False), hazard_tokenizer().eos_token_id][:limit]
        while (
            not self.script and len(ids) < len(prompt_ids) + limit and ids[-1] not in sampling_params["stop_token_ids"]
        ):
            with torch.no_grad():
                ids.append(torch.multinomial(self.model(torch.tensor([ids])).logits[0, -1].softmax(-1), 1).item())
        self.log.append((prompt_ids, ids[len(prompt_ids) :]))
        return TokenOutput(
            token_ids=ids[len(prompt_ids) :],
            log_probs=forward_logprobs(self.model, ids)[len(prompt_ids) :],
            routed_experts=np.array(ids[:-1])[:, None, None] + np.arange(6).reshape(3, 2),
            stop_reason="completed",
            extra_fields={"global_steps": 7 if 'feedback":' in hazard_tokenizer().decode(prompt_ids) else 6},
        )


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"), hazard_tokenizer())


@pytest.fixture
def play(model_folder, tmp_path, monkeypatch):
    """Gives V1's rows by their keys, with their tags, or the older worker's DataProto."""
    queue, statuses = {}, {}

    async def put_rows(keys, fields, tags, partition_id):
        queue.update({key: dict(fields[n].items()) | tag for n, (key, tag) in enumerate(zip(keys, tags, strict=True))})

    async def put_status(key, partition_id, tag):
        statuses[key] = tag

    monkeypatch.setattr(transfer_queue, "init", lambda: None)
    monkeypatch.setattr(transfer_queue, "kv_list", lambda: {"train": statuses})
    monkeypatch.setattr(transfer_queue, "async_kv_put", put_status)
    monkeypatch.setattr(transfer_queue, "async_kv_batch_put", put_rows)

    async def play(server, entry, tasks, *overrides, v1=True, model=model_folder):
        loops, rows = tmp_path / "loops.yaml", tmp_path / "rows.parquet"
        loops.write_text(yaml.safe_dump([{"name": "tokengym", "_target_": "tokengym.training.verl.AgentLoop"} | entry]))
        dataset(entry.get("env"), tasks).to_parquet(rows)
        rollout = ["name=vllm", "n=4", f"agent.agent_loop_config_path={loops}", "prompt_length=2048", *overrides]
        with initialize_config_dir(os.path.join(verl.__path__[0], "trainer", "config"), version_base=None):
            settings = [f"actor_rollout_ref.model.path={model}"]
            if model == model_folder:  # the template of the model that sees has no such switch
                settings.append("+data.apply_chat_template_kwargs.enable_thinking=false")
            config = compose("ppo_trainer", settings + [f"actor_rollout_ref.rollout.{each}" for each in rollout])
        kind = AgentLoopWorkerTQ.__ray_actor_class__ if v1 else AgentLoopWorker
        worker = kind(config, LLMServerClient(config, server))
        batch = collate_fn(list(RLHFDataset(str(rows), worker.tokenizer, config.data)))
        if not v1:
            return await worker.generate_sequences(DataProto.from_single_dict(batch).repeat(4))
        batch["uid"] = np.array([f"task{n}" for n in range(len(batch["index"]))], object)
        await worker.generate_sequences(get_tensordict(batch, {"global_steps": 7}))
        await asyncio.gather(*worker.background_tasks)
        # The trainer's side: this is the first thing that it does each time it looks for episodes.
        ReplayBuffer("sync", config.trainer, None, "drop", {})._sync_metadata_from_transfer_queue()
        assert all(tag["status"] == "finished" for tag in statuses.values())
        return queue

    return play


def assert_exact(server, rows):
    """`rows` are (ids, mask, logprobs). They train just what was sampled, once, after just what the server was sent."""
    trained = []
    for ids, mask, logprobs in rows:
        edges = np.flatnonzero(np.diff([0, *mask, 0])).tolist()
        trained += [(ids[:start], ids[start:end]) for start, end in zip(edges[::2], edges[1::2], strict=True)]
        assert logprobs == pytest.approx(np.multiply(forward_logprobs(server.model, ids), mask), abs=1e-4)
    assert trained and sorted(trained) == sorted(turn for turn in server.log if turn[0] != [1, 2, 3])


def whole(row):
    before = [0] * len(row["prompts"])
    return row["input_ids"].tolist(), before + row["response_mask"].tolist(), before + row["rollout_log_probs"].tolist()


async def test_wordle_reaches_verl_as_exact_rows_with_its_reward_steps_and_experts(play):
    server, tasks = Server(wordle_script(), aborts=2), [{"custom_target": "chump"}, {"custom_target": "build"}]
    rows = await play(server, {"env": "wordle"}, tasks, "response_length=2048", "enable_rollout_routing_replay=true")
    assert sorted(rows) == [f"task{task}_{sample}_0" for task in range(2) for sample in range(4)]
    assert_exact(server, map(whole, rows.values()))
    for row in rows.values():
        assert row["rm_scores"][-1] > 0 and row["extra_fields"].data["reward_extra_info"]["won"] == 1
        assert (row["min_global_steps"], row["max_global_steps"]) == (6, 7)
        assert torch.equal(row["routed_experts"][:-1], row["input_ids"][:-1, None, None] + torch.arange(6).view(3, 2))


async def test_a_turn_that_the_models_context_cut_short_is_not_taken_as_finished(play):
    server = Server(["One two three four five."], room=2)
    rows = await play(server, {"env": CHAT["env"], "max_tokens": 30}, 1)
    assert [row["response_mask"].tolist() for row in rows.values()] == [[1, 1]] * 4


async def agent(episode):
    """Two or three segments, and on one task an error in every other episode."""
    context = episode.open([{"role": "user", "content": "Hello"}])
    await asyncio.gather(*(episode.sample(context) for _ in range(random.Random(episode.seed).randint(2, 3))))
    if episode.task.get("rival"):
        await episode.seat("rival").sample(episode.seat("rival").open([{"role": "user", "content": "Hi"}]))
        episode.seat("rival").score(1)
    return next(agent.rewards) + 0


BRANCHING = {"agent": "tests.stack.verl.with_verl:agent", "max_tokens": 3}


async def test_an_episode_of_several_segments_counts_once_in_the_baseline_and_an_error_not_at_all(play):
    from tests.stack.verl import with_verl

    with_verl.agent.rewards = iter([1.0, None, 2.0, 6.0])
    rows = await play(Server(), BRANCHING, [{}])
    assert len({key.rsplit("_", 1)[0] for key in rows}) == 3 and len(rows) >= 6
    columns = {"response_mask": "response_mask", "token_level_rewards": "rm_scores"}
    tensors = {
        name: torch.nn.utils.rnn.pad_sequence([row[source] for row in rows.values()], batch_first=True)
        for name, source in columns.items()
    }
    data = DataProto.from_dict(tensors, {"uid": np.array(["task0"] * len(rows), object)})
    data = compute_advantage_for_multi_trajectories(data, list(rows), "grpo", norm_adv_by_std_in_grpo=False)
    assert data.batch["advantages"][:, 0].tolist() == [row["rm_scores"].sum().item() - 3 for row in rows.values()]


async def paying_or_running_on(episode):
    """Those that run on end first, so that they have to wait for the rest of their group."""
    reward = next(paying_or_running_on.rewards)
    turn = await episode.sample(episode.open([{"role": "user", "content": "Hello"}]))
    if reward is None:
        await episode.sample(turn.then({"role": "user", "content": "Go on."}))
    await asyncio.sleep(0.2)
    return reward


CUT_OFF = {"agent": "tests.stack.verl.with_verl:paying_or_running_on", "max_tokens": 3, "max_steps": 1}


@pytest.mark.parametrize(
    ("rewards", "expected"), [([None, -1, -2, 1], [-2, -2, -1, 1]), ([None, 1, 2, 3], [0, 1, 2, 3])]
)
async def test_an_episode_that_was_cut_off_is_not_paid_for_the_cost_that_it_escaped(play, rewards, expected):
    from tests.stack.verl import with_verl

    with_verl.paying_or_running_on.rewards = iter(rewards * 2)
    rows = await play(Server(), CUT_OFF, [{}])
    assert sorted(row["rm_scores"].sum().item() for row in rows.values()) == expected
    with pytest.raises(UsageError, match=r"cut off would pay.*use_v1") if min(expected) < 0 else nullcontext():
        await play(Server(), CUT_OFF, [{}], v1=False)


async def test_the_v1_trainer_stops_once_a_large_share_of_episodes_fail_and_not_for_a_few_that_end_first(play):
    from tests.stack.verl import with_verl

    with_verl.agent.rewards = iter([None] * 16 + [1.0] * 52)
    await play(Server(["Hi"]), BRANCHING, [{}] * 17)
    with_verl.agent.rewards = iter([None, 1.0] * 16)
    with pytest.raises(ValueError, match=r"(?s)16 of the last 32 episodes failed.*NoneType"):
        await play(Server(["Hi"]), BRANCHING, [{}] * 8)


async def test_a_refusal_stops_the_v1_trainer(play):
    from tests.stack.verl import with_verl

    with_verl.agent.rewards = iter([1.0] * 4)
    with pytest.raises(ValueError, match="seat 'rival'"):
        await play(Server(), BRANCHING, [{"rival": True}])


@pytest.mark.parametrize("prompt_length", [2048, 10])
async def test_the_older_worker_pads_episodes_that_stop_within_its_lengths(play, prompt_length):
    server, lengths = Server(), (f"prompt_length={prompt_length}", "response_length=60")
    data = await play(server, CHAT | {"max_tokens": 30}, 1, *lengths, v1=False)
    assert data.batch["input_ids"].shape == (4, prompt_length + 60)
    # With the short prompt length the opening spills into the response, so not even one answer is whole.
    assert (data.batch["rm_scores"].sum(1) > 0).tolist() == [prompt_length == 2048] * 4
    masks, logprobs = (
        torch.nn.functional.pad(data.batch[n], (prompt_length, 0)) for n in ("response_mask", "rollout_log_probs")
    )
    columns = zip(data.batch["input_ids"], masks, logprobs, data.batch["attention_mask"].bool(), strict=True)
    assert_exact(server, [[column[kept].tolist() for column in row] for *row, kept in columns])
    assert len(server.log) < 4 * 3, "the lengths must be what ends the episodes"


@pytest.mark.parametrize(
    ("entry", "task", "reward", "error", "cause"),
    [
        (BRANCHING, {}, 1.0, UsageError, "segments.*use_v1"),
        (BRANCHING, {}, None, TokengymError, "failed.*(\n.*)*use_v1"),
        (BRANCHING, {"rival": True}, 1.0, UsageError, "seat 'rival'"),
        (BRANCHING | {"group_size": 2}, {}, 1.0, Exception, "rollout.n"),
    ],
)
async def test_what_verl_cannot_take_is_refused(play, entry, task, reward, error, cause):
    from tests.stack.verl import with_verl

    with_verl.agent.rewards = iter([reward] * 4)
    with pytest.raises(error, match=cause):
        await play(Server(), entry, [task], v1=False)


@pytest.mark.parametrize("setting", ["top_p=0.9", "top_k=20"])
async def test_sampling_that_would_bias_verls_gradient_is_refused(play, setting):
    with pytest.raises(UsageError, match="whole vocabulary"):
        await play(Server(), CHAT, 1, setting, v1=False)


async def cooler(episode):
    await episode.sample(episode.open([{"role": "user", "content": "Hello"}]), temperature=0.2)
    return 1


async def test_an_agents_own_temperature_is_refused(play):
    with pytest.raises(UsageError, match=r"temperature=0\.2"):
        await play(Server(["Hi"]), {"agent": "tests.stack.verl.with_verl:cooler"}, [{}], v1=False)


class SeeingServer(Server):
    """Expands each placeholder with the model's processor, as vLLM does, and samples from a tiny Qwen3-VL."""

    def __init__(self, folder, processor):
        super().__init__()
        self.model, self.processor = transformers.AutoModelForImageTextToText.from_pretrained(folder), processor

    @torch.no_grad()
    def _next(self, ids, pixels):
        ids = torch.tensor([ids])
        types = (ids == self.processor.image_token_id).int()
        return self.model(input_ids=ids, mm_token_type_ids=types, **pixels).logits[0, -1].log_softmax(-1)

    async def _generate(self, prompt_ids, sampling_params, request_id, image_data=None, video_data=None):
        pad, pixels = self.processor.image_token_id, self.processor.image_processor(image_data, return_tensors="pt")
        counts = iter((pixels["image_grid_thw"].prod(1) // 4).tolist())
        ids = [each for token in prompt_ids for each in [token] * (next(counts) if token == pad else 1)]
        logprobs = [self._next(ids + [40] * n, pixels)[40].item() for n in range(2)]
        return TokenOutput(token_ids=[40, 40], log_probs=logprobs, stop_reason="completed")


async def looking(episode):
    def shows(seed):
        return {"role": "user", "content": [{"type": "image", "image": picture(seed, (32 * seed, 32))}]}

    turn = await episode.sample(episode.open([shows(1)]))
    await episode.sample(turn.then(shows(2)))
    return 1


LOOKING = {"agent": "tests.stack.verl.with_verl:looking", "max_tokens": 2}


async def test_verl_builds_tensors_that_give_the_logprobs_of_an_episode_with_images(play, tmp_path, monkeypatch):
    folder = save_tiny_vlm(tmp_path / "model", "qwen3_vl")
    server = SeeingServer(folder, processor := load_processor(folder))
    # AutoProcessor would also load a video processor, which needs torchvision.
    monkeypatch.setattr(transformers.AutoProcessor, "from_pretrained", lambda *_, **__: processor)
    rows = await play(server, LOOKING, [{}], model=folder)
    assert len(rows) == 4
    for row in rows.values():
        ids, mask, logprobs = map(torch.tensor, whole(row))
        pixels = {name: row["multi_modal_inputs"].data[name] for name in ("pixel_values", "image_grid_thw")}
        logits = server.model(input_ids=ids[None], position_ids=row["position_ids"][:, None], **pixels).logits[0]
        found = logits[:-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0] * mask[1:]
        assert mask.sum() == 4 and len(pixels["image_grid_thw"]) == 2 and (found - logprobs[1:]).abs().max() < 1e-4


async def test_an_image_is_refused_where_verl_has_no_processor(play, tmp_path, monkeypatch):
    def missing(*_, **__):
        raise ImportError  # on which verl only warns, and tokengym loads a processor by itself

    monkeypatch.setattr(transformers.AutoProcessor, "from_pretrained", missing)
    # verl itself stops here for the model families that it knows, which Qwen3-VL is one of, and SmolVLM is not.
    monkeypatch.setattr(
        "verl.experimental.agent_loop.agent_loop.create_continuous_token_builder", lambda *_, **__: None
    )
    with pytest.raises(TokengymError, match="verl has no processor"):
        await play(Server(), LOOKING, [{}], v1=False, model=save_tiny_vlm(tmp_path / "model", "qwen3_vl"))
