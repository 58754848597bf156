"""The gateway between real programs: the `openai` client and vLLM; NeMo Gym and Dynamo. Run with -s for figures."""

import contextlib
import itertools
import json
import os
import subprocess
import sys

import httpx
import pytest

from tests.support.dynamo import dynamo_server
from tests.support.gateway import as_record, extends, openai_client, play_wordle
from tests.support.nemo_gym import block, gym_agent, gym_data, gym_server, post
from tests.support.nemo_rl import REASONING
from tests.support.processes import ROOT, TOKENGYM, free_port, running
from tests.support.programs import SMALL_MODEL, python_env
from tests.support.scripted_engine import ScriptedEngine, wordle_script
from tests.support.served import app_of, served
from tests.support.tokenizers import nemotron_tokenizer
from tokengym import sdk
from tokengym.server.gateway import Gateway, GatewaySettings


def test_an_openai_agent_plays_wordle_on_real_vllm_with_exact_logprobs(vllm_url, tmp_path):
    port, out = free_port(), tmp_path / "out.jsonl"
    url = f"http://127.0.0.1:{port}"
    command = [*TOKENGYM, "gateway", "--url", vllm_url, "--port", port, "--out", out, "--on-edit", "error"]
    play = {"max_turns": 3, "env_options": {"examples": True}, "max_tokens": 40, "temperature": 0.7}
    with running(command, f"{url}/health", timeout=600), served(app_of("wordle")) as wordle:
        for seed, stream in enumerate([False, True]):
            client = openai_client(url, default_headers={"X-Session-ID": f"game-{seed}"})
            reward = play_wordle(client, wordle, "chump", stream=stream, seed=seed, **play)
            as_record(httpx.post(f"{url}/sessions/game-{seed}/finish", json={"reward": reward}, timeout=600))
    batch = sdk.load(out)
    assert [(len(episode.turns), len(episode.segments)) for episode in batch] == [(3, 1), (3, 1)]
    assert all(any(message["role"] == "tool" for message in episode.messages[-5:]) for episode in batch)
    result = sdk.verify(batch, SMALL_MODEL)
    print(f"\nopenai agent, gateway, vLLM: largest gap {result.max_gap:.1e} over {result.tokens} tokens")
    assert result.ok and result.max_gap < 1e-3


@pytest.fixture(scope="module")
def chain():
    """Gym's agents, the worker's engine, and the paths that the gateway was asked for.

    Two gateways take turns, so that neither has handed out the token fields that it gets back.
    """
    tokenizer, paths = nemotron_tokenizer(), []
    turns = [*wordle_script(reasoning=REASONING), REASONING + "I have won."]
    engine = ScriptedEngine(tokenizer, lambda _, request: turns[request.prompt_ids.count(tokenizer.eos_token_id)])
    with contextlib.ExitStack() as stack:
        dynamo = stack.enter_context(dynamo_server(tokenizer, engine))
        policies = [sdk.Policy.dynamo(dynamo.url, tokenizer=tokenizer) for _ in range(2)]
        gateways = [Gateway(policy, GatewaySettings(token="key", on_edit="error")) for policy in policies]
        rota = itertools.cycle(gateways)

        async def front(scope, receive, send):
            if scope["type"] == "http":
                paths.append(scope["path"])
                return await next(rota)(scope, receive, send)
            async with gateways[0].running():
                return await gateways[1](scope, receive, send)

        model = {"base_url": f"{stack.enter_context(served(front))}/v1", "api_key": "key", "model": "scripted"}
        model |= {"return_token_id_information": True, "uses_reasoning_parser": True}
        links = {
            "resources_server": {"type": "resources_servers", "name": "wordle"},
            "model_server": {"type": "responses_api_models", "name": "policy_model"},
        }
        wordle = httpx.URL(stack.enter_context(served(app_of("wordle"))))
        kinds = "simple_agent", "gymnasium_agent"
        config = {kind: block("responses_api_agents", kind, max_steps=30, **links) for kind in kinds}
        config["wordle"] = block("resources_servers", "wordle", wordle.port, domain="games")
        config["policy_model"] = block("responses_api_models", "vllm_model", **model)
        module = "responses_api_models.vllm_model.app"
        stack.enter_context(gym_server(config, "policy_model", "serve", module, "VLLMModel"))
        yield {kind: stack.enter_context(gym_agent(config, kind, kind)) for kind in kinds}, engine, paths


@pytest.mark.parametrize("inline_ids", [False, True])
@pytest.mark.parametrize("agent, turns", [("simple_agent", 7), ("gymnasium_agent", 6)])
def test_nemo_gym_gets_contiguous_ids_from_dynamo_with_no_call_to_tokenize(chain, agent, turns, inline_ids):
    agents, engine, paths = chain
    del engine.log[:], paths[:]
    row = json.loads(gym_data("wordle").read_text().splitlines()[0]) | {"custom_target": "chump"}
    if inline_ids:
        row["responses_create_params"]["metadata"] = {"extra_body": json.dumps({"return_token_ids": True})}
    rollout = post(f"{agents[agent]}/run", row)
    output = rollout["response"]["output"]
    items = [item for item in output if item.get("generation_token_ids")]
    assert rollout["reward"] == pytest.approx(0.63)
    assert paths == ["/v1/chat/completions"] * turns
    assert sum(item["type"] == "reasoning" for item in output) == turns
    assert all(extends(later, earlier) for earlier, later in itertools.pairwise(items))
    assert [(i["prompt_token_ids"], i["generation_token_ids"], i["generation_log_probs"]) for i in items] == [
        (sent.prompt_ids, got.token_ids, got.logprobs) for sent, got in engine.log
    ]
    assert engine.tokenizer.decode(items[-1]["prompt_token_ids"]).count(REASONING) == turns - 1
    print(f"\n{agent}: {len(items)} contiguous turns, {sum(len(i['generation_token_ids']) for i in items)} tokens")


def test_the_hosted_policy_and_the_gateway_work_with_the_openai_release_that_nemo_gym_pins():
    packages = next(python_env("openai", "openai==2.44.0").parents[1].glob("lib/*/site-packages"))
    tests = ["tests/gateway/test_hosted.py", "tests/gateway/test_wire.py", "-k", "not command"]
    script = f"import openai, pytest; assert openai.__version__ == '2.44.0'; raise SystemExit(pytest.main({tests}))"
    env = os.environ | {"PYTHONPATH": str(packages)}
    done = subprocess.run([sys.executable, "-c", script], env=env, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-1000:]
