import asyncio
import gc
import logging
import random
import signal
import sys
import threading
import time
from dataclasses import dataclass

import pytest

from tests.support.records import essence
from tests.support.scripted_engine import ScriptedEngine, assert_exact, call_text, wordle_script
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk
from tokengym.environments import ToolEnvironment, tool

CHUMP = [{"custom_target": "chump"}]


class Chores(ToolEnvironment):
    """Misbehaves as its task says, and counts what was opened and closed."""

    @dataclass
    class Chore:
        fault: str = ""

    task: Chore
    opened = closed = 0

    async def prompt(self):
        Chores.opened += 1
        return "Work."

    @tool
    async def work(self) -> str:
        """Do the work."""
        self.add_reward(0.25)
        if self.task.fault == "raise":
            raise KeyError("no such shelf")
        if self.task.fault == "cancel":
            raise asyncio.CancelledError
        if self.task.fault == "exit":
            sys.exit(3)
        if self.task.fault == "hang":
            await asyncio.sleep(600)
        return "worked"

    async def reward(self, transcript):
        if self.task.fault == "judge":
            raise ConnectionError("the judge is down")
        return float(transcript[-1]["content"] == "Done.")

    async def close(self):
        await asyncio.sleep(0.01)
        Chores.closed += 1
        if self.task.fault == "close":
            raise OSError("stuck")


WORK = [call_text("work"), "Done."]


@pytest.fixture(autouse=True)
def every_episode_is_closed():
    Chores.opened = Chores.closed = 0
    yield
    assert Chores.opened == Chores.closed


@pytest.mark.parametrize("thinking", [False, True])
def test_trained_spans_are_the_engines_own(scripted, thinking):
    policy, engine = scripted(wordle_script(reasoning="Hm.</think>" if thinking else ""), thinking=thinking)
    batch = sdk.rollout("wordle", policy, tasks=CHUMP, group_size=3, seed=1)
    assert_exact(batch, engine.log)
    for episode in batch:
        assert (episode.stop_reason, episode.metrics["won"], len(episode.segments)) == ("done", 1, 1)
        assert episode.reward == pytest.approx(0.63)
        assert episode.on_policy and len(episode.turns) == 6
        assert episode.segments[0].loss_mask[-1] == 1
        assert episode.messages[-1]["role"] == "tool"


def test_a_seed_fixes_the_run_at_any_concurrency_and_no_two_turns_share_one(scripted):
    policy, engine = scripted(wordle_script())
    state = random.getstate()
    first = sdk.rollout("wordle", policy, tasks=3, group_size=2, seed=5)
    assert len({sent.seed for sent, _ in engine.log}) == len(engine.log)
    assert essence(sdk.rollout("wordle", policy, tasks=3, group_size=2, seed=5, concurrency=1)) == essence(first)
    assert [(e.group, e.sample) for e in first] == [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0), (2, 1)]
    solved = sdk.rollout("wordle", sdk.Policy.solver(), tasks=3, seed=5)
    assert [e.task for e in solved] == [group[1].task for group in first.groups]
    assert random.getstate() == state


def test_a_fresh_seed_is_recorded_and_replays(scripted):
    policy, _ = scripted(wordle_script())
    first = sdk.rollout("wordle", policy, tasks=2)
    assert essence(sdk.rollout("wordle", policy, tasks=2, seed=first[0].run.seed)) == essence(first)
    assert sdk.rollout("wordle", policy, tasks=2)[0].run.seed != first[0].run.seed


async def test_rollout_works_inside_a_running_loop_and_equals_arollout(scripted):
    policy, _ = scripted(wordle_script())
    assert essence(sdk.rollout("wordle", policy, 2, seed=1)) == essence(await sdk.arollout("wordle", policy, 2, seed=1))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", "no such shelf"),
        ("judge", "judge is down"),
        ("cancel", "CancelledError"),
        ("exit", "SystemExit"),
        ("hang", "env_timeout"),
    ],
)
def test_one_failure_leaves_the_others_and_the_baseline_alone(scripted, fault, cause):
    tasks = [{}, {"fault": fault}, {}]
    batch = sdk.rollout(Chores, scripted(WORK)[0], tasks=tasks, env_timeout=2 if fault == "hang" else None)
    assert [(e.stop_reason, e.reward) for e in batch] == [("done", 1.25), ("error", None), ("done", 1.25)]
    assert cause in batch[1].error
    assert batch[0].turns[0].reward == 0.25


