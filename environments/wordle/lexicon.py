"""The words of one game: what may be guessed, what may be the secret, and the split of the secrets."""

import hashlib
import string
from functools import cached_property, lru_cache
from pathlib import Path

from tokengym.environments.wordle.solver import Solver

BUILT_IN_LENGTHS = range(3, 9)


class Lexicon:
    """Words of one length. Every target is an allowed guess."""

    def __init__(self, targets: list[str], guesses: list[str]) -> None:
        self.targets = sorted(set(targets))
        self.guesses = frozenset(guesses).union(targets)

    def split(self, name: str, validation_share: float) -> list[str]:
        """Disjoint whatever the seed or the list's order. With a share of 0, each split is the whole list."""
        if validation_share == 0:
            return list(self.targets)
        held_out = min(max(round(len(self.targets) * validation_share), 1), len(self.targets) - 1)
        return self._scrambled[:held_out] if name == "validation" else self._scrambled[held_out:]

    @cached_property
    def alphabet(self) -> str:
        return "".join(sorted(set(string.ascii_lowercase + "".join(self.guesses))))

    @cached_property
    def _scrambled(self) -> list[str]:
        return sorted(self.targets, key=lambda word: hashlib.sha256(word.encode()).digest())

    @cached_property
    def solver(self) -> Solver:
        return Solver(self.targets, self.guesses)


@lru_cache(maxsize=16)
def lexicon_of(length: int, targets: tuple[str, ...] | None, guesses: tuple[str, ...] | None) -> Lexicon:
    """The user's lists, where given, cut to `length`. Guesses given alone are the targets too."""

    def words(given: tuple[str, ...] | None, built_in: str) -> list[str]:
        if given is not None:
            return [word for word in given if len(word) == length]
        if length not in BUILT_IN_LENGTHS:
            return []
        return (Path(__file__).parent / "words" / f"{built_in}-{length}.txt").read_text("ascii").split()

    return Lexicon(words(targets or guesses, "targets"), words(guesses, "guesses"))
