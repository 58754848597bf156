"""The steps for NeMo RL in the manual, as far as they go without it, and its own reading of a rollout."""

import ast
import contextlib
import json
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import yaml
from aiohttp import web

from tests.support.dynamo import dynamo_python, dynamo_server
from tests.support.nemo_gym import environ_for, gym_agent, gym_server, in_gym, post, url_of
from tests.support.nemo_rl import nemo_rl_checkout, play_wordle
from tests.support.processes import ROOT, free_port, running, tokengym
from tests.support.programs import UV, nemo_gym_python, python_env
from tests.support.scripted_engine import GUESSES, ScriptedEngine, call_text, serving, wordle_script
from tests.support.tokenizers import nemotron_tokenizer
from tokengym.training.nemo_rl import to_gym_rollout

EXAMPLE = ROOT / "examples" / "nemo_rl"


def token_wrapper(health):
    """Stands for the one that NeMo RL gives to Gym. The gateway asks it for nothing but the frontend's address."""

    async def answer(_):
        return web.json_response(health)

    app = web.Application()
    app.router.add_get("/health", answer)
    return serving(app)


def use_pinned_versions(patch):
    """Runs the Gym and the Dynamo that NeMo RL pins, in place of the newest ones."""
    gym = nemo_rl_checkout() / "3rdparty/Gym-workspace/Gym"
    gym_python = python_env("nemo-rl-gym", "-e", str(gym), python=nemo_gym_python().resolve())
    patch.setattr("tests.support.nemo_gym.nemo_gym_python", lambda: gym_python)
    patch.setattr("tests.support.dynamo.dynamo_python", partial(dynamo_python, "1.3.0.post1"))


@pytest.fixture(scope="module", params=["newest", "pinned"])
def played(request, tmp_path_factory):
    """A row, Gym's rollout of it and the engine's log. Gym's launcher code starts our servers, from the example."""
    home, tokenizer = tmp_path_factory.mktemp("gym"), nemotron_tokenizer()
    tokenizer.save_pretrained(model := home / "model")
    turns = [*wordle_script(), "I have won."]
    engine = ScriptedEngine(tokenizer, lambda _, request: turns[request.prompt_ids.count(tokenizer.eos_token_id)])
    assert tokengym("nemo-gym", "wordle", "--agent", "simple_agent", "--max-steps", 12, "--out", home).returncode == 0
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        if is_pinned := request.param == "pinned":
            use_pinned_versions(patch)
        patch.setenv("NEMO_GYM_EXTRA_ROOTS", f"{home}:{EXAMPLE}")
        patch.setenv("TOKENGYM_PYTHON", sys.executable)
        patch.setenv("UV_PYTHON_DOWNLOADS", "never")
        patch.setenv("PATH", f"{nemo_gym_python().resolve().parent}:{UV.parent}", prepend=":")
        loopback = {"DYN_TCP_RESPONSE_STREAM_HOST": "lo"} if is_pinned else {}  # Dynamo 1.3 takes an interface
        dynamo = stack.enter_context(dynamo_server(tokenizer, engine, model=str(model), env=loopback))
        wrapper = stack.enter_context(token_wrapper({"status": "ok", "dynamo_frontend_base_url": f"{dynamo.url}/v1"}))
        given = yaml.safe_load((EXAMPLE / "grpo_wordle.yaml").read_text())["env"]["nemo_gym"]
        given |= {"policy_base_url": [f"{wrapper}/v1"], "policy_model_name": str(model), "policy_api_key": "none"}
        given |= {key: str(home / key) for key in ("uv_venv_dir", "results_dir", "cache_dir")}
        given["tokengym_gateway"]["responses_api_models"]["tokengym_gateway"]["port"] = free_port()
        given["uv_cache_dir"] = subprocess.check_output([UV, "cache", "dir"], text=True).strip()
        if not is_pinned:
            del given["tokengym_wordle_environment_server"]
        plan = "plan_all_pinned" if is_pinned else "plan_all"
        config, commands = json.loads(in_gym(plan, json.dumps(given), cwd=home).splitlines()[-1])
        for name, route in ("tokengym_gateway", "/health"), ("tokengym_wordle", ""):
            ready, env = url_of(config, name) + route, environ_for(config, name)
            stack.enter_context(running(["bash", "-c", commands[name]], ready, env=env, timeout=1200))
        stack.enter_context(
            gym_server(config, "policy_model", "serve", "responses_api_models.vllm_model.app", "VLLMModel")
        )
        agent = stack.enter_context(gym_agent(config, "wordle_simple_agent", "simple_agent"))
        rows = (home / "resources_servers/tokengym_wordle/data/train.jsonl").read_text().splitlines()
        row = json.loads(rows[0]) | {"custom_target": "chump"}
        return row, post(f"{agent}/run", row), engine.log


