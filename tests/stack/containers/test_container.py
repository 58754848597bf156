"""`Container` on a real engine. Each guard is tried on a file, a variable or a listener that the test has made."""

import asyncio
import contextlib
import functools
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.containers import ENGINE, engine, leftovers
from tests.support.shell_contract import ConfinedContract, sleepers, unique_seconds, until
from tokengym.environments.sandbox import Container, Dockerfile, Limits, SetUp
from tokengym.errors import EnvError, SetupError, UsageError


@pytest.fixture
def make(small_image):
    return functools.partial(Container, small_image, workdir="/app")


@pytest.fixture
def dockerfile(small_image, tmp_path):
    def write(steps, **options):
        (tmp_path / "Dockerfile").write_text(f"FROM {small_image}\n{steps}\n")
        return Dockerfile(tmp_path, **options)

    return write


def half_built():
    """Return the containers that Podman has made for builds on the small image."""
    names = engine("ps", "--all", "--external", "--format={{.Names}}").split() if ENGINE == "podman" else []
    return {name for name in names if name.startswith("tokengym-test-small-working")}


@contextlib.asynccontextmanager
async def listener(greeting):
    def greet(reader, writer):
        writer.write(greeting)
        writer.close()

    async with await asyncio.start_server(greet, "127.0.0.1", 0) as server:
        yield server.sockets[0].getsockname()[1]


class TestContainer(ConfinedContract):
    pass


