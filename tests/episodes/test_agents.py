"""Agents as functions: scores, limits, failures, and what they leave behind."""

import asyncio
import contextlib
import math
import os
import time

import pytest

from tests.support.processes import tokengym
from tests.support.records import essence
from tests.support.served import app_of, served
from tokengym import sdk
from tokengym.environments import ToolCall, ToolEnvironment, tool
from tokengym.testing import ScriptedEngine, assert_exact

CHUMP = [{"custom_target": "chump"}]
GUESSES = [ToolCall("submit_guess", {"guess": word}) for word in ("crane", "moist", "chump")]


def user(text):
    return {"role": "user", "content": text}


def play(agent, script=("Yes.",), env=None, tasks=1, max_context=None, **options):
    engine = ScriptedEngine(script, max_context=max_context)
    return sdk.rollout(env, engine.policy(), tasks, agent=agent, **{"seed": 0} | options), engine


async def plain(episode):
    opening = await episode.env.start()
    context = episode.open(opening.messages, opening.tools)
    while not (step := await episode.env.step((turn := await episode.sample(context)).reply)).done:
        context = turn.then(*step.messages)


async def once(episode):
    await episode.sample(episode.open([user("Hello.")]))
    return 1


class Desk(ToolEnvironment):
    closed = 0

    def prompt(self):
        return self.task.get("prompt", "Work.")

    @tool
    def fetch(self, size: int = 1) -> str:
        """Fetch a file."""
        if size < 0:
            raise OSError("no disk")
        return "some text " * size

    def reward(self, transcript):
        self.add_note("ending", f"{self.ending.stop_reason} {self.ending.sampled_tokens}")
        return self.task["prize"] * (transcript[-1]["content"] == "Yes.")

    def close(self):
        Desk.closed += 1


DESK = {"env": Desk, "tasks": [{"prize": 2}]}


@pytest.mark.parametrize("limits", [{}, {"max_steps": 2}, {"max_tokens": 9}, {"max_context": 2000}], ids=str)
def test_a_linear_agent_equals_the_default_one_in_process_and_served(limits):
    expected, _ = play(None, GUESSES, "wordle", CHUMP, **limits)
    assert essence(play(plain, GUESSES, "wordle", CHUMP, **limits)[0]) == essence(expected)
    with served(app_of("wordle")) as url:
        assert essence(play(plain, GUESSES, url, CHUMP, **limits)[0]) == essence(expected)


def test_an_agent_plays_through_the_solver():
    (episode,) = sdk.rollout("wordle", sdk.Policy.solver(), CHUMP, agent=plain)
    assert (episode.stop_reason, episode.metrics["won"], episode.segments) == ("done", 1, [])


def test_with_no_environment_tasks_are_any_dicts_and_each_episode_has_its_own():
    async def agent(episode):
        assert episode.env is None
        return episode.task["prizes"].pop() if "prizes" in episode.task else len(episode.task["prompt"])

    batch, _ = play(agent, tasks=[{"prizes": [1, 5], "env": "no such"}, "four"], group_size=2)
    assert [e.reward for e in batch] == [5, 5, 4, 4] and batch[0].task == {"prizes": [1, 5], "env": "no such"}


def test_a_score_adds_to_the_environments_and_names_the_final_turn():
    async def agent(episode):
        context = episode.open((await episode.env.start()).messages)
        first, _ = await episode.sample(context), await episode.sample(context)
        episode.score(0.5, final=first, metrics={"tries": 2, "bad": math.nan}, notes={"why": "It came first."})

    (episode,), engine = play(agent, ["Yes.", "No."], **DESK)
    assert (episode.reward, episode.messages[-1]["content"], episode.metrics) == (2.5, "Yes.", {"tries": 2})
    assert (episode.notes["why"], episode.notes["ending"]) == ("It came first.", "done 9")
    assert "bad" in episode.notes["metrics.bad"]
    assert_exact([episode], engine.log)


def test_reward_code_learns_that_a_reply_was_cut_off():
    (episode,), _ = play(None, ["Yes. And so on."], **DESK, max_tokens=4)
    assert (episode.stop_reason, episode.notes["ending"]) == ("length", "length 4")


