"""What every ShellSandbox must do. A subclass supplies the fixture `make`, which takes a sandbox's arguments."""

import asyncio
import os
import secrets

import psutil
import pytest

from tokengym.environments.sandbox import Limits, SetUp
from tokengym.errors import EnvError, UsageError


def unique_seconds():
    return f"90.{secrets.randbelow(10**9)}"


def sleepers(seconds):
    found = psutil.process_iter(["cmdline"])
    return [process for process in found if process.info["cmdline"] == ["sleep", seconds]]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


class ShellContract:
    async def test_the_shell_keeps_its_folder_variables_and_functions(self, make):
        async with make({"a b/note": "here"}) as box:
            await box.shell(
                "cd 'a b'; plain=$'1\\n\\xff'; export SHARED=é; list=(x 'y z'); f() { echo f$1; }; unset HOME"
            )
            ran = await box.shell("cat note; f ${list[1]}; bash -c 'echo $SHARED $plain'; echo \"$plain${HOME+set}\"")
            assert ran.output == b"herefy\n\xc3\xa9\n1\n\xff\n"
            assert (await box.run("cat 'a b/note'; echo $SHARED")).text == "here\n"

    async def test_the_shell_survives_what_would_end_or_confuse_a_terminal(self, make):
        async with make({"sub/note": ""}) as box:
            await box.shell("cd sub; kept=yes")
            lines = {"exit 3": 3, "set -eu; false; echo on": 1, "if": 2, "cat": 0, "exec >/dev/null": 0, "\0": 126}
            lines |= {"trap 'true' EXIT": 0, "kill -9 0": 137, "kill -9 $$ 0": 137, "exec true": 0, "set -x": 0}
            for line, status in lines.items():
                assert (await box.shell(line)).status == status, line
                assert (await box.shell("ls; echo $kept $unset; false; echo on >&2")).text == "note\nyes\non\n", line
            assert (await box.shell("set -x; true")).text.strip("+") == " true\n"

    async def test_a_limit_ends_one_command_and_spares_the_background(self, make):
        kept, ended = unique_seconds(), unique_seconds()
        async with make() as box:
            await box.shell(f"sleep {kept} & server=$!")
            ran = await box.shell(f"echo so far; sleep {ended} & while :; do :; done", limits=Limits(seconds=0.3))
            assert (ran.status, ran.text, ran.stopped) == (137, "so far\n", "time")
            assert (await box.shell("yes")).stopped == "output"
            cancelled = asyncio.create_task(box.shell(f"sleep {ended}"))
            await until(lambda: sleepers(ended))
            cancelled.cancel()
            ran = await box.shell("kill -0 $server")
            assert (ran.status, ran.text) == (0, "") and sleepers(kept)
            await until(lambda: not sleepers(ended))
            await box.stop_processes()
            await until(lambda: not sleepers(kept))
            assert (await box.shell(f"sleep {kept} & [ $server ]")).status == 0
            await until(lambda: sleepers(kept))
        await until(lambda: not sleepers(kept))
        with pytest.raises(EnvError, match="closed"):
            await box.shell("true")

    async def test_background_output_comes_with_the_shells_next_command_and_nowhere_else(self, make):
        async with make({"note": "clean"}) as box:
            await box.shell("{ until [ -e go ]; do sleep 0.01; done; echo late; : > done; } &")
            assert (await box.run(": > go; until [ -e done ]; do sleep 0.01; done")).text == ""
            assert await box.read("note") == b"clean"
            assert (await box.shell("echo now")).text == "late\nnow\n"

    async def test_a_background_process_is_stopped_at_the_limit_on_disk(self, make):
        seconds = unique_seconds()
        async with make(workspace_mb=4) as box:
            await box.shell(
                f"{{ sleep 0.1; while :; do head -c 1000000 /dev/zero >> big; sleep 0.02; done; }} & sleep {seconds} &"
            )
            await until(lambda: sleepers(seconds))
            await until(lambda: not sleepers(seconds))
            assert (await box.shell("echo more > other")).stopped == "disk"
            assert (await box.shell("rm big")).stopped is None
            assert (await box.shell("echo more > other")).status == 0

    async def test_folders_are_copied_in_and_out_with_their_modes(self, make, tmp_path):
        (source := tmp_path / "in" / "sub dir").mkdir(parents=True)
        (source / "empty").mkdir(0o750)
        (source / "run.sh").write_text("#!/bin/sh\necho ran")
        (source / "run.sh").chmod(0o751)
        (source / "é.bin").write_bytes(data := os.urandom(2_000_000))
        (source / "link").symlink_to("run.sh")
        async with make() as box:
            await box.copy_in(tmp_path / "in", "-copy")
            assert (await box.run("cd './-copy/sub dir' && ./link && ln run.sh hard")).text == "ran\n"
            await box.copy_out("-copy/sub dir", out := tmp_path / "out")
            with pytest.raises(UsageError, match="not empty"):
                await box.copy_out("-copy", out)
            with pytest.raises(OSError, match="larger than 1 MB"):
                await box.copy_out("-copy", tmp_path / "small", max_mb=1)
            with pytest.raises(OSError, match="missing: No such file"):
                await box.copy_out("missing", tmp_path / "none")
        assert [(out / name).stat().st_mode & 0o7777 for name in ("run.sh", "hard", "empty")] == [0o751, 0o751, 0o750]
        assert (out / "é.bin").read_bytes() == data and os.readlink(out / "link") == "run.sh"

    async def test_a_copy_follows_no_link_that_a_command_has_made(self, make, tmp_path):
        (tmp_path / "secret").write_text("hush")
        (tests := tmp_path / "tests").mkdir()
        (tests / "check").write_text("real")
        async with make() as box:
            links = f"ln -s {tmp_path}/secret whole; ln -s ../secret up; ln -s . here; ln -s here/../secret round"
            await box.run(f"mkdir out mine; ln -s mine tests; cd out; {links}; mkfifo pipe; : > tool; chmod 4755 tool")
            await box.copy_out("out", out := tmp_path / "out")
            assert sorted(os.listdir(out)) == ["here", "tool"] and (out / "tool").stat().st_mode & 0o7777 == 0o755
            with pytest.raises(OSError, match="it is a link"):
                await box.copy_in(tests, "tests/")
            await box.copy_in(tests, "tests", replace=True)
            await box.run("ln -sf ../mine/check tests/check")
            await box.copy_in(tests, "tests")
            await box.write("tests/planted", "")
            await box.copy_in(tests, "tests", replace=True)
            assert (await box.run("ls mine; ls tests; cat tests/check")).text == "check\nreal"

    async def test_a_set_up_that_fails_is_an_error_with_its_output(self, make):
        box = make(set_up=SetUp("echo no such package; exit 4"))
        for _ in range(2):
            with pytest.raises(EnvError, match=r"set-up exited with status 4(?s:.*)no such package"):
                await box.run("true")


