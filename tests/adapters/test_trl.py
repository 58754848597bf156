"""The real GRPOTrainer, on a tiny model."""

import functools
import itertools
import json
import logging
import statistics

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.chat_env import Chat
from tests.support.models import tiny_model
from tests.support.scripted_engine import ScriptedEngine, wordle_script
from tests.support.tiny_vlms import ARCHITECTURES, picture, save_tiny_vlm
from tests.support.tokenizers import hazard_tokenizer
from tests.support.trl_runs import asks, expected_step, train_with_trl, tree_agent, trees
from tokengym import sdk
from tokengym.errors import TokengymError, UsageError
from tokengym.sdk.engines.local.model import load
from tokengym.sdk.policy import Policy
from tokengym.sdk.templates.tokenizer.processor import load_processor
from tokengym.training import trl as trl_adapter
from tokengym.training.trl import TRLAdapter

pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")


@pytest.fixture
def train(tmp_path):
    return functools.partial(train_with_trl, tmp_path)


class Scripted(ScriptedEngine, sdk.Worker):
    """Takes weights, and ignores them."""

    async def list_workers(self):
        return [self]

    async def load(self, folder):
        pass


def scripted(script, **options):
    return Policy(Scripted(hazard_tokenizer(), script), tokenizer=hazard_tokenizer(), **options)


@pytest.mark.parametrize("lora", [None, peft.LoraConfig(task_type="CAUSAL_LM")], ids=["full", "lora"])
def test_steps_are_taken_on_exact_multi_turn_rollouts_from_the_live_model(train, lora):
    trainer = train(TRLAdapter(Chat, on_length="continue", thinking=False), max_steps=3, peft_config=lora)
    logs = trainer.state.log_history[:3]
    assert trainer.state.global_step == 3 and all(log["grad_norm"] > 0 and log["env/answers"] == 3 for log in logs)
    for batch, log in zip(trainer.seen, logs, strict=True):
        episodes = batch["episodes"]
        assert (batch["own"] - batch["sampling_per_token_logps"])[batch["trained"]].abs().max() < 1e-3
        assert batch["trained"].sum(1).tolist() == [sum(e.segments[0].loss_mask) for e in episodes]
        assert [len({e.task_id for e in group}) for group in (episodes[:4], episodes[4:], episodes)] == [1, 1, 2]
        assert log["reward"] == pytest.approx(sum(e.reward for e in episodes) / 8)
    played = [tuple(e.segments[0].token_ids) for batch in trainer.seen for e in batch["episodes"]]
    assert len(set(played)) == 24


def test_a_completion_ends_on_its_stop_token_and_holds_the_tool_results_masked(train):
    adapter = TRLAdapter("wordle", scripted(wordle_script(), thinking=False), max_tokens=200)
    tasks = [{"custom_target": "chump"}, {"custom_target": "build"}]
    trainer = train(adapter, tasks=tasks, mask_truncated_completions=True)
    (batch,), decode = trainer.seen, hazard_tokenizer().decode
    assert trainer.state.log_history[0]["completions/clipped_ratio"] == 0
    assert trainer.state.log_history[0]["env/won"] == 1
    for ids, trained, episode in zip(batch["completion_ids"], batch["trained"], batch["episodes"], strict=True):
        assert decode(ids[trained]) == "".join(f"{call}<SPECIAL_12>" for call in wordle_script()[: len(episode.turns)])
        assert "feedback" in decode(ids[~trained])


def test_an_error_enters_no_baseline_even_with_other_reward_functions(train, caplog):
    class Flaky(Chat):
        scores = itertools.cycle([1.0, None, 2.0, 6.0])

        def reward(self, transcript):
            return next(self.scores) + 0

    def bonus(completions, **_):
        return [10.0] * len(completions)

    async def judge(completions, **_):
        return [100.0] * len(completions)

    with caplog.at_level(logging.WARNING):
        trainer = train(TRLAdapter(Flaky, scripted(["hi"]), max_tokens=9), rewards=[bonus, judge], scale_rewards="none")
    (batch,) = trainer.seen
    assert batch["advantages"].tolist() == pytest.approx([-2, 0, -1, 3] * 2)
    assert batch["trained"].any(1).tolist() == [True, False, True, True] * 2
    assert trainer.state.log_history[0]["env/error"] == 0.25 and "2 of 8 episodes failed" in caplog.text


