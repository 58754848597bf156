"""Each guard is tried on a file, a variable or a listener that the test has made, and first without the sandbox."""

import asyncio
import contextlib
import io
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time

import psutil
import pytest
import uvloop

from tests.support.disks import pretend_free_space
from tests.support.programs import needs_bubblewrap
from tokengym.environments.sandbox import Bubblewrap, Limits, Unconfined
from tokengym.environments.sandbox.process import Process
from tokengym.errors import EnvError, UsageError

pytestmark = needs_bubblewrap
both = pytest.mark.parametrize("kind", [Bubblewrap, Unconfined])


@pytest.fixture
async def box():
    async with Bubblewrap({"notes/a.txt": "first"}) as box:
        yield box


@contextlib.asynccontextmanager
async def listener(greeting):
    def greet(reader, writer):
        writer.write(greeting)
        writer.close()

    async with await asyncio.start_server(greet, "127.0.0.1", 0) as server:
        yield server.sockets[0].getsockname()[1]


def sleepers(seconds):
    found = psutil.process_iter(["cmdline"])
    return [process for process in found if process.info["cmdline"] == ["sleep", seconds]]


@both
async def test_files_last_between_commands(kind):
    async with kind({"notes/a.txt": "first"}) as box:
        await box.write("deep/er/é -b.bin", b"\0\xff" * 100_000)
        assert await box.read("deep/er/é -b.bin") == b"\0\xff" * 100_000
        ran = await box.run("cat notes/a.txt - > $TMPDIR/t; echo err >/dev/stderr; echo out; exit 3", stdin=b"!")
        assert (ran.status, ran.text, ran.stopped) == (3, "err\nout\n", None)
        assert (
            await box.run(["python", "-c", "import os; print(open(os.environ['TMPDIR'] + '/t').read())"])
        ).text == "first!\n"
        assert (await box.run(["no-such-program"])).status == 127
        assert (await box.run("echo \0")).status == (await box.run("#" * 200_000)).status == 126
        with pytest.raises(OSError, match="missing: No such file"):
            await box.read("missing")
        with pytest.raises(OSError, match="notes: Is a directory"):
            await box.write("notes", "")


