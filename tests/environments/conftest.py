import json

import pytest

from tokengym.environments import Reply, ToolCall
from tokengym.environments.registry import load


class Game:
    """One episode, driven as the rollout loop drives it."""

    def __init__(self, spec, task):
        self.session = spec.open(task)
        self.done = False

    async def reply(self, reply):
        step = await self.session.step(reply)
        self.done = step.done
        return step

    async def call(self, tool, /, **arguments):
        step = await self.reply(Reply(calls=[ToolCall(tool, arguments)]))
        return json.loads(step.messages[0]["content"])

    async def guess(self, *words):
        return [await self.call("submit_guess", guess=word) for word in words][-1]

    async def solve(self, seed=0):
        while not self.done:
            await self.reply(await self.session.solve(seed + self.session.progress.turns))
        return await self.outcome()

    async def outcome(self):
        return await self.session.finish([])


@pytest.fixture
def start():
    async def start(env, task, **options):
        game = Game(load(env, options), task)
        game.opening = await game.session.start()
        return game

    return start
