"""Draws guesses, for a terminal or as a picture."""

from typing import TYPE_CHECKING

from tokengym.environments.wordle.rules import GREEN, GREY, YELLOW

if TYPE_CHECKING:
    import PIL.Image

_COLOURS = {GREEN: "30;42", YELLOW: "30;43", GREY: "97;100"}
_FILLS = {GREEN: "#2e9e44", YELLOW: "#f2c500", GREY: "#9a9a9a"}
_TILE, _GAP = 48, 2


def ansi_row(guess: str, marks: str) -> str:
    """Return a guess in colours. Its marks are spelt out beside it, for those who cannot tell the colours apart."""
    tiles = (f"\x1b[{_COLOURS[mark]}m {letter.upper()} \x1b[0m" for letter, mark in zip(guess, marks, strict=True))
    return f"{''.join(tiles)}  {marks}"


def board_picture(rows: list[tuple[str, str]], length: int, turns: int) -> "PIL.Image.Image":
    """Draw the guesses from the top down, with an empty row for each of the other `turns`."""
    from PIL import Image, ImageDraw, ImageFont

    picture = Image.new("RGB", (length * _TILE, turns * _TILE), "white")
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(_TILE * 2 // 3)
    for row in range(turns):
        for column in range(length):
            left, top = column * _TILE, row * _TILE
            tile = left + _GAP, top + _GAP, left + _TILE - _GAP - 1, top + _TILE - _GAP - 1
            if row >= len(rows):
                draw.rectangle(tile, outline="#d0d0d0")
                continue
            guess, marks = rows[row]
            draw.rectangle(tile, _FILLS[marks[column]])
            draw.text((left + _TILE / 2, top + _TILE / 2), guess[column].upper(), "black", font, anchor="mm")
    return picture