async def test_the_hosts_files_and_variables_are_out_of_reach(box, tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_SECRET", "hush-hush")
    (secret := tmp_path / "secret.txt").write_text("hush-hush")
    async with Unconfined() as bare:
        assert (await bare.run(["cat", secret])).text == "hush-hush"
    ran = await box.run(f"cat {secret}; env; cat /proc/*/environ; ln -s {secret} link; echo changed > link; ls ~")
    assert "hush-hush" not in ran.text
    with pytest.raises(OSError):
        await box.read("link")
    with pytest.raises(OSError):
        await box.write("link", "changed")
    assert secret.read_text() == "hush-hush"
    async with Bubblewrap() as other:
        assert (await other.run("ls -A . ~ /tmp")).text.split() == [".:", "/home/sandbox:", "/tmp:"]


async def test_a_mount_is_read_only_and_for_one_command(box, tmp_path):
    (folder := tmp_path / "tools").mkdir()
    (folder / "bin").mkdir()
    (folder / "bin" / "hello").write_text("#!/bin/sh\necho hello")
    (folder / "bin" / "hello").chmod(0o777)
    await box.run(f"mkdir -p {tmp_path.parent}; ln -s /nowhere {tmp_path}")
    ran = await box.run(f"hello; echo > {folder}/bin/hello", mounts=[folder])
    assert ran.text.startswith("hello\n") and "Read-only" in ran.text
    assert (await box.run("hello")).status == 127
    with pytest.raises(UsageError, match="does not exist"):
        await box.run("true", mounts=[tmp_path / "missing"])


async def test_only_the_ports_that_are_named_can_be_reached(box):
    async with listener(b"one") as one, listener(b"two") as two, Unconfined() as bare:
        call = f"cat </dev/tcp/127.0.0.1/{one}; cat </dev/tcp/127.0.0.1/{two}; true"
        call = f"exec 2>/dev/null; {call}"
        assert (await bare.run(call)).text == "onetwo"
        assert (await box.run(call)).text == ""
        assert (await box.run(call, ports=[two])).text == "two"
        assert (await box.run(call, ports=[one, two])).text == "onetwo"


async def test_a_command_is_not_root_and_has_no_capabilities(box):
    status = dict(
        line.split(":\t") for line in (await box.run("grep -E '^(Cap|Uid|NoNew)' /proc/self/status")).text.splitlines()
    )
    assert {int(value, 16) for name, value in status.items() if name.startswith("Cap")} == {0}
    assert set(status["Uid"].split()) == {"1000"} and status["NoNewPrivs"] == "1"


@both
async def test_no_process_outlasts_its_command(kind):
    seconds = f"60.{secrets.randbelow(10**9)}"
    detach = "setsid" if kind is Bubblewrap else ""
    async with kind() as box:
        assert (await box.run(f"{detach} sleep {seconds} & echo left")).text == "left\n"
        ran = await box.run(f"echo so far; sleep {seconds} & sleep {seconds}", limits=Limits(seconds=0.5))
        assert (ran.status, ran.text, ran.stopped) == (137, "so far\n", "time")
        assert not sleepers(seconds)
        cancelled, closed = (asyncio.create_task(box.run(["sleep", seconds])) for _ in range(2))
        while len(sleepers(seconds)) < 2:
            await asyncio.sleep(0.02)
        cancelled.cancel()
        await asyncio.wait([cancelled])
        assert len(sleepers(seconds)) == 1
    assert (await closed).status == 137 and not sleepers(seconds)
    with pytest.raises(EnvError, match="closed"):
        await box.run("true")


DOOMED = """
import asyncio, os, sys, time
from tokengym.environments.sandbox import Bubblewrap, Limits, Unconfined
from tokengym.environments.sandbox.process import Process

async def main():
    boxes, line = [Bubblewrap(), Unconfined()], f"sleep {sys.argv[1]} & wait"
    if not os.fork():  # as a data loader's worker does, this child outlives its parent
        sys.stdin.read()
        os._exit(0)
    harness = Process(["sh", "-c", line], Limits(), env=os.environ)
    await asyncio.gather(harness.wait(), *(box.run(line) for box in boxes))

asyncio.run(main())
"""


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (is_true := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return is_true


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_command_or_workspace_outlasts_a_process_that_is_killed(number, tmp_path):
    seconds = f"90.{secrets.randbelow(10**9)}"
    (folder := tmp_path / 'an "odd"\nfolder').mkdir()
    argv, env = [sys.executable, "-c", DOOMED, seconds], os.environ | {"TMPDIR": str(folder)}
    with subprocess.Popen(argv, env=env, stdin=subprocess.PIPE) as doomed:
        try:
            assert eventually(lambda: len(sleepers(seconds)) == 3) and len(os.listdir(folder)) == 2
        finally:
            doomed.send_signal(number)
        assert eventually(lambda: not sleepers(seconds) and not os.listdir(folder))


@both
async def test_waiting_for_a_core_does_not_count_as_a_commands_time(kind):
    core = min(os.sched_getaffinity(0))

    def computing(seconds):
        code = f"import os, time\nos.sched_setaffinity(0, [{core}])\nwhile time.process_time() < {seconds}: pass"
        return box.run(["python", "-S", "-c", code], limits=Limits(seconds=0.5))

    async with kind() as box:
        ran = await asyncio.gather(computing(60), *(computing(0.2) for _ in range(6)))
    assert [each.stopped for each in ran] == ["time"] + [None] * 6


def test_under_uvloop_a_commands_pipe_is_closed_once(monkeypatch):
    """A second close could hit a descriptor that another thread has just been given."""
    was_open = []

    class Pipe(io.FileIO):
        def close(self):
            if not self.closed:
                was_open.append(os.path.exists(f"/proc/self/fd/{self.fileno()}"))
            super().close()

    async def run():
        with monkeypatch.context() as patch:
            patch.setattr(io, "open", lambda descriptor, *_: Pipe(descriptor))
            process = Process(["echo", "hi"], Limits(), env=os.environ)
        return await process.wait()

    assert uvloop.run(run()).text == "hi\n" and was_open == [True]


async def test_memory_that_processes_share_counts_once(box):
    code = "import os, time\nheld = b'x' * (50 << 20)\nos.fork(), os.fork()\ntime.sleep(0.7)"
    ran = await box.run(["python", "-c", code], limits=Limits(memory_mb=100))
    assert (ran.status, ran.stopped) == (0, None)


@both
async def test_a_full_workspace_stops_the_command_and_can_be_emptied(kind):
    async with kind(workspace_mb=4) as box:
        assert (await box.run("head -c 3M /dev/zero > a")).stopped is None
        assert (await box.run("head -c 1M /dev/zero | tee ~/b > $TMPDIR/c")).stopped == "disk"
        assert (await box.run("head -c 1M /dev/zero > d")).stopped == "disk"
        assert await box.read("d") == b""
        with pytest.raises(OSError, match="limit on disk"):
            await box.write("d", "more")
        assert (await box.run("rm a")).stopped is None
        await box.write("d", "more")
        endless = "for ((n = 0; ; n++)); do head -c 1M /dev/zero > $n; sleep 0.01; done"
        assert (await box.run(endless, limits=Limits(seconds=5))).stopped == "disk"
    with pytest.raises(UsageError, match="`workspace_mb` must be above 0"):
        kind(workspace_mb=0)


@pytest.mark.parametrize(
    ("free_mb", "command", "status"),
    [
        (0, "true", None),
        (10, "true", 0),
        (10, "false", None),
        (500, "false", 1),
        (500, "echo > /dev/full", None),
        (5000, "echo > /dev/full", 1),
    ],
)
async def test_a_result_that_a_nearly_full_disk_could_explain_is_an_error(free_mb, command, status, box, monkeypatch):
    pretend_free_space(monkeypatch, free_mb)
    if status is None:
        with pytest.raises(EnvError, match=r"nearly full.*TMPDIR"):
            await box.run(command)
    else:
        assert (await box.run(command)).status == status


async def test_memory_is_limited_for_one_process_and_for_all_together(box):
    def holding(megabytes, seconds=0):
        return f"python -c 'import time; held = b\"x\" * ({megabytes} << 20); time.sleep({seconds})'"

    limits = Limits(memory_mb=100)
    assert (await box.run(holding(50), limits=limits)).status == 0
    assert "MemoryError" in (await box.run(holding(150), limits=limits)).text
    assert (await box.run(f"for n in 1 2 3; do {holding(50, 20)} & done; wait", limits=limits)).stopped == "memory"


async def test_processes_files_and_output_are_limited(box):
    forks = "import os, time\nfor n in range(40):\n    os.fork() or time.sleep(30) or os._exit(0)"
    assert (await box.run(["python", "-c", forks])).status == 0
    assert "BlockingIOError" in (await box.run(["python", "-c", forks], limits=Limits(processes=20))).text
    await box.run("head -c 3M /dev/zero > big", limits=Limits(file_mb=1))
    assert len(await box.read("big")) == 2**20
    ran = await box.run("seq 100000", limits=Limits(output_bytes=20))
    assert ran.text == "1\n2\n3\n4\n5\n\n[588,875 bytes are left out here]\n99\n100000\n"
    assert (await box.run("yes")).stopped == "output"
    with pytest.raises(OSError, match="larger than 16 MB"):
        await box.read("/dev/zero")


@both
async def test_a_wrecked_workspace_still_runs_commands_and_is_deleted(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    async with kind() as box:
        deep = "import os\nfor n in range(1200): os.mkdir('d'); os.chdir('d')"
        assert (await box.run(f'python -c "{deep}" && chmod 0 d . ~ $TMPDIR')).status == 0
        assert (await box.run("echo fine")).text == "fine\n"
        assert os.listdir(tmp_path)
    assert not os.listdir(tmp_path)


async def test_a_sandbox_that_cannot_start_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(EnvError, match="bwrap is not on the PATH"):
        Bubblewrap()
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create a new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    async with Bubblewrap() as box:
        with pytest.raises(EnvError, match="did not start: bwrap: No permissions"):
            await box.run("true")
    with pytest.raises(UsageError, match="inside the workspace"):
        Unconfined({"../out.txt": ""})
