"""Run by NeMo Gym's launcher. It becomes `tokengym gateway`, before the Dynamo frontend that NeMo RL has started.

NeMo RL picks that frontend's port at run time. It gives Gym the address of a wrapper, whose /health names the frontend.
"""

import json
import os
import sys
import urllib.request

import yaml

config = yaml.safe_load(os.environ["NEMO_GYM_CONFIG_DICT"])
(server,) = config[os.environ["NEMO_GYM_CONFIG_PATH"]]["responses_api_models"].values()
if config.get("dry_run"):
    sys.exit()

given = config["policy_base_url"]
wrapper = (given if isinstance(given, str) else given[0]).rstrip("/").removesuffix("/v1")
try:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{wrapper}/health", timeout=60) as reply:
        frontend = json.load(reply)["dynamo_frontend_base_url"]
except (OSError, ValueError, KeyError) as error:
    sys.exit(
        f"{wrapper} names no Dynamo frontend ({error!r}). The gateway sends token IDs, which NeMo RL takes only with "
        "`policy.generation.backend: dynamo`. See docs/trainers.md."
    )

# Gym builds this file a virtual environment of its own. The gateway runs in the one that has tokengym.
python = os.environ.get("TOKENGYM_PYTHON") or sys.exit("Set TOKENGYM_PYTHON to a Python that has tokengym.")
engine = ["--engine", "dynamo", "--url", frontend, "--model", config["policy_model_name"]]
# Gym's model server has no way to learn a token that the gateway would make for an address beyond loopback.
address = ["--host", server["host"], "--port", str(server["port"]), "--no-token"]
os.execvp(python, [python, "-m", "tokengym", "gateway", *engine, *address, *map(str, server.get("flags", ()))])
