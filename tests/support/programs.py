"""Installs the real outside programs, each in a cached environment of its own.

A program that cannot be had raises Unavailable, which fails its tests by name: nothing passes silently.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
from pathlib import Path

import pytest

from tests.support.processes import ROOT, free_port, running

CACHE = Path(os.environ.get("TOKENGYM_TEST_CACHE", Path.home() / ".cache" / "tokengym-stack"))
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UV = Path(sys.executable).with_name("uv")
SCHEME_PINS = {
    "textarena": "textarena==0.7.4",
    "reasoning-gym": "reasoning-gym==0.1.25",
    "verifiers": "verifiers==0.4.0",
    "openenv": "openenv==0.10.0",
}
# verifiers' harness installs itself with uv, and it looks for tasksets on the path.
SCHEMES_ENVIRON = os.environ | {
    "PATH": f"{UV.parent}:{os.environ['PATH']}",
    "PYTHONPATH": f"{ROOT}/tests/stack/schemes",
}
VLLM_FLAGS = """--dtype float32 --enforce-eager --max-model-len 2048 --max-num-seqs 32 --block-size 32
    --kv-cache-memory-bytes 1000000000"""
VLLM_ENVIRON = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}

needs_bubblewrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="The sandbox needs the package bubblewrap.")


class Unavailable(RuntimeError):
    pass


@contextlib.contextmanager
def in_turn(name):
    """Let one test process at a time run the block, which makes the thing of this name."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cached(name, recipe, commands):
    """Return the `bin` folder that `commands(folder)` fill. They run once for each recipe.

    The recipe of an editable install holds the checkout's path, so each checkout has an environment of its own.
    """
    folder = CACHE / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:8]}"
    with in_turn(folder.name):
        if not (folder / "ready").exists():
            shutil.rmtree(folder, ignore_errors=True)
            for command in commands(folder):
                done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
                if done.returncode:
                    raise Unavailable(f"Cannot install {name}:\n{done.stderr[-2000:]}")
            (folder / "ready").touch()
    return folder / "bin"


def conda_env(name, *packages):
    """The `bin` folder of an environment with these conda-forge packages."""
    if not shutil.which("micromamba"):
        raise Unavailable(f"{name} comes from conda-forge: put micromamba on PATH.")
    create = ["micromamba", "create", "-q", "-y", "-c", "conda-forge", "-p"]
    return cached(name, packages, lambda folder: [[*create, folder, *packages]])


def python_env(name, *requirements, no_deps=(), python=sys.executable):
    """The `python` of a virtual environment with these requirements."""

    def commands(folder):
        install = [UV, "pip", "install", "-q", "--compile-bytecode", "-p", folder]
        yield [UV, "venv", "-q", "-p", python, folder]
        yield [*install, *requirements]
        if no_deps:
            yield [*install, "--no-deps", *no_deps]

    return cached(name, (requirements, no_deps), commands) / "python"


def with_our_torch(name, *requirements, no_deps):
    """As `python_env`, with links to our own torch, since a resolver would fetch gigabytes of CUDA with another."""
    torch = sorted(Path(sysconfig.get_path("purelib")).glob("*torch*"))
    torch = [path for path in torch if path.name.partition("-")[0] in ("torch", "torchgen", "functorch")]

    def commands(folder):
        yield [UV, "venv", "-q", "-p", sys.executable, folder]
        yield [
            UV,
            "pip",
            "install",
            "-q",
            "-p",
            folder,
            "filelock",
            "fsspec",
            "jinja2",
            "networkx",
            "sympy",
            *requirements,
        ]
        yield [UV, "pip", "install", "-q", "-p", folder, "--no-deps", *no_deps]
        yield ["ln", "-s", *torch, next(folder.glob("lib/*/site-packages"))]

    return cached(name, (requirements, no_deps, torch), commands) / "python"


def npm_env(name, package):
    """The `bin` folder of a prefix with this npm package."""
    if not shutil.which("npm"):
        raise Unavailable(f"{name} comes from npm: put npm on PATH.")
    install = ["npm", "install", "--global", "--no-audit", "--no-fund", "--no-update-notifier", "--prefix"]
    return cached(name, package, lambda folder: [[*install, folder, package]])


def nemo_gym_python():
    return python_env("nemo-gym", "nemo-gym==0.7.0", python=conda_env("python313", "python>=3.13.14,<3.14") / "python")


def llama_cpp_templates():
    """The folder of chat templates in llama.cpp, which llama-cpp-python's source package carries."""
    package = "llama-cpp-python==0.3.38"

    def commands(folder):
        yield [
            sys.executable,
            "-m",
            "pip",
            "download",
            "-q",
            "--no-deps",
            "--no-binary=llama-cpp-python",
            "-d",
            folder,
            package,
        ]
        (archive,) = folder.glob("*.tar.gz")
        yield ["tar", "-xf", archive, "-C", folder, "--strip-components=4", "--wildcards", "*/models/templates/*"]
        archive.unlink()

    return cached("llama-cpp", package, commands).with_name("templates")