class ConfinedContract(ShellContract):
    """What the sandboxes with walls must do besides."""

    async def test_a_group_pays_for_its_set_up_once_and_shares_nothing_afterwards(self, make):
        set_up = SetUp("cat seed /proc/sys/kernel/random/uuid > made; chmod 700 made; echo warm > /tmp/cache")

        async def episode(seed):
            async with make({"seed": seed}, set_up=set_up) as box:
                return (await box.shell("stat -c %a made; cat /tmp/cache made; echo changed >> made")).text

        seed = secrets.token_hex()
        *group, other = await asyncio.gather(*map(episode, [seed] * 3 + ["other"]))
        assert {*group, await episode(seed)} == {group[0]} and group[0].startswith(f"700\nwarm\n{seed}")
        assert "changed" not in group[0] and other[-37:] != group[0][-37:]

    async def test_stopping_processes_reaches_a_daemon(self, make):
        async with make() as box:
            await box.shell(f"(setsid sleep {(seconds := unique_seconds())} >/dev/null 2>&1 &)")
            await until(lambda: sleepers(seconds))
            await box.stop_processes()
            assert not sleepers(seconds)

    async def test_background_processes_share_the_limit_on_memory(self, make):
        hold = "(held=$(head -c 20000000 /dev/zero | tr '\\0' x); sleep 60; :)"
        async with make(limits=Limits(memory_mb=100)) as box:
            ran = await box.shell(f"for n in 1 2 3 4 5 6; do {hold} & done; wait -n")
            assert ran.stopped == "memory"
            await box.stop_processes()
            assert (await box.shell("echo fine")).text == "fine\n"
