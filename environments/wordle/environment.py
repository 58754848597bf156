"""Defines Wordle as an environment. No message holds the secret until the game is over."""

import difflib
import itertools
import random
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from tokengym.environments.core.messages import Message, Reply, Step, ToolCall, example_turn
from tokengym.environments.core.tools import ToolEnvironment, tool
from tokengym.environments.wordle.display import board_picture
from tokengym.environments.wordle.rules import (
    INVALID_GUESS,
    Board,
    carelessness,
    feedback,
    normal_word,
    shaped_reward,
    standard_reward,
)
from tokengym.environments.wordle.settings import USUAL_LENGTH, USUAL_TURNS, Turns, WordLength, WordleOptions
from tokengym.environments.wordle.word_lists import WordRules

if TYPE_CHECKING:
    import PIL.Image

_RULES = (
    "You are playing Wordle. Find the secret {length}-letter word in at most {turns} guesses. "
    "{feedback} "
    "An invalid word costs a turn. Call submit_guess on every turn: a reply with no call gives up."
)
_FEEDBACK_RULE = {
    "text": "Feedback marks each letter: G is in the right place, Y is in the word but elsewhere, _ is not in the "
    "word.",
    "picture": "Feedback is a picture of your guesses: a green letter is in the right place, a yellow one is in the "
    "word but elsewhere, and a grey one is not in the word.",
}
_HARD_MODE_RULE = {
    "text": " Hard mode: keep each G in its place, and use each Y again.",
    "picture": " Hard mode: keep each green letter in its place, and use each yellow one again.",
}
_ONLY_IN_THE_PICTURE = ("feedback", "feedback_history", "known_greens", "known_yellows", "eliminated_letters")
# Plurals, so that none is a built-in target and the practice game says nothing about the real one.
_PRACTICE_WORDS = (
    *("ads", "ups", "ohs", "cats", "cars", "maps", "rates", "coins", "lamps"),
    *("trains", "stones", "clouds", "planets", "islands", "markets", "painters", "monsters", "holidays"),
)


class WordleTask(Struct, omit_defaults=True):
    custom_target: str
    """The secret word. It may be any allowed guess."""
    word_length: WordLength | None = None
    max_turns: Turns | None = None

    def __post_init__(self) -> None:
        self.custom_target = normal_word(self.custom_target)


