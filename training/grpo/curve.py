"""Draws a run's metrics as a PNG."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_PANELS = {
    "won": "Win rate",
    "exact": "Exact calls",
    "own_reward": "Reward before score_group",
    "reward": "Reward",
    "entropy": "Entropy (nats a token)",
}


def draw_curve(lines: list[dict[str, Any]], path: Path) -> None:
    names = [name for name in _PANELS if any(name in line for line in lines)]
    figure = Figure(figsize=(3.8 * len(names), 3.2), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for phase, style in (("train", {"alpha": 0.45, "linewidth": 0.8}), ("validation", {"marker": "o"})):
            points = [line for line in lines if line["phase"] == phase and name in line]
            axes.plot([line["step"] for line in points], [line[name] for line in points], label=phase, **style)
        axes.set(title=_PANELS[name], xlabel="GRPO step")
        axes.grid(alpha=0.25)
    figure.axes[0].legend()
    figure.savefig(path, format="png", dpi=110)
