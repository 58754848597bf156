"""Real NeMo Gym 0.7.0 against our server, and our SDK against its servers. Only the model is scripted."""

import asyncio
import json
import os
import random
import subprocess
from pathlib import Path

import httpx
import pytest
from aiohttp import web

from tests.support.nemo_gym import WORDS, block, environ_for, gym_agent, gym_data, gym_server, in_gym, post, url_of
from tests.support.processes import running
from tests.support.programs import UV, nemo_gym_python
from tests.support.scripted_engine import ScriptedEngine, assert_exact, call_text, serving, wordle_script
from tests.support.served import PARITY_GUESSES, app_of, gym_call, gym_response, gym_row, gym_text, served
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk
from tokengym.cli.nemo_gym import nemo_gym
from tokengym.cli.tasks import tasks
from tokengym.environments import registry

ENVS = ("wordle", "helpdesk", "function_calling")


@pytest.fixture(scope="module")
def model():
    """(port, turns): a model server that says the turns put in the list, and then a closing word."""
    turns = []

    async def respond(_):
        return web.json_response(gym_response(*(turns.pop(0) if turns else [gym_text("Done.")])))

    app = web.Application()
    app.router.add_post("/{prefix:.*}v1/responses", respond)
    with serving(app) as url:
        yield httpx.URL(url).port, turns


@pytest.fixture(scope="module")
def config(model):
    ours = {"type": "resources_servers", "name": "ours"}
    links = {"resources_server": ours, "model_server": {"type": "responses_api_models", "name": "policy_model"}}
    typed = {"resources_server": ours, "agent_server": {"type": "responses_api_agents", "name": "simple_agent"}}
    limits = {"default_episode_timeout_seconds": 600, "cleanup_timeout_seconds": 60}
    return {
        "ours": block("resources_servers", "ours", domain="agent"),
        "policy_model": block("responses_api_models", "scripted", model[0]),
        "simple_agent": block("responses_api_agents", "simple_agent", max_steps=30, **links),
        "gymnasium_agent": block("responses_api_agents", "gymnasium_agent", max_steps=30, **links),
        "typed": block(
            "environment_servers", "single_agent_turn", resources_tool_transports=["direct_http"], **typed, **limits
        ),
        "wordle": block("resources_servers", "wordle", domain="games"),
        "counter": block("resources_servers", "example_session_state_mgmt", domain="agent"),
    }


@pytest.fixture(scope="module")
def agents(config):
    with (
        gym_agent(config, "simple_agent", "simple_agent") as simple,
        gym_agent(config, "gymnasium_agent", "gymnasium_agent") as gymnasium,
    ):
        yield {"simple_agent": simple, "gymnasium_agent": gymnasium}


@pytest.fixture(scope="module")
def gym_wordle(config):
    with gym_server(config, "wordle", "wordle", WORDS) as url:
        yield url


def ours(config, env):
    return served(app_of(env), httpx.URL(url_of(config, "ours")).port)


async def solved(env, row, stop_at_text):
    """The solver's turns as a model's output items, its outcome in process, and whether it got to the end."""
    session, turns, done = registry.load(env).open(row), [], False
    transcript = list((await session.start()).messages)
    while not done:
        reply = await session.solve(0)
        step = await session.step(reply)
        turns.append(
            [gym_call(call.name, call.arguments, call.id) for call in reply.calls] or [gym_text(reply.content)]
        )
        transcript, done = [*transcript, reply.to_message(), *step.messages], step.done
        if stop_at_text and not reply.calls:
            break
    return turns, await session.finish(transcript), done


def guesses(words):
    return [[gym_call("submit_guess", {"guess": word}, word)] for word in words]


@pytest.mark.parametrize("agent", ["simple_agent", "gymnasium_agent"])
@pytest.mark.parametrize("env", ENVS)
def test_its_agents_finish_episodes_with_the_rewards_of_those_in_process(config, agents, model, env, agent, tmp_path):
    tasks(env, "30", form="nemo-gym", out=tmp_path / "rows.jsonl")
    rollouts = []
    with ours(config, env):
        for index, row in enumerate(map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines())):
            model[1][:], outcome, done = asyncio.run(solved(env, row, stop_at_text=agent == "simple_agent"))
            assert (outcome.reward > 0) == done
            rollouts.append(post(f"{agents[agent]}/run", row) | {"_ng_task_index": index})
            assert rollouts[-1]["reward"] == pytest.approx(outcome.reward)
            assert outcome.metrics.items() <= rollouts[-1].get("info", rollouts[-1]).items()
        summary = post(f"{agents[agent]}/aggregate_metrics", {"verify_responses": rollouts})
    assert summary["key_metrics"]["mean/reward"] == pytest.approx(sum(r["reward"] for r in rollouts) / 30)
    print(env, agent, "won", sum(r["reward"] > 0 for r in rollouts), "of 30")


