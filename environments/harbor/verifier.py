"""Runs a task's tests/test.sh, and reads the reward that it writes.

The tests usually share the model's container, and its processes go on running, since the tests may need its server.
So the reward does not go to /logs/verifier, where any of them could write one, but to a new folder with a random name.
"""

import asyncio
import functools
import json
import math
import re
import secrets
import shlex
import shutil
import signal
import tempfile
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from tokengym.environments.code import grading
from tokengym.environments.code.grading import COPYING, Forfeit
from tokengym.environments.harbor.task import Artifact, HarborTask
from tokengym.environments.sandbox import Container
from tokengym.environments.sandbox.base import MEGABYTE
from tokengym.errors import EnvError

ROOT = "0"
_USUAL_FOLDER = b"/logs/verifier"
_MAX_SCRIPT_BYTES = 4 * MEGABYTE
_MAX_ARTIFACT_MB = 1024

_PREPARE = """
mkdir -p /logs/verifier && chown -- "$4" /logs && chmod +t /logs && mv /logs/verifier /logs/old-$RANDOM$RANDOM &&
mkdir -m 755 "$1" "$2" "$3" && echo 0 > "$3"/reward.txt && : > "$1"/test-stdout.txt &&
ln "$1"/test-stdout.txt "$2" && ln "$1"/test-stdout.txt "$3" && chown -R -- "$4" "$1" "$2" "$3" &&
chmod +x /tests/test.sh
"""
"""Puts aside what the model left in /logs/verifier, and gives the tests' user the reward's folder and two decoys.

One decoy looks as the real folder does before the reward is written, and one as it does after. So a process of the same
user that searches for the folder also finds a decoy.
"""
_EMPTY = 'mkdir -p -m 755 /logs/verifier && chown -- "$4" /logs/verifier'
_LINK = "ln -sT /proc/self/fd/77 /logs/verifier"
"""Makes the usual path lead to the real folder for the tests alone, which inherit it as that descriptor."""
_SETTLE = """
is_busy() {
    for file in /proc/[0-9]*/task/*/stat; do
        read -r line < "$file" && [[ $file != /proc/$$/* && ${line##*) } == [RD]* ]] && return
    done
}
while is_busy 2>/dev/null; do sleep 0.1; done
"""
"""Waits until no other process computes, so that a server which is still starting is not failed by a busy machine."""
_SETTLING = replace(COPYING, seconds=5)
_RUN = 'exec 77<"$1" && (/tests/test.sh) > "$1"/test-stdout.txt 2>&1'


class Verdict(NamedTuple):
    rewards: dict[str, float]
    """The one named `reward` is the episode's."""
    output: str
    """The end of what the tests printed."""


class _Tests(NamedTuple):
    digests: dict[str, str]
    """For each script, by its path in the container."""
    are_redirected: bool


async def verify(task: HarborTask, box: Container, user: str) -> Verdict:
    """Run the tests in `box`. Raise Forfeit if the model's work has stopped them, or has meddled with them."""
    as_root = functools.partial(box.run, user=ROOT, workdir="/")
    await as_root(_SETTLE, limits=_SETTLING)
    # As long as the usual path, so that it can replace that even in a compiled program.
    folder, *decoys = (f"/logs/.{secrets.token_hex(4)[:7]}" for _ in range(3))
    try:
        tests = _Tests({}, False) if task.tests_are_in_image else await _copy_tests(task.folder / "tests", box, folder)
        script = f"{_PREPARE.strip()} && {_EMPTY if tests.are_redirected else _LINK}"
        ran = await as_root(["bash", "-c", script, "bash", folder, *decoys, user], limits=COPYING)
        if ran.status:
            raise OSError(ran.text.strip()[-300:] or ran.stopped)
    except OSError as error:
        raise (EnvError if task.verifier_machine else Forfeit)(f"The tests could not be set up: {error}") from None
    ran = await box.run(
        ["bash", "-c", _RUN, "bash", folder],
        env=task.verifier.env,
        user=user,
        limits=replace(box.limits, seconds=task.verifier.seconds),
    )
    await box.stop_processes()
    if ran.stopped:
        raise Forfeit(f"The tests were stopped at the limit on {ran.stopped}.")
    await grading.require_unchanged(as_root, tests.digests)
    if [await _reward_files(box, decoy) for decoy in decoys] != [{}, {"reward.txt": b"0\n"}]:
        raise Forfeit("A process searched for the reward file, and wrote to it.")
    output = (await as_root(["tail", "-c", "1500", f"{folder}/test-stdout.txt"], limits=COPYING)).text.strip()
    try:
        return Verdict(_read_rewards(await _reward_files(box, folder)), output)
    except ValueError as error:
        if ran.status - 128 in signal.valid_signals():  # the model's code can send one
            raise Forfeit(f"The tests were killed by signal {ran.status - 128}.\n{output}") from None
        raise EnvError(f"The tests of {task.folder.name} {error}. The end of their output was:\n{output}") from None