class Wordle(ToolEnvironment):
    """Find a secret word from coloured feedback on each guess."""

    task: WordleTask
    options: WordleOptions
    state: Board
    blocking = False
    solver_can_lose = True
    _file_rules = WordRules()

    def __init__(self) -> None:
        self.word_length = self.task.word_length or self.options.length
        self.max_turns = self.task.max_turns or self.options.max_turns
        self.lexicon = self.options.lexicon(self.word_length)

    @classmethod
    def tasks(cls, options: WordleOptions, split: str, rng: random.Random) -> list[WordleTask]:
        """Return a task for each target of the split, in random order."""
        targets = options.lexicon(options.length).split(split, options.validation_share)
        rng.shuffle(targets)
        length = None if options.length == USUAL_LENGTH else options.length
        turns = None if options.max_turns == USUAL_TURNS else options.max_turns
        return [WordleTask(target, length, turns) for target in targets]

    @classmethod
    def check_task(cls, task: WordleTask, options: WordleOptions) -> None:
        target, length = task.custom_target, task.word_length or options.length
        if len(target) != length:
            raise ValueError(f"the target {target[:40]!r} has {len(target)} letters, but `word_length` is {length}.")
        allowed = options.lexicon(length).guesses
        if target not in allowed:
            nearest = difflib.get_close_matches(target, options.lexicon(length).targets, n=1)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            raise ValueError(
                f"the target {target!r} is not an allowed guess.{hint} The `targets` option takes your own words."
            )

    @property
    def game_over(self) -> bool:
        return self.state.won or self.state.turn >= self.max_turns

    def prompt(self) -> list[Message]:
        shown_as = self.options.board
        rules = _RULES.format(length=self.word_length, turns=self.max_turns, feedback=_FEEDBACK_RULE[shown_as])
        system = {"role": "system", "content": rules + (_HARD_MODE_RULE[shown_as] if self.options.hard_mode else "")}
        start = {"role": "user", "content": "New game. Make your first guess."}
        return [system, start, *self._practice_game(), start] if self.options.examples else [system, start]

    async def step(self, reply: Reply) -> Step:
        # Not `end_episode()`: calls that follow the last guess in the same turn are still answered.
        step = await super().step(reply)
        step.done = step.done or self.game_over
        return step

    @tool(ignore_unknown_arguments=True)
    def submit_guess(self, guess: str) -> Any:
        """Guess the secret word, and get feedback on each letter."""
        board, target = self.state, self.task.custom_target
        if self.game_over:
            return self._guess_result(error="The game is over.", reveal=True)
        guess = guess.lower().strip()
        board.turn += 1
        if error := self._objection(guess):
            board.penalty += INVALID_GUESS
            return self._guess_result(error=error)
        marks = feedback(guess, target)
        board.won = guess == target
        if not board.won:
            board.penalty += carelessness(board, guess)
            board.learn(guess, marks)
        board.rows.append((guess, marks))
        return self._shown(self._guess_result(marks=marks, reveal=self.game_over))

    @tool(ignore_unknown_arguments=True)
    def check_word_validity(self, word: str) -> dict[str, Any]:
        """Ask whether a word may be guessed. Costs no turn."""
        objection = self._objection(word.lower().strip())
        return {"valid": objection is None, "reason": objection or "It may be guessed."}

    @tool(ignore_unknown_arguments=True)
    def get_game_state(self) -> Any:
        """See the guesses so far and what they revealed. Costs no turn."""
        board = self.state
        known = {
            "turn": board.turn,
            "turns_remaining": self.max_turns - board.turn,
            "guesses": [guess.upper() for guess, _ in board.rows],
            "feedback_history": [marks for _, marks in board.rows],
            "known_greens": {str(position + 1): letter.upper() for position, letter in board.greens.items()},
            "known_yellows": sorted(map(str.upper, board.yellows)),
            "eliminated_letters": sorted(map(str.upper, board.eliminated)),
            "game_over": self.game_over,
            "won": board.won,
        }
        return self._shown(known)

    def picture(self) -> "PIL.Image.Image":
        """Draw the board. An invalid guess takes no row."""
        return board_picture(self.state.rows, self.word_length, self.max_turns)

    def reward(self, transcript: list[Message]) -> float:
        if self.options.reward == "standard":
            return standard_reward(self.state)
        before, after = self.lexicon.solver.narrowing(tuple(self.state.rows), self.task.custom_target)
        return shaped_reward(self.state, self.game_over, before, after)

    def metrics(self) -> dict[str, float]:
        board = self.state
        return {
            "won": board.won,
            "game_over": self.game_over,
            "turns_used": board.turn,
            "turns_if_won": board.turn if board.won else 0,
            "invalid_guesses": board.turn - len(board.rows),
        }

    def _step_info(self) -> dict[str, Any]:
        """Return what NeMo Gym's own Wordle reports with each step."""
        return {"game_outcome": "win" if self.state.won else "loss" if self.game_over else "incomplete"}

    def solve(self, rng: random.Random) -> Reply:
        solver, rows = self.lexicon.solver, tuple(self.state.rows)
        if self.options.solver == "random":
            candidates = solver.candidates(rows)
            guess = solver.words[candidates[rng.randrange(len(candidates))]]
        else:
            guess = solver.best_guess(rows, self.state.turn + 1 >= self.max_turns, self.options.hard_mode)
        return Reply(calls=[ToolCall("submit_guess", {"guess": guess})])

    def _objection(self, word: str) -> str | None:
        """Say why a word may not be guessed, or return None if it may."""
        if len(word) != self.word_length:
            return f"A word must have {self.word_length} letters, not {len(word)}."
        if word not in self.lexicon.guesses:
            return "Not in the word list."
        breach = self.state.hard_mode_breach(word) if self.options.hard_mode else None
        return _HARD_MODE_RULE["picture"].strip() if breach and self.options.board == "picture" else breach

    def _shown(self, result: dict[str, Any]) -> Any:
        """Return a tool's result, with a picture in place of its feedback if the board is shown as one."""
        if self.options.board == "text":
            return result
        return [{name: value for name, value in result.items() if name not in _ONLY_IN_THE_PICTURE}, self.picture()]

    def _guess_result(self, marks: str | None = None, error: str | None = None, reveal: bool = False) -> dict[str, Any]:
        board = self.state
        remaining = 0 if board.won else self.max_turns - board.turn
        return {
            "valid": error is None,
            "feedback": marks,
            "won": board.won,
            "game_over": remaining == 0,
            "turn": board.turn,
            "turns_remaining": remaining,
            "error": error,
            "target_word": self.task.custom_target.upper() if reveal else None,
        }

    def _practice_game(self) -> list[Message]:
        """Return the messages of an example game with another secret, which is won on the second guess."""
        words = [word for word in _PRACTICE_WORDS if len(word) == self.word_length] or self.lexicon.targets
        guesses = list(itertools.islice((word for word in words if word != self.task.custom_target), 2))
        if not guesses:
            return []
        task = WordleTask(guesses[-1], self.word_length, max(self.max_turns, 2))
        options = WordleOptions(word_length=self.word_length, guesses=guesses, board=self.options.board)
        game = Wordle.for_episode(task, options, Board())
        turns = [(ToolCall("submit_guess", {"guess": guess}), game.submit_guess(guess)) for guess in guesses]
        return [message for number, turn in enumerate(turns) for message in example_turn(number, *turn)]
