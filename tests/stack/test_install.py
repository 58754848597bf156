"""The package as a user installs it: outside the checkout, without the development set."""

import json
import re
import shlex
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.support.manual import FILE_NAME, GUIDE, blocks, localized, quick_model, save_guide_files
from tests.support.processes import ROOT, free_port, running
from tests.support.programs import SMALL_MODEL, UV, conda_env, copy_of_checkout, nemo_gym_python
from tokengym import sdk

SHIPPED = [
    "py.typed",
    "words/targets-5.txt",
    "words/SCOWL-COPYRIGHT.txt",
    "viewer/index.html",
    "viewer/app.js",
    "LICENSE",
]


def call(*command, cwd=ROOT):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, which lies beside it. A build writes among the sources, so it gets a copy of them."""
    sources = copy_of_checkout(tmp_path_factory.mktemp("sources"))
    call(UV, "build", "--out-dir", folder := tmp_path_factory.mktemp("dist"), cwd=sources)
    return next(folder.glob("*.whl"))


def test_the_wheel_and_the_sdist_hold_the_data_and_one_top_level_name(wheel):
    with zipfile.ZipFile(wheel) as zipped, tarfile.open(next(wheel.parent.glob("*.tar.gz"))) as tarred:
        for names in zipped.namelist(), tarred.getnames():
            assert [part for part in SHIPPED if not any(name.endswith(part) for name in names)] == []
        assert {name.split("/")[0].split("-")[0] for name in zipped.namelist()} == {"tokengym"}


@pytest.mark.parametrize(("source", "python"), [("wheel", "3.11"), ("git", "3.12"), ("wheel", "3.13")])
def test_the_core_runs_the_main_job_and_is_small(wheel, vllm_url, tmp_path, source, python):
    interpreter = conda_env(f"python{python}", f"python={python}") / "python"
    call(UV, "venv", "-p", interpreter, venv := tmp_path / "venv")
    call(UV, "pip", "install", "-p", venv, wheel if source == "wheel" else f"git+file://{ROOT}")
    megabytes = sum(path.lstat().st_size for path in venv.rglob("*")) / 1e6
    print(f"{source} on Python {python}: {megabytes:.0f} MB")
    assert megabytes < 300 and not list(venv.glob("lib/*/site-packages/torch"))

    command, url = venv / "bin" / "tokengym", f"http://127.0.0.1:{(port := free_port())}"
    with running([command, "serve", "--port", port], f"{url}/health", cwd=tmp_path):
        flags = (
            "--env-option examples=true --tasks 2 --group-size 2 --max-tokens 48 --max-steps 2 --seed 0 --out run.jsonl"
        )
        call(command, "rollout", f"{url}/envs/wordle", "--url", vllm_url, *flags.split(), cwd=tmp_path)
    batch = sdk.load(tmp_path / "run.jsonl")
    assert len(batch) == 4 and all(any(episode.segments[0].loss_mask) for episode in batch)
    assert any(
        "feedback" in message["content"]
        for e in batch
        for message in e.messages[-len(e.turns) * 2 :]
        if message["role"] == "tool"
    )
    assert "reward" in call(command, "report", "run.jsonl", cwd=tmp_path).lower()
    refusal = subprocess.run(
        [command, "rollout", "wordle", "--model", "any"], capture_output=True, text=True, cwd=tmp_path
    )
    assert (refusal.returncode, ".[local]" in refusal.stderr) == (2, True)


@pytest.fixture(scope="module")
def venv_with_torch(tmp_path_factory):
    """pip installs torch, as in the Makefile, so that this gets the build that the development set has."""
    call(UV, "venv", "-p", sys.executable, venv := tmp_path_factory.mktemp("guide") / "venv")
    pip = sys.executable, "-m", "pip", "--python", venv / "bin" / "python"
    call(*pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", "torch")
    return venv


@pytest.mark.parametrize(("source", "model"), [("wheel", "real"), ("git", "quick")])
def test_the_guide_runs(wheel, venv_with_torch, vllm_url, tmp_path, source, model):
    python, package = venv_with_torch / "bin" / "python", wheel.as_uri() if source == "wheel" else f"git+file://{ROOT}"
    call(UV, "pip", "install", "-p", python, "--reinstall-package", "tokengym", f"tokengym[train] @ {package}")
    assert str(venv_with_torch) in call(python, "-c", "from tokengym import sdk; print(sdk.__file__)", cwd=tmp_path)
    save_guide_files(tmp_path, model := SMALL_MODEL if model == "real" else quick_model(tmp_path / "model"))
    for page in GUIDE:
        for code, excused in blocks(page, "python", "sh"):
            if excused or FILE_NAME.match(code):
                continue
            code = localized(code, vllm_url, model).replace("\\\n", " ")
            for line in (lines := re.findall("^tokengym (.*)", code, re.M)):
                if not line.startswith("view"):  # which serves until it is stopped
                    print(call(python.with_name("tokengym"), *shlex.split(line), cwd=tmp_path))
            if not lines:
                (tmp_path / "page.py").write_text(code)
                print(call(python, "page.py", cwd=tmp_path))
    metrics = map(json.loads, (tmp_path / "runs" / "thermostat" / "metrics.jsonl").read_text().splitlines())
    steps = [line for line in metrics if line["phase"] == "train"]
    assert [step["errors"] for step in steps] == [0, 0]
    assert model != SMALL_MODEL or any(step["grad_norm"] for step in steps)


def test_it_installs_beside_nemo_gym_and_both_wordles_import(wheel, tmp_path):
    call(UV, "venv", "-p", nemo_gym_python(), venv := tmp_path / "venv")
    call(UV, "pip", "install", "-p", venv, wheel, "nemo-gym==0.7.0")
    call(UV, "pip", "check", "-p", venv)
    call(
        venv / "bin" / "python", "-c", "import resources_servers.wordle.app, tokengym.server as s; s.app", cwd=tmp_path
    )
    assert "done 8" in call(venv / "bin" / "tokengym", "rollout", "wordle", "--engine", "solver", cwd=tmp_path)


@pytest.mark.parametrize("peer", ["vllm==0.35.0", "ai-dynamo-runtime==1.6.1"])
def test_its_requirements_resolve_together_with_an_engines(wheel, tmp_path, peer):
    (requirements := tmp_path / "requirements.in").write_text(f"{wheel}\n{peer}\n")
    assert peer in call(UV, "pip", "compile", "--python-version", "3.11", requirements)
