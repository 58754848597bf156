"""Scoring saved episodes again: `sdk.rescore`, its command, and what resuming does with it."""

import itertools
import random
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.release import goldens
from tests.support.processes import tokengym
from tests.support.scripted_engine import GUESSES
from tests.support.scripted_engine import ScriptedEngine as RandomEngine
from tests.support.served import app_of, served
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk
from tokengym.environments import Reply, Rubric, ToolCall, ToolEnvironment, make_environment, tool
from tokengym.testing import ScriptedEngine

ROWS = [{"prompt": f"Question {number}"} for number in range(3)]
COUNT = [ToolCall("count"), ToolCall("count"), "Done."]


def asking(reward):
    return make_environment(reward=reward, name="asking")


def counter(pay=1.0, start=0):
    class Counter(ToolEnvironment):
        def prompt(self):
            self.value = start
            return "Count."

        @tool
        def count(self) -> int:
            """Add one."""
            self.value += 1
            self.add_reward(pay)
            return self.value

        def reward(self, transcript):
            return 10 * pay * self.value

        def metrics(self):
            return {f"paid {pay:g}": self.value}

    return Counter


def random_policy():
    return sdk.Policy(RandomEngine(hazard_tokenizer(), goldens.script), tokenizer=hazard_tokenizer(), thinking=True)


@pytest.mark.parametrize("name", [name for name, (_, policy, _) in goldens.RUNS.items() if not policy])
def test_the_same_environment_gives_the_same_records_however_they_ended(name, tmp_path):
    env, _, options = goldens.RUNS[name]
    tasks = [{"custom_target": word} for word in GUESSES[:3]] if env == "wordle" else 3
    sdk.rollout(env, random_policy(), tasks, group_size=8, seed=7, out=tmp_path / "run.jsonl", **options)
    assert list(sdk.rescore(tmp_path / "run.jsonl", env)) == list(sdk.load(tmp_path / "run.jsonl"))


def test_a_plain_episode_holds_no_replay_and_its_reward_code_sees_the_same_again():
    seen = []
    env = asking(lambda transcript, ending: seen.append((transcript, ending, ending.decoded)) or 0)
    for max_tokens in 100, 3:
        batch = sdk.rollout(env, ScriptedEngine("<think>Hm.</think> So.").policy(), ROWS[:1], max_tokens=max_tokens)
        sdk.rescore(batch, env)
        assert batch[0].replay is None and seen[-1] == seen[-2]


def test_the_first_releases_file_can_be_scored_again():
    saved = [e for e in sdk.load(Path(__file__).parent.parent / "fixtures/trajectories_format_1.jsonl") if e.turns]
    wordle = [episode for episode in saved if episode.env == "wordle"]
    assert wordle and [e.reward for e in sdk.rescore(wordle, "wordle")] == [e.reward for e in wordle]


def test_rewards_turn_rewards_and_metrics_are_new_and_nothing_else_is():
    engine = ScriptedEngine(COUNT)
    batch = sdk.rollout(counter(1), engine.policy(), [{}], group_size=2)
    sampled, again = len(engine.log), sdk.rescore(batch, counter(3))
    assert [(e.reward, e.metrics, [t.reward for t in e.turns]) for e in again] == [(66, {"paid 3": 2}, [3, 3, 0])] * 2
    assert [(e.reward, e.metrics, [t.reward for t in e.turns]) for e in batch] == [(22, {"paid 1": 2}, [1, 1, 0])] * 2
    assert [e.segments for e in again] == [e.segments for e in batch] and len(engine.log) == sampled


def test_a_served_environment_scores_again_too():
    batch = sdk.rollout("wordle", random_policy(), 3, group_size=2, seed=1)
    with served(app_of("wordle")) as url:
        assert [e.reward for e in sdk.rescore(batch, f"{url}/envs/wordle")] == [e.reward for e in batch]


def test_an_environment_that_now_answers_otherwise_gives_an_error_that_can_be_undone():
    batch = sdk.rollout(counter(), ScriptedEngine(COUNT).policy(), [{}])
    (failed,) = sdk.rescore(batch, counter(start=5))
    assert (failed.reward, failed.stop_reason) == (None, "error")
    assert "answer to reply 1 had '1', and now has '6'" in failed.error
    assert list(sdk.rescore([failed], counter())) == list(batch)


def test_an_opening_that_differs_is_an_error():
    numbers = itertools.count()
    env = make_environment(prompt=lambda task: f"Say {next(numbers)}.", reward=lambda completion: 1)
    (again,) = sdk.rescore(sdk.rollout(env, ScriptedEngine("0").policy(), [{}]), env)
    assert again.reward is None and "opening" in again.error


