"""What a game pays. The standard reward equals NeMo Gym's to the last bit, so the order of the sums matters."""

import math

from tokengym.environments.wordle.rules import Board

INVALID_GUESS = 0.02
REPEATED_GUESS = 0.2
IGNORED_GREEN = 0.05
IGNORED_YELLOWS = 0.03
ELIMINATED_LETTER = 0.02
LEAST_WIN = 0.1


def carelessness(board: Board, guess: str) -> float:
    """The penalty of a wrong guess, for each thing that the board had already shown."""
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
    """1.8 for a win on turn two and 0.2 less for each later turn, less the penalties. Anything else pays 0."""
    if not board.won:
        return 0.0
    misses = 2 if board.turn == 1 else board.turn - 1  # a first-guess win is luck, and pays as turn three
    return max(2.0 - 0.2 * misses - board.penalty, LEAST_WIN)


def shaped_reward(board: Board, game_over: bool, candidates_before: int, candidates_after: int) -> float:
    """A win pays 1 more than usual. A loss pays, from 0 to 1, the share of the secret's bits that it uncovered.

    That share never falls as a game goes on, and an unfinished game gets half of it, so stopping never pays.
    """
    if board.won:
        return 1.0 + standard_reward(board)
    if candidates_after == candidates_before:
        return 0.0
    uncovered = 1.0 - math.log(candidates_after) / math.log(candidates_before)
    return uncovered if game_over else uncovered / 2
