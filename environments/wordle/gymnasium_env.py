"""Wordle as a `gymnasium.Env` whose action is the word. The rules and the reward are the tool environment's own."""

from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from tokengym.environments.core.spec import SPLITS, EnvSpec
from tokengym.environments.wordle.display import ansi_row
from tokengym.environments.wordle.environment import Wordle, WordleTask
from tokengym.environments.wordle.rules import GREEN, GREY, YELLOW, Board
from tokengym.errors import UsageError, require_extra, unknown_name

_MARK_CODES = str.maketrans(GREY + YELLOW + GREEN, "\1\2\3")
_MAX_LETTERS = 255


class WordleEnv(gymnasium.Env[NDArray[np.uint8], str]):
    """Wordle as a `gymnasium.Env`. An action is a word, and an observation is the board as an array.

    `observation[turn, 0]` holds a guess's letters, with 1 for a. `observation[turn, 1]` holds its feedback: 1 for grey,
    2 for yellow and 3 for green. An unplayed turn is all 0, and an invalid guess has letters of 0 and feedback of 1.

    `info` is the result of the `submit_guess` tool, and the reward comes on the last step. To choose the secret, call
    `reset(options={"target": WORD})`. Keywords other than `render_mode` and `split` are `WordleOptions`.
    """

    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 1}  # noqa: RUF012 - as gymnasium declares it
    """Tells gymnasium that the board can be rendered as text (`ansi`) or as a picture (`rgb_array`)."""

    def __init__(self, render_mode: str | None = None, split: str = "train", **options: Any) -> None:
        if render_mode not in (None, "ansi", "rgb_array"):
            raise unknown_name("render mode", render_mode, ["ansi", "rgb_array"])
        if render_mode == "rgb_array":
            require_extra("images", "PIL")
        if options.get("board", "text") != "text":
            raise UsageError('Under gymnasium, the board is drawn with render_mode="rgb_array", and not with `board`.')
        if split not in SPLITS:
            raise unknown_name("split", split, SPLITS)
        self.render_mode = render_mode
        self._begun = False
        self._spec = EnvSpec(Wordle, options)
        settings = self._spec.options
        lexicon = settings.lexicon(settings.length)
        self._targets = lexicon.split(split, settings.validation_share)
        if not self._targets or len(lexicon.alphabet) > _MAX_LETTERS:
            raise UsageError(f"The word list must have a {split} target, and at most {_MAX_LETTERS} different letters.")
        self._letter_codes = {ord(letter): code for code, letter in enumerate(lexicon.alphabet, 1)}
        self._game = Wordle.for_episode(WordleTask(self._targets[0]), settings, Board())
        self._grid = np.zeros((settings.max_turns, 2, settings.length), np.uint8)
        self._cells = self._grid.data.cast("B")  # bytes go into this several times faster than into an array
        high = np.full_like(self._grid, 3)
        high[:, 0] = len(lexicon.alphabet)
        self.observation_space = gymnasium.spaces.Box(0, high, dtype=np.uint8)
        self.action_space = _WordSpace(lexicon.targets, lexicon.alphabet)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[NDArray[np.uint8], dict[str, Any]]:
        if seed is not None:
            super().reset(seed=seed)
        if options:
            for name in options.keys() - {"target"}:
                raise unknown_name("reset option", name, ["target"])
            self._game.task = self._spec.check_task({"custom_target": options["target"]})
        else:
            self._game.task.custom_target = self._targets[int(self.np_random.random() * len(self._targets))]
        self._game.state, self._begun = Board(), True
        self._grid.fill(0)
        return self._grid.copy(), {}

    def step(self, action: str) -> tuple[NDArray[np.uint8], float, bool, bool, dict[str, Any]]:
        if not self._begun:
            raise gymnasium.error.ResetNeeded("Call reset() before step().")
        if not isinstance(action, str):
            raise UsageError(f"The action is the word, as a string, not {type(action).__name__}.")
        game = self._game
        turn = game.state.turn
        result = game.submit_guess(action)
        if game.state.turn == turn:  # the game was over already, and has been paid for
            return self._grid.copy(), 0.0, True, False, result
        if result["valid"]:
            guess, marks = game.state.rows[-1]
            row = (guess.translate(self._letter_codes) + marks.translate(_MARK_CODES)).encode("latin-1")
            self._cells[turn * len(row) : (turn + 1) * len(row)] = row
        else:
            self._grid[turn, 1] = 1
        over = result["game_over"]
        return self._grid.copy(), game.reward([]) if over else 0.0, over, False, result

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        if self.render_mode == "rgb_array":
            return np.array(self._game.picture())
        board = self._game.state
        left = "Won." if board.won else f"Guesses left: {self._game.max_turns - board.turn}"
        return "".join(f"{ansi_row(*row)}\n" for row in board.rows) + f"{left}\n"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_cells"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._cells = self._grid.data.cast("B")


class _WordSpace(gymnasium.spaces.Text):
    """Any string of the right length may be guessed, but a sample is a real word."""

    def __init__(self, words: list[str], alphabet: str) -> None:
        super().__init__(len(words[0]), min_length=len(words[0]), charset=alphabet)
        self._words = "".join(words)  # one string, because a vector environment copies its spaces

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        if mask is not None or probability is not None:
            return super().sample(mask, probability)
        start = int(self.np_random.integers(len(self._words) // self.max_length)) * self.max_length
        return self._words[start : start + self.max_length]