def test_a_run_in_which_every_episode_fails_stops(train):
    class Broken(Chat):
        def reward(self, transcript):
            raise RuntimeError("no judge")

    with pytest.raises(TokengymError, match="no judge"):
        train(TRLAdapter(Broken))


@pytest.fixture
def played(monkeypatch):
    """Every batch that the adapter plays, with all its seats."""
    batches, rollout = [], trl_adapter.rollout
    monkeypatch.setattr(trl_adapter, "rollout", lambda *a, **k: batches.append(rollout(*a, **k)) or batches[-1])
    return batches


@pytest.mark.parametrize(
    ("seats", "loss_type", "scale_rewards", "more"),
    [
        (False, "grpo", "group", {}),
        (True, "dapo", "none", {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}),
        (True, "grpo", "batch", {"importance_sampling_level": "sequence", "pad_to_multiple_of": 16}),
        (True, "dapo", "group", {"num_iterations": 2}),
    ],
)
def test_branches_roots_and_seats_give_the_gradient_of_their_own_sequences(
    train, played, seats, loss_type, scale_rewards, more
):
    plain_sgd = {"optim": "sgd", "max_grad_norm": 0, "loss_type": loss_type, "scale_rewards": scale_rewards}
    trainer = train(TRLAdapter(None, agent=tree_agent), tasks=trees(seats), **plain_sgd | more)
    (batch,), (seen,), start = played, trainer.seen, tiny_model(hazard_tokenizer()).state_dict()
    assert len({len(record.segments) for record in batch.seat(None)}) > 1
    assert 0 < len(batch.seat("helper")) < 8 if seats else len(batch) == 8
    assert seen["trained"].sum() == sum(sum(segment.loss_mask) for record in batch for segment in record.segments)
    assert (seen["own"] - seen["sampling_per_token_logps"])[seen["trained"]].abs().max() < 1e-3
    assert trainer.state.log_history[0]["reward"] == pytest.approx(statistics.mean(r.reward for r in batch.seat(None)))
    for name, expected in expected_step(tiny_model(hazard_tokenizer()), batch, loss_type, scale_rewards).items():
        error = (trainer.model.get_parameter(name) - expected).abs().max()
        assert error < 0.01 * (expected - start[name]).abs().max(), name


def test_the_reference_model_and_an_evaluation_between_two_uses_of_a_batch_see_the_same_sequences(train):
    adapter, lora = TRLAdapter(None, agent=tree_agent), peft.LoraConfig(task_type="CAUSAL_LM")
    evaluating = {"eval_tasks": trees(True), "eval_strategy": "steps", "eval_steps": 1}
    trainer = train(adapter, tasks=trees(True), peft_config=lora, beta=0.1, num_iterations=2, max_steps=2, **evaluating)
    first = trainer.seen[0]
    for name in "old_per_token_logps", "ref_per_token_logps":
        assert (first[name] - first["sampling_per_token_logps"])[first["trained"]].abs().max() < 1e-3
    assert [log["kl"] > 1e-7 for log in trainer.state.log_history if "kl" in log] == [False, True]


def test_a_rewritten_history_is_trained_in_all_its_segments(train):
    trainer = train(TRLAdapter(Chat, scripted(["hm</think>hi"], history="template"), max_tokens=50))
    (batch,) = trainer.seen
    for ids, trained, episode in zip(batch["completion_ids"], batch["trained"], batch["episodes"], strict=True):
        assert len(episode.segments) == 3
        assert hazard_tokenizer().decode(ids[trained]) == "hm</think>hi<SPECIAL_12>" * 3


