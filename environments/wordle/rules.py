"""Holds the rules of Wordle: feedback on a guess, the board, hard mode and scoring. Words here are lower case."""

import math
import unicodedata
from collections import Counter

from msgspec import Struct

GREEN, YELLOW, GREY = "G", "Y", "_"


# The standard reward equals NeMo Gym's to the last bit, so the order in which these are added matters.
INVALID_GUESS = 0.02
REPEATED_GUESS = 0.2
IGNORED_GREEN = 0.05
IGNORED_YELLOWS = 0.03
ELIMINATED_LETTER = 0.02
LEAST_WIN = 0.1


def normal_word(text: str) -> str:
    """Return a word in lower case and in Unicode's composed form, as the word lists hold it."""
    return unicodedata.normalize("NFC", text.strip().lower())


def feedback(guess: str, target: str) -> str:
    """Mark each letter of a guess. Greens claim their letters first, and yellows take the rest from left to right."""
    if len(guess) != len(target):
        raise ValueError(f"The guess has {len(guess)} letters, and the target {len(target)}.")
    marks, unclaimed = "", target
    for position, letter in enumerate(guess):
        if letter == target[position]:
            unclaimed = unclaimed.replace(letter, "", 1)
    for position, letter in enumerate(guess):
        if letter == target[position]:
            marks += GREEN
        elif letter in unclaimed:
            unclaimed = unclaimed.replace(letter, "", 1)
            marks += YELLOW
        else:
            marks += GREY
    return marks


class Board(Struct):
    """Everything that the player has seen of a game. It does not hold the secret."""

    turn: int = 0
    """How many guesses were made, including invalid ones."""
    rows: list[tuple[str, str]] = []
    """Each valid guess, with its feedback."""
    greens: dict[int, str] = {}
    yellows: str = ""
    eliminated: str = ""
    """Letters that are not in the word. Like `greens` and `yellows`, they are learnt from wrong guesses only."""
    penalty: float = 0.0
    won: bool = False

    def learn(self, guess: str, marks: str) -> None:
        """Record what a wrong guess has revealed."""
        greys = ""
        for position, letter in enumerate(guess):
            if marks[position] == GREY:
                greys += letter
            elif marks[position] == GREEN:
                self.greens[position] = letter
            elif letter not in self.yellows:
                self.yellows += letter
        for letter in greys:
            if letter not in self.eliminated and letter not in self.yellows and letter not in self.greens.values():
                self.eliminated += letter

    def hard_mode_breach(self, guess: str) -> str | None:
        """Say how a guess breaks hard mode, if it does. Greens must stay, and revealed letters must be used again."""
        for position, letter in self.greens.items():
            if guess[position] != letter:
                return f"Hard mode: letter {position + 1} must be {letter.upper()}."
        for word, marks in self.rows:
            for letter, count in revealed_letters(word, marks).items():
                if guess.count(letter) < count:
                    return f"Hard mode: use {letter.upper()}" + (f" {count} times." if count > 1 else ".")
        return None


def revealed_letters(guess: str, marks: str) -> Counter[str]:
    return Counter(letter for letter, mark in zip(guess, marks, strict=True) if mark != GREY)


def carelessness(board: Board, guess: str) -> float:
    """Return the penalty for a wrong guess that ignores what the board already shows."""
    penalty = 0.0
    for word, _ in board.rows:
        if word == guess:
            penalty = REPEATED_GUESS
    for position, letter in board.greens.items():
        if guess[position] != letter:
            penalty += IGNORED_GREEN
    if board.yellows and set(board.yellows).isdisjoint(guess):
        penalty += IGNORED_YELLOWS
    for letter in guess:
        if letter in board.eliminated:
            penalty += ELIMINATED_LETTER
    return penalty


def standard_reward(board: Board) -> float:
    """Pay 1.8 for a win on turn two and 0.2 less for each later turn, minus the penalties. A loss pays 0."""
    if not board.won:
        return 0.0
    misses = 2 if board.turn == 1 else board.turn - 1  # a first-guess win is luck, and pays as turn three
    return max(2.0 - 0.2 * misses - board.penalty, LEAST_WIN)


def shaped_reward(board: Board, game_over: bool, candidates_before: int, candidates_after: int) -> float:
    """Pay 1 more than the standard reward for a win. For a loss, pay the share of the secret's bits uncovered.

    That share never falls as a game goes on, and an unfinished game gets half of it, so stopping early never pays.
    """
    if board.won:
        return 1.0 + standard_reward(board)
    if candidates_after == candidates_before:
        return 0.0
    uncovered = 1.0 - math.log(candidates_after) / math.log(candidates_before)
    return uncovered if game_over else uncovered / 2
