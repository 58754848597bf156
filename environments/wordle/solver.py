"""Picks the guess whose feedback is expected to tell the most. It sees the board's rows, and never the secret."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokengym.environments.wordle.rules import GREEN, GREY, YELLOW, revealed_letters

Rows: TypeAlias = tuple[tuple[str, str], ...]
Array: TypeAlias = NDArray[Any]

_DIGITS = str.maketrans(GREY + YELLOW + GREEN, "012")
_MAX_PAIRS = 400_000  # guess and candidate pairs scored for one move
_MIN_GUESSES = 300


class Solver:
    """Words are known by their index in `words`, and letters by theirs in the list's alphabet."""

    def __init__(self, targets: Sequence[str], guesses: Collection[str]) -> None:
        self.words = sorted(guesses)
        self._index = {word: index for index, word in enumerate(self.words)}
        code_points = np.frombuffer("".join(self.words).encode("utf-32-le"), dtype="<u4")
        alphabet, letters = np.unique(code_points, return_inverse=True)
        self._alphabet = {chr(point): index for index, point in enumerate(alphabet.tolist())}
        self._letters = letters.reshape(len(self.words), -1).astype(np.min_scalar_type(len(alphabet)))
        self._counts = np.zeros((len(alphabet), len(self.words)), np.uint8)  # [letter, word]
        for column in self._letters.T:
            self._counts[column, np.arange(len(self.words))] += 1
        self._targets = np.array([self._index[word] for word in targets])
        self._narrow = lru_cache(maxsize=20_000)(self._narrow_uncached)
        self.best_guess = lru_cache(maxsize=20_000)(self._best_guess)

    def candidates(self, rows: Rows) -> Array:
        """The targets that fit the rows, or, where none does, the allowed guesses that do."""
        fitting = self._narrow(rows, True)
        return fitting if len(fitting) else self._narrow(rows, False)

    def narrowing(self, rows: Rows, secret: str) -> tuple[int, int]:
        """How many words could be the secret before the rows, and after."""
        is_target = self._index[secret] in self._targets
        return len(self._narrow((), is_target)), len(self._narrow(rows, is_target))

    def patterns(self, guesses: Array, secrets: Array) -> Array:
        """The feedback of each guess against each secret, as a number in base 3: [guess, secret]."""
        guess, secret, counts = self._letters[guesses], self._letters[secrets], self._counts[:, secrets]
        length = guess.shape[1]
        green = [guess[:, i, None] == secret[None, :, i] for i in range(length)]
        codes = np.zeros(green[0].shape, np.promote_types(np.min_scalar_type(3**length), np.uint16))
        for i in range(length):
            same = guess == guess[:, i, None]
            # Copies of this letter go first to earlier positions and to later greens.
            claimed = np.repeat(same[:, :i].sum(axis=1, dtype=np.uint8)[:, None], len(secrets), axis=1)
            for later in range(i + 1, length):
                repeats = np.flatnonzero(same[:, later])
                claimed[repeats] += green[later][repeats]
            codes *= 3
            codes += green[i]
            codes += green[i] | (counts[guess[:, i]] > claimed)
        return codes

    def _narrow_uncached(self, rows: Rows, targets_only: bool) -> Array:
        pool = self._targets if targets_only else np.arange(len(self.words))
        if rows:
            pool, (guess, marks) = self._narrow(rows[:-1], targets_only), rows[-1]
            pool = pool[self.patterns(np.array([self._index[guess]]), pool)[0] == int(marks.translate(_DIGITS), 3)]
        return pool

    def _best_guess(self, rows: Rows, last_turn: bool, hard_mode: bool) -> str:
        candidates = self.candidates(rows)
        if len(candidates) <= 2 or last_turn:
            return self.words[int(candidates[0])]
        sample = candidates[:: len(candidates) // 4000 + 1]
        if len(candidates) <= 20:  # one that tells all the others apart cannot be beaten
            entropy = _entropy(self.patterns(candidates, candidates))
            if entropy.max() > np.log2(len(candidates)) - 1e-6:
                return self.words[int(candidates[entropy.argmax()])]
        pool = self._hard_mode_guesses(rows) if hard_mode else np.arange(len(self.words))
        pool = np.union1d(self._promising(pool, sample), candidates[:_MIN_GUESSES])
        chance_of_winning = np.isin(pool, candidates) / len(candidates)
        return self.words[int(pool[(_entropy(self.patterns(pool, sample)) + 2 * chance_of_winning).argmax()])]

    def _promising(self, pool: Array, candidates: Array) -> Array:
        """As many guesses as are worth scoring: those whose letters come closest to halving the candidates."""
        present = (self._counts[:, candidates] > 0).mean(axis=1)
        worth = (present * (1 - present)) @ (self._counts[:, pool] > 0)
        return pool[np.argsort(-worth.round(9), kind="stable")[: max(_MAX_PAIRS // len(candidates), _MIN_GUESSES)]]

    def _hard_mode_guesses(self, rows: Rows) -> Array:
        legal = np.ones(len(self.words), bool)
        for guess, marks in rows:
            for position, letter in enumerate(guess):
                if marks[position] == GREEN:
                    legal &= self._letters[:, position] == self._alphabet[letter]
            for letter, count in revealed_letters(guess, marks).items():
                legal &= self._counts[self._alphabet[letter]] >= count
        return np.flatnonzero(legal)


def _entropy(patterns: Array) -> Array:
    """The entropy of each row's values, in bits, rounded so that ties break alike on every machine."""
    rows, width = patterns.shape
    ordered = np.sort(patterns, axis=1)
    is_first = np.ones(ordered.shape, bool)
    is_first[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    starts = np.flatnonzero(is_first)
    sizes = np.diff(starts, append=ordered.size)
    entropy: Array = np.log2(width) - np.bincount(starts // width, sizes * np.log2(sizes), rows) / width
    return entropy.round(9)
