"""Draws guesses for a terminal. The marks are spelt out beside the colours, for those who cannot tell them apart."""

from tokengym.environments.wordle.rules import GREEN, GREY, YELLOW

_COLOURS = {GREEN: "30;42", YELLOW: "30;43", GREY: "97;100"}


def ansi_row(guess: str, marks: str) -> str:
    tiles = (f"\x1b[{_COLOURS[mark]}m {letter.upper()} \x1b[0m" for letter, mark in zip(guess, marks, strict=True))
    return f"{''.join(tiles)}  {marks}"