def test_gym_finds_the_frontend_with_no_address_given_and_gets_exact_tokens(played, request):
    _, rollout, log = played
    # With the pinned versions, a 64-bit logprob can come back changed in its last bit.
    rounding = 1e-15 if request.node.callspec.params["played"] == "pinned" else 0
    items = [item for item in rollout["response"]["output"] if item.get("generation_token_ids")]
    assert (rollout["won"], len(items)) == (1, 7)
    assert [(i["prompt_token_ids"], i["generation_token_ids"], i["generation_log_probs"]) for i in items] == [
        (sent.prompt_ids, got.token_ids, pytest.approx(got.logprobs, rel=rounding, abs=0)) for sent, got in log
    ]
    assert nemotron_tokenizer().decode(items[0]["prompt_token_ids"]).endswith("<think></think>")


def test_another_back_end_is_refused_at_the_start():
    with token_wrapper({}) as url:
        config = {"policy_base_url": [f"{url}/v1"], "gateway": {"responses_api_models": {"gateway": {}}}}
        command = [sys.executable, EXAMPLE / "responses_api_models/tokengym_gateway/app.py"]
        done = subprocess.run(command, env=environ_for(config, "gateway"), capture_output=True, text=True)
    assert done.returncode and "backend: dynamo" in done.stderr


@pytest.fixture(scope="module")
def postprocess():
    """NeMo RL's own method, cut out of its source, since its module needs a GPU stack. There are no images to find."""
    tree = ast.parse((nemo_rl_checkout() / "nemo_rl/environments/nemo_gym.py").read_text())
    wanted = ("_postprocess_nemo_gym_to_nemo_rl_result", "_detect_invalid_tool_call_and_malformed_thinking")
    parts = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name in wanted]
    parts += [node for node in tree.body if ast.unparse(node).startswith(("DEFAULT_INVALID", "DEFAULT_THINKING"))]
    scope = {"torch": torch, "get_nemo_gym_task_input": dict}
    for kind in "image", "media":  # NeMo RL renamed this helper
        scope[f"extract_input_{kind}_sources_from_responses_messages"] = lambda messages: []
    scope["_is_trainable_output_item"] = lambda item: bool(item.get("generation_token_ids"))
    exec("\n".join(["from __future__ import annotations", *map(ast.unparse, parts)]), scope)
    return lambda row, rollout: scope[wanted[0]](SimpleNamespace(cfg={}), row, rollout, nemotron_tokenizer())


def test_its_postprocessing_trains_on_just_what_was_sampled(postprocess, played):
    over_budget = [text for guess in GUESSES for text in ("so " * 40, call_text("submit_guess", guess=guess))]
    games = [play_wordle(nemotron_tokenizer()), play_wordle(nemotron_tokenizer(), over_budget, thinking_budget=8)]
    for row, rollout, log in played, *(({}, to_gym_rollout(episode), log) for episode, log in games):
        messages, seen = postprocess(row, json.loads(json.dumps(rollout)))["message_log"], []
        for context, reply, (sent, got) in zip(messages[::2], messages[1::2], log, strict=True):
            seen += context["token_ids"].tolist()
            assert (seen, reply["token_ids"].tolist()) == (sent.prompt_ids, got.token_ids)
            assert reply["generation_logprobs"].tolist() == pytest.approx(got.logprobs)
            assert not (reply["is_invalid_tool_call"] or reply["has_malformed_thinking"])
            seen += got.token_ids
    broken = to_gym_rollout(games[0][0])
    broken["response"]["output"][-2]["prompt_token_ids"].pop(0)
    with pytest.raises(AssertionError, match="Non-contiguous"):
        postprocess({}, broken)
