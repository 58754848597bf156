"""Checks rewards and metrics, by the same rules whether an environment, a server or an agent gives them.

A reward that cannot be trained on is an error. A bad metric is only left out, and a note says why.
"""

import contextlib
import logging
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from tokengym.environments.core.messages import Ending
from tokengym.environments.core.values import plain
from tokengym.errors import EnvError

MAX_REWARD = 3.4e38
"""Trainers hold rewards in float32, where a larger one is infinite."""

_NOT_A_NUMBER = TypeError, ValueError, OverflowError, RuntimeError
"""What `math` raises for an object that is no number, an array or a tensor of several, or a huge integer."""
_LEFT_OUT = "metrics"
_log = logging.getLogger("tokengym")


def checked_reward(value: Any, what: str) -> float:
    """Return a reward as a float, or raise an EnvError that calls it `what`. Check sums too, as they may overflow."""
    try:
        if not isinstance(value, str) and math.fabs(value) <= MAX_REWARD:
            return float(value)
    except _NOT_A_NUMBER:
        pass
    raise EnvError(f"{what} must be a finite number that fits float32, not {_shown(value)}.")


def is_unscored(ending: Ending, earned: float) -> bool:
    """Tell whether a limit left an episode unscored, in an environment that pays only turn by turn.

    An episode that has had all its turns has paid all their costs, so what it earned in them is its score.
    """
    return ending.stop_reason != "done" and not (ending.stop_reason == "max_steps" and earned)


def checked_metrics(metrics: Any, owner: str) -> tuple[dict[str, float], dict[str, str]]:
    """Return the finite metrics, and notes about the rest. `metrics` may be the error that computing them raised."""
    kept, notes = {}, {}
    if isinstance(metrics, Mapping):
        for name, value in metrics.items():
            with contextlib.suppress(*_NOT_A_NUMBER):
                if not isinstance(value, str) and math.isfinite(value):
                    kept[str(name).encode(errors="replace").decode()] = float(value)
                    continue
            notes[f"{_LEFT_OUT}.{name}"] = f"Metric {name!r} must be a finite number, not {_shown(value)}."
    elif isinstance(metrics, Exception):
        notes[_LEFT_OUT] = plain(str(metrics))
    else:
        notes[_LEFT_OUT] = f"The metrics must be a dict of numbers, not {type(metrics).__name__}."
    if notes:
        warn_of_bad_metrics(notes, owner)
    return kept, notes


def bad_metrics(notes: Mapping[str, str]) -> dict[str, str]:
    """Return the notes of an outcome that `checked_metrics` wrote."""
    return {name: text for name, text in notes.items() if name.partition(".")[0] == _LEFT_OUT}


def warn_of_bad_metrics(notes: Mapping[str, str], owner: str) -> None:
    """Log a warning about each bad metric, once per process for each owner."""
    for name, text in bad_metrics(notes).items():
        if not (said := _said(owner, name)):
            said.append(text)
            _log.warning("%s keeps its reward, and loses a metric. %s", owner, text)


@lru_cache(maxsize=1024)
def _said(owner: str, name: str) -> list[str]:
    return []


def _shown(value: Any) -> str:
    return "a larger integer" if isinstance(value, int) else f"{value!r:.80}"