def test_a_seat_of_another_policy_is_not_trained_and_a_failed_episode_trains_no_seat(train, played):
    async def agent(episode):
        reward = await tree_agent(episode)
        return reward / (reward > 0.3)

    rival = Policy(ScriptedEngine(hazard_tokenizer(), lambda *_: "no"), tokenizer=hazard_tokenizer())
    (seen,) = train(TRLAdapter(None, agent=agent, seats={"rival": rival}), tasks=trees(True)).seen
    (batch,) = played
    assert {episode.reward is None for episode in seen["episodes"]} == {True, False}
    for trained, episode in zip(seen["trained"], seen["episodes"], strict=True):
        own = [r for r in batch if r.episode_id == episode.episode_id and r.seat != "rival" and r.reward is not None]
        assert trained.sum() == sum(sum(segment.loss_mask) for record in own for segment in record.segments)


def test_a_batch_of_trees_that_are_all_cut_off_and_masked_changes_nothing(train):
    trainer = train(TRLAdapter(None, agent=tree_agent), tasks=trees(True), mask_truncated_completions=True)
    assert not trainer.seen[0]["trained"].any() and trainer.state.log_history[0]["grad_norm"] == 0


def test_score_group_gets_each_whole_group_even_where_two_have_one_task(train):
    adapter = TRLAdapter(Chat, score_group=lambda episodes: range(len(episodes)))
    trainer = train(adapter, tasks=[{"number": 1}] * 2, scale_rewards="none")
    assert trainer.seen[0]["advantages"].tolist() == [-1.5, -0.5, 0.5, 1.5] * 2
    with pytest.raises(UsageError, match="whole groups"):
        adapter.rollout_func([json.dumps({"number": 1})] * 2, trainer)


def assert_trl_has_the_engines_logprobs(trainer):
    (batch,) = trainer.seen
    assert (batch["sampling_per_token_logps"] - batch["own"])[batch["trained"]].abs().max() < 1e-4
    assert trainer.state.log_history[0]["grad_norm"] > 0 and trainer.state.log_history[0]["entropy"] > 0


@pytest.mark.parametrize("own", [{"temperature": 0.2}, {"top_k": 3}, {"schema": {"enum": ["red", "blue"]}}])
def test_a_turn_with_sampling_values_of_its_own_is_trained_under_those(train, own):
    async def agent(episode):
        turn = await episode.sample(context := episode.open([asks("Hello")]))
        await episode.sample(turn.then(asks("Again")), **own)
        await episode.sample(context, **own)
        rival = episode.seat("rival")
        await rival.sample(rival.open([asks("And you?")]), **own)
        rival.score(episode.seed % 3)
        return episode.seed % 5

    assert_trl_has_the_engines_logprobs(train(TRLAdapter(None, agent=agent), tasks=[{}] * 2))


def test_a_mixture_of_experts_keeps_its_routers_loss_with_kept_sets(train):
    model = tiny_model(hazard_tokenizer(), "mixtral", num_local_experts=4)
    assert train(TRLAdapter(Chat), model=model, top_k=3).state.log_history[0]["aux_loss"] > 0


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_opening_image_is_trained_on_and_a_later_one_is_refused(train, architecture, tmp_path):
    async def agent(episode):
        shown = asks([{"type": "image", "image": picture(episode.task["picture"])}])
        turn = await episode.sample(episode.open([shown if episode.task["picture"] else asks("Hello")]))
        await episode.sample(turn.then(shown if episode.task["later"] else asks("Again")))
        return episode.seed % 5

    def run(later):
        tasks = [{"picture": number, "later": later} for number in range(2)]
        return train(TRLAdapter(None, agent=agent), model=load(folder), tokenizer=load_processor(folder), tasks=tasks)

    folder = save_tiny_vlm(tmp_path / "model", architecture)
    assert_trl_has_the_engines_logprobs(run(later=False))
    with pytest.raises(UsageError, match="image after its first turn"):
        run(later=True)


