"""Wordle on OpenEnv's server, with async methods so that it needs no thread: `PORT`."""

import sys

import uvicorn
from openenv.core.env_server.http_server import create_fastapi_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.types import Action, Observation, State

from benchmarks.peers.plain_loop import new_game


class Guess(Action):
    guess: str


class Seen(Observation):
    messages: list[dict] = []  # noqa: RUF012 - pydantic copies it
    result: dict | None = None


class Wordle(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = property(lambda self: State())

    def reset(self, seed=None, episode_id=None, target="", **options):
        self.game = new_game(target)
        return Seen(messages=self.game.prompt())

    def step(self, action, timeout_s=None, **options):
        result = self.game.submit_guess(action.guess)
        return Seen(result=result, done=result["game_over"], reward=self.game.reward([]))

    async def reset_async(self, seed=None, episode_id=None, target="", **options):
        return self.reset(target=target)

    async def step_async(self, action, timeout_s=None, **options):
        return self.step(action)


app = create_fastapi_app(Wordle, Guess, Seen, max_concurrent_envs=4096)
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning", ws_per_message_deflate=False)
