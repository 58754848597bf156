"""What was said in an episode is kept as it was said, and nothing of an episode outlives it."""

import contextlib
import gc
import weakref

import pytest

from tokengym import sdk
from tokengym.environments import Environment, Opening, Reply, Step
from tokengym.testing import ScriptedEngine

HELLO = [{"role": "user", "content": "Hello."}]


class Careless(Environment):
    """Reuses one list and one message for all that it says, and edits the replies that it gets."""

    def start(self):
        self.turns, self.said = 0, [{"role": "user", "content": "0"}]
        return Opening(self.said)

    def step(self, reply):
        self.turns += 1
        reply.content, self.said[0]["content"] = reply.content.lower(), str(self.turns)
        return Step(self.said, done=self.turns == 2)

    def solve(self, rng):
        return Reply("YES")

    def reward(self, transcript):
        return [message["content"] for message in transcript] == ["0", "YES", "1", "YES", "2"]


def test_the_reward_sees_each_message_as_it_was_said():
    assert sdk.rollout(Careless, ScriptedEngine("YES").policy(), [{}])[0].reward == 1


@pytest.mark.parametrize("policy", [sdk.Policy.solver, lambda: ScriptedEngine("YES").policy()])
def test_a_finished_episode_is_freed_without_the_garbage_collector(policy):
    alive = weakref.WeakSet()

    class Watched(Careless):
        blocking = False

        def __init__(self):
            alive.add(self)

    gc.disable()
    try:
        sdk.rollout(Watched, policy(), [{}], group_size=20, concurrency=1)
        assert len(alive) <= 1
    finally:
        gc.enable()


async def test_each_chat_runs_inside_an_engines_own_running():
    class Connected(ScriptedEngine):
        is_open = False

        @contextlib.asynccontextmanager
        async def running(self):
            self.is_open = True
            yield sdk.EngineInfo()
            self.is_open = False

        async def generate(self, request):
            assert self.is_open
            return await super().generate(request)

    policy = Connected("Yes.").policy()
    assert [(await policy.chat(HELLO)).content for _ in range(2)] == ["Yes.", "Yes."]