class Remote(sdk.Engine, sdk.Worker):
    """Samples from a model of its own, which only a weight update changes."""

    def __init__(self):
        self.model, self.loads = tiny_model(hazard_tokenizer(), seed=1), 0

    async def generate(self, request):
        with torch.no_grad():
            logprobs = self.model(torch.tensor([request.prompt_ids])).logits[0, -1].log_softmax(-1)
        token = torch.multinomial(logprobs.exp(), 1, generator=torch.Generator().manual_seed(request.seed)).item()
        return sdk.Generation([token], [logprobs[token].item()], "length")

    async def list_workers(self):
        return [self]

    async def load(self, folder):
        self.model, self.loads = AutoModelForCausalLM.from_pretrained(folder), self.loads + 1


def test_the_engine_gets_the_weights_before_each_rollout_and_at_the_end(train, tmp_path):
    policy = Policy(engine := Remote(), tokenizer=hazard_tokenizer())
    trainer = train(TRLAdapter(Chat, policy, sync_weights=tmp_path / "shared"), max_steps=2)
    for step, batch in enumerate(trainer.seen):
        assert (batch["own"] - batch["sampling_per_token_logps"])[batch["trained"]].abs().max() < 1e-3
        assert {episode.turns[0].spans[0].weight_version for episode in batch["episodes"]} == {f"step-{step}"}
    assert torch.equal(engine.model.lm_head.weight, trainer.model.lm_head.weight)
    assert engine.loads == 3 and len(list((tmp_path / "shared").iterdir())) == 1


@pytest.mark.parametrize(("options", "loads"), [({}, 3), ({"sync_weights": False}, 0)])
def test_an_engine_gets_the_weights_unless_that_is_turned_off(train, options, loads):
    policy = Policy(engine := Remote(), tokenizer=hazard_tokenizer())
    train(TRLAdapter(Chat, policy, **options), max_steps=2)
    assert engine.loads == loads


@pytest.mark.parametrize(("vllm_mode", "loads"), [("server", 0), ("colocate", 1)])
def test_trls_own_server_mode_is_left_to_send_the_weights(train, vllm_mode, loads):
    trainer, policy = train(TRLAdapter(Chat)), Policy(engine := Remote(), tokenizer=hazard_tokenizer())
    trainer.args.use_vllm, trainer.args.vllm_mode = True, vllm_mode
    TRLAdapter(Chat, policy).rollout_func([json.dumps({"number": 1})] * 4, trainer)
    assert engine.loads == loads


def test_a_policy_that_cannot_get_the_trained_weights_is_refused(train):
    tokenizer, model = hazard_tokenizer(), tiny_model(hazard_tokenizer())
    for policy in (
        Policy(ScriptedEngine(tokenizer, ["hi"]), tokenizer=tokenizer),
        Policy.local(model, tokenizer=tokenizer),
    ):
        with pytest.raises(UsageError, match="sync_weights=False"):
            train(TRLAdapter(Chat, policy))
    lora = peft.LoraConfig(task_type="CAUSAL_LM")
    batch = train(TRLAdapter(Chat, policy), model=model, peft_config=lora, max_steps=2).seen[1]
    assert (batch["own"] - batch["sampling_per_token_logps"])[batch["trained"]].abs().max() < 1e-3


def test_a_run_stops_with_examples_once_a_large_share_of_its_episodes_fail(train):
    class Ungradable(Chat):
        verdicts = itertools.cycle(["1", "garbage", "0", "noise"])

        def reward(self, transcript):
            return float(next(self.verdicts))

    with pytest.raises(TokengymError, match=r"(?s)16 of the last 32 episodes failed.*garbage"):
        train(TRLAdapter(Ungradable), max_steps=5)


