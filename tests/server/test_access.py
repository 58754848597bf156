"""A server that listens beyond loopback demands a token, unless it is told to go without."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time

import httpx
import pytest
import yaml
from fastapi import WebSocket, WebSocketDisconnect
from fastapi.testclient import TestClient

from tests.support.processes import ROOT, TOKENGYM, on_loopback_alone, running
from tests.support.scripted_engine import ScriptedEngine, VllmWire, serving
from tests.support.tokenizers import hazard_tokenizer
from tokengym.cli.nemo_gym import nemo_gym
from tokengym.server import Settings, create_app
from tokengym.server.common import running as launching
from tokengym.server.gateway import Gateway, GatewaySettings
from tokengym.server.resources.application import app_from_environ

EVERYWHERE = ["--host", "0.0.0.0", "--port", "8123"]
DOCUMENTATION_ADDRESS = "http://192.0.2.1"  # only ever named to an app in this process


def probe(command, path):
    """Start a server, and print the statuses that it gives with no token and with the one that it printed."""
    with contextlib.ExitStack() as stack:
        if "gateway" in command:
            command += ["--url", stack.enter_context(serving(VllmWire(ScriptedEngine(hazard_tokenizer(), [""])).app))]
        server = stack.enter_context(running(command, lambda: True))
        while ":8123" not in server.log():
            assert server.poll() is None, server.log()
            time.sleep(0.02)
        made = re.findall(r"this token: (\w+)", server.log())
        logins = [{}, *({"Authorization": f"Bearer {token}"} for token in made)]
        url = f"http://127.0.0.1:8123{path}"
        print(json.dumps([httpx.get(url, headers=login, timeout=60).status_code for login in logins]))


def statuses(command, path, folder, **variables):
    """Run `probe` in a network of its own, where nothing else can reach the server."""
    script = f"from tests.server.test_access import probe; probe({command!r}, {path!r})"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))}
    isolated = on_loopback_alone(sys.executable, "-c", script)
    done = subprocess.run(isolated, cwd=folder, env=env | variables, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def private_network():
    if not shutil.which("unshare") or subprocess.run(on_loopback_alone("true"), capture_output=True).returncode:
        pytest.skip("This machine cannot make a private network with `unshare` and `ip`.")


@pytest.mark.parametrize(
    ("command", "path"),
    [
        ("serve --workers 2 --store sqlite:///sessions.db", "/v1/info"),
        ("gateway --tokenizer .", "/v1/models"),
        ("view .", "/api/runs"),
    ],
)
def test_each_command_makes_a_token_and_demands_it(private_network, tmp_path, command, path):
    hazard_tokenizer().save_pretrained(tmp_path)
    assert statuses([*TOKENGYM, *command.split(), *EVERYWHERE], path, tmp_path) == [401, 200]


def test_the_entrypoint_for_gym_goes_without(private_network, tmp_path):
    nemo_gym(out=tmp_path, train="1", validation="1")
    config = yaml.safe_dump({"game": {"resources_servers": {"game": {"host": "0.0.0.0", "port": 8123}}}})
    command = [sys.executable, "resources_servers/tokengym_wordle/app.py"]
    assert statuses(command, "/v1/info", tmp_path, NEMO_GYM_CONFIG_DICT=config, NEMO_GYM_CONFIG_PATH="game") == [200]


def test_plain_uvicorn_refuses_to_start_without_one(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["uvicorn", "tokengym.server:app", *EVERYWHERE])
    with pytest.raises(SystemExit):
        app_from_environ()
    assert "Set TOKENGYM_TOKEN, or TOKENGYM_NO_TOKEN=1" in capsys.readouterr().err
    monkeypatch.setenv("TOKENGYM_NO_TOKEN", "1")
    assert TestClient(app_from_environ(), DOCUMENTATION_ADDRESS).get("/v1/info").status_code == 200


def test_a_token_is_made_only_where_it_is_needed_and_a_given_one_always_holds(capsys):
    for host in ("127.0.0.1", "::1", "localhost"):
        assert launching.choose_token(host, None, no_token=False) is None
    assert launching.choose_token("0.0.0.0", None, no_token=True) is None
    assert launching.choose_token("0.0.0.0", "mine", no_token=True) == "mine"
    assert capsys.readouterr().err == ""
    made = {launching.choose_token(host, "", no_token=False) for host in ("0.0.0.0", "::", "", "node7")}
    assert len(made) == 4 and set(re.findall(r"this token: (\w{32})", capsys.readouterr().err)) == made


@pytest.mark.parametrize(
    ("address", "settings", "status"),
    [
        (DOCUMENTATION_ADDRESS, {}, 401),
        (DOCUMENTATION_ADDRESS, {"no_token": True}, 200),
        (DOCUMENTATION_ADDRESS, {"no_token": True, "token": "mine"}, 401),
        ("http://127.0.0.1", {}, 200),
    ],
)
def test_an_app_that_another_program_serves_keeps_the_rule(address, settings, status):
    gateway = Gateway(ScriptedEngine(hazard_tokenizer(), ["Yes."]).policy(), GatewaySettings(**settings))
    for app, paths in (create_app(Settings(**settings)), ["/v1/info", "/metrics"]), (gateway, ["/sessions"]):
        with TestClient(app, address) as client:
            assert {client.get(path).status_code for path in paths} == {status}
            assert client.get("/health").status_code == 200


def test_a_users_own_websocket_needs_the_token():
    app = create_app(Settings(token="mine"))

    @app.websocket("/mine")
    async def mine(socket: WebSocket):
        await socket.accept()
        await socket.send_text("Hello.")

    with pytest.raises(WebSocketDisconnect), TestClient(app).websocket_connect("/mine"):
        pass
    with TestClient(app).websocket_connect("/mine", headers={"Authorization": "Bearer mine"}) as socket:
        assert socket.receive_text() == "Hello."
