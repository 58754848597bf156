"""Judges a run by its lines of metrics: whether a step may be kept, and whether the whole run came to anything."""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from tokengym.errors import TokengymError

Line = Mapping[str, Any]

# In standard errors. A collapse is measured from the best of many validations, which chance alone puts high.
_CLEAR_GAIN, _CLEAR_LOSS = 2, 4
_FEWEST_EPISODES = 8
_FEWEST_STEPS = 4


def check_finite(step: int, figures: Line) -> None:
    for name, value in figures.items():
        if value is not None and not math.isfinite(value):
            raise TokengymError(f"The run diverged at step {step}: {name} is {value}. Try a lower learning_rate.")


def best_step(lines: Sequence[Line], saved: Collection[int]) -> int:
    """Return the step with the best validation, among the `saved` ones and the start. A tie goes to the earliest."""
    validations = [line for line in _validations(lines) if line["step"] in (0, *saved)]
    if not validations:
        return 0
    name = _reward_name(validations[-1])
    return int(max(validations, key=lambda line: line.get(name, -math.inf))["step"])


def validation_before_collapse(lines: Sequence[Line]) -> Line | None:
    """Return the best validation if the latest has collapsed: it is clearly lower, and has lost most of any gain."""
    validations = _validations(lines)
    if not validations:
        return None
    first, last = validations[0], validations[-1]
    name = _reward_name(last)
    best = max(reversed(validations), key=lambda line: line.get(name, -math.inf))
    has_lost_most = last[name] < (first.get(name, best[name]) + best[name]) / 2
    can_tell = min(best["episodes"], last["episodes"]) >= _FEWEST_EPISODES
    return best if can_tell and has_lost_most and _is_above(best, last, name, _CLEAR_LOSS) else None


def what_went_wrong(lines: Sequence[Line], best_checkpoint: Path | None = None) -> str | None:
    """Return why a run that took all its steps has failed, or None if it has not."""
    validations = _validations(lines)
    if best := validation_before_collapse(lines):
        last, name = validations[-1], _reward_name(validations[-1])
        kept = f"The best checkpoint is {best_checkpoint}" if best_checkpoint else "No checkpoint beats the start"
        return (
            f"The run diverged: its validation {name} fell from {best[name]:.3g} at step {best['step']} to "
            f"{last[name]:.3g} at step {last['step']}. {kept}. Do not use the final model, and try a lower "
            "learning_rate or a kl_coefficient."
        )
    steps = [line for line in lines if line["phase"] == "train"]
    idle = sum(not line["trained_tokens"] for line in steps)
    has_improved = bool(validations) and any(
        _is_above(validations[-1], validations[0], name, _CLEAR_GAIN) for name in ("reward", "own_reward")
    )
    if len(steps) >= _FEWEST_STEPS and idle > len(steps) / 2 and not has_improved:
        return (
            f"The run trained no token in {idle} of its {len(steps)} steps, and its validation reward did not clearly "
            "rise. GRPO learns only from groups whose rewards differ. Use tasks that the model solves some of the "
            "time, a larger group_size or a warm_start, and check that max_tokens lets it finish."
        )
    return None


def _validations(lines: Sequence[Line]) -> list[Line]:
    return [line for line in lines if line["phase"] == "validation" and not _nobody_scored(line, lines)]


def _nobody_scored(line: Line, lines: Sequence[Line]) -> bool:
    """Tell whether a validation's reward is 0 only because every episode was cut off, in a run with rewards below 0."""
    name = _reward_name(line)
    return line["truncated"] == 1 and line[name] == 0 and any(other.get(name, 0) < 0 for other in lines)


def _reward_name(line: Line) -> str:
    """Return the figure that measures the model. The mean of a `score_group` that ranks episodes does not."""
    return "own_reward" if "own_reward" in line else "reward"


def _is_above(high: Line, low: Line, name: str, standard_errors: float) -> bool:
    # A line that an earlier release wrote has no standard deviation.
    spreads = [line[f"{name}_std"] for line in (high, low) if f"{name}_std" in line]
    if not (spreads and name in high and name in low):
        return False
    error = math.hypot(spreads[0] / high["episodes"] ** 0.5, spreads[-1] / low["episodes"] ** 0.5)
    return bool(high[name] - low[name] > standard_errors * error)