def test_an_exit_outside_any_episode_reaches_the_caller_and_the_next_call_works(scripted):
    def tasks():
        sys.exit(3)
        yield

    policy, _ = scripted(WORK)
    with pytest.raises(SystemExit):
        sdk.rollout(Chores, policy, tasks())
    assert sdk.rollout(Chores, policy, [{}])[0].reward == 1.25


def test_an_episode_that_changes_its_task_changes_no_other(scripted):
    class Queue(ToolEnvironment):
        def prompt(self):
            return "Go."

        def reward(self, transcript):
            return self.task["prizes"].pop()

    batch = sdk.rollout(Queue, scripted(["Done."])[0], [{"prizes": [1, 2, 3]}], group_size=3)
    assert [(e.reward, e.task) for e in batch] == [(3, {"prizes": [1, 2, 3]})] * 3


def test_a_failing_close_does_not_undo_the_score(scripted, caplog):
    assert sdk.rollout(Chores, scripted(WORK)[0], tasks=[{"fault": "close"}])[0].reward == 1.25
    assert "stuck" in caplog.text


def test_a_models_mistakes_come_back_as_feedback(scripted):
    policy, engine = scripted(['<TOOLCALL>[{"name": "work", "arguments": {"a": "cra', call_text("rest"), *WORK])
    (episode,) = batch = sdk.rollout(Chores, policy, tasks=[{}])
    assert (episode.stop_reason, episode.reward) == ("done", 1.25)
    assert [turn.malformed_calls for turn in episode.turns] == [1, 0, 0, 0]
    assert "could not be read" in episode.messages[2]["content"]
    assert "Unknown tool 'rest'" in episode.messages[4]["content"]
    assert_exact(batch, engine.log)


def test_max_steps_keeps_the_turn_rewards(scripted):
    (episode,) = sdk.rollout(Chores, scripted(WORK[:1])[0], tasks=[{}], max_steps=3)
    assert (episode.stop_reason, episode.reward, len(episode.turns)) == ("max_steps", 0.75, 3)


def test_a_cut_off_turn_ends_the_episode_or_goes_on(scripted):
    policy, engine = scripted([call_text("work") + " and so on" * 50, "Done."])
    (stopped,) = sdk.rollout(Chores, policy, tasks=[{}], max_tokens=90)
    assert (stopped.stop_reason, stopped.reward, sum(stopped.segments[0].loss_mask)) == ("length", 0, 90)
    engine.log.clear()
    batch = sdk.rollout(Chores, policy, tasks=[{}], max_tokens=90, on_length="continue")
    assert (batch[0].stop_reason, batch[0].reward) == ("done", 1.25)
    assert_exact(batch, engine.log)


def test_the_tokens_decide_how_a_turn_ended(scripted):
    ids = hazard_tokenizer().encode(call_text("work"), add_special_tokens=False)
    policy, engine = scripted([sdk.Generation(ids, [-1.0] * len(ids), "stop"), "Done."])
    (cut,) = sdk.rollout(Chores, policy, tasks=[{}], max_tokens=len(ids))
    assert (cut.stop_reason, cut.turns[0].finish_reason) == ("length", "length")
    engine.log.clear()
    batch = sdk.rollout(Chores, policy, tasks=[{}])
    assert [turn.missing_stop_token for turn in batch[0].turns] == [True, False]
    assert_exact(batch, engine.log)


