"""The server as a process: `tokengym serve`, `uvicorn tokengym.server:app`, and the entrypoint for NeMo Gym."""

import asyncio
import json
import os
import socket
import subprocess
import sys

import httpx
import pytest
import yaml

from tests.support.processes import ROOT, TOKENGYM, free_port, running, tokengym
from tests.support.served import gym_call, gym_response
from tests.support.store_contract import session_id, start, step
from tokengym.cli.nemo_gym import nemo_gym
from tokengym.errors import UsageError
from tokengym.server.common.running import claim_port


async def test_shutting_down_finishes_a_step_and_closes_the_sessions(tmp_path):
    (tmp_path / "noisy.py").write_text(
        "from tests.support.served import Till\n"
        "class Noisy(Till):\n"
        "    async def add(self, amount: int, wait: float = 0.0):\n"
        "        print('adding', flush=True)\n"
        "        return await super().add(amount, wait)\n"
        "    def close(self):\n"
        "        print('closed with', self.options.bonus, flush=True)\n"
    )
    port, session = free_port(), session_id()
    command = [*TOKENGYM, "serve", "noisy:Noisy", "wordle", "--port", port, "--env-option", "bonus=7"]
    url, env = f"http://127.0.0.1:{port}", {"PYTHONPATH": str(ROOT)}
    with running([*command, "--env-option", "wordle.max_turns=2"], f"{url}/health", cwd=tmp_path, env=env) as server:
        async with httpx.AsyncClient(base_url=url, timeout=60) as client:
            assert (await client.post("/envs/wordle/v1/tasks", json={})).json()[0]["max_turns"] == 2
            assert "/envs/noisy/add" in (await client.get("/openapi.json")).json()["paths"]
            await start(client, session)
            in_flight = asyncio.create_task(step(client, session, 0, amount=1, wait=0.5))
            while "adding" not in server.log() and not in_flight.done():
                await asyncio.sleep(0.01)
            server.terminate()
            assert (await in_flight).status_code == 200
        assert server.wait(60) == 0
        assert "closed with 7.0" in server.log()
        assert "Traceback" not in server.log()


def test_uvicorn_serves_what_the_variables_say():
    port = free_port()
    url, env = f"http://127.0.0.1:{port}", {"TOKENGYM_ENVS": "helpdesk, wordle", "TOKENGYM_TOKEN": "s3cret"}
    with running([sys.executable, "-m", "uvicorn", "server:app", "--port", port], f"{url}/health", env=env, cwd=ROOT):
        assert httpx.get(f"{url}/v1/info").status_code == 401
        info = httpx.get(f"{url}/v1/info", headers={"Authorization": "Bearer s3cret"}).json()
        assert (info["name"], info["environments"]) == ("helpdesk", ["helpdesk", "wordle"])


def test_several_workers_on_the_memory_store_are_refused():
    refused = tokengym("serve", "--workers", 2, "--port", 0)
    assert (refused.returncode, "cannot share the memory store" in refused.stderr) == (2, True)
    command = [sys.executable, "-m", "uvicorn", "tokengym.server:app", "--workers", "2", "--port", str(free_port())]
    with running(command, lambda: True) as server:
        server.wait(120)
        assert "cannot share the memory store" in server.log()


def test_a_taken_port_is_a_usage_error():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UsageError, match="Cannot listen"):
        claim_port("127.0.0.1", taken.getsockname()[1])


def test_the_entrypoint_for_gym_serves_the_rows_beside_it(tmp_path):
    nemo_gym(out=tmp_path, env_option=["reward=shaped"], train="7", validation="2", max_steps=1)
    folder, port = tmp_path / "resources_servers" / "tokengym_wordle", free_port()
    config = yaml.safe_load((folder / "configs" / "tokengym_wordle.yaml").read_text())
    config["tokengym_wordle"]["resources_servers"]["tokengym_wordle"] |= {"host": "127.0.0.1", "port": port}
    datasets = config["wordle_gymnasium_agent"]["responses_api_agents"]["gymnasium_agent"]["datasets"]
    rows = [(tmp_path / dataset["jsonl_fpath"]).read_text().splitlines() for dataset in datasets]
    assert list(map(len, rows)) == [7, 2, 5]
    row = json.loads(rows[0][0])
    assert row["agent_ref"]["name"] in config
    env = {"NEMO_GYM_CONFIG_DICT": yaml.safe_dump(config), "NEMO_GYM_CONFIG_PATH": "tokengym_wordle"}
    with running([sys.executable, "app.py"], url := f"http://127.0.0.1:{port}", env=env, cwd=folder):
        cookies = httpx.post(f"{url}/reset", json=row).cookies
        turn = row | {"response": gym_response(gym_call("get_game_state", {}))}
        assert httpx.post(f"{url}/step", json=turn, cookies=cookies).json()["truncated"]
    moved = os.environ | env | {"TOKENGYM_PYTHON": str(tmp_path / "gone")}
    failed = subprocess.run([sys.executable, folder / "app.py"], env=moved, capture_output=True, text=True)
    assert (failed.returncode, "Set TOKENGYM_PYTHON" in failed.stderr) == (1, True)
    with pytest.raises(UsageError, match="--overwrite"):
        nemo_gym(out=tmp_path)


@pytest.mark.parametrize(
    "wrong", [{"url": "http://127.0.0.1:1/envs/wordle"}, {"url": "http://[:"}, {"agent": "x"}, {"validation": "no.csv"}]
)
def test_a_wrong_call_for_gym_writes_nothing(tmp_path, wrong):
    with pytest.raises(UsageError):
        nemo_gym(out=tmp_path, train="1", **wrong)
    assert list(tmp_path.iterdir()) == []
