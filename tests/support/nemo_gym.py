"""Starts real NeMo Gym servers from a config, without its launcher."""

import contextlib
import json
import subprocess

import httpx

from tests.support.processes import ROOT, free_port, running
from tests.support.programs import nemo_gym_python

IN_GYM = ROOT / "tests" / "support" / "in_nemo_gym.py"
WORDS = ROOT / "environments" / "wordle" / "words" / "guesses-5.txt"


def in_gym(*arguments, cwd=None):
    done = subprocess.run([nemo_gym_python(), IN_GYM, *arguments], capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def gym_data(server):
    return next(nemo_gym_python().parents[1].glob(f"lib/*/site-packages/resources_servers/{server}/data/example.jsonl"))


def block(kind, name, port=None, **fields):
    return {kind: {name: {"entrypoint": "app.py", "host": "127.0.0.1", "port": port or free_port(), **fields}}}


def url_of(config, name):
    [[server]] = [kind.values() for kind in config[name].values()]
    return f"http://{server['host']}:{server['port']}"


def environ_for(config, name):
    whole = {"dry_run": False, "head_server": {"host": "127.0.0.1", "port": free_port()}} | config
    return {"NEMO_GYM_CONFIG_DICT": json.dumps(whole), "NEMO_GYM_CONFIG_PATH": name}


@contextlib.contextmanager
def gym_server(config, name, *command):
    url = url_of(config, name)
    with running([nemo_gym_python(), IN_GYM, *command], url, env=environ_for(config, name), timeout=600):
        yield url


def gym_agent(config, name, kind):
    return gym_server(config, name, "serve", f"responses_api_agents.{kind}.app", kind.title().replace("_", ""))


def post(url, body):
    reply = httpx.post(url, json=body, timeout=120)
    assert reply.status_code == 200, reply.text
    return reply.json()
