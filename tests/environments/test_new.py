import subprocess
import sys
import tomllib

import pytest

from tokengym import sdk
from tokengym.cli.new import new
from tokengym.environments.registry import load
from tokengym.errors import UsageError


def test_the_package_passes_its_tests_and_plays_by_its_entry_point(tmp_path, monkeypatch):
    new("my-game", tmp_path)
    command = [sys.executable, "-m", "pytest", "-q"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert "3 passed" in done.stdout, done.stdout
    project = tomllib.loads((tmp_path / "pyproject.toml").read_text())["project"]
    ((package, target),) = project["entry-points"]["tokengym.environments"].items()
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[tokengym.environments]\n{package} = {target}\nmath = {target}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert sdk.rollout(package, sdk.Policy.solver())[0].metrics == {"won": 1}
    assert load("math").cls.__module__.startswith("tokengym.")  # a package cannot take a built-in name


@pytest.mark.parametrize("name", ["2d", "a b", "../up", "class", "none", "json", "numpy", "wordle", ""])
def test_a_name_that_would_not_work_is_refused(tmp_path, name):
    with pytest.raises(UsageError):
        new(name, tmp_path)
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "pyproject.toml").write_text("mine")
    with pytest.raises(UsageError, match="not an empty folder"):
        new("my_game", tmp_path)