def test_sampling_values_hold_for_one_call_and_are_recorded_on_its_turn():
    async def agent(episode):
        turn = await episode.sample(episode.open([user("One.")]), temperature=0.5, max_tokens=3)
        assert turn.finish_reason == "length"
        assert (await episode.sample(turn.then(user("Two.")), stop="and")).reply.content == "This"
        return 0

    (episode,), engine = play(agent, ["This and that."])
    assert [(sent.sampling.temperature, sent.max_tokens) for sent, _ in engine.log] == [(0.5, 3), (1, 1024)]
    first, second = episode.turns
    assert (first.sampling, first.max_tokens, second.sampling, second.stop) == (
        sdk.Sampling(temperature=0.5),
        3,
        None,
        "and",
    )
    assert episode.run.logprob_mode == "processed"
    assert_exact([episode], engine.log, all_trained=False)


def test_a_stop_string_ends_a_turn_of_a_rollout():
    (episode,), engine = play(None, ["Yes.\nObservation: made up"], **DESK, stop=["\nObservation:"])
    assert (episode.reward, episode.run.stop) == (2, ("\nObservation:",))
    assert engine.tokenizer.decode(episode.segments[0].token_ids).endswith("Yes.\nObservation:")


def test_a_prefill_in_a_task_begins_the_reply_and_is_not_trained():
    prompt = [user("Well?"), {"role": "assistant", "content": "Ye"}]
    (episode,), engine = play(None, ["s."], Desk, [{"prize": 1, "prompt": prompt}])
    assert (episode.reward, episode.messages[-2:]) == (1, [user("Well?"), {"role": "assistant", "content": "Yes."}])
    assert engine.tokenizer.decode(engine.log[0].request.prompt_ids).endswith("Well?<|end|>\n<|start|>assistant\nYe")
    assert_exact([episode], engine.log)


def test_a_limit_that_the_agent_gets_past_is_not_why_it_stopped():
    def agent_that(goes_on):
        async def agent(episode):
            with pytest.raises(sdk.LimitReached):
                await episode.sample(episode.open([user("long " * 100)]))
            return await once(episode) if goes_on else -1

        return agent

    endings = [play(agent_that(goes_on), max_context=200)[0][0] for goes_on in (True, False)]
    assert [(e.stop_reason, e.reward) for e in endings] == [("done", 1), ("context", -1)]


def test_max_steps_counts_all_branches_and_passes_through_a_task_group():
    async def agent(episode):
        context = episode.open([user("Again.")])
        while True:
            async with asyncio.TaskGroup() as group:
                group.create_task(episode.sample(context))

    (episode,), _ = play(agent, max_steps=3)
    assert (episode.stop_reason, episode.reward, len(episode.turns)) == ("max_steps", 0, 3)


@pytest.mark.parametrize(("tries", "ending"), [(1, ("error", None)), (2, ("done", 0))])
def test_an_outage_that_the_agent_swallows_is_an_error_unless_it_tries_again(tries, ending):
    async def agent(episode):
        for _ in range(tries):
            with contextlib.suppress(Exception):
                await episode.sample(episode.open([user("Hello.")]))
        return 0

    lines = iter([sdk.EngineError("broken"), "Yes."])
    (episode,), _ = play(agent, lambda _: next(lines))
    assert (episode.stop_reason, episode.reward) == ending


def test_an_environments_failure_that_the_agent_swallows_is_an_error():
    async def agent(episode):
        with contextlib.suppress(sdk.EnvError):
            await plain(episode)

    (episode,), _ = play(agent, [ToolCall("fetch", {"size": -1})], **DESK)
    assert episode.reward is None and "no disk" in episode.error


async def raising(episode):
    await once(episode)
    raise KeyError("no shelf")


async def unscored(episode):
    await once(episode)


async def not_a_number(episode):
    return math.nan


async def unscored_seat(episode):
    await once(episode.seat("other"))
    return 1


async def wrong_seat(episode):
    await episode.seat("other").sample(episode.open([user("Hello.")]))


async def no_context(episode):
    await episode.sample([user("Hello.")])


async def no_message(episode):
    episode.open("Hello.")


