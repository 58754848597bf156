import json
import os
import signal
import socket
import subprocess
import sys
import time

import msgspec
import pytest
from aiohttp import web

from tests.support.processes import ROOT, TOKENGYM, answers, free_port, tokengym
from tests.support.scripted_engine import ScriptedEngine, VllmWire, assert_exact, serving, wordle_script
from tests.support.scripted_fleet import router_app
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk


@pytest.fixture(scope="module")
def worker():
    with serving(VllmWire(ScriptedEngine(None, [])).app) as url:
        yield url


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """An interpreter whose every module is the stand-in router."""
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -I "{ROOT}/tests/support/stand_in_router.py" "$@"\n')
    python.chmod(0o755)
    monkeypatch.setenv("STAND_IN", str(tmp_path))
    return str(python)


def started(tmp_path):
    return json.loads((tmp_path / "started").read_text())


def eventually(check):
    deadline = time.monotonic() + 60
    while not check():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("block", "cause"),
    [
        ({"backend": "sgl"}, "Valid: smg, vllm_router"),
        ({"backend": "vllm_router", "policy": "prefix_hash"}, "Valid: cache_aware, consistent_hash, kv_aware"),
        ({"backend": "smg", "policy": "kv_aware"}, "Valid: cache_aware, consistent_hash, least_load"),
        ({"backend": "smg", "policy": "consistent_hashing"}, "Did you mean 'consistent_hash'"),
        ({"polcy": "random"}, "polcy"),
        ({"worker_urls": ["localhost:8000"]}, "not a URL"),
        ({"worker_urls": ["http://127.0.0.1:1", "http://127.0.0.1:1/v1"]}, "twice"),
        ({"extra_args": ["--host=0.0.0.0"]}, "--host"),
        ({"port": 70000}, "65535"),
    ],
)
def test_a_bad_block_is_refused_in_python_and_in_a_file(block, cause):
    with pytest.raises(sdk.UsageError, match=cause), sdk.run_router(block):
        pass
    with pytest.raises(msgspec.ValidationError, match=cause):
        msgspec.yaml.decode(json.dumps(block), type=sdk.RouterConfig)


def test_a_router_that_is_not_enabled_is_the_only_worker():
    with sdk.run_router({"enabled": False, "worker_urls": ["http://127.0.0.1:1/v1"]}) as url:
        assert url == "http://127.0.0.1:1"
    with pytest.raises(sdk.UsageError, match="one worker"), sdk.run_router({"enabled": False}):
        pass


@pytest.mark.parametrize(
    ("backend", "module", "policy"),
    [
        ("vllm_router", "vllm_router.launch_router", "consistent_hash"),
        ("smg", "smg.launch_router", "consistent_hashing"),
    ],
)
def test_each_backend_gets_its_own_names_and_is_stopped_after_an_error(
    backend, module, policy, worker, stand_in, tmp_path
):
    config = sdk.RouterConfig(backend=backend, worker_urls=[f"{worker}/v1"], python=stand_in)
    with pytest.raises(KeyboardInterrupt), sdk.run_router(config) as url:
        assert answers(f"{url}/readiness")
        raise KeyboardInterrupt
    command = " ".join(started(tmp_path)["arguments"])
    for part in f"-m {module} ", f"--policy {policy} ", "--host 127.0.0.1 ", "--prometheus-host 127.0.0.1 ":
        assert part in command
    assert command.endswith(f"--worker-urls {worker}") and (tmp_path / "stopped").exists()


def test_no_router_starts_until_every_worker_is_up(worker, stand_in, tmp_path):
    down = f"http://127.0.0.1:{free_port()}"
    config = sdk.RouterConfig(worker_urls=[worker, down], python=stand_in, startup_timeout=0.2)
    with pytest.raises(sdk.EngineUnavailable, match=f"{down} does not answer"), sdk.run_router(config):
        pass
    assert not (tmp_path / "started").exists()


def test_a_healthy_frontend_with_no_model_is_not_ready(stand_in):
    async def empty(_):
        return web.json_response({"data": []})

    app = web.Application()
    app.router.add_get("/{path:.*}", empty)
    with serving(app) as url:
        config = sdk.RouterConfig(worker_urls=[url], python=stand_in, startup_timeout=0.2)
        with pytest.raises(sdk.EngineUnavailable, match="serves no model yet"), sdk.run_router(config):
            pass


