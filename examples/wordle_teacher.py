"""Wordle, with a solver that a tiny model can imitate."""

from tokengym.environments import Reply, ToolCall
from tokengym.environments.wordle import Wordle


class WordleWithOpening(Wordle):
    def solve(self, rng):
        """Open with one word. The other guesses are those of the `solver` option."""
        return super().solve(rng) if self.state.rows else Reply(calls=[ToolCall("submit_guess", {"guess": "raise"})])