def test_an_agents_own_steps_reward_and_metrics_are_kept():
    async def agent(episode):
        opening = await episode.env.start()
        await episode.env.step(Reply(calls=[ToolCall("count")]))
        helper = episode.seat("helper")
        await episode.env.step((await helper.sample(helper.open(opening.messages, opening.tools))).reply)
        await episode.sample(episode.open(opening.messages))
        helper.score(7)
        episode.score(100, metrics={"own": 1})

    batch = sdk.rollout(counter(1), ScriptedEngine([ToolCall("count")]).policy(), [{}], agent=agent)
    main, helper = sdk.rescore(batch, counter(3))
    assert (main.reward, main.metrics) == (166, {"paid 3": 2, "own": 1})
    assert (helper.reward, helper.turns[0].reward) == (7, 3)
    older = replace(batch[0], replay=None, agent_reward=None)
    assert "earlier release" in sdk.rescore([older], counter(3))[0].error


def test_options_are_the_runs_own_and_a_credential_must_be_given_again():
    batch = sdk.rollout("wordle", sdk.Policy.solver(), 2, env_options={"max_turns": 9})
    assert list(sdk.rescore(batch, "wordle")) == list(batch)
    locked = [replace(e, run=replace(e.run, env_options={"api_key": "***"})) for e in batch]
    with pytest.raises(sdk.UsageError, match="'api_key' holds a credential"):
        sdk.rescore(locked, "wordle")
    with pytest.raises(sdk.UsageError, match="temperature"):
        sdk.rescore(batch, "wordle", temperature=1)


def test_a_group_score_is_applied_again_and_never_dropped_unasked():
    def ranks(episodes):
        return [episode.reward + episode.sample for episode in episodes]

    batch = sdk.rollout(asking(lambda: 1), ScriptedEngine("A").policy(), ROWS[:1], group_size=3, score_group=ranks)
    assert [e.reward for e in sdk.rescore(batch, asking(lambda: 5), score_group=ranks)] == [5, 6, 7]
    with pytest.raises(sdk.UsageError, match="'ranks'"):
        sdk.rescore(batch, asking(lambda: 5))


def test_an_episode_whose_sampling_failed_stays_an_error():
    batch = sdk.rollout(counter(), ScriptedEngine([ToolCall("count"), sdk.EngineError("Gone.")]).policy(), [{}])
    assert batch[0].reward is None and list(sdk.rescore(batch, counter())) == list(batch)


@pytest.mark.parametrize("down", ["reward", "score_group"])
def test_resuming_scores_again_what_a_judge_could_not_and_samples_nothing(down, tmp_path):
    failing = {down}

    def reward(prompt):
        if "reward" in failing and prompt == "Question 1":
            raise ConnectionError("The judge is down.")
        return 1

    def score_group(episodes):
        if "score_group" in failing and episodes[0].group == 1:
            raise ConnectionError("The judge is down.")
        return [episode.reward for episode in episodes]

    engine = ScriptedEngine("An answer.")
    options = {"group_size": 2, "out": tmp_path / "run.jsonl", "score_group": score_group if down != "reward" else None}
    first = sdk.rollout(asking(reward), engine.policy(), ROWS, **options)
    assert [e.reward for e in first] == [1, 1, None, None, 1, 1]
    failing.clear()
    resumed = sdk.rollout(asking(reward), engine.policy(), ROWS, resume=True, **options)
    assert [(e.reward, e.stop_reason, e.error, e.replay) for e in resumed] == [(1, "done", None, None)] * 6
    assert len(engine.log) == 6 and [e.segments for e in resumed] == [e.segments for e in first]


@pytest.fixture
def half_played(tmp_path):
    out = tmp_path / "run.jsonl"
    sdk.rollout(asking(lambda: 1), ScriptedEngine("A").policy(), ROWS, group_size=4, out=out, concurrency=1)
    out.write_bytes(b"".join(out.read_bytes().splitlines(keepends=True)[:6]))
    return out


def resumed(out, reward):
    return sdk.rollout(asking(reward), ScriptedEngine("A").policy(), ROWS, group_size=4, out=out, resume=True)


def test_resuming_with_another_reward_is_refused_until_the_file_is_scored_again(half_played, tmp_path):
    before = half_played.read_bytes()
    with pytest.raises(sdk.UsageError, match=r"had 1, and now gets 5.*tokengym rescore"):
        resumed(half_played, lambda: 5)
    assert half_played.read_bytes() == before
    sdk.rescore(half_played, asking(lambda: 5)).save(tmp_path / "new.jsonl")
    assert [episode.reward for episode in resumed(tmp_path / "new.jsonl", lambda: 5)] == [5] * 12