@pytest.mark.parametrize("agent", ["simple_agent", "gymnasium_agent"])
def test_its_own_row_plays_and_a_model_cannot_start_again(config, agents, model, agent):
    row = json.loads(gym_data("wordle").read_text().splitlines()[0])
    cheats = [[gym_call(name, {"custom_target": "moist"})] for name in ("seed_session", "verify", "reset", "v1/tasks")]
    model[1][:] = guesses(PARITY_GUESSES[:1]) + cheats + guesses(PARITY_GUESSES[1:])
    with ours(config, "wordle"):
        rollout = post(f"{agents[agent]}/run", row)
    assert rollout["reward"] == pytest.approx(0.63)
    shown = [item["output"] for item in rollout["response"]["output"] if item["type"] == "function_call_output"]
    assert "chump" not in " ".join(shown[:9]).lower()


def test_its_environment_server_plays_a_typed_session(config, agents, model):
    task = {"task_id": {"taskset": "wordle", "task_id": "0"}, "task_input": gym_row(custom_target="chump")}
    model[1][:] = guesses(PARITY_GUESSES)
    module, name = "environment_servers.single_agent_turn.app", "SingleAgentTurnEnvironmentServer"
    with ours(config, "wordle"), gym_server(config, "typed", "serve", module, name) as url:
        result = post(f"{url}/run", {"episode_id": {"rollout_id": "0-0"}, "task": task})["result"]
    assert (result["reward"], result["won"]) == (pytest.approx(0.63), 1)


@pytest.mark.parametrize("base", ["", "/envs/helpdesk"])
def test_its_session_conformance_check_passes(base):
    task = next(registry.load("helpdesk" if base else "wordle").make_tasks("train", 0))
    with served(app_of(*ENVS)) as url:
        in_gym("conformance", url + base, json.dumps(task))


