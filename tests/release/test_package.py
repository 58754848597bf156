import json
import subprocess
import sys
import tomllib

import msgspec
import pytest

from tests.support.processes import ROOT
from tokengym import sdk

FIXTURE = ROOT / "tests" / "fixtures" / "trajectories_format_1.jsonl"


def run_python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("from tokengym import sdk", "torch transformers ray openai fastapi aiohttp"),
        ("from tokengym.server import app", "torch transformers tokengym.sdk"),
        ("import tokengym.cli.main", "torch transformers numpy fastapi tokengym.sdk tokengym.environments"),
    ],
)
def test_imports_stay_light(statement, unwanted):
    assert set(run_python(f"import sys; {statement}; print(*sys.modules)").split()) & set(unwanted.split()) == set()


def test_a_checkouts_folders_import_by_their_own_names():
    code = (
        "import sdk, server, environments, tokengym.sdk; print(sdk.rollout is tokengym.sdk.rollout, server.app.title)"
    )
    assert run_python(code).split()[0] == "True"


def test_the_package_imports_in_a_clones_top_folder_after_a_plain_install():
    without_editable_install = "sys.meta_path[:] = [each for each in sys.meta_path if 'editable' not in repr(each)]"
    code = f"import sys; {without_editable_install}; from tokengym import sdk; print(sdk.__file__)"
    assert run_python(code).strip() == str(ROOT / "sdk" / "__init__.py")


def test_every_folder_of_code_is_packaged():
    setup = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join((package, *path.parent.relative_to(ROOT / folder).parts))
        for package, folder in setup["package-dir"].items()
        for path in (ROOT / folder).rglob("*.py")
    }
    assert found == set(setup["packages"])


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(sdk.UsageError, match=r'pip install "\.\[local\]"'):
        sdk.Policy.local("any")


def test_a_trajectory_file_of_format_1_opens_whole():
    def holds(loaded, stored):
        if isinstance(stored, dict):
            return all(holds(loaded[key], value) for key, value in stored.items())
        if isinstance(stored, list):
            return len(loaded) == len(stored) and all(map(holds, loaded, stored))
        return loaded == stored

    batch = sdk.load(FIXTURE)
    assert holds(msgspec.to_builtins(list(batch)), [json.loads(line) for line in FIXTURE.read_text().splitlines()])
    assert [(e.stop_reason, e.reward, len(e.segments)) for e in batch] == [
        ("done", 1.8, 1),
        ("done", 1.8, 2),
        ("error", None, 0),
    ]
    assert batch.to_torch()["weight"].tolist() == [1, 0.5, 0.5]