@pytest.mark.parametrize("spare", [-5, 0, 3])
@pytest.mark.parametrize("limit_is_known", [True, False])
def test_a_full_context_keeps_the_earlier_turns(scripted, spare, limit_is_known):
    policy, engine = scripted(wordle_script())
    sdk.rollout("wordle", policy, tasks=CHUMP, seed=0)
    limit = len(engine.log[2].request.prompt_ids) + spare
    policy, engine = scripted(wordle_script(), max_context=limit)
    if not limit_is_known:
        engine.running = sdk.Engine().running
    (episode,) = batch = sdk.rollout("wordle", policy, tasks=CHUMP, seed=0)
    assert (episode.stop_reason, episode.reward, len(episode.turns)) == ("context", 0, 3 if spare > 0 else 2)
    assert len(episode.segments[0].token_ids) <= limit
    assert not limit_is_known or all(len(sent.prompt_ids) + sent.max_tokens <= limit for sent, _ in engine.log)
    assert_exact(batch, engine.log)


def test_an_opening_that_does_not_fit_gives_no_sample(scripted):
    (episode,) = sdk.rollout("wordle", scripted(wordle_script())[0], tasks=CHUMP, max_context=10)
    assert (episode.stop_reason, episode.segments, episode.turns) == ("context", [], [])


def test_a_thinking_budget_closes_the_reasoning_with_untrained_tokens(scripted):
    policy, engine = scripted(["so many thoughts " * 40, "Done."], thinking=True, thinking_budget=8)
    (episode,) = batch = sdk.rollout(Chores, policy, tasks=[{}])
    thought, answer = episode.turns[0].spans
    assert (episode.reward, thought.end - thought.start) == (1, 8)
    assert "</think>" in hazard_tokenizer().decode(episode.segments[0].token_ids[thought.end : answer.start])
    assert_exact(batch, engine.log)


def test_reasoning_that_fills_an_unstated_context_is_a_recorded_turn(scripted):
    script = ["so many thoughts " * 40, sdk.ContextOverflow("No room.")]
    policy, engine = scripted(script, thinking=True, thinking_budget=8)
    (episode,) = batch = sdk.rollout(Chores, policy, tasks=[{}])
    assert (episode.stop_reason, len(episode.turns)) == ("context", 1)
    assert_exact(batch, engine.log)


def test_a_calls_sampling_values_last_for_that_call(scripted):
    policy, engine = scripted(["Done."], temperature=0.5, max_tokens=77)
    batch = sdk.rollout(Chores, policy, tasks=[{}], top_p=0.9, temperature=0)
    sdk.rollout(Chores, policy, tasks=[{}])
    assert batch[0].run.sampling == sdk.Sampling(temperature=0, top_p=0.9)
    assert [(sent.sampling, sent.max_tokens) for sent, _ in engine.log] == [
        (sdk.Sampling(temperature=0, top_p=0.9), 77),
        (sdk.Sampling(temperature=0.5), 77),
    ]


def test_any_object_with_generate_is_an_engine():
    inner = ScriptedEngine(hazard_tokenizer(), ["Done."])

    class Mine:
        async def generate(self, request):
            return await inner.generate(request)

    policy = sdk.Policy(engine=Mine(), tokenizer=hazard_tokenizer(), thinking=False)
    assert_exact(sdk.rollout(Chores, policy, tasks=[{}]), inner.log)


def test_concurrency_is_a_cap_and_no_episode_waits_for_its_group(scripted):
    in_play = []

    def script(turn, request):
        in_play.append(Chores.opened - Chores.closed)
        return WORK[turn]

    tasks = [{"fault": "hang"}, *[{}] * 9]
    groups = sdk.stream(Chores, scripted(script)[0], tasks=tasks, concurrency=3)
    assert {next(groups)[0].group for _ in range(9)} == set(range(1, 10))
    groups.close()
    assert max(in_play) == 3


def test_a_stream_bounds_its_look_ahead_and_cancels_on_close(scripted):
    taken = []

    def endless():
        while True:
            taken.append(1)
            yield {"fault": "hang" if len(taken) > 2 else ""}

    groups = sdk.stream(Chores, scripted(WORK)[0], endless(), group_size=2, look_ahead=4)
    assert [e.sample for e in next(groups)] == [0, 1]
    time.sleep(0.3)
    assert 2 <= len(taken) <= 5
    groups.close()
    assert Chores.closed == Chores.opened >= 4


