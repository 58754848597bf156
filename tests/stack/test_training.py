"""The GRPO loop against real vLLM and under `accelerate launch`, and the Nemotron recipe under its real template."""

import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.alone import alone
from tests.support.models import save_tiny_model
from tests.support.processes import ROOT, on_loopback_alone
from tests.support.programs import vllm_server
from tests.support.routers import router_python
from tests.support.scripted_engine import GUESSES, ScriptedEngine, call_text, wordle_script
from tests.support.tokenizers import nemotron_tokenizer
from tests.training.toy import CONFIG, largest_difference, metrics, toy_config, weights
from tokengym import sdk
from tokengym.environments.wordle import Wordle
from tokengym.training.grpo.config_file import load_config
from tokengym.training.grpo.experience import Experience
from tokengym.training.grpo.logprob_gap import engine_is_float32
from tokengym.training.grpo.loop import train

NEMOTRON_RECIPE = ROOT / "examples" / "grpo_wordle_nemotron_nano_v2_9b.yaml"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The overrides that train a tiny model through vLLM, and the URL of one that serves it."""
    out = tmp_path_factory.mktemp("made")
    train(toy_config("steps=0", "untrained.head_dim=32", "untrained.hidden_size=64"), out)
    with vllm_server(model=out / "model") as url:
        yield ["untrained=null", f"model={out / 'model'}", "engine=vllm"], url


@pytest.mark.parametrize("case", ["full", "lora-tempered", "router"])
def test_the_logprob_gap_stays_small_after_each_update_of_vllm(served, case, tmp_path):
    common, url = served
    if case == "router":
        overrides = [f"router.worker_urls=['{url}']", f"router.python={router_python()}"]
    else:
        overrides = [f"url={url}", *(["lora.rank=4", "temperature=0.7"] if case == "lora-tempered" else [])]
    config = toy_config(*common, *overrides)
    train(config, tmp_path)
    assert engine_is_float32(config)
    lines = metrics(tmp_path, "train")
    print("largest logprob gap at each step:", [line["max_logprob_gap"] for line in lines])
    assert len(lines) == 4
    assert all(line["trained_tokens"] and line["max_logprob_gap"] < 1e-3 for line in lines)

    samples = tmp_path / "samples" / "step-4.jsonl"
    versions = {span.weight_version for e in sdk.load(samples) for turn in e.turns for span in turn.spans}
    assert versions == {"step-4"}
    assert sdk.verify(samples, str(tmp_path / "model")).ok
    assert sdk.verify(samples, config.model).max_gap > 0.02, "the updates must be large enough to show a stale engine"
    assert not httpx.get(f"{url}/is_paused").json()["is_paused"]


def test_a_run_that_plays_while_it_learns_trains_on_tokens_that_each_steps_weights_sampled(
    served, tmp_path, monkeypatch
):
    common, url = served
    batches, from_batch = [], Experience.from_batch
    monkeypatch.setattr(Experience, "from_batch", lambda *args: batches.append(args[0]) or from_batch(*args))
    every_step = ["steps=6", "checkpoint_every=1", "keep_checkpoints=6", "max_steps=1"]
    train(config := toy_config(*common, f"url={url}", "max_staleness=2", *every_step), tmp_path)
    lines = metrics(tmp_path, "train")
    print("staleness at each step:", [(line["staleness"], line["max_staleness"]) for line in lines])
    assert 1 <= max(line["max_staleness"] for line in lines) <= 2

    by_step = {}
    for updates, batch in enumerate(batches):
        for episode in batch:
            steps = {int(span.weight_version.removeprefix("step-")) for span in episode.turns[0].spans}
            assert updates - min(steps) <= 2
            if len(steps) == 1:
                by_step.setdefault(steps.pop(), []).append(episode)
    assert len(by_step) > 2
    for step, episodes in by_step.items():
        assert sdk.verify(sdk.Batch(episodes), f"{tmp_path}/checkpoints/step-{step}" if step else config.model).ok
        assert not sdk.verify(sdk.Batch(episodes), f"{tmp_path}/checkpoints/step-{step + 1}").ok
    assert not httpx.get(f"{url}/is_paused").json()["is_paused"]


@pytest.mark.parametrize("objective", [[], ["objective=gspo", "updates_per_step=2", "curriculum=true", "refill=1"]])
def test_two_processes_train_as_one_does(tmp_path, objective):
    one, two, warm = tmp_path / "one", tmp_path / "two", "warm_start={steps: 2, episodes: 4, batch_size: 3}"
    train(toy_config(warm, *objective), one)
    # --multi_gpu is accelerate's switch for several processes, on a CPU too.
    launch = [Path(sys.executable).with_name("accelerate"), "launch", "--multi_gpu", "--num_processes=2"]
    command = [*launch, "-m", "tokengym", "train", CONFIG, warm, *objective, "micro_batch_tokens=40", "--out", two]
    done = subprocess.run(on_loopback_alone(*command), capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    for shared, single in zip(metrics(two), metrics(one), strict=True):
        assert shared == pytest.approx(single, abs=1e-4)
    difference = largest_difference(weights(two / "model"), weights(one / "model"))
    print("largest difference in a weight:", difference)
    assert difference < 1e-4


def test_two_processes_learn_while_the_main_one_plays(tmp_path):
    launch = [Path(sys.executable).with_name("accelerate"), "launch", "--multi_gpu", "--num_processes=2"]
    command = [
        *launch,
        "-m",
        "tokengym",
        "train",
        CONFIG,
        "max_staleness=1",
        "micro_batch_tokens=40",
        "--out",
        tmp_path,
    ]
    done = subprocess.run(on_loopback_alone(*command), capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert max(line["max_staleness"] for line in metrics(tmp_path, "train")) == 1
    assert sdk.verify(tmp_path / "samples" / "step-4.jsonl", str(tmp_path / "model")).ok
    assert not sdk.verify(tmp_path / "samples" / "step-4.jsonl", str(tmp_path / "start")).ok


@alone
def test_fsdp_trains_as_one_process_does_and_each_resumes_the_others_checkpoint(tmp_path):
    train(toy_config("steps=0", "untrained.head_dim=32", "untrained.hidden_size=64"), tmp_path)
    launch = [
        Path(sys.executable).with_name("accelerate"),
        "launch",
        "--use_fsdp",
        "--num_processes=2",
        "-m",
        "tokengym",
    ]
    with vllm_server("--enable-lora", model=tmp_path / "model", env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}) as url:
        for kind in "lora=null", "lora.rank=4":
            common = ["untrained=null", f"model={tmp_path / 'model'}", "engine=vllm", f"url={url}", kind]
            train(toy_config(*common), whole := tmp_path / f"whole-{kind}")
            train(toy_config(*common, "steps=1"), mixed := tmp_path / f"mixed-{kind}")
            # Micro-batches this small come in odd numbers too, so that one process has fewer.
            sharded = [*common, "steps=3", "micro_batch_tokens=40", "--out", mixed, "--resume"]
            done = subprocess.run([*launch, "train", CONFIG, *sharded], capture_output=True, text=True, timeout=1800)
            assert done.returncode == 0, done.stderr
            train(toy_config(*common), mixed, resume=True)
            for ours, theirs in zip(metrics(mixed, "train"), metrics(whole, "train"), strict=True):
                assert ours == pytest.approx(theirs, abs=1e-4)
            print(kind, difference := largest_difference(weights(mixed / "model"), weights(whole / "model")))
            assert difference < 1e-4


@pytest.mark.parametrize("checks_each_word", [False, True])
def test_the_nemotron_recipe_leaves_room_for_a_whole_game(checks_each_word):
    config, tokenizer = load_config(NEMOTRON_RECIPE), nemotron_tokenizer()
    script = wordle_script()
    if checks_each_word:
        checks = [call_text("check_word_validity", word=word) for word in GUESSES]
        script = [turn for pair in zip(checks, script, strict=True) for turn in pair]
    policy = sdk.Policy(ScriptedEngine(tokenizer, script, odd_splits=False), tokenizer=tokenizer, **config.policy)
    limits = {"max_context": config.max_context, "max_steps": config.max_steps}
    (episode,) = sdk.rollout(config.env, policy, [{"custom_target": "chump"}], **limits)
    (segment,) = episode.segments
    prompt = segment.token_ids[: segment.loss_mask.index(1)]
    print(f"prompt {len(prompt)} tokens; {len(episode.turns)} turns, {len(segment.token_ids)} tokens")
    assert (episode.stop_reason, episode.metrics["won"], len(episode.turns)) == ("done", 1, len(script))
    assert tokenizer.decode(prompt).endswith("<think></think>")


class PatientWordle(Wordle):
    """Asks again after a reply with no call, and pays a little for text, so that a random model's rewards differ."""

    def on_text(self, text):
        self.add_reward(len(text) / 100)
        return "Call submit_guess."


