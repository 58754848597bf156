"""Stops a training run in which a large share of the episodes fail.

A failed episode has no reward, so it is never penalised. If the model's own output causes the failures, as when a judge
cannot grade it, the model can get worse while the mean reward rises.
"""

from collections import Counter, deque
from collections.abc import Sequence

from tokengym.errors import TokengymError
from tokengym.sdk.records.trajectory import Trajectory

WINDOW = 512
"""How many of the latest episodes are judged. One bad task fails a whole group, so a single step says too little."""
_LARGEST_SHARE = 0.25
_FEWEST_FAILURES = 16
_EXAMPLES = 3


def error_of(episode: Trajectory) -> str | None:
    """Return why an episode failed, or None if it has a reward."""
    return str(episode.error) if episode.reward is None else None


class FailureWatch:
    def __init__(self) -> None:
        self._batches: deque[Sequence[str | None]] = deque()

    def check(self, errors: Sequence[str | None]) -> None:
        """Take the `error_of` each episode in a batch, and raise if too many of the latest episodes failed."""
        self._batches.append(errors)
        while sum(map(len, self._batches)) - len(self._batches[0]) >= WINDOW:
            self._batches.popleft()
        episodes = sum(map(len, self._batches))
        causes = Counter(error for batch in self._batches for error in batch if error is not None)
        if causes.total() >= _FEWEST_FAILURES and causes.total() > _LARGEST_SHARE * episodes:
            examples = "".join(f"\n- {count} with {error!r:.300}" for error, count in causes.most_common(_EXAMPLES))
            raise TokengymError(
                f"Training stopped, because {causes.total()} of the last {episodes} episodes failed. A failed episode "
                "is left out, so the model is not penalised for it and the mean reward hides it. Fix the cause, or "
                f"give a low reward where the model's own output is at fault. The commonest errors:{examples}"
            )
