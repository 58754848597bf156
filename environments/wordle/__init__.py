"""Wordle, played through tools, with NeMo Gym's results and reward."""

from tokengym.environments.wordle.environment import Wordle

__all__ = ["Wordle"]