@pytest.mark.parametrize(
    ("agent", "cause"),
    [
        (raising, "KeyError: 'no shelf'\nTraceback"),
        (raising, "in raising"),
        (unscored, "gave the main seat no reward"),
        (not_a_number, "finite"),
        (unscored_seat, "gave seat 'other' no reward"),
        (wrong_seat, "another episode or seat"),
        (no_context, "open() or turn.then()"),
        (no_message, "A message is a dict"),
        (lambda episode: 1, "async function"),
    ],
)
def test_an_agents_mistake_ends_its_own_episode_with_the_cause(agent, cause):
    def either(episode):
        return agent(episode) if episode.task["fails"] else once(episode)

    batch, _ = play(either, tasks=[{"fails": True}, {"fails": False}])
    assert all(e.reward is None and cause in e.error for e in batch.groups[0] + batch[:-1])
    assert batch[-1].reward == 1


def test_a_context_of_another_episode_and_sampling_after_the_end_are_refused():
    kept = []

    async def agent(episode):
        kept.append((episode, episode.open([user("Hello.")])))
        await episode.sample(kept[0][1])
        return 1

    batch, _ = play(agent, group_size=2, concurrency=1)
    assert batch[0].reward == 1 and "another episode" in batch[1].error
    with pytest.raises(sdk.UsageError, match="episode is over"):
        asyncio.run(_sample(*kept[0]))


async def _sample(episode, context):
    await episode.sample(context)


def test_tasks_that_an_agent_leaves_are_cancelled_and_the_environment_is_closed():
    left = []

    async def child():
        left.append(asyncio.create_task(asyncio.sleep(600)))
        await asyncio.sleep(600)

    async def agent(episode):
        left.append(asyncio.create_task(child()))
        await plain(episode)

    Desk.closed = 0
    (episode,), _ = play(agent, **DESK)
    assert (episode.reward, Desk.closed, [task.cancelled() for task in left]) == (2, 1, [True, True])


async def test_a_task_that_an_engine_starts_is_not_the_agents():
    class WithBatcher(ScriptedEngine):
        batcher = None

        async def generate(self, request):
            self.batcher = self.batcher or asyncio.create_task(asyncio.sleep(600))
            return await super().generate(request)

    engine = WithBatcher(["Yes."])
    await sdk.arollout(None, engine.policy(), agent=once)
    assert engine.batcher.cancel() and asyncio.get_running_loop().get_task_factory() is None


def test_a_long_row_of_failures_stops_the_run_and_the_first_traceback_is_shown(caplog):
    engine, seen = ScriptedEngine(["Yes."]), []
    with pytest.raises(sdk.EnvError, match=r"33 episodes in a row.*KeyError"):
        seen += sdk.stream(Desk, engine.policy(), ({} for _ in range(2000)), concurrency=4)
    assert len(seen) < 40 and caplog.text.count("in reward") == 1


def test_a_flood_from_a_tool_stops_its_episode_without_being_tokenized(monkeypatch):
    from tokengym.sdk.templates.codec import Codec

    sizes, encode = [], Codec.encode
    monkeypatch.setattr(Codec, "encode", lambda self, text, **k: sizes.append(len(text)) or encode(self, text, **k))

    async def agent(episode):
        turn = await episode.sample(episode.open([user("Fetch.")]))
        await episode.sample(turn.then(user("some text " * 5_000_000)))

    (episode,), _ = play(agent, max_context=8192)
    assert episode.stop_reason == "context" and sum(sizes) < 100_000


def test_a_run_in_which_no_call_is_read_says_so_with_a_reply(caplog):
    play(None, GUESSES, "wordle", CHUMP)
    assert not caplog.text
    play(None, ["<guess>crane</guess>"], "wordle", 20)
    assert caplog.text.count("no call was read") == 1 and "<guess>crane</guess>" in caplog.text


def test_one_turn_with_no_call_is_not_called_turns(caplog):
    play(None, ["<guess>crane</guess>"], "wordle", max_steps=1)
    assert "no call was read in the first turn (" in caplog.text


