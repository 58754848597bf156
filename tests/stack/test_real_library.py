"""A real library is repaired by real harnesses, and graded by its own next release's tests.

Jinja 3.1.3 lets `xmlattr` take keys with "/", ">" and "=" in them, which 3.1.4 refuses. It depends on MarkupSafe, and
its tests use the fixtures of its conftest.py.
"""

import subprocess
import sys
import tarfile
import tempfile

import pytest

from tests.stack.test_harnesses import SHELLS, command_line, play
from tests.support.containers import engine, podman  # noqa: F401
from tests.support.harbor_tasks import write_task
from tests.support.programs import UV, cached

IMAGE = "localhost/tokengym-test-debian:1"
REPAIR = (
    r"""sed -i 's|^_space_re = re.compile(r"\\s"|_space_re = re.compile(r"[\\s/>=]"|; """
    r"""s|Spaces are not allowed in attributes|Invalid character in attribute name|' src/jinja2/filters.py"""
)


def downloads():
    def commands(folder):
        download = [sys.executable, "-m", "pip", "download", "-q", "-d", folder]
        yield [*download, "--python-version=3.11", "--only-binary=:all:", "pytest==8.4.1", "markupsafe==3.0.2"]
        for version in "3.1.3", "3.1.4":
            yield [*download, "--no-deps", "--no-binary=jinja2", f"jinja2=={version}"]

    return cached("jinja", 1, commands).parent


def release(version, *wanted):
    (path,) = downloads().glob(f"[Jj]inja2-{version}.tar.gz")
    with tarfile.open(path) as archive:
        members = {member.name.partition("/")[2]: member for member in archive if member.isfile()}
        return {name: archive.extractfile(members[name]).read().decode() for name in members if name.startswith(wanted)}


@pytest.fixture(scope="module")
def debian(podman):  # noqa: F811
    if not engine("images", "--quiet", IMAGE):
        with tempfile.TemporaryDirectory() as root:
            packages = "--include=python3-pytest,python3-markupsafe"
            subprocess.run(["debootstrap", "--variant=minbase", packages, "bookworm", root], check=True)
            engine("import", "-", IMAGE, input=subprocess.check_output(["tar", "-C", root, "-c", "."]))
    return IMAGE


@pytest.fixture(params=["bubblewrap", "container"])
def row_and_options(request):
    row = {
        "prompt": "`xmlattr` must refuse a key that holds '/', '>' or '=', as an invalid character.",
        "files": release("3.1.3", "src/jinja2/", "tests/conftest.py", "tests/test_filters.py"),
        "tests": release("3.1.4", "tests/conftest.py", "tests/test_filters.py"),
    }
    if request.param == "container":
        return row | {"image": request.getfixturevalue("debian")}, {}
    install = f"uv pip install -q --offline --no-index --find-links {downloads()} pytest markupsafe"
    return row | {"setup": f"uv venv -q --offline .venv && {install}"}, {"mounts": [str(UV), str(downloads())]}


def script(program, *lines):
    last = SHELLS[program]("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT") if program == "mini" else "Done."
    return [*(f"Next.\n{SHELLS[program](line)}" for line in lines), last]


@pytest.mark.parametrize("program", SHELLS)
def test_a_harness_repairs_it_in_one_exact_segment(program, row_and_options):
    row, options = row_and_options
    lines = script(program, "grep -n _space_re src/jinja2/filters.py", REPAIR)
    episode = play("code", [row], command_line(program), lines, env_options=options)
    assert (episode.reward, episode.notes, len(episode.turns), len(episode.segments)) == (1, {}, 3, 1)


def test_it_fails_unrepaired(row_and_options):
    row, options = row_and_options
    episode = play("code", [row], None, ["It is fine."], env_options=options)
    assert episode.reward == 0 and "test_xmlattr_key_invalid" in episode.notes["tests"]
    assert 0.9 < episode.metrics["passed_share"] < 1


def test_a_harness_plays_a_harbor_task(debian, tmp_path):
    folder = write_task(tmp_path, debian)
    episode = play(f"harbor:{folder}", 1, command_line("codex"), script("codex", "echo hello > greeting"))
    assert (episode.reward, len(episode.segments)) == (1, 1)