def test_aggregates_equal_its_own():
    rng = random.Random(0)
    rollouts = [
        {"_ng_task_index": n // 4, "_ng_rollout_index": n % 4, "reward": rng.random(), "mask_sample": n == 5}
        for n in range(24)
    ]
    theirs = json.loads(in_gym("aggregate", json.dumps(rollouts)).splitlines()[-1])
    with served(app_of()) as url:
        mine = post(f"{url}/aggregate_metrics", {"verify_responses": rollouts})
    assert mine["key_metrics"] == pytest.approx(theirs["key_metrics"])
    levels = [
        [one["agent_metrics"], *one["group_level_metrics"], *one["repeat_level_metrics"]] for one in (mine, theirs)
    ]
    for got, expected in zip(*levels, strict=True):
        shared = got.keys() & expected.keys()
        assert len(shared) >= 6
        assert {key: got[key] for key in shared} == pytest.approx({key: expected[key] for key in shared}, abs=1e-3)


def test_its_launcher_code_finds_builds_and_starts_our_folder(model, tmp_path):
    nemo_gym(out=tmp_path, train="5", validation="1")
    cache = subprocess.run([UV, "cache", "dir"], capture_output=True, text=True, check=True).stdout.strip()
    overrides = {"policy_model": block("responses_api_models", "scripted", model[0]), "uv_cache_dir": cache}
    overrides |= {key: str(tmp_path / key) for key in ("uv_venv_dir", "results_dir", "cache_dir")}
    planned = json.loads(in_gym("plan", "tokengym_wordle", json.dumps(overrides), cwd=tmp_path).splitlines()[-1])
    config = planned["config"]
    path = os.pathsep.join([str(nemo_gym_python().resolve().parent), str(UV.parent), os.environ["PATH"]])
    env = environ_for(config, "tokengym_wordle") | {"PATH": path, "UV_PYTHON_DOWNLOADS": "never"}
    row = json.loads(Path(tmp_path, "resources_servers/tokengym_wordle/data/example.jsonl").read_text().split("\n")[0])
    model[1][:] = guesses([row["custom_target"]])
    with (
        running(["bash", "-c", planned["command"]], url_of(config, "tokengym_wordle"), env=env, timeout=1200),
        gym_agent(config, row["agent_ref"]["name"], "gymnasium_agent") as agent,
    ):
        assert post(f"{agent}/run", row)["reward"] == pytest.approx(1.6)


def scripted(script):
    engine = ScriptedEngine(hazard_tokenizer(), script)
    return sdk.Policy(engine, tokenizer=hazard_tokenizer(), thinking=False), engine


def test_our_sdk_plays_its_wordle(gym_wordle):
    policy, engine = scripted(wordle_script())
    batch = sdk.rollout(gym_wordle, policy, tasks=gym_data("wordle"), group_size=2, seed=0)
    assert [(e.env, e.stop_reason) for e in batch] == [("wordle", "done")] * 10
    for episode in batch:
        won = episode.task["custom_target"] == "chump"
        assert (episode.reward, episode.metrics["won"]) == (pytest.approx(0.63 * won), won)
    assert_exact(batch, engine.log)


def test_our_sdk_plays_a_server_of_its_with_tool_routes(config):
    calls = [call_text("increment_counter", count=count) for count in (1, "many", 2)]
    policy, engine = scripted([*calls, call_text("verify"), call_text("get_counter_value"), "That is the count."])
    module, name = "resources_servers.example_session_state_mgmt.app", "StatefulCounterResourcesServer"
    with gym_server(config, "counter", "serve", module, name) as url:
        batch = sdk.rollout(url, policy, tasks=gym_data("example_session_state_mgmt"), group_size=2, seed=0)
    assert [e.reward for e in batch] == [float(e.task["expected_count"] == e.task["initial_count"] + 3) for e in batch]
    assert {e.reward for e in batch} == {0, 1}
    assert_exact(batch, engine.log)


def random_call(rng, words, target, earlier):
    word = rng.choice(words)
    near = rng.choice([w for w in rng.sample(words, 300) if len(set(w) & set(target)) > 1] or [word])
    guess = rng.choices(
        [
            word,
            near,
            target,
            rng.choice(earlier or [word]),
            f" {word.upper()}\n",
            "qzxqz",
            word[:3],
            "",
            "naïve",
            "12345",
        ],
        [4, 6, 3, 2, 1, 1, 1, 0.3, 0.3, 0.3],
    )[0]
    earlier.append(guess)
    bad = rng.choice(
        [{}, {"guess": 5}, {"guess": None}, {"word": word}, {"guess": [word]}, '{"guess": "cr', "[]", "null"]
    )
    choices = [
        ("submit_guess", {"guess": guess}),
        ("submit_guess", {"guess": guess, "why": "a hunch"}),
        ("check_word_validity", {"word": guess}),
        ("get_game_state", rng.choice([{}, ""])),
        (rng.choice(["submit_guess", "check_word_validity"]), bad),
        ("give_hint", {}),
    ]
    return rng.choices(choices, [12, 1, 2, 2, 2, 0.5])[0]


def unworded(result):
    return {key: value is not None if key in ("error", "reason") else value for key, value in result.items()}


def test_500_random_games_equal_its_wordle(gym_wordle):
    rng = random.Random(0)
    words = [word for word in WORDS.read_text().split() if len(word) == 5 and word.isalpha()]
    compared, rewards = 0, []
    with served(app_of()) as url, httpx.Client(base_url=gym_wordle) as theirs, httpx.Client(base_url=url) as mine:
        for _ in range(500):
            row, earlier = gym_row(custom_target=rng.choice(words), max_turns=rng.choice([6, 6, 6, 3, 12])), []
            for client in (theirs, mine):
                client.post("/reset", json=row).raise_for_status()
            mine.post("/seed_session", json=row).raise_for_status()
            expected = {"terminated": False}
            while not expected["terminated"]:
                count = rng.choices([1, 2, 3, 0], [20, 3, 1, 0.3])[0]
                calls = [random_call(rng, words, row["custom_target"], earlier) for _ in range(count)]
                items = [gym_call(*call, f"call{n}") for n, call in enumerate(calls)] or [gym_text("I give up.")]
                expected, got = [
                    client.post("/step", json=row | {"response": gym_response(*items)}).json()
                    for client in (theirs, mine)
                ]
                results = list(map(unworded, expected["info"].pop("results")))
                assert [unworded(json.loads(item["output"])) for item in got["info"]["tool_outputs"]] == results, calls
                assert (got["reward"], got["terminated"]) == (pytest.approx(expected["reward"]), expected["terminated"])
                expected["info"].pop("tool_outputs", None)
                assert expected["info"].items() <= got["info"].items()
                for item, result in zip(items, results, strict=False):  # the same game, by a route for each tool
                    routed = mine.post(f"/{item['name']}", content=item["arguments"]).json()
                    routed.pop("code", None)
                    assert unworded(routed) == result, calls
                compared += len(results)
            verdict = mine.post("/verify", json=row | {"response": gym_response()}).json()
            assert verdict["reward"] == pytest.approx(expected["reward"])
            rewards.append(round(verdict["reward"], 6))
    print(f"{compared} results and 500 rewards ({len(set(rewards))} distinct, {rewards.count(0)} losses) are equal")
    assert len(set(rewards)) > 50


def test_its_function_calling_rows_play_as_they_are():
    batch = sdk.rollout("function_calling", sdk.Policy.solver(), gym_data("xlam_fc"))
    assert [episode.reward for episode in batch] == [1] * 5