async def test_streams_equal_the_batch(scripted):
    policy, _ = scripted(wordle_script())
    options = {"tasks": 5, "group_size": 2, "seed": 3, "concurrency": 3}
    expected = essence(sdk.rollout("wordle", policy, **options))
    assert essence(e for group in sdk.stream("wordle", policy, **options) for e in group) == expected
    assert essence([e async for group in sdk.astream("wordle", policy, **options) for e in group]) == expected


def test_ctrl_c_keeps_what_has_finished(scripted, tmp_path):
    out = tmp_path / "run.jsonl"

    def interrupt_once_two_are_written():
        while not out.exists() or out.read_bytes().count(b"\n") < 2:
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt_once_two_are_written, daemon=True).start()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            sdk.rollout(Chores, scripted(WORK)[0], tasks=[{}, {"fault": "hang"}, {}], out=out)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert [e.group for e in caught.value.finished] == [0, 2]
    assert essence(sdk.load(out)) == essence(caught.value.finished)


def test_ctrl_c_says_what_it_is_waiting_for(scripted):
    said = threading.Event()

    class SlowToClose(ToolEnvironment):
        async def prompt(self):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.Future()

        def reward(self, transcript):
            return 0

        async def close(self):
            await asyncio.to_thread(said.wait, 20)

    def hear(record):
        if "Press Ctrl-C to leave them" in record.getMessage():
            said.set()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    logging.getLogger("tokengym").addFilter(hear)
    try:
        with pytest.raises(KeyboardInterrupt):
            sdk.rollout(SlowToClose, scripted(WORK)[0], tasks=[{}])
    finally:
        logging.getLogger("tokengym").removeFilter(hear)
        signal.signal(signal.SIGINT, previous)
    assert said.is_set()


def test_one_run_mixes_environments():
    (question,) = sdk.rollout("function_calling", sdk.Policy.solver(), seed=0)
    tasks = [*CHUMP, question.task | {"env": "function_calling"}]
    batch = sdk.rollout("wordle", sdk.Policy.solver(), tasks=tasks, env_options={"max_turns": 9})
    assert [(e.env, e.stop_reason) for e in batch] == [("wordle", "done"), ("function_calling", "done")]
    assert batch[1].reward == question.reward


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"groupsize": 2}, "Did you mean 'group_size'"),
        ({"group_size": 0}, "group_size"),
        ({"tasks": 0}, "at least one task"),
        ({"tasks": []}, "no tasks"),
        ({"tasks": 1.5}, "a count, a list or a file"),
        ({"tasks": "missing.jsonl"}, "missing.jsonl"),
        ({"tasks": [*CHUMP, {"custom_traget": "crane"}]}, "custom_target"),
        ({"tasks": [{"env": "wordel"}]}, "Did you mean 'wordle'"),
        ({"split": "valid"}, "Did you mean 'validation'"),
        ({"env_options": {"max_turn": 3}}, "Did you mean 'max_turns'"),
        ({"env_options": {"helpdesk.level": 3}}, "no task names"),
        ({"temperature": -1}, "temperature"),
        ({"resume": True}, "needs `out`"),
    ],
)
def test_a_wrong_call_is_refused_before_any_episode(scripted, keywords, cause):
    policy, engine = scripted(wordle_script())
    with pytest.raises(sdk.UsageError, match=cause):
        sdk.rollout("wordle", policy, **keywords)
    assert engine.log == []


def test_an_environment_without_tasks_or_a_solver_says_so(scripted):
    with pytest.raises(sdk.UsageError, match="makes no tasks"):
        sdk.rollout(Chores, scripted(WORK)[0], tasks=2)
    with pytest.raises(sdk.UsageError, match="no solver"):
        sdk.rollout(Chores, sdk.Policy.solver(), tasks=[{}])


def test_the_collectors_threshold_is_raised_for_a_run_and_put_back(scripted):
    before, during = gc.get_threshold(), []
    policy, _ = scripted(lambda turn, request: during.append(gc.get_threshold()[0]) or "Done.")
    outer = sdk.stream(Chores, policy, [{}] * 3, look_ahead=1)
    next(outer)
    sdk.rollout(Chores, policy, [{}])
    outer.close()
    assert min(during) > before[0] and gc.get_threshold() == before
