"""Plays a TextArena game for several on seats. Each sees only what the game shows that player, and has its reward."""

import asyncio
from collections.abc import Callable
from typing import Any

from tokengym.environments.core.threads import call_hook
from tokengym.environments.integrations.from_textarena import FORFEIT, FromTextArena
from tokengym.errors import EnvError, LimitReached
from tokengym.sdk.agents.episode import Episode, SampledTurn, Seat


async def play(episode: Episode, game: FromTextArena, timeout: float | None) -> None:
    async def ask(method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return await asyncio.wait_for(call_hook(game, method, *arguments), timeout)
        except TimeoutError:
            raise EnvError(f"The game gave no answer in {timeout} s (`env_timeout`).") from None
        except Exception as error:
            raise EnvError(f"{game.name} raised {type(error).__name__}: {error}") from error

    def seat_of(player: int) -> Seat:
        after = (player - game.task.player) % game.players
        return episode.seat("opponent" if after == 1 else f"opponent{after}") if after else episode

    latest: dict[int, SampledTurn] = {}
    await ask(game.deal)
    while True:
        player, text = await ask(game.observe)
        seat, message = seat_of(player), {"role": "user", "content": text}
        try:
            turn = await seat.sample(latest[player].then(message) if player in latest else seat.open([message]))
        except LimitReached:
            seat.score(FORFEIT)  # or stalling would be a way out of a lost game
            raise
        latest[player] = turn
        if await ask(game.move, "" if turn.reply.cut_off else turn.reply.content):
            break
    for player in sorted({*latest, game.task.player}):
        reward, metrics, notes = await ask(game.result, player)
        seat_of(player).score(reward, metrics=metrics, notes=notes)
