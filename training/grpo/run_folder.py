"""A run's folder. A model or checkpoint in it is whole or absent, wherever the process was killed."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import filelock
import msgspec

from tokengym.environments.core.credentials import HIDDEN, Credentials
from tokengym.errors import TokengymError, UsageError
from tokengym.training.grpo.config import Config, WarmStart, flatten
from tokengym.training.grpo.fingerprints import fingerprints

FORMAT = 1
_FREE_ON_RESUME = (
    *("steps", "url", "router", "policy.workers", "policy.discovery_url", "policy.timeout", "policy.retries"),
    *("rollout.concurrency", "rollout.env_timeout", "rollout.workers", "rollout.ray", "rollout.ray_workers"),
    *("threads", "micro_batch_tokens", "gradient_checkpointing", "policy.max_batch", "policy.cache_tokens"),
    *("validation.every", "checkpoint_every", "keep_checkpoints", "wandb", "logprob_gap_limit", "episodes_gb"),
    *("teacher.url", "teacher.policy.timeout", "teacher.policy.retries", "teacher.policy.device"),
    *("teacher.policy.max_batch", "teacher.policy.cache_tokens"),
)
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_RUST_ERRNO = re.compile(r"\(os error (\d+)\)")
_PROBE_BYTES = 1 << 20


class _Manifest(msgspec.Struct):
    format: int
    settings: dict[str, Any] = {}
    fingerprints: dict[str, str] = {}
    """The hashes of the files that settings name. A run of the first release has none."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path = path.absolute()
        self.metrics, self.curve = path / "metrics.jsonl", path / "curve.png"
        self.tensorboard, self.samples, self.episodes = path / "tensorboard", path / "samples", path / "episodes"
        self.start, self.model, self.served = path / "start", path / "model", path / "served"
        self._checkpoints, self._manifest, self._scratch = path / "checkpoints", path / "run.json", path / ".partial"

    @contextmanager
    def claimed(self, config: Config, resume: bool) -> Iterator[None]:
        """Lock the folder and write `run.json`. Raise if that would overwrite another run's files."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held = filelock.FileLock(self.path / ".lock").acquire(timeout=0)
        except filelock.Timeout:
            raise UsageError(f"Another run is training in {self.path} right now.") from None
        except OSError as error:
            raise UsageError(f"Cannot use {self.path} as a run's folder: {error.strerror}.") from None
        with held:
            manifest = self._new_manifest(config, resume)
            with self.writing(self._manifest) as file:
                file.write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
            yield

    def check_free(self, config: Config, resume: bool) -> None:
        self._new_manifest(config, resume)

    def _new_manifest(self, config: Config, resume: bool) -> _Manifest:
        """Return what `run.json` is to hold, or raise if the folder holds a run that this one may not go on with."""
        new = _Manifest(FORMAT, lasting_settings(config), fingerprints(dict(flatten(msgspec.to_builtins(config)))))
        outputs = (self.metrics, self.curve, self.tensorboard, self.samples, self.start, self.model, self.served)
        if found := [path.name for path in (*outputs, self.episodes, self._checkpoints) if path.exists()]:
            if not (resume and self._manifest.exists()):
                advice = "Add --resume to go on with that run, or give" if self._manifest.exists() else "Give"
                raise UsageError(f"{self.path} already holds {found[0]}. {advice} another --out.")
            old = self._read_manifest()
            self._check_same(old, new)
            # A launch that cannot find a file must not make the run forget what the file held.
            new.fingerprints = old.fingerprints | new.fingerprints
        return new

    def checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"step-{step}"

    def checkpoint_steps(self) -> list[int]:
        return list(by_step(self._checkpoints))

    def warm_start_checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"warm-start-{step}"

    def warm_start_steps(self) -> list[int]:
        return list(by_step(self._checkpoints, prefix="warm-start-"))

    def describe_progress(self) -> str:
        """Say what is saved on the disk now, and so where a resumed run would begin."""
        if steps := self.checkpoint_steps():
            return f"Step {steps[-1]} is saved in {self.checkpoint(steps[-1])}, and --resume goes on from there."
        if self.start.exists():
            return f"No step is saved. The starting model is in {self.start}, and --resume begins GRPO from it."
        if steps := self.warm_start_steps():
            return f"Step {steps[-1]} of the warm start is saved, and --resume goes on from there."
        return "Nothing is saved, so --resume starts afresh."

    @contextmanager
    def appending(self, target: Path) -> Iterator[BinaryIO]:
        """Open a log for adding to. If that fails, the OSError names the file and the cause."""
        try:
            target.parent.mkdir(exist_ok=True)
            with target.open("ab") as file:
                yield file
        except OSError as error:
            raise _cannot_write(target, error) from None

    @contextmanager
    def writing(self, target: Path) -> Iterator[Path]:
        """Give a path at which to make a file or folder. It becomes `target` in one rename, once it is on the disk.

        If the disk refuses it, an OSError names the cause, whichever library was writing.
        """
        shutil.rmtree(self._scratch, ignore_errors=True)
        draft = self._scratch / target.name
        try:
            self._scratch.mkdir()
            yield draft
            for file in filter(Path.is_file, self._scratch.rglob("*")):
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
        except Exception as error:
            cause = None if isinstance(error, TokengymError) else _disk_fault(error, self._scratch)
            shutil.rmtree(self._scratch, ignore_errors=True)
            if cause:
                raise _cannot_write(target, cause) from None
            raise
        target.parent.mkdir(exist_ok=True)
        if target.is_dir():
            target.rename(self._scratch / ".replaced")
        draft.replace(target)
        shutil.rmtree(self._scratch)

    def remove(self, folder: Path) -> None:
        if folder.exists():
            shutil.rmtree(self._scratch, ignore_errors=True)
            shutil.rmtree(folder.rename(self._scratch))

    def _read_manifest(self) -> _Manifest:
        try:
            manifest = msgspec.json.decode(self._manifest.read_bytes(), type=_Manifest)
        except msgspec.MsgspecError as error:
            raise UsageError(f"Cannot read {self._manifest}: {error}.") from None
        if manifest.format > FORMAT:
            raise UsageError(f"{self.path} is in format {manifest.format}, which needs a newer tokengym.")
        return manifest

    def _check_same(self, old: _Manifest, new: _Manifest) -> None:
        # A key that a later release added is missing from the run, which had that key's default.
        then, now = _lasting(old.settings), new.settings
        warm_start = WarmStart() if any(key.startswith("warm_start.") for key in then) else None
        defaults = lasting_settings(Config(env="any", model="", warm_start=warm_start))
        hashed = old.fingerprints.keys() & new.fingerprints.keys()
        # Files that are the same may have any name, but a `#` chooses one sheet of a workbook.
        renamable = {key for key in hashed if "#" not in f"{then.get(key)}{now.get(key)}"}
        changes = [
            f"{key} was {before!r}, not {after!r}"
            for key in sorted((then.keys() | now.keys()) - renamable)
            if (before := then.get(key, defaults.get(key))) != (after := now.get(key, defaults.get(key)))
        ]
        changes += [
            f"{key} has other contents than when the run began"
            for key in sorted(hashed)
            if old.fingerprints[key] != new.fingerprints[key]
        ]
        if changes:
            raise UsageError(f"Cannot resume {self.path} with other settings: {'; '.join(changes)}.")


def by_step(folder: Path, prefix: str = "step-", suffix: str = "") -> dict[int, Path]:
    """Return what a folder holds under the names of steps, in their order."""
    named = {path.name.removeprefix(prefix).removesuffix(suffix): path for path in folder.glob(f"{prefix}*{suffix}")}
    return dict(sorted((int(number), path) for number, path in named.items() if number.isdecimal()))


def _cannot_write(target: Path, cause: OSError) -> OSError:
    return OSError(f"Cannot write {target}: {cause.strerror or cause}.")


def _disk_fault(error: Exception, drafts: Path) -> OSError | None:
    """Return the system's error behind a library's own, if the disk is what made it fail."""
    if isinstance(error, OSError):
        return error
    if found := _RUST_ERRNO.search(str(error)):  # safetensors and tokenizers give the number only in their text
        return OSError(int(found[1]), os.strerror(int(found[1])))
    # torch says only that its file is shorter than expected, so we find the cause by trying to write on.
    try:
        for draft in filter(Path.is_file, drafts.rglob("*")):
            with draft.open("ab") as file:
                file.write(bytes(_PROBE_BYTES))
    except OSError as cause:
        return cause
    return None


def lasting_settings(config: Config) -> dict[str, Any]:
    """Return the settings that `--resume` may not change. They hold no credentials, and no absolute paths."""
    settings = dict(flatten(Credentials(msgspec.json.decode(msgspec.json.encode(config))).options))
    if config.env and "://" in config.env:
        settings["env"] = urlsplit(config.env).path.strip("/")
    return _lasting(settings)


def _lasting(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for key, value in Credentials(settings).options.items():
        if value in ({}, HIDDEN) or any(f"{key}.".startswith(f"{free}.") for free in _FREE_ON_RESUME):
            continue
        if isinstance(value, str):
            value = Path(value).name if os.path.isabs(value) else _LOGIN.sub("", value)
        kept[key] = value
    return kept
