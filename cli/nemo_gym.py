"""`tokengym nemo-gym`: writes the folder from which NeMo Gym's launcher starts an environment of ours."""

import contextlib
import io
import itertools
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import typer
import yaml

from tokengym.cli.flags import EnvOption, env_options
from tokengym.cli.tasks import tasks
from tokengym.environments.registry import load
from tokengym.errors import UsageError, unknown_name

_AGENTS = ("gymnasium_agent", "simple_agent")
_EXAMPLES = 5  # as many as Gym's own checks expect
_ENTRYPOINT = '''\
"""Run by NeMo Gym's launcher. It becomes `tokengym serve`, or idles while that runs elsewhere."""

import os
import signal
import sys

import yaml

# Gym builds this file a virtual environment of its own. The server runs in the one that has tokengym.
PYTHON = os.environ.get("TOKENGYM_PYTHON", {python!r})
WORKING_FOLDER = {folder!r}
SERVE_ARGUMENTS = {arguments!r}

config = yaml.safe_load(os.environ["NEMO_GYM_CONFIG_DICT"])
name = os.environ["NEMO_GYM_CONFIG_PATH"]
(server,) = config[name]["resources_servers"].values()
if config.get("dry_run"):
    sys.exit()
while server.get("external"):
    signal.pause()
if os.path.isdir(WORKING_FOLDER):
    os.chdir(WORKING_FOLDER)
address = ["--host", server["host"], "--port", str(server["port"]), "--workers", str(server.get("num_workers") or 1)]
blocks = [block.get("responses_api_agents") or {{}} for block in config.values() if isinstance(block, dict)]
agents = [block["gymnasium_agent"] for block in blocks if "gymnasium_agent" in block]
ours = [agent for agent in agents if agent.get("resources_server", {{}}).get("name") == name]
if ours:  # The server scores an episode on the last step that the agent will take. Gym's default is 10.
    os.environ["TOKENGYM_GYM_MAX_STEPS"] = str(max(agent.get("max_steps") or 10 for agent in ours))
try:  # Gym's agents send no token
    os.execvp(PYTHON, [PYTHON, "-m", "tokengym", "serve", "--no-token", *address, *SERVE_ARGUMENTS])
except OSError as error:
    sys.exit(f"Cannot run {{PYTHON}}: {{error}}. Set TOKENGYM_PYTHON to a Python that has tokengym.")
'''


def nemo_gym(
    env: Annotated[str, typer.Argument(help="A name such as wordle, or module:Class.")] = "wordle",
    out: Annotated[Path, typer.Option(help="Where you run Gym, or a folder in NEMO_GYM_EXTRA_ROOTS.")] = Path(),
    agent: Annotated[str, typer.Option(help="Gym's agent: gymnasium_agent or simple_agent.")] = "gymnasium_agent",
    url: Annotated[str | None, typer.Option(help="A server that you run yourself, as http://HOST:PORT.")] = None,
    env_option: EnvOption = None,
    train: Annotated[
        str, typer.Option(metavar="N_OR_FILE", help="How many training tasks to make, or a file.")
    ] = "1000",
    validation: Annotated[str, typer.Option(metavar="N_OR_FILE", help="The same for the validation tasks.")] = "100",
    max_steps: Annotated[int, typer.Option(min=1, help="The most model turns in an episode.")] = 30,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace its files if the folder exists.")] = False,
) -> None:
    """Write the folder, config and data that NeMo Gym's launcher needs."""
    if agent not in _AGENTS:
        raise unknown_name("agent", agent, _AGENTS)
    address = _address(url) if url else {}
    spec = load(env, env_options(env_option))
    name, agent_name = f"tokengym_{spec.name}", f"{spec.name}_{agent}"
    if not name.replace("-", "_").isidentifier():
        raise UsageError(f"Gym cannot use {spec.name!r} as a name. Give the class one of letters, digits, - and _.")
    target = out / "resources_servers" / name
    if target.exists() and not overwrite:
        raise UsageError(f"{target} exists. Replace its files with --overwrite.")
    licence = "Apache 2.0" if spec.cls.__module__.startswith("tokengym.") else "TBD"
    arguments = [env, *(f"--env-option={pair}" for pair in env_option or ())]

    with tempfile.TemporaryDirectory() as folder:  # so that a refused task leaves nothing half written
        draft = Path(folder)
        (draft / "configs").mkdir()
        (draft / "data").mkdir()
        for split, which in (("train", train), ("validation", validation)):
            path = draft / "data" / f"{split}.jsonl"
            with contextlib.redirect_stderr(io.StringIO()):  # it would name the draft
                tasks(env, which, split, env_option=env_option, form="nemo-gym", agent=agent_name, out=path)
        with (draft / "data" / "train.jsonl").open("rb") as lines:
            (draft / "data" / "example.jsonl").write_bytes(b"".join(itertools.islice(lines, _EXAMPLES)))
        config = _config(name, agent_name, agent, address, max_steps, licence)
        (draft / "configs" / f"{name}.yaml").write_text(yaml.safe_dump(config, sort_keys=False), "utf-8")
        entrypoint = _ENTRYPOINT.format(python=sys.executable, folder=str(Path.cwd()), arguments=arguments)
        (draft / "app.py").write_text(entrypoint, "utf-8")
        (draft / "requirements.txt").write_text("pyyaml\n")
        draft.chmod(0o755)
        shutil.copytree(draft, target, dirs_exist_ok=True)
    print(
        f"Wrote {target}. In {out.resolve()}, run:\n\n"
        f"  gym env start --resources-server {name} --model-type vllm_model\n"
        f"  gym eval run --no-serve --agent {agent_name} --output rollouts.jsonl \\\n"
        f"      --input resources_servers/{name}/data/example.jsonl"
    )


def _address(url: str) -> dict[str, Any]:
    try:
        parts = urlsplit(url)
        if parts.scheme == "http" and parts.hostname and parts.path in ("", "/"):
            return {"host": parts.hostname, "port": parts.port or 80, "external": True}
    except ValueError:
        pass
    raise UsageError(
        "Gym calls http://HOST:PORT, with no TLS and no path. Serve this environment first, so that it is at the root."
    )


def _config(name: str, agent_name: str, agent: str, address: dict[str, Any], max_steps: int, licence: str) -> Any:
    entry = {"entrypoint": "app.py"}
    datasets = [
        {"name": kind, "type": kind, "jsonl_fpath": f"resources_servers/{name}/data/{kind}.jsonl", "license": licence}
        for kind in ("train", "validation", "example")
    ]
    agent_block = entry | {
        "resources_server": {"type": "resources_servers", "name": name},
        "model_server": {"type": "responses_api_models", "name": "policy_model"},
        "max_steps": max_steps,
        "datasets": datasets,
    }
    relay = entry | {"agent_server": {"type": "responses_api_agents", "name": agent_name}}
    return {
        name: {"resources_servers": {name: entry | {"domain": "agent", "verified": False} | address}},
        agent_name: {"responses_api_agents": {agent: agent_block}},
        f"{name}_environment_server": {"environment_servers": {"legacy_agent": relay}},
    }
