"""Adapts `textarena:ID`, where a reply's text is the move. A game for several players needs the SDK's seats."""

import functools
import pkgutil
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, ClassVar

import msgspec
import textarena
from textarena.envs.registration import ENV_REGISTRY
from textarena.wrappers import LLMObservationWrapper

from tokengym.environments.core.messages import Message
from tokengym.environments.core.scores import checked_reward
from tokengym.environments.integrations.schemes import read_options, unknown_id
from tokengym.environments.integrations.seeded import OwnRandom, Seed, SeededEnvironment, draw_seed
from tokengym.errors import UsageError

_MOST_PLAYERS = 16
FORFEIT = -1.0
"""What TextArena pays by default for losing by an invalid move. A player who runs into a limit gets the same."""


class Deal(Seed, omit_defaults=True):
    player: Annotated[int, msgspec.Meta(ge=0)] = 0
    """The player whose part the main seat takes."""


class FromTextArena(SeededEnvironment):
    task: Deal
    make: ClassVar[Callable[[], Any]]
    players: ClassVar[int]
    _game: Any = None
    _done = False

    @classmethod
    def tasks(cls, options: Any, split: str, rng: random.Random) -> Iterator[Deal]:
        yield Deal(draw_seed(split, rng), rng.randrange(cls.players))

    @classmethod
    def check_task(cls, task: Deal, options: Any) -> None:
        if task.player >= cls.players:
            raise ValueError(f"`player` counts from 0, and the game has {cls.players}.")

    def deal(self) -> None:
        self._game = self.random.run(type(self).make)
        self.random.run(self._game.reset, num_players=self.players, seed=self.task.seed)
        self._seen: dict[int, str] = {}

    def observe(self) -> tuple[int, str]:
        """Return whose turn it is, and the text that is new to that player. Most games repeat the whole history."""
        player, text = self.random.run(self._game.get_observation)
        new, self._seen[player] = text.removeprefix(self._seen.get(player, "")), text
        return player, new or text

    def move(self, text: str) -> bool:
        """Make a move, and say whether it ends the game."""
        self._done = bool(self.random.run(self._game.step, text)[0])
        return self._done

    def result(self, player: int) -> tuple[float, dict[str, float], dict[str, str]]:
        """Return a player's reward, metrics and notes. A game that was cut short is forfeited."""
        if not self._done:
            return FORFEIT, {"won": False, "invalid_move": False}, {}
        rewards, info = self._closed
        given, own = (rewards or {}).get(player), info.get(player, {})
        if isinstance(given, str) and own.get("invalid_move"):  # some games give the reason in the reward's place
            given, own = FORFEIT, own | {"reason": given}
        reward = checked_reward(given, f"The reward that {self.name} gives")
        metrics: dict[str, float] = {"won": reward >= 1, "invalid_move": bool(own.get("invalid_move"))}
        return reward, metrics, {"reason": own["reason"]} if own.get("reason") else {}

    @functools.cached_property
    def _closed(self) -> Any:
        return self._game.close()

    def prompt(self) -> str:
        self.deal()
        return self.observe()[1]

    def on_text(self, text: str) -> str | None:
        return None if self.move(text) else self.observe()[1]

    def on_cut_off(self) -> str | None:
        return self.on_text("")  # its text could hold a move that the model was only thinking about

    def reward(self, transcript: list[Message]) -> float:
        reward, _, notes = self.result(0)
        for name, note in notes.items():
            self.add_note(name, note)
        return reward

    def metrics(self) -> dict[str, float]:
        return self.result(0)[1]


def adapt(target: str, options: dict[str, Any]) -> type[FromTextArena]:
    if target not in ENV_REGISTRY:
        raise unknown_id("TextArena game", target, ENV_REGISTRY)
    entry = ENV_REGISTRY[target].entry_point
    keywords = read_options(options, {"players": 0}, pkgutil.resolve_name(entry) if type(entry) is str else entry)
    counts = [asked] if (asked := keywords.pop("players")) else range(1, _MOST_PLAYERS + 1)
    make = functools.partial(_make, target, keywords)
    players = OwnRandom(0).run(_first_allowed, make, counts)
    members = {"make": make, "players": players, "_scheme_agent": "textarena" if players > 1 else None}
    return type("Adapted", (FromTextArena,), members)


def _make(target: str, keywords: dict[str, Any]) -> Any:
    game = textarena.make(target, **keywords)
    is_raw = not (isinstance(game, textarena.Wrapper) and game.is_wrapped_with(textarena.ObservationWrapper))
    return LLMObservationWrapper(game) if is_raw else game


def _first_allowed(make: Callable[[], Any], counts: Iterable[int]) -> int:
    """Return the first number of players that the game accepts. Trying is the only way to find that out."""
    reasons = []
    for players in counts:
        game = make()  # some cannot be reset twice
        try:
            game.reset(num_players=players, seed=0)
        except (AssertionError, ValueError) as error:
            reasons.append(str(error))
        else:
            if game.state.num_players == players:
                return players
            reasons.append(f"It is for {game.state.num_players} players.")
    raise UsageError(f"The game does not start. {reasons[0]}")