async def copy_artifacts(artifacts: list[Artifact], source: Container, target: Container) -> None:
    """Copy the model's work to the tests' own container, where each artifact has the path that it had."""
    await source.stop_processes()
    in_source, in_target = (functools.partial(box.run, user=ROOT, workdir="/") for box in (source, target))
    for artifact in [Artifact("/logs/artifacts"), *artifacts]:
        path = artifact.source.strip("/")
        flags = shlex.join(f"--exclude={pattern}" for pattern in artifact.exclude)
        archive = await grading.pack(in_source, [path], max_mb=_MAX_ARTIFACT_MB, flags=flags)
        if archive.strip(b"\0"):
            await grading.for_each(in_target, "rm -rf --", [path])
            await grading.unpack(in_target, archive)


async def _copy_tests(tests: Path, box: Container, reward_folder: str) -> _Tests:
    """Put the tests at /tests, in place of anything that the model has left there."""
    with tempfile.TemporaryDirectory(prefix="tokengym-tests-") as temporary:
        try:
            prepared = await asyncio.to_thread(_redirected_copy, tests, copy := Path(temporary, "tests"), reward_folder)
        except OSError as error:
            raise EnvError(f"{tests} cannot be copied: {error}") from None
        await box.copy_in(copy, "/tests", replace=True, user=ROOT)
    return prepared


def _redirected_copy(tests: Path, copy: Path, reward_folder: str) -> _Tests:
    """Copy the tests. If they spell out where the reward goes, the copy names `reward_folder` in its place."""
    shutil.copytree(tests, copy, ignore_dangling_symlinks=True)
    paths = [path for path in copy.rglob("*") if path.is_file() and path.stat().st_size <= _MAX_SCRIPT_BYTES]
    code = b"\n".join(re.sub(rb"(?m)^[ \t]*#.*", b"", path.read_bytes()) for path in paths if path.suffix != ".md")
    are_redirected = _USUAL_FOLDER in code and (b"reward.txt" in code or b"reward.json" in code)
    digests = {}
    for path in paths:
        content = path.read_bytes()
        if are_redirected and _USUAL_FOLDER in content:
            path.chmod(path.stat().st_mode | 0o200)
            path.write_bytes(content := re.sub(_USUAL_FOLDER + rb"(?![\w-])", reward_folder.encode(), content))
        if path.suffix in (".py", ".sh"):
            digests[f"/tests/{path.relative_to(copy)}"] = grading.digest(content)
    return _Tests(digests, are_redirected)


async def _reward_files(box: Container, folder: str) -> dict[str, bytes]:
    found = {}
    for name in "reward.json", "reward.txt":
        try:
            found[name] = await box.read(f"{folder}/{name}", user=ROOT)
        except OSError:
            continue
    return found


def _read_rewards(files: dict[str, bytes]) -> dict[str, float]:
    """Read reward.json, or else reward.txt. Raise ValueError, with what the tests did, if that gives no reward."""
    if not files:
        raise ValueError("wrote neither reward.txt nor reward.json in /logs/verifier")
    name, content = next(iter(files.items()))
    try:
        given = json.loads(content) if name == "reward.json" else float(content)
        rewards = given if isinstance(given, dict) else {"reward": given}
        are_numbers = all(map(math.isfinite, rewards.values()))
    except (ValueError, TypeError, OverflowError, RecursionError):
        are_numbers = False
    if not are_numbers:
        raise ValueError(f"wrote {content[:80].decode(errors='replace')!r} to {name}, which takes only finite numbers")
    if "reward" not in rewards and len(rewards) != 1:
        raise ValueError(f"wrote the scores {list(rewards)[:10]} to {name}, and none is named 'reward'")
    return {"reward": float(next(iter(rewards.values())))} | {key: float(value) for key, value in rewards.items()}
