"""The real Dynamo frontend, with workers of ours over any tokengym engine."""

import contextlib
import functools
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import httpx

from tests.support.processes import ROOT, free_port, running
from tests.support.programs import VLLM_ENVIRON, VLLM_FLAGS, python_env, vllm_python
from tests.support.scripted_engine import serving
from tests.support.scripted_fleet import DynamoBackend

MANIFEST = ROOT / "examples" / "dynamo" / "deployment.yaml"
_LOOPBACK = ("DYN_SYSTEM_HOST", "DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST")
_PLANES = ("--discovery-backend", "file", "--request-plane", "tcp", "--event-plane", "zmq")


class Dynamo(NamedTuple):
    url: str
    discovery_url: str
    backends: list[DynamoBackend]
    frontend: object
    """The process; `frontend.log()` is its output."""


def dynamo_python(version="1.6.1"):
    # ai-dynamo's own requirements include a placeholder package that cannot be installed from a mirror.
    needs = ("aiohttp", "kubernetes>=32.0.1,<33", "msgspec", "prometheus-client", "pyzmq", "redis<9", "transformers")
    return python_env(
        "dynamo", f"ai-dynamo-runtime=={version}", *needs, "zstandard", no_deps=(f"ai-dynamo=={version}",)
    )


@contextlib.contextmanager
def dynamo_server(tokenizer, *engines, model="scripted", context_length=8192, env=None, flags=()):
    """One worker for each engine (or DynamoBackend). `env` and `flags` go to the frontend."""
    backends = [engine if isinstance(engine, DynamoBackend) else DynamoBackend(engine) for engine in engines]
    with _frontend(env, flags) as (stack, home, shared, dynamo):
        python, (url, discovery_url, _, frontend) = dynamo_python(), dynamo
        _describe_model(home / "model", tokenizer, context_length)
        for count, backend in enumerate(backends, 1):
            relay = stack.enter_context(serving(backend.app))
            script = Path(__file__).with_name("dynamo_worker.py")
            backend.process = stack.enter_context(
                running(
                    [python, "-I", script, relay, home / "model", model, context_length],
                    lambda count=count: _is_ready(url, discovery_url, count),
                    env=shared | {"DYN_SYSTEM_PORT": "0"},
                    timeout=300,
                )
            )
        yield Dynamo(url, discovery_url, backends, frontend)


@contextlib.contextmanager
def dynamo_with_vllm(model, *flags):
    """One real `dynamo.vllm` worker, in float32. It listens on every interface, so the test must run `alone`."""
    python, variables = vllm_python()
    packages = next(dynamo_python().parents[1].glob("lib/*/site-packages"))
    command = [python, "-I", Path(__file__).with_name("dynamo_vllm.py"), packages, *_PLANES, "--model", model]
    command += [*VLLM_FLAGS.split(), "--kv-cache-memory-bytes", 10**8, *flags]
    env = VLLM_ENVIRON | {"DYN_SYSTEM_PORT": "0", "DYN_LORA_ENABLED": "true"}
    with _frontend() as (stack, _, shared, dynamo):
        ready = functools.partial(_is_ready, dynamo.url, dynamo.discovery_url, 1)
        stack.enter_context(running(command, ready, env=variables | shared | env, timeout=900))
        yield dynamo


@contextlib.contextmanager
def _frontend(env=None, flags=()):
    """A stack for its workers, a scratch folder, the variables that workers must share with it, and its addresses."""
    python, port, rl_port = dynamo_python(), free_port(), free_port()
    url, discovery_url = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{rl_port}"
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        shared = {"DYN_FILE_KV": str(home / "kv"), "HF_HUB_OFFLINE": "1", "HOME": str(home)}
        shared |= dict.fromkeys(_LOOPBACK, "127.0.0.1")
        command = [python, "-I", "-m", "dynamo.frontend", "--http-host", "127.0.0.1", "--http-port", port, *_PLANES]
        frontend_env = shared | {"DYN_ENABLE_RL": "1", "DYN_RL_PORT": str(rl_port)} | (env or {})
        frontend = stack.enter_context(running([*command, *flags], f"{url}/health", env=frontend_env, timeout=300))
        yield stack, home, shared, Dynamo(url, discovery_url, [], frontend)


def _describe_model(folder, tokenizer, context_length):
    """The frontend needs a tokenizer and a config, and no weights."""
    tokenizer.save_pretrained(folder)
    # The frontend never renders a prompt of ours, and its Jinja is not Python's.
    (folder / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": len(tokenizer)}
    config |= {"eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": context_length}
    (folder / "config.json").write_text(json.dumps(config))


def _is_ready(url, discovery_url, worker_count):
    if not httpx.get(f"{url}/v1/models", timeout=60).json()["data"]:
        return False
    workers = httpx.get(f"{discovery_url}/v1/rl/workers", timeout=60).json()["workers"]
    return sum(bool(worker.get("system_url") and worker.get("model")) for worker in workers) == worker_count
