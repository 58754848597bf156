"""The game itself: feedback, what the guesses have revealed, and hard mode. Words here are lower case."""

from collections import Counter

from msgspec import Struct

GREEN, YELLOW, GREY = "G", "Y", "_"


def feedback(guess: str, target: str) -> str:
    """Greens claim their letters first; yellows take what is left, from left to right."""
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
    """All that the player has seen of a game. It does not hold the secret."""

    turn: int = 0
    """Guesses spent, invalid ones included."""
    rows: list[tuple[str, str]] = []
    """Each valid guess, with its feedback."""
    greens: dict[int, str] = {}
    yellows: str = ""
    eliminated: str = ""
    """This and the two above come from wrong guesses only."""
    penalty: float = 0.0
    won: bool = False

    def learn(self, guess: str, marks: str) -> None:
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
        """Greens must stay, and a revealed letter must be used as often as one guess revealed it."""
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
