"""Run by NeMo Gym's own Python: `in_nemo_gym.py COMMAND ARGUMENT...`. Nothing here starts Ray."""

import importlib
import json
import sys
from pathlib import Path


def plan(server, overrides):
    """Do what the launcher does before it starts processes: find the config, resolve it, and build a command."""
    from nemo_gym.cli.env import _resolve_server_dir, _server_launch_command
    from nemo_gym.cli.main import _asset_config_path
    from nemo_gym.global_config import GlobalConfigDictParserConfig, get_global_config_dict
    from omegaconf import OmegaConf

    given = OmegaConf.create({"config_paths": [_asset_config_path("resources-server", server)]} | json.loads(overrides))
    parsing = GlobalConfigDictParserConfig(initial_global_config_dict=given, skip_load_from_cli=True)
    config = get_global_config_dict(parsing)
    command = _server_launch_command(
        _resolve_server_dir(Path("resources_servers", server)), config, server, Path("app.py")
    )
    print(json.dumps({"config": OmegaConf.to_container(config, resolve=True), "command": command}))


def plan_all(given):
    """As `plan`, from the whole config that NeMo RL hands over, with a command for each server of ours."""
    from nemo_gym.cli.env import _resolve_server_dir, _server_launch_command
    from nemo_gym.global_config import GlobalConfigDictParserConfig, get_global_config_dict
    from omegaconf import OmegaConf

    parsing = GlobalConfigDictParserConfig(initial_global_config_dict=OmegaConf.create(given), skip_load_from_cli=True)
    config = get_global_config_dict(parsing)
    commands = {
        name: _server_launch_command(_resolve_server_dir(Path(kind, name)), config, name, Path("app.py"))
        for kind, name in [("responses_api_models", "tokengym_gateway"), ("resources_servers", "tokengym_wordle")]
    }
    print(json.dumps([OmegaConf.to_container(config, resolve=True), commands]))


def plan_all_pinned(given):
    """As `plan_all`, for Gym 0.5. Its own launcher runs, with no Ray, and each command is noted instead of started."""
    from types import SimpleNamespace
    from unittest import mock

    from nemo_gym.cli import GlobalConfigDictParserConfig, RunHelper, env
    from nemo_gym.global_config import get_global_config_dict
    from omegaconf import OmegaConf

    commands = {}

    def note(command, folder, server_name):
        commands[server_name] = command
        return SimpleNamespace(pid=0)

    parsing = GlobalConfigDictParserConfig(initial_global_config_dict=OmegaConf.create(given), skip_load_from_cli=True)
    with (
        mock.patch.multiple(env, initialize_ray=mock.Mock(), run_command=note),
        mock.patch.object(env.HeadServer, "run_webserver", return_value=[mock.Mock()] * 3),
        mock.patch.object(env.ServerClient, "poll_for_status", return_value="success"),
        mock.patch.multiple(RunHelper, wait_for_spinup=mock.Mock(), wait_for_model_endpoints=mock.Mock()),
    ):
        RunHelper().start(parsing)
    print(json.dumps([OmegaConf.to_container(get_global_config_dict(), resolve=True), commands]))


def serve(module, name):
    server = getattr(importlib.import_module(module), name)
    server.ray_enabled = False
    server.run_webserver()


def plain_wordle(words):
    """Gym's Wordle, unchanged, on our words."""
    from resources_servers.wordle import app

    app.GUESSES_PATH = Path(words)
    app.WordleResourcesServer.run_webserver()


def wordle(words):
    """Gym's Wordle on our words. Its last step leaves the tool results out, so all are also put under `results`."""
    from resources_servers.wordle import app

    app.GUESSES_PATH = Path(words)
    results = []

    class Wordle(app.WordleResourcesServer):
        def _call_tool(self, state, call):
            results.append(super()._call_tool(state, call))
            return results[-1]

        async def step(self, *arguments):
            results.clear()
            *head, info = await super().step(*arguments)
            return *head, info | {"results": list(results)}

    Wordle.run_webserver()


def conformance(url, task):
    """Gym's check takes an app, so it gets one that passes each request on to `url`."""
    import httpx
    from fastapi import FastAPI, Request, Response
    from nemo_gym.base_resources_server import ResourcesSeedSessionRequest
    from nemo_gym.testing.session_conformance import check_resources_session_contract

    app = FastAPI()

    @app.post("/{route}")
    async def pass_on(route: str, request: Request):
        reply = httpx.post(f"{url}/{route}", content=await request.body(), cookies=request.cookies, timeout=60)
        return Response(reply.content, reply.status_code, dict(reply.headers))

    identity = {"episode_id": {"rollout_id": "0-0"}, "task_id": {"taskset": "ours", "task_id": "0"}}
    seed = ResourcesSeedSessionRequest(resources_session_id="checked", task_data=json.loads(task), **identity)
    check_resources_session_contract(app, seed, keeps_state=True)


def aggregate(rollouts):
    from nemo_gym.reward_profile import compute_aggregate_metrics

    print(compute_aggregate_metrics(json.loads(rollouts)).model_dump_json())


if __name__ == "__main__":
    sys.path.pop(0)  # this folder's tokenizers.py would hide the library
    command, *arguments = sys.argv[1:]
    del sys.argv[1:]
    globals()[command](*arguments)