def test_a_reward_that_varies_by_itself_does_not_stop_a_resume(half_played):
    rng = random.Random(0)
    assert [episode.reward for episode in resumed(half_played, lambda: rng.random())].count(1) == 4


def test_the_command_writes_a_new_file_and_says_what_changed(half_played, tmp_path):
    (tmp_path / "new.py").write_text(
        "from tokengym.environments import make_environment\n"
        "env = make_environment(reward=lambda prompt: 3 / (prompt == 'Question 0'))"
    )
    arguments = "rescore", str(half_played), "--env", f"{tmp_path}/new.py:env", "--out", str(tmp_path / "new.jsonl")
    done = tokengym(*arguments)
    assert done.returncode == 1 and "4 of 4 rewards changed" in done.stdout and "(2x)" in done.stdout, done.stderr
    assert [episode.reward for episode in sdk.load(tmp_path / "new.jsonl")] == [3] * 4 + [None] * 2
    assert "exists" in tokengym(*arguments).stderr


def test_an_episode_whose_judge_failed_keeps_its_other_scores_as_metrics():
    def judge():
        raise ConnectionError("The judge is down.")

    (failed,) = sdk.rollout(asking(Rubric(judged=judge, right=lambda: 1)), ScriptedEngine("A").policy(), ROWS[:1])
    assert (failed.reward, failed.metrics) == (None, {"right": 1})


def test_resuming_while_the_judge_is_still_down_loses_nothing(tmp_path):
    def judge():
        raise ConnectionError("The judge is down.")

    engine, options = ScriptedEngine("An answer."), {"group_size": 2, "out": tmp_path / "run.jsonl"}
    first = sdk.rollout(asking(judge), engine.policy(), ROWS, **options)
    assert list(sdk.rollout(asking(judge), engine.policy(), ROWS, resume=True, **options)) == list(first)
    assert [e.reward for e in sdk.rollout(asking(lambda: 1), engine.policy(), ROWS, resume=True, **options)] == [1] * 6
    assert len(engine.log) == 6


def test_no_group_mixes_two_rewards_even_where_the_change_cannot_be_seen(half_played):
    env = make_environment(prompt="Now: {prompt}", reward=lambda: 5, name="asking")
    batch = sdk.rollout(env, ScriptedEngine("A").policy(), ROWS, group_size=4, out=half_played, resume=True)
    assert [{episode.reward for episode in group} for group in batch.groups] == [{1}, {5}, {5}]


def test_resuming_with_another_group_score_is_refused(tmp_path):
    def play(weight, **options):
        options |= {"group_size": 2, "out": tmp_path / "run.jsonl", "score_group": lambda group: [0, weight]}
        return sdk.rollout(asking(lambda: 1), ScriptedEngine("A").policy(), ROWS, **options)

    play(1)
    assert len(play(1, resume=True)) == 6
    with pytest.raises(sdk.UsageError, match="had 1, and now gets 2"):
        play(2, resume=True)


def test_an_earlier_releases_run_with_no_environment_keeps_its_rewards(tmp_path):
    async def agent(episode):
        await episode.sample(episode.open([{"role": "user", "content": "Hello."}]))
        return 0.75

    policy, out = ScriptedEngine("Hi.").policy(), tmp_path / "run.jsonl"
    batch = sdk.rollout(None, policy, ROWS, agent=agent, group_size=2)
    sdk.Batch(replace(episode, agent_reward=None) for episode in batch[:3]).save(out)
    assert [episode.reward for episode in sdk.rescore(out, None)] == [0.75] * 3
    resumed = sdk.rollout(None, policy, ROWS, agent=agent, group_size=2, out=out, resume=True)
    assert [episode.reward for episode in resumed] == [0.75] * 6


@pytest.mark.parametrize("given", [0.75, None])
def test_an_agents_reward_that_an_earlier_release_did_not_save_is_never_taken_for_0(given):
    async def agent(episode):
        await episode.sample(episode.open([{"role": "user", "content": "Hello."}]))
        return given

    def doubled(episodes):
        return [2 * episode.reward + 1 for episode in episodes]

    batch = sdk.rollout(None, ScriptedEngine("Hi.").policy(), agent=agent, score_group=doubled)
    assert sdk.rescore(batch, None, score_group=doubled)[0].reward == batch[0].reward
    (older,) = sdk.rescore([replace(batch[0], agent_reward=None, replay=None)], None, score_group=doubled)
    assert older.reward is None and "earlier release" in older.error
