"""Reading Harbor's tasks, which needs no container engine. tests/stack/test_harbor_tasks.py plays them."""

import itertools

import pytest

from tests.support.harbor_tasks import write_task
from tokengym import sdk
from tokengym.environments.registry import load
from tokengym.errors import UsageError

PUBLIC = '[environment]\nnetwork_mode = "public"\n'
INSTALLS = "#!/bin/bash\napt-get update && apt-get install -y curl\n"


def names(folder, count, **options):
    return [task["name"] for task in itertools.islice(load(f"harbor:{folder}", options).make_tasks("train", 0), count)]


def read(folder, **options):
    return load(f"harbor:{folder}", options).cls.read(folder.name)


def test_a_folder_holds_one_task_or_many_at_any_depth(tmp_path):
    for name in "a", "set/b", "set/b/environment/inner", ".cache/c":
        write_task(tmp_path / name)
    assert sorted(names(tmp_path, 4)) == ["a", "a", "set/b", "set/b"]
    assert names(tmp_path / "a", 1) == ["a"]
    assert read(tmp_path / "a").instruction == "Write hello to /app/greeting.\n"
    with pytest.raises(UsageError, match="Did you mean 'set/b'"):
        load(f"harbor:{tmp_path}").check_task({"name": "set/c"})


def test_an_older_task_and_one_saved_on_windows_are_read(tmp_path):
    toml = '\ufeffversion = "1.0"\r\n[environment]\r\ndocker_image = "ready"\r\nmemory = "1.5G"\r\nstorage = "512M"\r\n'
    machine = read(write_task(tmp_path, toml=toml)).machine
    assert (machine.image, machine.memory_mb, machine.storage_mb) == ("ready", 1536, 512)
    assert read(tmp_path, build="true").machine.image == tmp_path / "environment"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"toml": PUBLIC}, "asks for the network"),
        ({"toml": "[environment]\nallow_internet = true"}, "asks for the network"),
        ({"toml": '[verifier]\nnetwork_mode = "public"'}, "asks for the network"),
        ({"tests__test_sh": INSTALLS}, "tests/test.sh downloads"),
        ({"solution__solve_sh": "curl -O https://example.com/a"}, "solve.sh downloads"),
        ({"environment__Dockerfile": "FROM a\nADD http://127.0.0.1/a /a"}, "Dockerfile may download with 'ADD http"),
        ({"toml": '[environment]\nnetwork_mode = "allowlist"'}, "allowlist"),
        ({"toml": '[verifier.env]\nKEY = "${HOME}"'}, "host's variable 'HOME'"),
        ({"toml": '[environment.env]\nKEY = "${HOME}"'}, "host's variable 'HOME'"),
        ({"environment__docker-compose_yaml": "services: {}"}, "docker-compose.yaml"),
        ({"toml": "[environment]\ngpus = 1"}, "`gpus`"),
        ({"toml": '[environment]\nos = "windows"'}, "only Linux"),
        ({"toml": '[[environment.mcp_servers]]\nname = "a"'}, "`mcp_servers`"),
        ({"toml": '[[steps]]\nname = "a"'}, "`steps`"),
        ({"toml": 'artifacts = ["/"]\n[verifier]\nenvironment_mode = "separate"'}, "artifact '/'"),
        ({"toml": "[verifier]\ntimeout_sec = 0"}, "timeout_sec"),
        ({"toml": "[verifier"}, "task.toml is not valid"),
        ({"tests__test_sh": None}, "no tests/test.sh"),
        ({"instruction_md": None}, "instruction.md"),
        ({"environment__Dockerfile": None}, "neither environment/Dockerfile"),
    ],
)
def test_a_task_that_cannot_be_played_is_refused_by_name(changes, cause, tmp_path):
    write_task(tmp_path / "good")
    write_task(tmp_path / "bad", **changes)
    with pytest.raises(UsageError, match=f"(?s)1 of the 2 tasks.*'bad': .*{cause}"):
        names(tmp_path, 1)
    with pytest.raises(UsageError, match=f"'bad' cannot be played.*{cause}"):
        load(f"harbor:{tmp_path}").check_task({"name": "bad"})