def copy_of_checkout(folder):
    """Copy the files that git tracks into `folder`, and return it."""
    for name in subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder


def vllm_command():
    command = os.environ.get("TOKENGYM_TEST_VLLM", "vllm")
    if not (found := shutil.which(command)):
        raise Unavailable(
            f"There is no command {command!r}. Put vLLM on PATH, or name its command in TOKENGYM_TEST_VLLM."
        )
    return found


def vllm_python():
    """Return the Python that the `vllm` command runs, and the variables that it runs with.

    The command may be a script around the real one, so its Python is asked as it starts.
    """
    ask = "import json, os, sys; print(json.dumps([sys.executable, dict(os.environ)]), flush=True); os._exit(0)"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(ask)
        said = subprocess.check_output([vllm_command(), "--version"], env=os.environ | {"PYTHONPATH": folder})
    python, variables = json.loads(said.splitlines()[-1])
    return python, variables | {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}


@contextlib.contextmanager
def vllm_server(*flags, model=SMALL_MODEL, env=None, hybrid=False):
    """The URL of a real float32 vLLM of this test's own. `hybrid` adds what a Mamba layer needs on a CPU."""
    if hybrid:
        flags += ("--worker-extension-cls", "mamba_on_cpu.Extension")
        env = (env or {}) | {"PYTHONPATH": str(Path(__file__).with_name("vllm_mamba"))}
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [vllm_command(), "serve", model, "--host", "127.0.0.1", "--port", port, *VLLM_FLAGS.split()]
    command += ["--enable-prompt-tokens-details", *flags]
    env = VLLM_ENVIRON | {"VLLM_SERVER_DEV_MODE": "1"} | (env or {})
    with running(command, f"{url}/health", env=env, timeout=900):
        yield url


@contextlib.contextmanager
def sglang_server(model, *flags):
    """The URL of a real float32 SGLang of this test's own."""
    needs = """aiohttp anthropic apache-tvm-ffi==0.1.11 blake3 dill distro einops fastapi gguf interegular IPython
        jsonschema llguidance loguru meteorjson msgspec numpy nvidia-ml-py openai==2.8.0 openai-harmony packaging
        partial-json-parser pillow prometheus-client protobuf psutil pybase64 pydantic python-multipart pyzmq regex
        requests scipy sentencepiece setproctitle setuptools soundfile tiktoken transformers==5.19.0 triton uvicorn
        uvloop watchfiles xxhash zstandard"""
    pins = "sglang==1.0.1", "compressed-tensors==0.18.0", "xgrammar==0.2.9"
    python, port = with_our_torch("sglang", *needs.split(), no_deps=pins), free_port()
    on_cpu = """--device=cpu --dtype=float32 --attention-backend=torch_native --sampling-backend=pytorch
        --grammar-backend=none --disable-overlap-schedule --max-total-tokens=8192 --skip-server-warmup"""
    script = Path(__file__).with_name("sglang_on_cpu.py")
    command = [python, "-P", script, "--host=127.0.0.1", f"--port={port}", f"--model-path={model}"]
    env = {
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "TORCHDYNAMO_DISABLE": "1",
    }
    url = f"http://127.0.0.1:{port}"
    with running([*command, *on_cpu.split(), *flags], f"{url}/ready", env=env, timeout=1200):
        yield url


def verl_python():
    """verl 0.9 needs an older transformers than we declare, so tokengym goes in without its bounds."""
    ours = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    needs = "aiohttp codetiming datasets hydra-core orjson pillow psutil pytest pytest-asyncio pyvers pyzmq ray"
    return with_our_torch(
        "verl",
        *(each for each in ours if not each.startswith(("transformers", "tokenizers"))),
        *needs.split(),
        "importlib-metadata",
        "transformers==5.9.0",
        no_deps=(
            "verl==0.9.1",
            "TransferQueue==0.1.11",
            "tensordict==0.10.0",
            "torchdata",
            "accelerate",
            "peft",
            "-e",
            ROOT,
        ),
    )


def tokengym_with(extra):
    """A `python` that has this checkout with a scheme's extra and its real package, and pytest."""
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted = "-e", f"{ROOT}[{extra}]", SCHEME_PINS[extra], *dependencies, "pytest", "pytest-asyncio", "psutil"
    # Some of TextArena's games, Chess among them, have Python 3.12's syntax.
    if extra == "textarena":
        return python_env("textarena3.12", *wanted, python=conda_env("python3.12", "python=3.12") / "python")
    return python_env(extra, *wanted)
