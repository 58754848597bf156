"""The lasting shell, copying and set-up, in the sandboxes that need no container engine."""

import asyncio
import io
import os
import subprocess
import sys
import tarfile
import tempfile

import pytest

from tests.support.programs import needs_bubblewrap
from tests.support.shell_contract import ConfinedContract, ShellContract, sleepers, unique_seconds, until
from tokengym.environments.sandbox import Bubblewrap, Container, Sandbox, SetUp, Unconfined, bubblewrap
from tokengym.environments.sandbox.archives import unpack
from tokengym.errors import EnvError, UsageError


@needs_bubblewrap
class TestBubblewrap(ConfinedContract):
    @pytest.fixture
    def make(self):
        return Bubblewrap

    @pytest.mark.parametrize("is_new", [True, False])
    async def test_temporary_files_last_when_a_mount_lies_among_them(self, is_new, monkeypatch):
        if not is_new:
            monkeypatch.setattr(bubblewrap, "_is_safe_from_links", lambda program: False)
        with tempfile.TemporaryDirectory(dir="/tmp") as top:
            os.makedirs(mount := f"{top}/tools/inner")
            async with Bubblewrap() as box:
                await box.shell(f"echo first > /tmp/note; ln -s /oldroot{top}/tools {top}")
                ran = await box.run(f"cat /tmp/note; echo second > {top}/beside; ls {top}/tools", mounts=[mount])
                assert ran.text == "first\ninner\n" and os.listdir(f"{top}/tools") == ["inner"]
                assert (await box.shell(f"cat {top}/beside")).text == "second\n"

    async def test_only_a_set_up_that_asks_for_the_network_has_it(self):
        async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", 0) as server:
            knock = f"true </dev/tcp/127.0.0.1/{server.sockets[0].getsockname()[1]}"
            async with Bubblewrap(set_up=SetUp(knock, network=True)) as box:
                assert "refused" in (await box.shell(knock)).text
            with pytest.raises(EnvError, match="refused"):
                await Bubblewrap(set_up=SetUp(knock)).start()

    async def test_another_process_reuses_the_set_up_and_a_killed_one_leaves_nothing(self, tmp_path, monkeypatch):
        script, seconds = "cat /proc/sys/kernel/random/uuid > made", unique_seconds()
        argv = [sys.executable, "-c", DOOMED, script, seconds]
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        with subprocess.Popen(argv, env=os.environ | {"TMPDIR": str(tmp_path)}, stdout=subprocess.PIPE) as doomed:
            try:
                await until(lambda: len(sleepers(seconds)) == 2)
                async with Bubblewrap(set_up=SetUp(script)) as box:
                    assert await box.read("made") == doomed.stdout.readline()
            finally:
                doomed.kill()
        await until(lambda: not sleepers(seconds))
        await until(lambda: all(name.endswith(".lock") for *_, names in os.walk(tmp_path) for name in names))


DOOMED = """
import asyncio, sys
from tokengym.environments.sandbox import Bubblewrap, SetUp, Unconfined

async def main():
    boxes = Bubblewrap(set_up=SetUp(sys.argv[1])), Unconfined()
    print((await boxes[0].read("made")).decode(), flush=True)
    for box in boxes:
        await box.shell(f"sleep {sys.argv[2]} &")
    await asyncio.sleep(90)

asyncio.run(main())
"""


class TestUnconfined(ShellContract):
    @pytest.fixture
    def make(self):
        return Unconfined


@pytest.mark.parametrize(
    "entries",
    [
        [("../outside", tarfile.REGTYPE, "")],
        [("link", tarfile.SYMTYPE, ".."), ("link/outside", tarfile.REGTYPE, "")],
        [("hard", tarfile.LNKTYPE, "../secret")],
    ],
)
def test_an_archive_that_reaches_outside_its_folder_is_refused(entries, tmp_path):
    (tmp_path / "secret").touch()
    (tmp_path / "out").mkdir()
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, kind, target in entries:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = kind, target
            archive.addfile(entry)
    with pytest.raises(OSError):
        unpack(packed.getvalue(), tmp_path / "out", 1000)
    assert sorted(os.listdir(tmp_path)) == ["out", "secret"]


def test_four_methods_still_make_a_sandbox():
    assert isinstance(type("Own", (), dict.fromkeys(["run", "read", "write", "close"], print))(), Sandbox)


async def test_a_container_engine_that_is_missing_or_down_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("TOKENGYM_CONTAINER_ENGINE", raising=False)
    with pytest.raises(EnvError, match="docker or podman is not on the PATH"):
        Container("image")
    with pytest.raises(UsageError, match="`docker` or `podman`"):
        Container("image", engine="other")
    (tmp_path / "docker").write_text("#!/bin/sh\necho Cannot connect to the Docker daemon >&2; exit 1")
    (tmp_path / "docker").chmod(0o755)
    with pytest.raises(EnvError, match="`docker info` failed: Cannot connect"):
        await Container("image").run("true")
