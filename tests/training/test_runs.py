"""Whole runs of a few steps."""

import json
import shutil
import signal

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoTokenizer

from tests.support.processes import ROOT, TOKENGYM, running
from tests.support.served import app_of, served
from tests.training.toy import CONFIG, Letters, largest_difference, metrics, run, toy_config, weights
from tokengym import sdk
from tokengym.errors import TokengymError, UsageError
from tokengym.training.grpo.config_file import load_config
from tokengym.training.grpo.games import Games
from tokengym.training.grpo.learner import Learner, learning_rate_at
from tokengym.training.grpo.loop import train
from tokengym.training.grpo.run_folder import RunFolder

RELEASED_RUN = ROOT / "tests" / "fixtures" / "training_run_format_1"
WARM_LORA = ("lora.rank=2", "warm_start={steps: 3, episodes: 4, batch_size: 2, check_every: 2}")


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return run(tmp_path_factory.mktemp("finished"))


def test_a_run_leaves_its_metrics_model_curve_and_samples(finished):
    lines = metrics(finished)
    assert [(line["phase"], line["step"]) for line in lines] == [
        ("validation", 0),
        *(("train", step) for step in (1, 2, 3, 4)),
        ("validation", 4),
    ]
    assert lines[0]["episodes"] == 8 and lines[1]["episodes"] == 12
    assert {"reward", "loss", "entropy", "kl", "no_gradient_groups", "logprob_gap"} <= lines[1].keys()
    assert lines[1]["kl"] == pytest.approx(0, abs=1e-9) and lines[4]["kl"] > 1e-5
    assert all(line["max_logprob_gap"] < 1e-3 for line in lines[1:5])

    assert largest_difference(weights(finished / "model"), weights(finished / "checkpoints" / "step-4")) == 0
    assert largest_difference(weights(finished / "model"), weights(finished / "start")) > 1e-3
    assert AutoTokenizer.from_pretrained(finished / "model").chat_template
    assert (finished / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert len(sdk.load(finished / "samples" / "step-4.jsonl")) == 8
    board = EventAccumulator(str(finished / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("train/reward")] == pytest.approx([x["reward"] for x in lines[1:5]])


def test_the_reward_rises(tmp_path):
    before, after = metrics(
        run(tmp_path, "steps=25", "learning_rate=0.05", "kl_coefficient=0", "validation.tasks=32"), "validation"
    )
    assert after["reward"] > before["reward"] + 1


def test_a_learning_rate_of_zero_changes_nothing(tmp_path):
    run(tmp_path, "learning_rate=0", "weight_decay=0.1", "steps=2")
    before, after = metrics(tmp_path, "validation")
    assert before | {"step": 2} == after
    assert largest_difference(weights(tmp_path / "model"), weights(tmp_path / "start")) == 0


def test_the_learning_rate_climbs_holds_and_falls():
    config = toy_config("steps=8", "learning_rate=12", "warmup_steps=2", "decay_share=0.375")
    assert [learning_rate_at(config, step, 8) for step in range(1, 9)] == pytest.approx([4, 8, 12, 12, 12, 9, 6, 3])


def test_a_run_that_is_killed_and_resumed_matches_an_undisturbed_one(tmp_path):
    killed, settings = tmp_path / "killed", ("steps=14", "checkpoint_every=3")

    def is_past_a_checkpoint():
        return (killed / "metrics.jsonl").exists() and '"step": 5' in (killed / "metrics.jsonl").read_text()

    with running(
        [*TOKENGYM, "train", CONFIG, *settings, "--out", killed], is_past_a_checkpoint, timeout=600
    ) as process:
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert not (killed / "model").exists()

    run(killed, *settings, resume=True)
    whole = run(tmp_path / "whole", *settings)
    assert metrics(killed) == metrics(whole)
    assert largest_difference(weights(killed / "model"), weights(whole / "model")) == 0
    assert sorted(path.name for path in (killed / "checkpoints").iterdir()) == ["step-12", "step-14"]
    board = EventAccumulator(str(killed / "tensorboard"), purge_orphaned_data=False).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == list(range(1, 15))


def test_a_lora_run_survives_a_stop_at_each_stage(tmp_path, monkeypatch):
    whole, broken = run(tmp_path / "whole", *WARM_LORA), tmp_path / "broken"
    # In the warm start, before the first checkpoint, and halfway through writing the second.
    for owner, name, call in [(Learner, "imitation_step", 3), (Learner, "grpo_step", 2), (Learner, "save", 2)]:
        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(owner, name, dies_after(getattr(owner, name), call))
            run(broken, *WARM_LORA, resume=True)
        with (broken / "metrics.jsonl").open("a") as file:
            file.write('{"phase": "tr')
    assert RunFolder(broken).checkpoint_steps() == [2]

    run(broken, *WARM_LORA, resume=True)
    assert metrics(broken) == metrics(whole)
    assert largest_difference(weights(broken / "model"), weights(whole / "model")) == 0
    # The adapter alone, and the merged model, both load with from_pretrained and sampled the last validation.
    for model in ("checkpoints/step-4", "model"):
        assert sdk.verify(broken / "samples" / "step-4.jsonl", str(broken / model)).ok
    assert not sdk.verify(broken / "samples" / "step-4.jsonl", str(broken / "start")).ok


def dies_after(function, calls):
    left = iter(range(calls - 1))

    def wrapper(*args):
        result = function(*args)
        if next(left, None) is None:
            raise Killed
        return result

    return wrapper


def test_a_run_of_the_first_release_resumes(tmp_path):
    out = shutil.copytree(RELEASED_RUN, tmp_path / "run")
    before = metrics(out)
    run(out, "steps=3", resume=True)
    assert metrics(out)[: len(before)] == before
    assert [line["step"] for line in metrics(out, "train")] == [1, 2, 3]
    assert largest_difference(weights(out / "model"), weights(RELEASED_RUN / "checkpoints" / "step-2")) > 0
    state = torch.load(out / "checkpoints" / "step-3" / "optimizer.pt")["state"]
    assert {int(moments["step"]) for moments in state.values()} == {3}


def test_an_environment_on_a_server_trains_as_it_does_in_process(finished, tmp_path):
    with served(app_of(Letters)) as url:
        run(tmp_path, f"env={url}/envs/letters")
    for remote, local in zip(metrics(tmp_path), metrics(finished), strict=True):
        assert remote == pytest.approx(local, abs=1e-4)
    assert url not in (tmp_path / "run.json").read_text()


def test_a_folder_in_use_is_never_overwritten(finished, tmp_path):
    before = (finished / "metrics.jsonl").read_bytes()
    with pytest.raises(UsageError, match="--resume"):
        run(finished)
    with pytest.raises(UsageError, match=r"learning_rate was 0\.01, not 0\.5"):
        run(finished, "learning_rate=0.5", resume=True)
    with pytest.raises(UsageError, match="already at step 4"):
        run(finished, "steps=3", resume=True)
    with RunFolder(finished).claimed(toy_config(), resume=True), pytest.raises(UsageError, match="right now"):
        run(finished, resume=True)
    assert (finished / "metrics.jsonl").read_bytes() == before

    (tmp_path / "model").mkdir()
    with pytest.raises(UsageError, match="already holds model"):
        run(tmp_path, resume=True)


@pytest.mark.parametrize(
    "setting",
    [
        *("policy.api_key={}", "policy.admin_api_key={}", "policy.headers.x-team={}", "rollout.env_api_key={}"),
        *("env_options.judge_api_key={}", "env_options.db.password={}", "env_options.judge=http://me:{}@127.0.0.1/v1"),
        *("rollout.workers={}", "rollout.ray={}", "rollout.ray_workers={}"),
        *("policy.max_batch={}", "policy.cache_tokens={}"),
    ],
)
def test_keys_and_settings_for_speed_are_not_stored_and_may_change(tmp_path, setting):
    folder = RunFolder(tmp_path)
    with folder.claimed(toy_config(setting.format(7001)), resume=False):
        folder.metrics.touch()
    assert "7001" not in (tmp_path / "run.json").read_text()
    folder.check_free(toy_config(setting.format(7002)), resume=True)


def test_a_run_that_stored_a_key_resumes_with_another(tmp_path):
    out = shutil.copytree(RELEASED_RUN, tmp_path / "run")
    manifest = json.loads((out / "run.json").read_text())
    manifest["settings"] |= {"env_options.judge_api_key": "old", "env_options.secret": "crane"}
    (out / "run.json").write_text(json.dumps(manifest))
    RunFolder(out).check_free(toy_config("env_options={judge_api_key: new, secret: crane}"), resume=True)
    with pytest.raises(UsageError, match="secret was 'crane', not 'slate'"):
        RunFolder(out).check_free(toy_config("env_options.secret=slate"), resume=True)


@pytest.mark.parametrize(
    ("key", "value", "file"),
    [
        ("model", "data", "data/model-00002-of-00002.safetensors"),
        ("model", "data", "data/config.json"),
        ("tokenizer", "data", "data/tokenizer.json"),
        ("policy.chat_template", "chat.jinja", "chat.jinja"),
        ("task_file", "tasks.jsonl", "tasks.jsonl"),
        ("task_file", "tasks.xlsx#easy", "tasks.xlsx"),
        ("mix.hard.task_file", "data", "data/train.parquet"),
        ("validation.tasks", "tasks.jsonl", "tasks.jsonl"),
    ],
)
def test_files_may_move_before_a_resume_but_not_change(tmp_path, key, value, file):
    def config(place):
        return toy_config("untrained=null", "model=org/name", f"{key}={tmp_path / place / value}")

    (tmp_path / "old" / "data").mkdir(parents=True)
    (tmp_path / "old" / file).write_text("first")
    with (folder := RunFolder(tmp_path / "old" / "run")).claimed(config("old"), resume=False):
        folder.metrics.touch()
    folder = RunFolder((tmp_path / "old").rename(tmp_path / "new") / "run")
    (tmp_path / "new" / "data" / "README.md").write_text("A model card.")
    for place in "new", "missing":
        with folder.claimed(config(place), resume=True):
            pass
    (tmp_path / "new" / file).write_text("other")
    with pytest.raises(UsageError, match=f"{key} has other contents"):
        folder.check_free(config("new"), resume=True)


def test_a_large_model_may_be_renamed_and_a_change_deep_inside_it_is_found(tmp_path):
    def config(name):
        return toy_config("untrained=null", f"model={tmp_path / name}")

    (tmp_path / "old").mkdir()
    with (tmp_path / "old" / "model.safetensors").open("wb") as file:
        file.truncate(2**28)
    with (folder := RunFolder(tmp_path / "run")).claimed(config("old"), resume=False):
        folder.metrics.touch()
    renamed = (tmp_path / "old").rename(tmp_path / "new")
    folder.check_free(config("new"), resume=True)
    with (renamed / "model.safetensors").open("rb+") as file:
        file.seek(200_000_001)
        file.write(b"x" * 2**16)
    with pytest.raises(UsageError, match="model has other contents"):
        folder.check_free(config("new"), resume=True)


def test_a_newer_format_is_refused(tmp_path):
    out = shutil.copytree(RELEASED_RUN, tmp_path / "run")
    (out / "run.json").write_text('{"format": 2}')
    with pytest.raises(UsageError, match="newer tokengym"):
        run(out, resume=True)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["untrained.hiden_size=8"], "Did you mean 'hidden_size'"),
        (["untrained.hidden_size=many"], "does not describe a llama"),
        (["untrained=null", "model=./missing"], "missing"),
        (["warm_start={episodes: 2, until: {rewrd: 1}}"], "Did you mean 'reward'"),
        (["env=tests.training.toy:Unsolved"], "no solver"),
        (["agent=builtins:divmod"], "all failed.*divmod"),
    ],
)
def test_a_run_that_cannot_start_leaves_its_folder_free(tmp_path, overrides, message):
    with pytest.raises(UsageError, match=message):
        run(tmp_path, *overrides)
    with RunFolder(tmp_path).claimed(toy_config(), resume=False):
        assert not (tmp_path / "metrics.jsonl").exists()


