"""Draws a run's metrics as a PNG."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_PANELS = {
    "won": "Win rate",
    "exact": "Exact calls",
    "own_reward": "Reward before score_group",
    "reward": "Reward",
    "teacher_kl": "Divergence from the teacher",
    "entropy": "Entropy (nats a token)",
}
_STYLES: list[dict[str, Any]] = [{"alpha": 0.45, "linewidth": 0.8}, {"marker": "o"}]


def draw_curve(lines: list[dict[str, Any]], path: Path) -> None:
    """Draw the steps of GRPO, or those of the warm start if the run has no others."""
    names = [name for name in _PANELS if any(name in line for line in lines)]
    phases, steps = ("train", "validation"), "GRPO step"
    if all(line["phase"] == "warm_start" for line in lines):
        names = [name for name in ("loss", "validation_loss") if name in lines[0]]
        phases, steps = ("", "warm_start"), "Step"
    figure = Figure(figsize=(3.8 * len(names), 3.2), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for phase, style in zip(phases, _STYLES, strict=True):
            points = [line for line in lines if line["phase"] == phase and name in line]
            axes.plot([line["step"] for line in points], [line[name] for line in points], label=phase, **style)
        axes.set(title=_PANELS.get(name, name), xlabel=steps)
        axes.grid(alpha=0.25)
    figure.axes[0].legend()
    figure.savefig(path, format="png", dpi=110)
