import pytest


@pytest.fixture(autouse=True)
def quick_curve(monkeypatch):
    """Drawing takes longer than the rest of a toy run, so only runs that a whole module shares draw."""
    monkeypatch.setattr("tokengym.training.grpo.monitor.draw_curve", lambda lines, path: path.touch())
