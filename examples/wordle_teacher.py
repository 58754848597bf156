"""Wordle with a teacher that a tiny model can imitate, because it always plays the same word on the same board.

The teacher knows the list of targets, and not which of them are held out. A game whose secret is a target has the usual
rules, so validation is ordinary Wordle.
"""

from functools import cache

from tokengym.environments import Reply, ToolCall
from tokengym.environments.wordle import Wordle
from tokengym.environments.wordle.rules import feedback


class TaughtWordle(Wordle):
    @classmethod
    def tasks(cls, options, split, rng):
        """Train also on the allowed guesses that are not targets. Their games show the model many more boards."""
        tasks, lexicon = super().tasks(options, split, rng), options.lexicon(options.length)
        if split == "train":
            tasks += [{"custom_target": word} for word in sorted(lexicon.guesses.difference(lexicon.targets))]
            rng.shuffle(tasks)
        return tasks

    @property
    def game_over(self):
        """End a game early once no target fits the board, since the teacher then has nothing to show."""
        return super().game_over or not fitting_targets(self.lexicon, tuple(self.state.rows))

    def solve(self, rng):
        rows = tuple(self.state.rows)
        guess = best_guess(self.lexicon, rows) if rows else "raise"
        return Reply(calls=[ToolCall("submit_guess", {"guess": guess})])


@cache
def fitting_targets(lexicon, rows):
    if not rows:
        return lexicon.targets
    guess, marks = rows[-1]
    return [word for word in fitting_targets(lexicon, rows[:-1]) if feedback(guess, word) == marks]


@cache
def best_guess(lexicon, rows):
    """Return the fitting target whose feedback splits the fitting targets into the most groups."""
    words = fitting_targets(lexicon, rows)
    return max(words, key=lambda guess: len({feedback(guess, word) for word in words}))