async def test_commands_run_as_the_user_and_in_the_folder_that_are_named(make):
    async with make({"a/b": "text"}, user="guest", env={"A": "it's $a"}) as box:
        assert (await box.run("id -un; pwd; stat -c %U . a a/b; echo $A")).text.split("\n")[:-1] == [
            *("guest", "/app", "guest", "guest", "guest", "it's $a")
        ]
        ran = await box.run("id -un; pwd; echo $A; cat", user="root", workdir="/etc", env={"A": "é"}, stdin=b"\0\xff")
        assert ran.output == "root\n/etc\né\n".encode() + b"\0\xff"
        await box.write("/etc/new", "root's", user="root")
        with pytest.raises(OSError, match="Permission denied"):
            await box.write("/etc/new", "guest's")
        with pytest.raises(EnvError, match="nobody-here"):
            await box.run("true", user="nobody-here")
        assert (await box.run(["no-such-program"])).status == 127
        for size in 10, 500_000, 3_000_000:
            assert (await box.run("true", stdin=b"echo unread\n" * (size // 10))).status == 0
            assert (await box.run("echo next")).text == "next\n"
        assert [ran.text for ran in await asyncio.gather(*(box.run(f"echo {n}") for n in range(3)))] == [
            "0\n",
            "1\n",
            "2\n",
        ]


async def test_a_command_ends_with_its_group_unless_its_processes_are_kept(make):
    ended, kept = unique_seconds(), unique_seconds()
    async with make() as box:
        await box.run(f"sleep {ended} >/dev/null 2>&1 & setsid sleep {ended} & sleep 0.1")
        await box.run(f"sleep {kept} & while :; do echo noise; sleep 0.01; done &", keep_processes=True)
        assert (await box.run("sleep 0.1")).text == ""
        assert sleepers(kept) and not sleepers(ended)
    assert not sleepers(kept) and box.name not in leftovers()


async def test_it_has_nothing_of_the_hosts_unless_that_is_granted(make, tmp_path, monkeypatch):
    async with listener(b"one") as one, listener(b"two") as two:
        monkeypatch.setenv("TEST_SECRET", "hush")
        monkeypatch.setenv("https_proxy", f"http://user:hush@127.0.0.1:{one}")
        monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
        settings = {"proxies": {"default": {"httpsProxy": os.environ["https_proxy"]}}}
        (tmp_path / "config.json").write_text(json.dumps(settings))
        (secret := tmp_path / "secret").write_text("hush")
        knock = f"exec 2>/dev/null; cat </dev/tcp/127.0.0.1/{one}; cat </dev/tcp/127.0.0.1/{two}; true"
        async with make() as box:
            assert "hush" not in (await box.run(f"cat {secret} /proc/*/environ; env")).text
            assert (await box.run("ls /sys/class/net")).text == "lo\n"
            assert [(await box.run(knock, ports=ports)).text for ports in ([], [two], [])] == ["", "two", ""]
            with pytest.raises(UsageError, match="running container"):
                await box.run("true", mounts=[secret])
    async with make(mounts=[secret]) as box:
        ran = await box.run(f"cat {secret}; echo > {secret}")
        assert ran.text.startswith("hush") and "Read-only" in ran.text


@pytest.mark.skipif(ENGINE == "docker", reason="A daemon that runs for the tests alone has no bridge.")
async def test_the_network_is_there_for_a_container_or_a_set_up_that_is_granted_it(make):
    async with make(network=True) as box:
        assert (await box.run("ls /sys/class/net")).text == "eth0\nlo\n"
    async with make(set_up=SetUp("ls /sys/class/net > had", network=True)) as box:
        assert (await box.run("cat had; ls /sys/class/net")).text == "eth0\nlo\nlo\n"


async def test_the_limits_on_memory_processes_and_files_bind(make, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with make(limits=Limits(memory_mb=64, processes=40, file_mb=2)) as box:
        assert (await box.run("head -c 20000000 /dev/zero | tail -n 1 | wc -c")).text == "20000000\n"
        assert (await box.run("head -c 200000000 /dev/zero | tail -n 1 > /dev/null")).stopped == "memory"
        assert (await box.run("false")).stopped is None
        await box.run("head -c 3000000 /dev/zero > big")
        assert len(await box.read("big")) == 2 * 2**20
        seconds = unique_seconds()
        ran = await box.shell(f"sh -c 'for n in $(seq 60); do sleep {seconds} & done'")
        assert "can't fork" in ran.text and 25 < len(sleepers(seconds)) < 40
        # With every place taken, a grader can still begin.
        assert (await box.run("echo graded", user="root")).text == "graded\n"
    assert not os.listdir(tmp_path)


async def test_using_up_every_process_is_no_way_to_make_an_episode_an_error(make):
    async with make(limits=Limits(processes=30)) as box:
        await box.shell(f"(sleep 0.2; while :; do sleep {(seconds := unique_seconds())} & done) >/dev/null 2>&1 &")
        await until(lambda: len(sleepers(seconds)) == 27)  # the other three are shells
        assert (await box.shell("echo on")).text == "on\n"


async def test_a_volume_does_not_escape_the_limit_on_disk(dockerfile):
    box = Container(dockerfile("VOLUME /data"), workspace_mb=1)
    with pytest.raises(UsageError, match="VOLUME at /data") if ENGINE == "docker" else contextlib.nullcontext():
        async with box:
            assert (await box.run("mkdir -p /data; head -c 3000000 /dev/zero > /data/big")).stopped == "disk"


async def test_an_image_that_is_missing_is_pulled_and_a_failure_says_why(podman):
    async with listener(b"HTTP/1.1 404 Not Found\r\n\r\n") as port:
        with pytest.raises(EnvError, match=rf"`{ENGINE} pull` failed(?s:.*)({port}|404)"):
            await Container(f"127.0.0.1:{port}/missing").start()


async def test_an_engine_that_ignores_a_limit_is_refused(make, tmp_path, monkeypatch):
    (tmp_path / ENGINE).write_text(f'#!/bin/bash\nexec {shutil.which(ENGINE)} "${{@/#--memory*/--label=ignored}}"')
    (tmp_path / ENGINE).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with pytest.raises(SetupError, match="does not enforce a container's limit on memory"):
        await (box := make()).start()
    assert box.name not in leftovers()


async def test_what_the_model_wrecks_is_a_result_and_what_is_killed_from_outside_is_an_error(make):
    async with make() as box:
        await box.run("true")
        await box.shell("kill -9 1; kill -TERM 1; kill -9 -1")
        assert (await box.run("echo alive")).text == (await box.shell("echo alive")).text == "alive\n"
        await box.shell("rm -rf /bin")
        await box.stop_processes()
        assert (await box.run("true")).status == (await box.shell("true")).status == 127

    def kill_client(box):
        for child in psutil.Process().children():
            if {"exec", box.name} <= set(child.cmdline()):
                child.kill()

    for kill in kill_client, lambda box: engine("kill", box.name):
        async with make() as box:
            running = asyncio.create_task(box.shell(f"sleep {(seconds := unique_seconds())}"))
            await until(functools.partial(sleepers, seconds))
            kill(box)
            with pytest.raises(EnvError, match=r"stopped from outside|lost its connection"):
                await running
        assert box.name not in leftovers()


BUILDING = """
import asyncio, sys
from tokengym.environments.sandbox import Container, Dockerfile, SetUp

async def episode():
    async with Container(Dockerfile(sys.argv[1]), set_up=SetUp("cat /proc/sys/kernel/random/uuid > /set-up")) as box:
        print((await box.run("cat /built /set-up /note")).text.split())

async def main():
    await asyncio.gather(episode(), episode())

asyncio.run(main())
"""


async def test_an_image_is_built_and_set_up_once_for_all_processes_and_again_after_a_change(dockerfile, tmp_path):
    (tmp_path / "note").write_text(secrets.token_hex())
    image = dockerfile("COPY note /note\nRUN cat /proc/sys/kernel/random/uuid > /built")
    (spy := tmp_path.with_name("spy") / ENGINE).parent.mkdir()
    spy.write_text(f'#!/bin/bash\necho $1 >> {spy}.log; exec {shutil.which(ENGINE)} "$@"')
    spy.chmod(0o755)
    argv, env = [sys.executable, "-c", BUILDING, tmp_path], os.environ | {"PATH": f"{spy.parent}:{os.environ['PATH']}"}
    workers = [subprocess.Popen(argv, env=env, stdout=subprocess.PIPE) for _ in range(3)]
    lines = [line for worker in workers for line in worker.communicate()[0].splitlines()]
    calls = spy.with_suffix(".log").read_text().split()
    assert (len(lines), len(set(lines)), calls.count("build"), calls.count("commit")) == (6, 1, 1, 1)
    (tmp_path / "note").write_text(note := secrets.token_hex())
    async with Container(image) as box:
        assert (await box.read("/note")).decode() == note


async def test_the_images_own_settings_hold(dockerfile):
    steps = 'ENV A=b\nWORKDIR /home/guest\nUSER guest\nENTRYPOINT ["sh", "-c", "echo $0 > /tmp/began; exec sleep 99"]'
    async with Container(dockerfile(steps), entrypoint=True, set_up=SetUp("id -un > /who", user="root")) as box:
        ran = await box.shell(
            "until [ -s /tmp/began ]; do sleep 0.01; done; echo $A $PWD $(id -un; cat /tmp/began /who)"
        )
        assert ran.text == "b /home/guest guest sh root\n"


async def test_a_build_has_no_network_and_one_that_fails_or_is_late_leaves_nothing(dockerfile):
    with pytest.raises(EnvError, match=r"with no network, cannot be built(?s:.*)devices: lo\."):
        await Container(dockerfile("RUN echo devices: $(ls /sys/class/net).; false")).start()
    with pytest.raises(EnvError, match="did not end in 3 s"):
        await Container(dockerfile(f"RUN sleep {(seconds := unique_seconds())}", seconds=3)).start()
    await until(lambda: not sleepers(seconds))
    await until(lambda: not half_built())
    async with listener(b"") as port:
        with pytest.raises(UsageError, match="needs `network=True`, since 'ADD http"):
            await Container(dockerfile(f"ADD http://127.0.0.1:{port}/a /a")).start()
    with pytest.raises(UsageError, match="cannot be built from"):
        await Container(Dockerfile("no-such-folder")).start()
    with pytest.raises(UsageError, match="not the name of an image"):
        await Container("--privileged").start()


DOOMED = """
import asyncio, os, sys
from tokengym.environments.sandbox import Container, Dockerfile

async def main():
    running, starting = Container(sys.argv[1]), Container(sys.argv[1])
    print(running.name, starting.name, flush=True)
    building = asyncio.create_task(Container(Dockerfile(sys.argv[2])).start())
    await running.shell(f"setsid sleep {sys.argv[3]} &")
    if not os.fork():  # as a data loader's worker does, this child outlives its parent
        os.read(0, 1)
        os._exit(0)
    while not os.path.exists(sys.argv[2] + "/go"):
        await asyncio.sleep(0.01)
    await asyncio.gather(starting.start(), asyncio.sleep(90))

asyncio.run(main())
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
async def test_no_container_or_build_outlasts_a_process_that_is_killed(number, small_image, dockerfile, tmp_path):
    dockerfile(f"RUN sleep {(seconds := unique_seconds())}")
    argv = [sys.executable, "-c", DOOMED, small_image, tmp_path, seconds]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as doomed:
        try:
            names = set(doomed.stdout.readline().decode().split())
            await until(lambda: len(sleepers(seconds)) == 2)
            (tmp_path / "go").touch()
            await asyncio.sleep(0.1)
        finally:
            doomed.send_signal(number)
        await until(lambda: doomed.poll() is not None and not sleepers(seconds))
        await until(lambda: not any(names & set(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])))
        await until(lambda: not names & leftovers() and not half_built())