def test_a_router_that_lacks_a_worker_is_not_handed_over(worker, stand_in, tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT", "short")
    config = sdk.RouterConfig(worker_urls=[worker], python=stand_in, startup_timeout=2)
    with pytest.raises(sdk.EngineUnavailable, match="not ready in 2 s"), sdk.run_router(config):
        pass


def test_a_router_that_dies_at_once_shows_its_log_without_the_key(worker, stand_in, monkeypatch):
    monkeypatch.setenv("FAULT", "dies")
    config = sdk.RouterConfig(backend="smg", worker_urls=[worker], python=stand_in)
    with (
        pytest.raises(sdk.EngineUnavailable, match=r"(?s)SMG exited with code 3.*stand-in was given.*--api-key \*\*\*"),
        sdk.run_router(config, api_key="sk-secret"),
    ):
        pass


def test_a_router_that_dies_later_shows_its_log(worker, stand_in, tmp_path, caplog):
    config = sdk.RouterConfig(worker_urls=[worker], python=stand_in)
    with pytest.raises(sdk.EngineUnavailable, match=r"(?s)code 137.*stand-in was given"), sdk.run_router(config) as url:
        os.kill(started(tmp_path)["pid"], signal.SIGKILL)
        eventually(lambda: "exited" in caplog.text)
        sdk.rollout("wordle", sdk.Policy.vllm(url))


def test_a_taken_port_or_a_missing_router_is_refused(worker, stand_in, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        config = {"worker_urls": [worker], "python": stand_in, "port": taken.getsockname()[1]}
        with pytest.raises(sdk.UsageError, match="cannot listen"), sdk.run_router(config):
            pass
    monkeypatch.setitem(sys.modules, "smg", None)
    with pytest.raises(sdk.UsageError, match="routers"), sdk.run_router({"backend": "smg", "worker_urls": [worker]}):
        pass


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGINT, 0), (signal.SIGTERM, 0), (signal.SIGKILL, -9)])
def test_the_command_takes_its_router_with_it(sent, code, worker, stand_in, tmp_path):
    file = tmp_path / "run.yaml"
    file.write_text(f"steps: 3\nrouter: {{enabled: true, backend: smg, worker_urls: ['{worker}']}}")
    command = [*TOKENGYM, "router", "--config", file, "--policy", "random", "--python", stand_in]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert answers(f"{process.stdout.readline().strip()}/readiness")
        finally:
            process.send_signal(sent)
    assert process.returncode == code and "random" in started(tmp_path)["arguments"]
    eventually((tmp_path / "stopped").exists)


def test_the_command_refuses_a_bad_pair():
    done = tokengym("router", "http://127.0.0.1:1", "--backend", "smg", "--policy", "kv_aware")
    assert done.returncode == 2 and "Valid: cache_aware" in done.stderr


def smg_before(engine, reads_ids):
    """SMG's refusal of IDs as a prompt, and behind it vLLM's chat route."""

    async def refuse(_):
        return web.Response(status=400, text="prompt: data did not match any variant of untagged enum StringOrArray")

    async def chat(request):
        body = await request.json()
        prompt = body["kv_transfer_params"]["prompt_token_ids"] if reads_ids else [7, 7]
        session = request.headers.get("X-SMG-Routing-Key", "")
        said = await engine.generate(sdk.Request(prompt_ids=prompt, max_tokens=body["max_tokens"], session=session))
        logprobs = {"content": [{"logprob": value} for value in said.logprobs]}
        choice = {"token_ids": said.token_ids, "logprobs": logprobs, "finish_reason": said.finish_reason}
        return web.json_response({"prompt_token_ids": prompt, "choices": [choice]})

    app = router_app([])
    app.add_routes([web.post("/v1/completions", refuse), web.post("/v1/chat/completions", chat)])
    return app


def test_through_smg_the_ids_take_the_chat_route():
    engine = ScriptedEngine(hazard_tokenizer(), wordle_script())
    with serving(smg_before(engine, reads_ids=True)) as url:
        batch = sdk.rollout("wordle", sdk.Policy.vllm(url, tokenizer=hazard_tokenizer(), thinking=False), tasks=2)
    assert_exact(batch, engine.log[1:])


def test_a_pair_with_no_exact_route_is_refused_before_the_first_episode():
    engine = ScriptedEngine(hazard_tokenizer(), wordle_script())
    with serving(smg_before(engine, reads_ids=False)) as url, pytest.raises(sdk.UsageError, match="tokengym gateway"):
        sdk.rollout("wordle", sdk.Policy.vllm(url, tokenizer=hazard_tokenizer()), tasks=50)
    assert len(engine.log) == 1
