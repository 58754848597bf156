"""The tests pass on the lowest versions that pyproject.toml allows, and `make test-gpu` on a bare GPU machine's."""

import os
import re
import shutil
import subprocess
import tomllib

from tests.support.processes import ROOT, on_loopback_alone
from tests.support.programs import UV, cached, conda_env, copy_of_checkout

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = re.search(r"\[(dev,[\w,]+)\]", (ROOT / "Makefile").read_text())[1].split(",")


def call(*command, **options):
    done = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    assert done.returncode == 0, done.stdout[-20_000:]
    return done.stdout


def with_cpu_torch(python, torch, *requirements):
    """A Python with these. Its torch comes from conda-forge, which has CPU builds of older releases."""
    base = conda_env(f"torch{torch}", f"python={python}", f"pytorch={torch}=cpu_generic*", "pip") / "python"

    def commands(folder):
        yield [UV, "venv", "--system-site-packages", "-p", base, folder]
        (skipped := folder / "skipped.txt").write_text("torch\n")
        yield [UV, "pip", "install", "-p", folder, "--excludes", skipped, *requirements]

    return cached(f"beside-torch{torch}", (python, requirements), commands) / "python"


def lowest_python():
    wanted = [*PROJECT["dependencies"], *(line for name in EXTRAS for line in PROJECT["optional-dependencies"][name])]
    lowest = dict(line.split(">=") for line in wanted if ">=" in line)  # an extra may raise a bound of the core's
    exact = [*(f"{name}=={version}" for name, version in lowest.items()), *(n for n in wanted if ">=" not in n)]
    # The tests' own tools have no bounds. They call this one's internals, so it stays at its pin.
    exact += re.findall(r"mistral-common==.*", (ROOT / "constraints.txt").read_text())
    return with_cpu_torch("3.11", f"{lowest['torch']}.0", *exact, "uv", "--editable", ROOT)


def test_the_tests_pass_on_the_lowest_versions():
    # The reference quotes the commands' help, which each release of typer words in its own way.
    flags = "-q --tb=short --disable-warnings -p no:cacheprovider"
    flags += " --deselect tests/release/test_docs.py::test_the_reference_is_current"
    said = call(lowest_python(), "-m", "pytest", *flags.split(), cwd=ROOT)
    print(said.splitlines()[-1])


def test_the_gpu_tests_need_only_small_wheels_and_no_network(tmp_path):
    (transformers,) = (line for line in PROJECT["optional-dependencies"]["train"] if line.startswith("transformers"))
    python = with_cpu_torch("3.12", "2.10.0", transformers.replace(">=", "=="), "accelerate")
    call("make", "gpu-wheels", cwd=ROOT)
    copy_of_checkout(tmp_path / "checkout")
    wheels = shutil.copytree(ROOT / "build" / "gpu-wheels", tmp_path / "checkout" / "build" / "gpu-wheels")
    mebibytes = sum(wheel.stat().st_size for wheel in wheels.iterdir()) / 2**20
    make = on_loopback_alone("make", "test-gpu", "DEVICE=cpu", f"PYTHON={python}", "ARGS=")  # or it inherits ours
    said = call(*make, cwd=tmp_path / "checkout", env=os.environ | {"HF_HOME": str(tmp_path / "empty")})
    print(f"{mebibytes:.0f} MiB of wheels; {said.splitlines()[-1]}")
    assert mebibytes < 64
