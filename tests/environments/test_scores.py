import json
import logging

import numpy as np
import pytest

from tests.support.served import Scribe, app_of, client_of, gym_response, gym_row, gym_text, served
from tokengym import sdk
from tokengym.environments import Ending, GymnasiumEnv, Reply, ToolEnvironment, tool
from tokengym.errors import EnvError
from tokengym.sdk.http.resources import connect


def scribe(**members):
    return type("Variant", (Scribe,), members)


def ending_in(notes):
    return Ending(**json.loads(notes["ending"]))


async def test_reward_code_reads_the_ending(start):
    ending = Ending("length", 1, 512, 600)
    outcome = await (await start(Scribe, {})).session.finish([], ending)
    assert (outcome.reward, ending_in(outcome.notes)) == (1.5, ending)


@pytest.mark.parametrize(
    ("said", "last_role", "ending"),
    [
        ("Bye", "assistant", Ending("done", 1)),
        ("Hi", "user", Ending("max_steps", 1)),
        ("Hi", "assistant", Ending("length", 2)),
    ],
)
async def test_a_caller_that_gives_no_ending_has_it_told_from_the_transcript(start, said, last_role, ending):
    game = await start(Scribe, {})
    await game.reply(Reply(said))
    assert ending_in((await game.session.finish([{"role": last_role, "content": ""}])).notes) == ending


def test_under_gymnasium():
    env = GymnasiumEnv(Scribe, max_steps=1)
    env.reset(options={"task": {"id": 1}})
    _, reward, _, truncated, info = env.step("Hi")
    assert (reward, truncated, ending_in(info["notes"])) == (1.5, True, Ending("max_steps", 1))


@pytest.mark.parametrize(
    ("dialect", "seen"), [("tokengym", Ending("length", 1, 9, 20)), ("simple_agent", Ending("length", 1))]
)
async def test_over_http(dialect, seen):
    with served(app_of(Scribe)) as url:
        session = (await connect(url, dialect=dialect)).open(gym_row())
        transcript = [*(await session.start()).messages, Reply("Hi").to_message()]
        outcome = await session.finish(transcript, Ending("length", 1, 9, 20))
    assert (outcome.reward, ending_in(outcome.notes)) == (1.5, seen)


async def test_the_usage_that_a_nemo_gym_agent_sends_is_the_token_count():
    client = client_of(app_of(Scribe))
    await client.post("/seed_session", json=gym_row())
    response = gym_response(gym_text("Bye")) | {"usage": {"input_tokens": 5, "output_tokens": 3}}
    verdict = (await client.post("/verify", json=gym_row(response=response))).json()
    assert ending_in(verdict["episode_notes"]) == Ending("done", 1, 3)


@pytest.mark.parametrize(
    ("metrics", "kept", "note"),
    [
        (lambda self: {"a": 1, "b": "yes"}, {"a": 1}, "Metric 'b' must be a finite number, not 'yes'"),
        (lambda self: {"a": np.float32(2), "c": np.ones(2)}, {"a": 2}, "Metric 'c'"),
        (lambda self: {"d": 10**5000}, {}, "Metric 'd'"),
        (lambda self: 1 / 0, {}, "raised ZeroDivisionError"),
        (lambda self: None, {}, "not NoneType"),
    ],
)
async def test_a_bad_metric_is_left_out_noted_and_warned_of_once(start, caplog, metrics, kept, note):
    env = type(f"Bad {note[-3:]}", (Scribe,), {"metrics": metrics})
    with caplog.at_level(logging.WARNING):
        outcomes = [await (await start(env, {})).outcome() for _ in range(3)]
    assert all((outcome.reward, outcome.metrics) == (1.5, kept) for outcome in outcomes)
    assert note in " ".join(outcomes[-1].notes.values()) and caplog.text.count(note) == 1


@pytest.mark.parametrize("reward", [1e308, 1e39, 10**400, np.ones(2), "1", None])
async def test_a_reward_that_cannot_be_trained_on_is_an_error(start, reward):
    with pytest.raises(EnvError, match="final reward of Variant must be a finite number"):
        await (await start(scribe(reward=lambda self, transcript: reward), {})).outcome()


def test_a_sum_that_overflows_is_an_error_in_the_batch_and_the_file(tmp_path):
    env = scribe(reward=lambda self, transcript: self.add_reward(3e38) or 3e38, solve=lambda self, rng: Reply("Bye"))
    (episode,) = sdk.rollout(env, sdk.Policy.solver(), [{"id": 1}], out=tmp_path / "out.jsonl")
    assert (episode.reward, episode.stop_reason) == (None, "error") and "sum of the rewards" in episode.error
    assert list(sdk.load(tmp_path / "out.jsonl")) == [episode]


async def test_an_environment_keeps_its_own_ending_and_add_note(start):
    class Story(ToolEnvironment):
        def prompt(self):
            self.ending = "happy"
            return "Write."

        @tool
        def add_note(self, text: str) -> list:
            return [text]

        def reward(self, transcript):
            return self.ending == "happy"

    game = await start(Story, {})
    assert await game.call("add_note", text="a") == ["a"] and (await game.outcome()).reward == 1
