"""Writes a run's episodes: all those of training, compressed and within a disk budget, and a few of each validation."""

import gzip
from collections.abc import Callable

from tokengym import sdk
from tokengym.sdk.records.files import encode_all
from tokengym.training.grpo.run_folder import RunFolder, by_step

_TRAINING, _VALIDATION = ".jsonl.gz", ".jsonl"


class EpisodeFiles:
    def __init__(self, folder: RunFolder, gigabytes: float, say: Callable[[str], None]) -> None:
        """Delete the files of the steps after the last checkpoint, since those steps will be played again."""
        self._folder, self._gigabytes, self._say = folder, gigabytes, say
        self._has_warned = False
        last_step = max(folder.checkpoint_steps(), default=-1)
        for place, suffix in (folder.episodes, _TRAINING), (folder.samples, _VALIDATION):
            for step, file in by_step(place, suffix=suffix).items():
                if step > last_step:
                    file.unlink()
        self._sizes = {file: file.stat().st_size for file in by_step(folder.episodes, suffix=_TRAINING).values()}

    def save_validation(self, step: int, episodes: sdk.Batch) -> None:
        with self._folder.writing(self._folder.samples / f"step-{step}{_VALIDATION}") as draft:
            draft.write_bytes(b"".join(encode_all(episodes)))

    def save_training(self, step: int, episodes: sdk.Batch) -> None:
        """Write a step's episodes, and then delete the oldest steps' until all fit in the budget, or one is left."""
        if not self._gigabytes:
            return
        file = self._folder.episodes / f"step-{step}{_TRAINING}"
        with self._folder.writing(file) as draft, gzip.open(draft, "wb", compresslevel=3) as compressed:
            compressed.writelines(encode_all(episodes))
        self._sizes[file] = file.stat().st_size
        while len(self._sizes) > 1 and sum(self._sizes.values()) > self._gigabytes * 1e9:
            oldest = next(iter(self._sizes))
            oldest.unlink(missing_ok=True)
            del self._sizes[oldest]
            if not self._has_warned:
                self._say(
                    f"warning: the training episodes have filled episodes_gb={self._gigabytes:g}, so from step {step} "
                    "on the oldest are deleted."
                )
                self._has_warned = True