def test_a_lucky_glance_does_not_end_the_warm_start(tmp_path, monkeypatch):
    play = Games.play

    def scored(self, policy, purpose, *args, **options):
        batch = play(self, policy, purpose, *args, **options)
        for episode in batch:
            episode.reward = float(purpose in ("glance 2", "glance 3", "check 3"))
        return batch

    monkeypatch.setattr(Games, "play", scored)
    run(tmp_path, "steps=0", "warm_start={episodes: 2, until: {reward: 0.5}, check_every: 1, check_tasks: 12}")
    checks = [(line["step"], line["episodes"], line["reward"]) for line in metrics(tmp_path, "warm_start")]
    assert checks == [(1, 2, 0), (2, 12, 0), (3, 12, 1)]


def test_a_task_file_is_played_in_shuffled_passes(finished, tmp_path, monkeypatch):
    topics, played, start = list("abcdef"), [], Letters.start
    (tmp_path / "tasks.jsonl").write_text("".join(json.dumps({"topic": topic}) + "\n" for topic in topics))
    monkeypatch.setattr(Letters, "start", lambda self: played.append(self.task["topic"]) or start(self))
    model = ("env=tests.training.toy:Letters", "untrained=null", f"model={finished / 'model'}")
    run(tmp_path / "run", *model, f"task_file={tmp_path / 'tasks.jsonl'}")
    order = [topic for topic in played if topic in topics][::4]
    assert sorted(order[:6]) == sorted(order[6:]) == topics
    assert order[:6] != order[6:]