@pytest.fixture(scope="module")
def tiny_nemotron(tmp_path_factory):
    """The overrides that make the recipe small."""
    model = save_tiny_model(tmp_path_factory.mktemp("tiny"), nemotron_tokenizer(), "nemotron_h")
    sizes = ["tasks_per_step=2", "group_size=2", "validation.tasks=1", "max_tokens=8"]
    return [f"model={model}", "engine=local", "url=null", "precision=float32", "steps=2", *sizes]


def test_the_nemotron_recipe_runs_two_steps_with_a_tiny_model_of_its_architecture(tiny_nemotron, tmp_path):
    train(load_config(NEMOTRON_RECIPE, tiny_nemotron), tmp_path)
    assert [(line["step"], line["errors"]) for line in metrics(tmp_path)] == [(0, 0), (1, 0), (2, 0), (2, 0)]
    (episode,) = sdk.load(tmp_path / "samples" / "step-2.jsonl")
    assert (episode.run.tool_format, episode.run.thinking, episode.run.max_context) == ("nemotron_json", False, 2048)


def test_the_nemotron_recipe_updates_that_model_where_rewards_differ(tiny_nemotron, tmp_path):
    patient = [f"env={__file__}:PatientWordle", "rollout.on_length=continue", "max_steps=2"]
    config = load_config(NEMOTRON_RECIPE, [*tiny_nemotron, *patient])
    train(config, tmp_path)
    lines = metrics(tmp_path, "train")
    print("largest logprob gap at each step:", [line["max_logprob_gap"] for line in lines])
    assert [line["trained_tokens"] for line in lines] == [4 * 2 * 8] * 2
    assert all(line["max_logprob_gap"] < 1e-3 for line in lines)
    assert 0 < largest_difference(weights(tmp_path / "model"), weights(config.model)) < 3 * config.learning_rate