@pytest.mark.parametrize(("trained", "warnings"), [([None, None], 1), ([False, None], 1), ([None, True, None], 0)])
def test_a_run_with_no_turn_to_train_says_so(trained, warnings, caplog):
    async def agent(episode):
        if episode.task["train"] is not None:
            await episode.sample(episode.open([user("Hello.")]), train=episode.task["train"])
        return 1

    play(agent, tasks=[{"train": train} for train in trained])
    assert caplog.text.count("no turn to train") == warnings


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_a_run_does_not_keep_the_files_lock(tmp_path):
    hold, release = os.pipe()
    children = []

    async def forking(episode):
        if not (pid := os.fork()):
            os.read(hold, 1)
            os._exit(0)
        children.append(pid)
        time.sleep(0.2)
        return 1

    try:
        play(forking, out=tmp_path / "out.jsonl")
        assert play(once, out=tmp_path / "out.jsonl", overwrite=True)[0][0].reward == 1
    finally:
        os.write(release, b"x")
        os.waitpid(children[0], 0)


def test_the_command_line_takes_an_agent_with_or_without_an_environment(tmp_path):
    (tmp_path / "mine.py").write_text("async def agent(episode):\n    return 0.25\n")
    for number, env in enumerate([[], ["wordle"]]):
        flags = ["--agent", "mine:agent", "--engine", "solver", "--tasks", 2, "--out", f"{number}.jsonl"]
        done = tokengym("rollout", *env, *flags, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        assert [(e.reward, e.run.agent) for e in sdk.load(tmp_path / f"{number}.jsonl")] == [(0.25, "agent")] * 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"agent": None}, "an `agent` must play"),
        ({"agent": 3}, "must be a function"),
        ({"agent": "tokengym.sdk:rolout"}, "Did you mean 'rollout'"),
        ({"agent": once, "seats": {"other": "gpt"}}, "seat 'other' must be a Policy"),
        ({"agent": once, "env_options": {"a": 1}}, "no environment"),
    ],
)
def test_a_wrong_call_is_refused(options, cause):
    with pytest.raises(sdk.UsageError, match=cause):
        play(**options)


def test_the_last_turn_is_final_in_whatever_task_the_agent_samples():
    async def body(episode):
        async def ask(text):
            return await episode.sample(episode.open([user(text)]))

        await asyncio.gather(*map(ask, "abc"))
        await ask("Answer.")
        return 1

    batch, _ = play(lambda episode: asyncio.create_task(body(episode)), group_size=8)
    assert {tuple(turn.messages[0]["content"] for turn in e.turns) for e in batch} == {("a", "b", "c", "Answer.")}
    assert {episode.messages[0]["content"] for episode in batch} == {"Answer."}


def test_an_answer_in_a_fresh_conversation_is_scored():
    async def agent(episode):
        opening = await episode.env.start()
        await episode.env.step((await episode.sample(episode.open(opening.messages, opening.tools))).reply)
        await episode.sample(episode.open([user("So, the answer?")]))

    assert play(agent, [ToolCall("fetch"), "Yes."], **DESK)[0][0].reward == 2


def test_a_score_with_no_reward_leaves_the_reward_as_it_is():
    async def agent(episode):
        if episode.task["scores"]:
            episode.score(1)
        episode.score(final=await episode.sample(episode.open([user("Hello.")])))

    assert [e.reward for e in play(agent, tasks=[{"scores": True}, {"scores": False}])[0]] == [1, None]


def test_a_judges_full_context_is_an_error_and_not_the_policys_limit():
    async def agent(episode):
        await ScriptedEngine(["Yes."], max_context=5).policy().chat([user("Was that good?")])

    (episode,), _ = play(agent)
    assert episode.reward is None and "outside the episode" in episode.error


def test_another_question_after_the_same_turn_does_not_clear_an_outage():
    async def agent(episode):
        turn = await episode.sample(episode.open([user("Hello.")]))
        with contextlib.suppress(sdk.EngineError):
            await episode.sample(turn.then(user("Work.")))
        await episode.sample(turn.then(user("A title?")))
        return 0

    assert play(agent, ["Hi.", sdk.EngineError("broken"), "A title."])[0][0].error == "broken"
