import copy
from dataclasses import dataclass

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from tokengym.environments import GymnasiumEnv, ToolEnvironment, tool
from tokengym.errors import EnvError, UsageError

WORDLE = "tokengym.environments:Wordle-v0"
pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("name", ["Wordle-v0", "FunctionCalling-v0", "Helpdesk-v0"])
def test_check_env_has_no_warning(name):
    check_env(gymnasium.make(f"tokengym.environments:{name}").unwrapped)


def test_a_game_of_wordle():
    env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make(WORDLE, render_mode="ansi"))
    env.reset(seed=0, options={"target": "CHUMP"})
    first, reward, terminated, truncated, info = env.step("crane")
    assert (reward, terminated, truncated, info["feedback"], info["target_word"]) == (0, False, False, "G____", None)
    assert "\x1b[30;42m C " in env.render() and "Guesses left: 5" in env.render()
    *_, (_, reward, terminated, _, info) = (env.step(word) for word in ("moist", "build", "foggy", "whelp", "chump"))
    assert terminated and reward == info["episode"]["r"] == 0.63
    assert first[0].tolist() == [[3, 18, 1, 14, 5], [3, 1, 1, 1, 1]] and not first[1:].any()
    assert env.unwrapped.step("chump")[1] == 0, "a win is paid once"


def test_an_invalid_guess_shows_as_a_spent_turn_and_options_pass_through():
    env = gymnasium.make(WORDLE, word_length=4, max_turns=1)
    env.reset(seed=0)
    observation, _, terminated, _, info = env.step("not a word")
    assert observation.tolist() == [[[0] * 4, [1] * 4]] and terminated and not info["valid"]
    with pytest.raises(UsageError, match="Did you mean 'target'"):
        env.reset(options={"targt": "word"})


def test_a_seed_picks_one_secret_and_a_copy_plays_alone():
    def secret(seed):
        env = gymnasium.make(WORDLE, max_turns=1)
        env.reset(seed=seed)
        twin = copy.deepcopy(env)
        assert twin.step("coins")[0].any()
        return env.step("coins")[4]["target_word"]

    assert secret(7) == secret(7) != secret(8)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_make_vec(mode):
    envs = gymnasium.make_vec(
        WORDLE, 2, vectorization_mode=mode, vector_kwargs={"context": "spawn"} if mode == "async" else {}
    )
    envs.reset(seed=0, options={"target": "chump"})
    observations, rewards, terminated, _, infos = envs.step(("chump", "zzzzz"))
    assert observations in envs.observation_space and observations[0, 0, 1].tolist() == [3] * 5
    assert (rewards.tolist(), terminated.tolist(), infos["feedback"][0]) == ([1.6, 0], [True, False], "GGGGG")
    assert envs.step(envs.action_space.sample())[4]["valid"][1]
    envs.close()


def test_observation_wrappers():
    env = gymnasium.wrappers.FlattenObservation(gymnasium.wrappers.FrameStackObservation(gymnasium.make(WORDLE), 2))
    env.reset(seed=0)
    assert np.count_nonzero(env.step("crane")[0]) == 10


def test_the_generic_adapter_takes_calls_and_text():
    env = GymnasiumEnv("wordle")
    messages, info = env.reset(options={"task": {"custom_target": "chump"}})
    assert messages[-1]["role"] == "user" and len(info["tools"]) == 3
    assert "Unknown tool" in env.step({"name": "cheat"})[0][0]["content"]
    with pytest.raises(UsageError, match="An action is"):
        env.step(5)
    calls = [{"name": "submit_guess", "arguments": {"guess": word}} for word in ("crane", "chump")]
    messages, reward, terminated, truncated, metrics = env.step(calls)
    assert (len(messages), reward, terminated, truncated, metrics["won"]) == (2, 1.8, True, False, 1)
    env.reset(seed=0)
    assert env.step("I give up.")[1:4] == (0, True, False)


def test_the_generic_adapter_in_a_vector():
    envs = gymnasium.make_vec("tokengym.environments:Helpdesk-v0", 2, vectorization_mode="sync")
    envs.reset(seed=0)
    assert [messages[0]["role"] for messages in envs.step(envs.action_space.sample())[0]] == ["tool", "tool"]


def test_the_generic_adapter_truncates_and_always_closes():
    closed = []

    @dataclass
    class Task:
        divisor: int

    class Divides(ToolEnvironment):
        task: Task

        def prompt(self):
            return "Go."

        @tool
        def divide(self) -> None:
            self.add_reward(1 / self.task.divisor)

        def reward(self, transcript):
            return 10

        def close(self):
            closed.append(self.task.divisor)

    env = GymnasiumEnv(Divides, max_steps=2)
    env.reset(options={"task": 2})
    assert [env.step({"name": "divide"})[1:4] for _ in range(2)] == [(0.5, False, False), (10.5, False, True)]
    env.reset(options={"task": 3})
    env.reset(options={"task": 0})
    with pytest.raises(EnvError):
        env.step({"name": "divide"})
    assert closed == [2, 3, 0]


def test_a_step_before_a_reset_is_refused():
    with pytest.raises(gymnasium.error.ResetNeeded):
        gymnasium.make("tokengym.environments:Wordle-v0").step("crane")
