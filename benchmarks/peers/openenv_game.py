"""OpenEnv's server, at its fastest: a game that does nothing, with an async step, over its WebSocket."""

import sys

import uvicorn
from openenv.core.env_server.http_server import create_fastapi_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.types import Action, Observation, State


class Guess(Action):
    guess: str


class Feedback(Observation):
    feedback: str = "_____"


class EmptyGame(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = property(lambda self: State())

    def reset(self, seed=None, episode_id=None, **options):
        return Feedback()

    def step(self, action, timeout_s=None, **options):
        return Feedback()

    async def step_async(self, action, timeout_s=None, **options):
        return Feedback()


app = create_fastapi_app(EmptyGame, Guess, Feedback, max_concurrent_envs=4096)
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