def test_failed_episodes_are_counted_and_a_step_with_no_other_stops_the_run(finished, tmp_path, monkeypatch, capsys):
    model, broken = ("env=tests.training.toy:Letters", "untrained=null", f"model={finished / 'model'}"), {"cats"}
    monkeypatch.setattr(Letters, "reward", lambda self, _: 0 / (self.task["topic"] not in broken))
    lines = metrics(run(tmp_path / "some", *model), "train")
    assert sum(line["errors"] for line in lines) > 0
    assert all(line["episodes"] + line["errors"] == 12 for line in lines)
    assert "division by zero" in capsys.readouterr().err

    broken |= {"dogs", "rain", "snow"}
    with pytest.raises(TokengymError, match="division by zero"):
        run(tmp_path / "all", *model)


def test_the_wordle_recipe_takes_a_few_steps(tmp_path):
    short = ["steps=1", "tasks_per_step=2", "validation.tasks=8", "warm_start.episodes=64", "warm_start.batch_size=8"]
    stop_at_first_valid_calls = ["warm_start.until={turns_used: 1}", "warm_start.check_tasks=12"]
    train(load_config(ROOT / "examples" / "wordle_tiny.yaml", [*short, *stop_at_first_valid_calls]), tmp_path)
    assert metrics(tmp_path, "warm_start")[-1]["step"] < 500
    assert metrics(tmp_path)[-1].keys() >= {"phase", "step", "reward", "won", "episodes"}

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    assert len(tokenizer.added_tokens_decoder) == 2
    call = '<tool_call>{"name": "submit_guess", "arguments": {"guess": "broad"}}</tool_call>'
    assert tokenizer.tokenize(call)[1:-1] == list("broad")
    text = "Any text, 雪 too.\n"
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert all(
        episode.segments[0].loss_mask.index(1) == 2 for episode in sdk.load(tmp_path / "samples" / "step-1.jsonl")
    )
