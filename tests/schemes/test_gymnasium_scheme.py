"""`gymnasium:`, and with it what all schemes share."""

import json
import random
import sys
import time

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from tests.support.processes import tokengym
from tests.support.served import app_of, served
from tokengym import sdk
from tokengym.environments import check_environment
from tokengym.environments.integrations import seeded
from tokengym.errors import UsageError
from tokengym.testing import ScriptedEngine, assert_exact

LAKE = "gymnasium:FrozenLake-v1"
TO_THE_GOAL = ["Down, so 1", "1", "2", "2", "1", "Not 0 but 2."]


class Dice(gymnasium.Env):
    """Ignores its seed, and draws on both global generators."""

    observation_space, action_space = spaces.Text(80), spaces.Text(5)

    def reset(self, *, seed=None, options=None):
        self.rolls = 0
        return self._roll(), {}

    def step(self, action):
        self.rolls += 1
        while action == "spin":
            pass
        if len(action) > 20 or action == "boom":
            raise ValueError(action)
        return self._roll(), len(action), self.rolls == 3, False, {}

    def _roll(self):
        first = random.random()
        time.sleep(0.001)  # so that another episode's thread runs
        return f"{first} {np.random.random()} {random.random()}"


def play(env, script=TO_THE_GOAL, tasks=1, **options):
    return sdk.rollout(env, ScriptedEngine(script).policy(), tasks, **{"seed": 0} | options)


def newest(game):
    """Releases of gymnasium differ in their versions of a game."""
    return max(id_ for id_ in gymnasium.registry if id_.startswith(f"{game}-v"))


def seen(episode):
    return [message["content"] for message in episode.messages if message["role"] == "user"]


@pytest.mark.parametrize("game", ["FrozenLake", "Blackjack", "CliffWalking", "Taxi"])
def test_the_same_actions_give_what_gymnasium_gives(game):
    name = newest(game)
    env = gymnasium.make(name, max_episode_steps=12)
    engine = ScriptedEngine([str(action) for action in random.Random(0).choices(range(env.action_space.n), k=12)])
    batch = sdk.rollout(f"gymnasium:{name}", engine.policy(), 6, seed=1, env_options={"max_episode_steps": "12"})
    for episode in batch:
        observations, rewards = [env.reset(seed=episode.task["seed"])[0]], []
        for action in engine.script:
            observation, reward, terminated, truncated, _ = env.step(int(action))
            observations, rewards = [*observations, observation], [*rewards, reward]
            if terminated or truncated:
                break
        assert seen(episode) == [json.dumps(observation) for observation in observations]
        assert ([turn.reward for turn in episode.turns], episode.reward) == (rewards, sum(rewards))
        assert (episode.stop_reason, episode.metrics["truncated"]) == ("done", not terminated)
    assert_exact(batch, engine.log)


def test_a_reply_that_is_no_action_is_told_so_and_costs_something():
    options = {"is_slippery": "false", "render_mode": "ansi", "system": "Cross the lake."}
    (episode,) = play(LAKE, ["Down!", "4", "1.5", *TO_THE_GOAL], env_options=options)
    assert (episode.reward, episode.metrics["invalid_replies"]) == (1 - 3, 3)
    assert seen(episode)[0] == "0\n\n[S]FFF\nFHFH\nFFFH\nHFFG" and "from 0 to 3" in seen(episode)[1]
    assert episode.messages[0]["content"].startswith("Cross the lake.")


def test_running_on_is_no_way_out_of_steps_that_cost():
    script = ["Hm, " * 9, "0", "0"]
    (episode,) = play(f"gymnasium:{newest('CliffWalking')}", script, max_tokens=4, max_steps=3, on_length="continue")
    assert (episode.reward, len(episode.turns)) == (-3, 3)


def test_text_outside_the_space_is_a_mistake_only_if_the_environment_fails_on_it():
    (episode,) = play(Dice(), ["go north", "x" * 21, "boom"])
    assert [turn.reward for turn in episode.turns[:2]] == [8, -1] and "ValueError: boom" in episode.error


def test_a_group_shares_its_task_though_the_environment_uses_the_global_generators():
    before = random.getstate(), np.random.get_state()[1].tolist()
    batch = play(Dice(), "go", tasks=3, group_size=8)
    assert [len({tuple(seen(episode)) for episode in group}) for group in batch.groups] == [1, 1, 1]
    assert len({text for episode in batch for text in seen(episode)}) == 3 * 4
    assert before == (random.getstate(), np.random.get_state()[1].tolist())
    check_environment(Dice())


