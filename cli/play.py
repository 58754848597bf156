"""`tokengym play`: lets you play Wordle at the terminal, on the same environment that a model plays."""

import random
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from tokengym.cli.flags import EnvOption, env_options
from tokengym.environments.registry import load
from tokengym.environments.wordle import Wordle
from tokengym.environments.wordle.display import ansi_row
from tokengym.environments.wordle.rules import Board
from tokengym.errors import UsageError


def play(
    env: Annotated[str, typer.Argument(hidden=True)] = "wordle",
    target: Annotated[str | None, typer.Option(help="The secret word. Default: one picked by --seed.")] = None,
    seed: Annotated[int | None, typer.Option(help="Picks the word. Default: a fresh one.")] = None,
    split: Annotated[str, typer.Option(help="Which words to pick from: train or validation.")] = "train",
    env_option: EnvOption = None,
) -> None:
    """Play Wordle yourself. A word that is not allowed costs you no turn, though it would cost a model one."""
    if env != "wordle":
        raise UsageError(f"Only wordle can be played by hand. Watch {env} with `tokengym rollout {env} --show 1`.")
    spec = load(env, env_options(env_option))
    seed = random.SystemRandom().randrange(2**32) if seed is None else seed
    row = next(spec.make_tasks(split, seed)) if target is None else {"custom_target": target}
    game = Wordle.for_episode(spec.check_task(row), spec.options, Board())
    print(f"Find the {game.word_length}-letter word in {game.max_turns} guesses. Type ? for a hint, Ctrl-D to give up.")
    print("G is in the right place, Y is elsewhere in the word, and _ is not in it.")
    try:
        while not game.game_over:
            _take_turn(game, input(f"{game.state.turn + 1}/{game.max_turns}> ").strip())
    except EOFError:
        print()
    ending = f"You won on guess {game.state.turn}." if game.state.won else "You lost."
    print(f"{ending} The word was {game.task.custom_target.upper()}. Reward: {game.reward([]):.2f}")


def _take_turn(game: Wordle, word: str) -> None:
    if word == "?":
        print(f"Try {game.solve(random.Random()).calls[0].arguments['guess'].upper()}.")
    elif not (verdict := game.check_word_validity(word))["valid"]:
        print(verdict["reason"])
    else:
        game.submit_guess(word)
        ruled_out = "" if game.game_over else f"   not in it: {' '.join(sorted(game.state.eliminated.upper())) or '-'}"
        Console().print(Text.from_ansi(ansi_row(*game.state.rows[-1]) + ruled_out))  # plain in a pipe or with NO_COLOR
