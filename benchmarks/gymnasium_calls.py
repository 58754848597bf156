"""Wordle under `gymnasium.make`, beside TextArena's."""

import sys
from collections.abc import Iterator

from benchmarks import stage
from benchmarks.figures import ROUNDS, Figure, Row, times_less
from tests.support.programs import conda_env, python_env

GAMES = 10_000


def measure() -> Iterator[Row]:
    # conda-forge's copy of NLTK's data predates the tagger format of NLTK 3.9.
    python = python_env("textarena", "textarena==0.7.4", "nltk==3.8.1")
    data = conda_env("nltk-data", "nltk_data", "--no-deps").parent / "lib" / "nltk_data"
    rounds = [
        (stage.ask(sys.executable, "tokengym_wordle.py", GAMES), stage.ask(python, "textarena_wordle.py", data, GAMES))
        for _ in range(ROUNDS)
    ]
    for call, unit, scale in ("make", "ms", 1e3), ("reset", "µs", 1e6), ("step", "µs", 1e6):
        ours, theirs = (Figure([seconds[call] * scale for seconds in side], unit) for side in zip(*rounds, strict=True))
        yield times_less(f"gymnasium Wordle, CPU per `{call}`", ours, "TextArena", theirs, 1)