def test_refused_tasks_are_left_out_only_on_request(tmp_path):
    write_task(tmp_path / "good")
    (write_task(tmp_path / "bad") / "tests" / "data").symlink_to(tmp_path / "good")
    with pytest.warns(UserWarning, match="'bad'.*link to outside"):
        assert names(tmp_path, 2, skip_refused="true") == ["good", "good"]


@pytest.mark.parametrize(
    ("changes", "network", "has_it"),
    [
        ({}, None, False),
        ({"tests__test_sh": "# pip install pytest\ncurl http://localhost:80"}, None, False),
        ({"toml": PUBLIC}, "false", False),
        ({"tests__test_sh": INSTALLS}, False, False),
        ({"toml": PUBLIC}, "true", True),
        ({}, True, True),
        ({"toml": '[environment]\nnetwork_mode = "no-network"'}, True, False),
    ],
)
def test_a_task_has_the_network_only_if_the_user_allows_it(changes, network, has_it, tmp_path):
    assert read(write_task(tmp_path, **changes), network=network).machine.network is has_it


@pytest.mark.parametrize(
    "line",
    [
        "add --chown=a:b one https://a.test/b /c",
        "ADD git@a.test:b.git /c",
        "ADD ${SOURCE} /c",
        'ADD ["http\\u003a//a.test","/c"]',
        "AD\\\r\n# why\r\n\r\nD one \\ \r\n  http://a.test /c",
        "ADD one \r http://a.test /c",
        "RUN echo \\\\\nADD http://a.test /c",
        "# escape=`\nADD one `\n http://a.test /c",
        "ONBUILD ADD http://a.test /c",
        "RUN --mount=type=tmpfs,dst=/a --network='host' true",
        "\ufeff#  Syntax = a.test/builder",
    ],
)
def test_a_dockerfile_that_has_the_engine_download_needs_the_network(line, tmp_path):
    write_task(tmp_path, environment__Dockerfile=f"{line}\nFROM a\n")
    assert read(tmp_path, network=True).machine.image == tmp_path / "environment"
    with pytest.raises(ValueError, match="may download"):
        read(tmp_path, network=False)


def test_a_dockerfile_may_add_its_own_files_without_the_network(tmp_path):
    steps = "ADD --chown=a:b one \\\n two $HOME/\n# ADD http://a.test /b\nRUN --network=none true\nRUN a --network=host"
    assert read(write_task(tmp_path, environment__Dockerfile=f"FROM a\n{steps}")).machine.network is False


def test_a_task_reads_only_the_variables_that_the_user_allows(tmp_path, monkeypatch):
    monkeypatch.setenv("ALLOWED", "yes")
    monkeypatch.setenv("PRIVATE", "no")
    write_task(tmp_path, toml='[verifier.env]\nA = "${ALLOWED}"\nB = "${PRIVATE:-default}"\nC = "plain"')
    assert read(tmp_path, variables="ALLOWED").verifier.env == {"A": "yes", "B": "default", "C": "plain"}


@pytest.mark.parametrize(
    ("place", "options", "cause"),
    [
        ("nowhere", {}, "is not a folder"),
        ("tests", {}, "no task.toml"),
        ("", {"netwrk": True}, "Did you mean 'network'"),
        ("", {"containers": 0}, "containers"),
        ("", {"variables": ["NOT_SET_ANYWHERE"]}, "which is not set"),
    ],
)
def test_a_wrong_call_is_refused(place, options, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        load(f"harbor:{write_task(tmp_path) / place}", options)


def test_a_docker_with_no_daemon_names_the_way_to_podman(tmp_path, monkeypatch):
    (tmp_path / "docker").write_text("#!/bin/sh\necho 'answer=\"\"'; echo Cannot connect. >&2; exit 1")
    (tmp_path / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("TOKENGYM_CONTAINER_ENGINE", raising=False)
    with pytest.raises(UsageError, match=r"TOKENGYM_CONTAINER_ENGINE=podman.\n`docker info` failed: Cannot connect"):
        sdk.rollout(f"harbor:{write_task(tmp_path / 'task')}", sdk.Policy.solver(), tasks=1)


def test_a_machine_with_no_engine_refuses_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match="need Docker or Podman"):
        sdk.rollout(f"harbor:{write_task(tmp_path)}", sdk.Policy.solver(), tasks=1)