async def paying_or_running_on(episode):
    turn = await episode.sample(episode.open([asks("Hello")]))
    while episode.task["runs_on"]:
        turn = await episode.sample(turn.then(asks("Go on.")))
    return episode.task["reward"]


def test_an_episode_that_was_cut_off_ranks_last_in_trls_group_though_it_was_played_apart(train):
    adapter = TRLAdapter(None, agent=paying_or_running_on, max_steps=2)
    trainer = train(adapter, tasks=[{"runs_on": False, "reward": 1}] * 2)
    rewards = [-1, -2, None, -1, 1, None, 2, 3]
    prompts = [json.dumps({"runs_on": reward is None, "reward": reward}) for reward in rewards]
    played = adapter.rollout_func(prompts, trainer)["trajectory"]
    assert [episode.reward for episode in played] == [-1, -2, -2, -1, 1, 0, 2, 3]


def test_the_trainers_temperature_is_used_and_raw_logprobs_are_not_passed_off_as_scaled(train):
    (batch,) = train(TRLAdapter(Chat, logprob_mode="raw"), temperature=0.5).seen
    assert batch["episodes"][0].run.sampling.temperature == 0.5 and "sampling_per_token_logps" not in batch


@pytest.mark.parametrize("sampling", [{"temperature": 0.5}, {"top_p": 0.5}, {"top_k": 3, "temperature": 0.5}])
def test_trl_trains_under_the_distribution_that_sampled(train, sampling):
    (batch,) = train(TRLAdapter(Chat), **sampling).seen
    assert (batch["sampling_per_token_logps"] - batch["own"])[batch["trained"]].abs().max() < 1e-4


def test_top_k_with_no_kept_sets_is_refused(train):
    with pytest.raises(UsageError, match="--return-sampling-mask"):
        train(TRLAdapter(Chat, logprob_mode="raw"), top_k=3)


def test_part_of_a_group_and_evaluation_get_one_fresh_episode_for_each_entry(train):
    adapter = TRLAdapter(Chat)
    trainer = train(adapter)
    prompts = [json.dumps({"number": number}) for number in (1, 1, 2, 2, 2, 2)]
    first, again = (adapter.rollout_func(prompts, trainer) for _ in range(2))
    assert [episode.task["number"] for episode in first["trajectory"]] == [1, 1, 2, 2, 2, 2]
    assert len({tuple(ids) for ids in first["completion_ids"] + again["completion_ids"]}) == 12
    assert trainer.evaluate(adapter.dataset(2, split="validation"))["eval_env/error"] == 0


def test_the_dataset_follows_its_seed_and_keeps_the_tasks():
    adapter = TRLAdapter("wordle")
    prompts = [list(adapter.dataset(5, seed=seed)["prompt"]) for seed in (1, 1, 2)]
    assert prompts[0] == prompts[1] != prompts[2]
    assert json.loads(adapter.dataset([{"custom_target": "chump"}])[0]["prompt"])["custom_target"] == "chump"


def test_settings_that_would_be_ignored_are_refused(train):
    for options, cause in [({"temperature": 0.5}, "GRPOConfig"), ({"max_step": 3}, "Did you mean 'max_steps'")]:
        with pytest.raises(UsageError, match=cause):
            TRLAdapter(Chat, **options)
    for policy, sync_weights, cause in [(None, True, "needs a policy"), (scripted([]), 1, "True, False or a folder")]:
        with pytest.raises(UsageError, match=cause):
            TRLAdapter(Chat, policy, sync_weights=sync_weights)
    with pytest.raises(UsageError, match="option of the policy"):
        TRLAdapter(Chat, Policy.solver(), thinking=False)
    with pytest.raises(UsageError, match="exact tokens"):
        train(TRLAdapter("wordle", Policy.solver()))
    with pytest.raises(UsageError, match="repetition_penalty"):
        train(TRLAdapter(Chat), repetition_penalty=1.2)
