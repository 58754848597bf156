"""Gathers the groups of each training step, and knows the run's place among its tasks.

With `refill`, a step plays further tasks in place of those whose groups have no gradient. With `curriculum`, the tasks
that keep giving such groups are skipped for a while.
"""

import itertools
import json
import math
from collections import deque
from pathlib import Path
from typing import Any

import msgspec

from tokengym import sdk
from tokengym.errors import UsageError
from tokengym.sdk.runs.curriculum import Curriculum
from tokengym.training.grpo.config import Config
from tokengym.training.grpo.experience import has_gradient
from tokengym.training.grpo.games import Games
from tokengym.training.grpo.monitor import staleness

_LONGEST_REFUSAL = 255
"""A stream gives up if `keep` refuses more groups in a row than this."""


class Steps:
    """Plays each step with the weights of the step before. Its tasks depend only on the seed and the saved state."""

    file_name = "tasks.json"

    def __init__(self, config: Config, games: Games, policy: sdk.Policy) -> None:
        self._config, self._games, self._policy = config, games, policy
        self._curriculum = Curriculum() if config.curriculum else None
        self._most_extra = math.ceil((config.refill or 0) * config.tasks_per_step)
        self._drawn = 0

    def start(self, done: int, checkpoint: Path | None) -> None:
        """Go to the place that the run had reached after `done` steps."""
        self._drawn = done * self._config.tasks_per_step
        if checkpoint and (self._curriculum or self._most_extra):
            state = self._read(checkpoint, _Place)
            self._drawn = state.drawn
            if self._curriculum:
                self._curriculum.load_state_dict(state.curriculum)

    def play(self) -> tuple[sdk.Batch, dict[str, float]]:
        """Return all the episodes of the next step, and any figures about how they were chosen."""
        skipped = self._curriculum.skipped if self._curriculum else 0
        batch, figures = self._gather()
        return batch, figures | ({"skipped_tasks": self._curriculum.skipped - skipped} if self._curriculum else {})

    def state_dict(self) -> dict[str, Any]:
        return {"drawn": self._drawn, "curriculum": self._curriculum.state_dict() if self._curriculum else {}}

    def close(self) -> None:
        """Cancel what is in play."""

    def _gather(self) -> tuple[sdk.Batch, dict[str, float]]:
        wanted = self._config.tasks_per_step
        groups, useful, count = self._play_groups(wanted), 0, 0
        while self._most_extra:
            useful += sum(has_gradient(group, self._config) for group in groups[count:])
            count = len(groups)
            if useful >= wanted or count >= wanted + self._most_extra:
                break
            # One round of as many as should be enough keeps the engine busier than many small rounds would.
            enough = math.ceil((wanted - useful) * count / max(useful, 1))
            groups += self._play_groups(min(enough, wanted + self._most_extra - count))
        return sdk.Batch(itertools.chain(*groups)), {}

    def _play_groups(self, count: int) -> list[sdk.Batch]:
        batch, self._drawn = self._games.play_groups(self._policy, count, self._drawn, self._curriculum)
        # Unlike `batch.groups`, each of these holds all the seats of its task.
        groups = [sdk.Batch(records) for _, records in itertools.groupby(batch, lambda record: record.group)]
        if self._curriculum:
            for group in groups:
                self._curriculum.observe(group)
        return groups

    def _read(self, checkpoint: Path, kind: Any) -> Any:
        file = checkpoint / self.file_name
        try:
            return msgspec.convert(json.loads(file.read_bytes()), kind)
        except (OSError, ValueError) as error:
            raise UsageError(f"Cannot read the run's place among its tasks from {file}: {error}.") from None


class _Place(msgspec.Struct):
    drawn: int
    curriculum: dict[str, Any]


class StreamedSteps(Steps):
    """Takes each step's groups from a stream, which plays on while the model learns."""

    file_name = "stream.json"

    def start(self, done: int, checkpoint: Path | None) -> None:
        self._refused: deque[sdk.Batch] = deque()
        """The groups that have been replaced since the last step. The stream's thread adds to it."""
        self._refused_in_a_row = 0
        state = self._read(checkpoint, dict[str, Any]) if checkpoint else None
        if self._curriculum and state:
            self._curriculum.load_state_dict(state.get("curriculum", {}))
        self._stream = self._games.stream(self._policy, state, self._keep, self._curriculum)

    def state_dict(self) -> dict[str, Any]:
        return self._stream.state_dict()

    def close(self) -> None:
        self._stream.close()

    def _gather(self) -> tuple[sdk.Batch, dict[str, float]]:
        taken = sdk.Batch(itertools.chain(*itertools.islice(self._stream, self._config.tasks_per_step)))
        ages = staleness(taken, self._policy.weight_step) | {"replayed_groups": self._stream.dropped["stale"]}
        refused = [self._refused.popleft() for _ in range(len(self._refused))]
        return taken + itertools.chain(*refused), ages

    def _keep(self, group: sdk.Batch) -> bool:
        may_replace = len(self._refused) < self._most_extra and self._refused_in_a_row < _LONGEST_REFUSAL
        if may_replace and not has_gradient(group, self._config):
            self._refused.append(group)
            self._refused_in_a_row += 1
            return False
        self._refused_in_a_row = 0
        return True
