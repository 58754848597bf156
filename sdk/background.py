"""Runs coroutines for plain callers, on the one background loop that the environments' own tools use too."""

from tokengym.environments.core.background import close, run

__all__ = ["close", "run"]
