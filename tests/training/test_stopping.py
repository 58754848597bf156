"""Runs that are interrupted, lose their engine or their disk, or go wrong."""

import json
import os
import random
import resource
import signal
import statistics
import sys
import time

import pytest
import torch
from aiohttp import web
from safetensors.torch import save_file

from tests.support.scripted_fleet import serving
from tests.training.toy import CONFIG, TOKENIZER, Letters, largest_difference, metrics, run, toy_config, weights
from tokengym import sdk
from tokengym.cli.main import main
from tokengym.errors import EngineUnavailable, TokengymError
from tokengym.sdk.runs.streams import Stream
from tokengym.training.grpo import loop, steps
from tokengym.training.grpo.games import Games
from tokengym.training.grpo.learner import Learner
from tokengym.training.grpo.logprob_gap import GapLimit, engine_is_float32
from tokengym.training.grpo.monitor import summarize
from tokengym.training.grpo.run_folder import RunFolder

QUICK = ("env=tests.training.toy:Letters", TOKENIZER, "checkpoint_every=50", "validation.every=3")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tokengym.training.grpo.monitor.draw_curve", lambda lines, path: path.touch())
        return run(tmp_path_factory.mktemp("undisturbed"), *QUICK)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `tokengym train` in this process, and gives its exit code and what it said."""

    def command(*overrides):
        monkeypatch.setattr(sys, "argv", ["tokengym", "train", str(CONFIG), *QUICK, *overrides, "--out", str(tmp_path)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().err

    monkeypatch.setattr("warnings.formatwarning", sys.modules["warnings"].formatwarning)
    # With a handler in place, a command that does not set its own fails the test and does not end pytest.
    before = signal.signal(signal.SIGTERM, lambda *_: pytest.fail("SIGTERM would have killed the run."))
    yield command
    signal.signal(signal.SIGTERM, before)


def before_call(monkeypatch, owner, name, number, act):
    """Has `act` happen once, just before the given call of a method."""
    method, calls = getattr(owner, name), []

    def wrapper(*args, **options):
        calls.append(None)
        if len(calls) == number:
            act()
        return method(*args, **options)

    monkeypatch.setattr(owner, name, wrapper)


def sending(*numbers):
    return lambda: [signal.raise_signal(number) for number in numbers]


def assert_resumes_exactly(out, undisturbed):
    run(out, *QUICK, resume=True)
    assert metrics(out) == metrics(undisturbed)
    assert largest_difference(weights(out / "model"), weights(undisturbed / "model")) == 0


@pytest.mark.parametrize(
    ("owner", "name", "call", "signals", "saved"),
    [
        (Learner, "_update", 2, [signal.SIGINT], 2),
        (Learner, "_update", 3, [signal.SIGTERM, signal.SIGTERM], 3),
        (Games, "validate", 2, [signal.SIGTERM], 3),
    ],
)
def test_a_signal_saves_the_last_complete_step(
    command, tmp_path, undisturbed, monkeypatch, owner, name, call, signals, saved
):
    before_call(monkeypatch, owner, name, call, sending(*signals))
    code, said = command()
    assert code == 130 and f"Interrupted. Step {saved} is saved in" in said
    assert RunFolder(tmp_path).checkpoint_steps() == [saved]
    assert_resumes_exactly(tmp_path, undisturbed)


def test_a_signal_during_play_does_not_wait_for_the_episodes(command, tmp_path, undisturbed, monkeypatch):
    def play_for_ever():
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)
        pytest.fail("The signal was held back.")

    before_call(monkeypatch, Games, "play", 2, play_for_ever)
    assert command()[0] == 130 and RunFolder(tmp_path).checkpoint_steps() == [1]
    assert_resumes_exactly(tmp_path, undisturbed)


def test_a_second_ctrl_c_leaves_an_update_at_once_and_says_that_nothing_was_saved(command, tmp_path, monkeypatch):
    before_call(monkeypatch, Learner, "_update", 2, sending(signal.SIGINT, signal.SIGINT))
    code, said = command()
    assert code == 130 and "No step is saved" in said and RunFolder(tmp_path).checkpoint_steps() == []


def test_an_outage_saves_the_last_complete_step(command, tmp_path, undisturbed, monkeypatch):
    def go_down():
        raise EngineUnavailable("The server is down.")

    before_call(monkeypatch, Games, "play", 3, go_down)
    code, said = command()
    assert code == 1 and "Step 2 is saved in" in said and said.endswith("error: The server is down.\n")
    assert_resumes_exactly(tmp_path, undisturbed)


def test_groups_that_an_interrupted_step_had_taken_are_played_again(command, tmp_path, monkeypatch):
    # The fifth group is the second of step 2.
    before_call(monkeypatch, Stream, "send", 5, sending(signal.SIGINT))
    assert command("max_staleness=1")[0] == 130
    place = json.loads((tmp_path / "checkpoints" / "step-1" / "stream.json").read_text())
    assert place["drawn"] - len(place["pending"]) == 3 and place["weight_step"] == 1


@pytest.mark.parametrize(
    "write",
    [
        lambda path: torch.save(torch.zeros(100_000), path),
        lambda path: save_file({"zeros": torch.zeros(100_000)}, path),
        lambda path: path.write_bytes(bytes(400_000)),
    ],
    ids=["torch", "safetensors", "python"],
)
def test_a_disk_that_takes_no_more_is_named_whichever_library_writes(tmp_path, write):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"^Cannot write .*weights: File too large\.$"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
            with RunFolder(tmp_path).writing(tmp_path / "weights") as draft:
                write(draft)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == []


def test_an_error_that_is_not_the_disks_is_left_as_it_is(tmp_path):
    with pytest.raises(RuntimeError, match="out of memory"), RunFolder(tmp_path).writing(tmp_path / "model") as draft:
        draft.write_text("half")
        raise RuntimeError("out of memory")


def test_a_full_disk_under_tensorboard_ends_the_run_with_one_line(command, tmp_path, monkeypatch):
    def fill():
        (events,) = (tmp_path / "tensorboard").iterdir()
        events.unlink()
        events.symlink_to("/dev/full")

    before_call(monkeypatch, Learner, "grpo_step", 2, fill)
    code, said = command()
    assert code == 1 and "Traceback" not in said
    assert said.splitlines()[-1].startswith("error: Cannot write") and said.endswith("No space left on device.\n")


def test_a_step_with_a_figure_that_is_not_finite_is_not_saved(command, tmp_path, monkeypatch):
    step, losses = Learner.grpo_step, iter([0.1, float("inf")])
    monkeypatch.setattr(Learner, "grpo_step", lambda *args: step(*args) | {"loss": next(losses, 0.1)})
    code, said = command("checkpoint_every=1")
    assert code == 1 and "diverged at step 2: loss is inf" in said
    assert RunFolder(tmp_path).checkpoint_steps() == [1] and not (tmp_path / "model").exists()


def validating(monkeypatch, *means):
    """Moves the rewards of each validation by the next of `means`."""
    validate, shifts = Games.validate, iter(means)

    def shifted(*args):
        batch, shift = validate(*args), next(shifts)
        for episode in batch:
            episode.reward += shift
        return batch

    monkeypatch.setattr(Games, "validate", shifted)


@pytest.mark.parametrize(
    ("means", "every", "kept", "advice"),
    [
        ((5, 10, 20, 0, 0), 50, [2, 4], "step-2. Do not use the final model"),
        ((5, 10, 20, 0, 0), 1, [2, 4], "step-2. Do not use the final model"),
        ((20, 10, 0, 0, 0), 1, [4], "No checkpoint beats the start"),
        ((5, 10, 0, 0, 20), 1, [4], None),
    ],
)
def test_a_run_whose_validation_collapsed_fails_and_keeps_its_best_checkpoint(
    command, tmp_path, monkeypatch, means, every, kept, advice
):
    validating(monkeypatch, *means)
    code, said = command("validation.every=1", f"checkpoint_every={every}", "keep_checkpoints=1")
    assert code == bool(advice) == ("error: The run diverged" in said) and (advice or "") in said
    assert RunFolder(tmp_path).checkpoint_steps() == kept and (tmp_path / "model").exists()


@pytest.mark.parametrize(("gain", "code"), [(0, 1), (1, 0)])
def test_a_run_that_mostly_trained_nothing_fails_unless_it_improved(command, tmp_path, monkeypatch, gain, code):
    step = Letters.step

    def unpaid(self, reply):
        (result := step(self, reply)).reward = 0.0
        return result

    monkeypatch.setattr(Letters, "step", unpaid)
    validating(monkeypatch, 0, gain, gain)
    found, said = command()
    assert found == code and ("trained no token in 4 of its 4 steps" in said) == bool(code)
    assert RunFolder(tmp_path).checkpoint_steps() == ([3, 4] if gain else [4])


def test_chance_alone_is_not_taken_for_a_collapse():
    from tokengym.training.grpo.health import what_went_wrong

    def validation(step, chance):
        wins = [rng.random() < chance for _ in range(128)]
        figures = {"reward": statistics.fmean(wins), "reward_std": statistics.pstdev(map(float, wins))}
        return {"phase": "validation", "step": step, "episodes": 128, "truncated": 0} | figures

    rng = random.Random(0)
    assert not any(what_went_wrong([validation(step, 0.3) for step in range(20)]) for _ in range(50))
    assert what_went_wrong([validation(0, 0.3), validation(1, 0.02)])
    assert not what_went_wrong([validation(0, 0.2), validation(1, 1), validation(2, 0.75)])
    all_cut_off = validation(0, 0) | {"truncated": 1}
    assert not what_went_wrong([all_cut_off, validation(1, 0) | {"reward": -2}])


def test_a_run_stops_with_examples_once_a_large_share_of_its_episodes_fail(command, tmp_path, monkeypatch):
    def judge(self, _):
        if self.task["topic"] != "cats":
            raise ValueError(f"no verdict on {self.task['topic']}")
        return 0.0

    monkeypatch.setattr(Letters, "reward", judge)
    code, said = command("tasks_per_step=12")
    assert code == 1 and "of the last 48 episodes failed" in said
    assert said.partition("The commonest errors:")[2].count("no verdict on") >= 2


def test_failures_are_judged_over_the_latest_episodes():
    from tokengym.training.failures import FailureWatch

    watch = FailureWatch()
    for _ in range(100):
        watch.check(["timeout"] * 16 + [None] * 112)
    watch.check(["timeout"] * 64 + [None] * 64)
    with pytest.raises(TokengymError, match="160 of the last 512"):
        watch.check(["timeout"] * 64 + [None] * 64)


def ranks(episodes):
    return [sum(episode.reward > other.reward for other in episodes) for episode in episodes]


def test_validation_under_a_ranking_plays_whole_groups_and_shows_the_reward_that_was_ranked(undisturbed):
    policy = sdk.Policy.local(undisturbed / "start")
    batch = Games(toy_config(*QUICK, f"rollout.score_group={__name__}:ranks")).validate(policy)
    figures = summarize(batch)
    assert figures["episodes"] == 8 * 4 and figures["reward"] > 0.5 and batch[0].run.score_group == "ranks"
    earned = statistics.fmean(sum(turn.reward for turn in episode.turns) for episode in batch)
    assert figures["own_reward"] == pytest.approx(earned) and earned > 0


async def paying_or_running_on(episode):
    context = episode.open((await episode.env.start()).messages)
    turn = await episode.sample(context)
    while episode.seed % 2:
        turn = await episode.sample(turn.then({"role": "user", "content": "Go on."}))
    return -2


def test_episodes_that_were_cut_off_do_not_raise_the_validation_reward(undisturbed):
    games = Games(toy_config(*QUICK, f"agent={__name__}:paying_or_running_on", "max_steps=2"))
    batch = games.validate(sdk.Policy.local(undisturbed / "start"))
    assert {episode.agent_reward for episode in batch} == {-2, None} and summarize(batch)["reward"] == -2


def test_an_engine_that_misses_an_update_stops_the_run_and_the_last_good_step_is_saved(
    undisturbed, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(TokengymError, match=r"At step 2 the .* other weights"):
        patch.setattr(loop, "make_policy", lambda *_: sdk.Policy.local(undisturbed / "start"))
        run(tmp_path, *QUICK)
    assert RunFolder(tmp_path).checkpoint_steps() == [1]
    assert_resumes_exactly(tmp_path, undisturbed)


def test_a_resumed_run_keeps_the_limit_that_its_first_gap_set(undisturbed, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "make_policy", lambda *_: sdk.Policy.local(undisturbed / "start"))
    monkeypatch.setattr(loop, "engine_is_float32", lambda _: None)
    for resume in False, True:
        with pytest.raises(TokengymError, match=r"At step 2 .* the limit is 0\.01,"):
            run(tmp_path, *QUICK, resume=resume)
    run(tmp_path, *QUICK, "logprob_gap_limit=5", resume=True)


def vllm_info(dtype, cache="auto", **more):
    return {"vllm_config": {"model_config": {"dtype": dtype} | more, "cache_config": {"cache_dtype": cache}}}


@pytest.mark.parametrize(
    ("engine", "info", "expected"),
    [
        ("vllm", vllm_info("torch.float32"), True),
        ("vllm", vllm_info("torch.bfloat16"), False),
        ("vllm", vllm_info("torch.float32", cache="fp8"), False),
        ("vllm", vllm_info("torch.float32", quantization="fp8"), False),
        ("vllm", None, None),
        ("sglang", {"dtype": "float32", "kv_cache_dtype": "auto"}, True),
        ("sglang", {"dtype": "auto"}, None),
    ],
)
def test_a_server_is_asked_which_type_it_computes_in(engine, info, expected):
    async def answer(_):
        return web.json_response(info, status=200 if info else 404)

    app = web.Application()
    app.router.add_get("/server_info", answer)
    with serving(app) as url:
        assert engine_is_float32(toy_config(f"engine={engine}", f"url={url}")) is expected


def test_a_run_that_plays_while_it_learns_finds_other_weights_at_its_next_validation(
    undisturbed, tmp_path, monkeypatch
):
    monkeypatch.setattr(loop, "make_policy", lambda *_: sdk.Policy.local(undisturbed / "start"))
    # No batch after the first is fresh, as when the engine is the slower side.
    monkeypatch.setattr(steps, "staleness", lambda _, updates: {"max_staleness": min(updates, 1)})
    with pytest.raises(TokengymError, match=r"At step 3 the engine's logprobs"):
        run(tmp_path, *QUICK, "max_staleness=2", "checkpoint_every=1")
    assert RunFolder(tmp_path).checkpoint_steps() == [1, 2]


@pytest.mark.parametrize(
    ("is_float32", "has_experts", "allowed", "refused"),
    [
        (True, False, [], 0.02),
        (None, False, [1e-6, 1e-3], 0.02),
        (None, False, [0.04, 0.06], 0.15),
        (False, False, [1e-6, 0.06], 0.15),
        (False, True, [0.06, 0.15], 0.3),
    ],
)
def test_the_limit_on_the_gap_allows_for_bfloat16_and_for_experts(is_float32, has_experts, allowed, refused):
    warnings = []
    limit = GapLimit(toy_config(), is_float32=is_float32, has_experts=has_experts, say=warnings.append)
    for gap in allowed:
        limit.check(1, gap)
    with pytest.raises(TokengymError, match="other weights"):
        limit.check(2, refused)
    assert len(warnings) == (is_float32 is None and allowed[0] > 0.01)