def test_an_endless_step_fails_its_own_episode_and_no_other(monkeypatch):
    monkeypatch.setattr(seeded, "LONGEST_TURN_SECONDS", 1.0)
    moves = iter(["spin", "go", "go", "go"])
    batch = play(Dice(), lambda prompt: next(moves), group_size=2)
    assert sorted(str(episode.error or episode.reward)[-18:] for episode in batch) == ["6.0", "stopped after 1 s."]


def test_it_plays_in_mixes_rows_streams_workers_and_on_a_server():
    def outcomes(batch):
        return [(episode.env, episode.reward, episode.messages) for episode in batch]

    mix = sdk.Tasks.mix({sdk.Tasks(): 1, sdk.Tasks(env=Dice()): 1, sdk.Tasks(env="gymnasium:Taxi"): 1}).limit(3)
    options = {"env_options": {f"{LAKE}.is_slippery": False, "gymnasium:Taxi.max_episode_steps": 2}}
    here = play(LAKE, tasks=mix, **options)
    assert [(e.env, len(e.turns)) for e in here] == [(LAKE, 6), ("gymnasium:Dice", 3), ("gymnasium:Taxi", 2)]
    assert outcomes(play(LAKE, tasks=mix, workers=1, **options)) == outcomes(here)
    rows = [{"env": LAKE, "seed": 1}, {"env": "gymnasium:Blackjack-v1", "seed": 2}]
    streamed = sorted(sdk.stream(LAKE, ScriptedEngine("1").policy(), rows), key=lambda group: group[0].group)
    with served(app_of(LAKE, "gymnasium:Blackjack-v1")) as url:
        assert outcomes(play(url, "1", rows)) == outcomes(group[0] for group in streamed)
        with pytest.raises(UsageError, match="only be set where the server starts"):
            play(url, env_options={"is_slippery": False})
    check_environment(LAKE)


def test_the_command_line_takes_a_scheme():
    done = tokengym("tasks", LAKE, "-n", 2, "--mix", f"{LAKE}=1", "--mix", "gymnasium:Taxi=1", "--split", "validation")
    assert [json.loads(line).get("env") for line in done.stdout.splitlines()] == [None, "gymnasium:Taxi"], done.stderr


@pytest.mark.filterwarnings("ignore:.*not in the possible render_modes")
@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("gymnasium:frozenlak-v1", {}, "Did you mean 'FrozenLake-v1'"),
        ("gym:FrozenLake-v1", {}, "the scheme is `gymnasium:`"),
        ("reasoning_gym:chain_sum", {}, "the scheme is `reasoning-gym:`"),
        ("textarena:", {}, "as in textarena:TicTacToe-v0"),
        ("gymnasium:CartPole-v1", {}, r"not a Box of shape \(4,\).*TransformObservation"),
        ("gymnasium:Pendulum-v1", {}, "Text or a Discrete space, not in a Box"),
        (LAKE, {"render_mode": "human"}, "draws a window"),
        (LAKE, {"render_mode": "asni"}, "Did you mean 'ansi'"),
        (gymnasium.make(LAKE.partition(":")[2], render_mode="human"), {}, "draws a window"),
        (Dice, {}, "Pass one instance"),
        (gymnasium.make_vec("FrozenLake-v1", 2), {}, "Pass one instance"),
        ("envs:Lake", {}, "No module named 'envs'$"),
        (LAKE, {"is_slipery": False}, "Did you mean 'is_slippery'"),
        (LAKE, {"is_slippery": "maybe"}, "such as True, not 'maybe'"),
        (LAKE, {"map_name": "9x9"}, "Cannot load gymnasium:FrozenLake-v1: KeyError"),
    ],
)
def test_what_cannot_be_played_is_refused_before_any_episode(env, options, message):
    with pytest.raises(UsageError, match=message):
        play(env, env_options=options)


@pytest.mark.parametrize("scheme", ["textarena", "reasoning-gym", "verifiers", "openenv", "mcp"])
def test_a_missing_extra_names_its_install_command(scheme, monkeypatch):
    monkeypatch.setitem(sys.modules, {"openenv": "websockets"}.get(scheme, scheme.replace("-", "_")), None)
    with pytest.raises(UsageError, match=rf'pip install "\.\[{scheme}\]"'):
        play(f"{scheme}:any")


def test_a_module_with_a_schemes_name_is_still_a_module(tmp_path):
    (tmp_path / "verifiers.py").write_text("from tokengym.environments.wordle import Wordle\n")
    assert "custom_target" in tokengym("tasks", "verifiers:Wordle", "-n", 1, cwd=tmp_path).stdout
