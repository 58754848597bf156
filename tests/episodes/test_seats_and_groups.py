import asyncio
import json
import math

import pytest

from tests.support.records import essence
from tokengym import sdk
from tokengym.sdk.report import report
from tokengym.testing import ScriptedEngine, assert_exact

RUN = {"tasks": 2, "group_size": 3, "seed": 0}


async def duel(episode):
    for seat, base in (episode, 0), (episode.seat("rival"), 100):
        await seat.sample(seat.open([{"role": "user", "content": "Move."}]))
        seat.score(base + episode.seed % 7)


def test_each_seat_has_its_own_line_baseline_and_report(tmp_path):
    engine = ScriptedEngine(["Yes."])
    batch = sdk.rollout(None, engine.policy(), agent=duel, out=tmp_path / "out.jsonl", **RUN)
    assert_exact(batch, engine.log)
    assert len({sent.seed for sent, _ in engine.log}) == 12 == len(batch.to_torch()["input_ids"])
    assert [e.seat for e in batch[:2]] == [None, "rival"] and batch[0].episode_id == batch[1].episode_id
    assert batch.seat("rival").advantages() == pytest.approx(batch.seat(None).advantages())
    assert batch.advantages()[::2] == batch.seat(None).advantages() and any(batch.advantages())
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [line["seat"] for line in lines] == ["rival", None] * 6
    # This is all that a reader who knows of no seats groups by.
    assert len({(line["run_id"], line["group"]) for line in lines}) == 4
    found = report(tmp_path / "out.jsonl")
    assert (found.episodes, found.seats["rival"].reward.mean) == (6, pytest.approx(found.reward.mean + 100))
    assert [len(group) for group in sdk.stream(None, engine.policy(), agent=duel, **RUN)] == [6, 6]


def test_another_policys_seat_is_trained_only_when_asked_for():
    ours, theirs = ScriptedEngine(["Ours."]), ScriptedEngine(["Theirs."])
    batch = sdk.rollout(None, ours.policy(), agent=duel, seats={"rival": theirs.policy(temperature=0.5)}, **RUN)
    assert_exact(batch.seat(None), ours.log)
    assert_exact(batch.seat("rival"), theirs.log)
    assert [batch[index].seat for index in batch.to_torch()["episode"]] == [None] * 6
    assert len(batch.seat("rival").to_torch()["episode"]) == 6 and batch[1].run.sampling.temperature == 0.5


def test_a_seat_that_trains_nothing_needs_no_score():
    async def agent(episode):
        judge = episode.seat("judge")
        return len((await judge.sample(judge.open([{"role": "user", "content": "Well?"}]), train=False)).reply.content)

    assert [(e.seat, e.reward) for e in sdk.rollout(None, ScriptedEngine(["Yes."]).policy(), agent=agent)] == [
        (None, 4)
    ]


def test_a_misspelt_seat_stops_the_run():
    with pytest.raises(sdk.UsageError, match="names 'rivel', but the agent asked for 'rival'"):
        sdk.rollout(None, ScriptedEngine(["Yes."]).policy(), agent=duel, seats={"rivel": sdk.Policy.solver()})


def test_many_plain_scorers_may_each_play_a_rollout():
    def score_group(episodes):
        return [sdk.rollout("wordle", sdk.Policy.solver(), [{"custom_target": "chump"}])[0].metrics["won"]]

    batch = sdk.rollout("wordle", sdk.Policy.solver(), 48, score_group=score_group)
    assert [episode.reward for episode in batch] == [1] * 48


async def cancelled(episodes):
    raise asyncio.CancelledError


def ranks(episodes):
    return [sorted(e.reward for e in episodes).index(episode.reward) for episode in episodes]


@pytest.mark.parametrize("score_group", [None, ranks])
def test_resuming_after_a_cut_at_any_line_gives_each_episode_whole_and_once(tmp_path, score_group):
    policy, out = ScriptedEngine(["Yes."]).policy(), tmp_path / "out.jsonl"
    run = RUN | {
        "agent": duel,
        "score_group": score_group,
        "out": out,
        "seats": {"rival": ScriptedEngine(["No."]).policy()},
    }
    expected = essence(sdk.rollout(None, policy, **run))
    lines = out.read_bytes().splitlines(keepends=True)
    for count in range(len(lines)):
        out.write_bytes(b"".join(lines[:count]) + lines[count][:30])
        assert essence(sdk.rollout(None, policy, resume=True, **run)) == expected
    with pytest.raises(sdk.UsageError, match="agent was 'duel'"):
        sdk.rollout(None, policy, resume=True, **run | {"agent": lambda episode: duel(episode)})


def test_a_group_is_scored_without_its_errors_and_before_it_is_written(tmp_path):
    count = iter(range(100))

    async def agent(episode):
        return 1 / (next(count) - 1)

    async def score_group(episodes):
        return [10 * episode.sample for episode in episodes]

    options = {"agent": agent, "score_group": score_group, "group_size": 3, "concurrency": 1}
    sdk.rollout(None, sdk.Policy.solver(), out=tmp_path / "out.jsonl", **options)
    assert [e.reward for e in sdk.load(tmp_path / "out.jsonl")] == [0, None, 20]


@pytest.mark.parametrize(
    ("score_group", "cause"),
    [
        (lambda episodes: [1], "1 rewards for 3 episodes"),
        (lambda episodes: [1, math.nan, 2], "finite"),
        (lambda episodes: {}["judge"], "KeyError"),
        (lambda episodes: dict(enumerate([5, 9, 7])), "dict"),
        (cancelled, "CancelledError"),
        (lambda episodes: None, "NoneType"),
    ],
)
def test_a_group_that_cannot_be_scored_has_no_rewards(score_group, cause):
    batch = sdk.rollout(None, ScriptedEngine(["Yes."]).policy(), agent=duel, score_group=score_group, **RUN)
    assert len(batch) == 12 and all(e.reward is None and cause in e.error for e in batch)
