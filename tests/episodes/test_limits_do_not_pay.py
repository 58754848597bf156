"""Running into a limit never earns more than honest play, and a copy of a reply stands for its turn."""

import copy
import pickle

import gymnasium
import msgspec
import pytest

from tests.support.served import app_of, served
from tokengym import sdk
from tokengym.environments import Reply, ToolCall, ToolEnvironment, tool
from tokengym.testing import ScriptedEngine

HELLO = [{"role": "user", "content": "Hello."}]
CLIFF = "gymnasium:" + max(id_ for id_ in gymnasium.registry if id_.startswith("CliffWalking-v"))


def running_on_every_other_time(honest_rewards):
    rewards = iter(honest_rewards)

    async def agent(episode):
        turn, reward = await episode.sample(episode.open(HELLO)), next(rewards)
        while reward is None:
            turn = await episode.sample(turn.then(*HELLO))
        return reward

    return agent


def play(rewards, **options):
    options = {"group_size": len(rewards), "max_steps": 2, "concurrency": 1} | options
    return sdk.rollout(None, ScriptedEngine("Hi.").policy(), agent=running_on_every_other_time(rewards), **options)


@pytest.mark.parametrize(
    ("given", "expected"),
    [([None, -2, -1, None], [-2, -2, -1, -2]), ([None, 3, -1], [-1, 3, -1]), ([None, 1, 2], [0, 1, 2])],
)
def test_an_episode_that_nobody_scored_never_ranks_above_one_that_was(given, expected, tmp_path):
    batch = play(given, out=tmp_path / "run.jsonl")
    assert [episode.reward for episode in batch] == expected and batch.advantages()[0] < 0
    assert sorted(episode.reward for episode in sdk.load(tmp_path / "run.jsonl")) == sorted(expected)


def test_that_holds_under_a_group_score_and_when_it_is_applied_again():
    def ranks(episodes):
        return [sum(episode.reward > other.reward for other in episodes) for episode in episodes]

    batch = play([None, -2, -1], score_group=ranks)
    assert [e.reward for e in batch] == [e.reward for e in sdk.rescore(batch, None, score_group=ranks)] == [0, 0, 2]


def test_that_holds_for_a_group_that_was_resumed(tmp_path):
    out = tmp_path / "run.jsonl"
    play([-2, -1, -1], out=out)
    out.write_text(out.read_text().splitlines(keepends=True)[0])
    assert [e.reward for e in play([None, None], group_size=3, out=out, resume=True)] == [-2, -2, -2]


class Toll(ToolEnvironment):
    """Each call costs 1, and it has no final reward."""

    def prompt(self):
        return "Go."

    @tool
    def walk(self) -> str:
        """Take a step."""
        self.add_reward(-1)
        return "On."


@pytest.mark.parametrize("is_served", [False, True])
def test_a_reply_that_is_cut_off_does_not_escape_an_environments_costs(is_served):
    lines = iter(["So " * 999, ToolCall("walk"), ToolCall("walk"), "Done."])
    policy = ScriptedEngine(lambda prompt: next(lines)).policy()
    with served(app_of(Toll)) as url:
        batch = sdk.rollout(url if is_served else Toll, policy, [{}], group_size=2, concurrency=1, max_tokens=200)
    assert [(episode.stop_reason, episode.reward) for episode in batch] == [("length", -2), ("done", -2)]


def test_in_a_gymnasium_game_a_cut_off_move_is_an_invalid_move():
    def episode_of(reply):
        return sdk.rollout(CLIFF, ScriptedEngine([reply]).policy(), seed=0, max_tokens=20, max_steps=5)[0]

    cut_off, invalid = episode_of("0 " * 99), episode_of("No idea.")
    assert (cut_off.reward, cut_off.metrics, len(cut_off.turns)) == (
        invalid.reward,
        invalid.metrics,
        len(invalid.turns),
    )
    assert cut_off.metrics["invalid_replies"] > 1


def rebuilt(reply):
    return Reply(reply.content, [ToolCall(call.name, call.arguments, call.id) for call in reply.calls])


COPIES = [
    copy.deepcopy,
    lambda reply: pickle.loads(pickle.dumps(reply)),
    lambda reply: msgspec.json.decode(msgspec.json.encode(reply), type=Reply),
    lambda reply: msgspec.structs.replace(reply, content=reply.content.upper()),
    rebuilt,
]


@pytest.mark.parametrize("copied", COPIES)
def test_a_copy_of_a_reply_stands_for_its_turn(copied):
    async def agent(episode):
        opening = await episode.env.start()
        context = episode.open(opening.messages, opening.tools)
        while True:
            turn = await episode.sample(context)
            context = turn.then(*(await episode.env.step(copied(turn.reply))).messages)

    policy = ScriptedEngine([ToolCall("walk"), "So " * 999]).policy()
    (episode,) = sdk.rollout(Toll, policy, [{}], agent=agent, max_tokens=200)
    assert (episode.stop_reason, [turn.reward for turn in episode.turns]) == ("length", [-1, 0])
