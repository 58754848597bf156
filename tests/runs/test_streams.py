"""Streams for asynchronous training: steps, the bound on staleness, `keep`, aborts and saved places."""

import asyncio
import contextlib
import itertools
import json
import queue
import random
import threading
import time

import pytest

from tests.support.records import essence
from tokengym import sdk, testing
from tokengym.testing import ScriptedEngine, assert_exact


class Trained(ScriptedEngine):
    """Says which weights it has, and takes a long-tailed time."""

    weights = 0

    def __init__(self):
        super().__init__(lambda _: f"{self.weights}")


async def slow(episode):
    context = episode.open([{"role": "user", "content": "Go."}])
    for _ in range(2):
        context = (await episode.sample(context)).then({"role": "user", "content": "More."})
        await asyncio.sleep(0.03 if random.Random(episode.seed).random() < 0.15 else 0.001)
    return episode.seed % 2


def ages(group, policy):
    """By what the engine said, which must be what the record says."""
    for turn in (turn for episode in group for turn in episode.turns):
        assert [span.weight_step for span in turn.spans] == [int(turn.messages[-1]["content"])]
        yield policy.weight_step - turn.spans[0].weight_step


def update(policy, engine):
    with policy.paused():
        engine.weights += 1


def endless(policy, **options):
    tasks = ({"number": number} for number in itertools.count())
    return contextlib.closing(sdk.stream(None, policy, tasks, **{"agent": slow, "group_size": 2, "seed": 0} | options))


@pytest.mark.parametrize("told", [None, 3])
@pytest.mark.parametrize("bound", [0, 1, 2])
def test_no_token_is_older_than_the_bound_and_no_episode_is_wasted(bound, told):
    engine, seen, numbers = Trained(), [], []
    with endless(policy := engine.policy(), max_staleness=bound, groups_per_update=told) as groups:
        for _ in range(8):
            for group in itertools.islice(groups, 3):
                seen += ages(group, policy)
                numbers.append(group[0].group)
            time.sleep(0.005)
            update(policy, engine)
        assert groups.dropped == {"keep": 0, "stale": 0}
        assert groups.state_dict()["drawn"] <= 3 * (8 + bound)
    assert max(seen) == bound and len(set(numbers)) == 24


def test_a_trainer_that_updates_twice_for_each_batch_wastes_nothing_once_that_is_known():
    engine = Trained()
    with endless(policy := engine.policy(), max_staleness=2) as groups:
        for _ in range(12):
            assert max(age for group in itertools.islice(groups, 2) for age in ages(group, policy)) <= 2
            update(policy, engine)
            update(policy, engine)
        assert groups.dropped["stale"] <= 2  # the third batch, which started before the first update


def test_a_trainer_of_no_steady_pace_gets_each_task_once_and_nothing_stale(tmp_path):
    engine, rng, numbers = Trained(), random.Random(0), []
    policy, out = engine.policy(), tmp_path / "out.jsonl"
    for group in (groups := sdk.stream(None, policy, 40, agent=slow, group_size=2, seed=0, max_staleness=1, out=out)):
        assert max(ages(group, policy)) <= 1
        numbers.append(group[0].group)
        for _ in range(rng.choice([0, 0, 0, 1, 3])):
            time.sleep(0.005)
            update(policy, engine)
    assert sorted(numbers) == list(range(40)) and groups.dropped["stale"] > 0
    assert [episode.group for episode in sdk.load(out)[::2]] == numbers


def test_a_trainer_that_never_updates_is_told_so():
    policy = Trained().policy()
    with endless(policy, max_staleness=1) as groups, pytest.warns(UserWarning, match="no weight update"):
        list(itertools.islice(groups, 40))
    told = endless(policy, max_staleness=1, groups_per_update=2)
    with told as groups, pytest.raises(sdk.UsageError, match="6 groups with no weight update"):
        list(groups)


def test_weights_that_change_faster_than_an_episode_plays_stop_the_stream():
    engine, done = Trained(), threading.Event()
    policy = engine.policy()

    async def very_slow(episode):
        await slow(episode)
        began = policy.weight_step
        while policy.weight_step == began:
            await asyncio.sleep(0.001)
        return 0

    def train():
        while not done.wait(0.01):
            update(policy, engine)

    threading.Thread(target=train, daemon=True).start()
    with pytest.raises(sdk.TokengymError, match="went stale 8 times"), contextlib.ExitStack() as stack:
        stack.callback(done.set)
        next(sdk.stream(None, policy, agent=very_slow, max_staleness=0))


def test_a_stale_group_is_played_again_while_a_curriculum_waits_for_it():
    engine, seen = Trained(), queue.Queue()

    def curriculum():
        yield from ({"number": 0}, {"number": 1})
        yield {"number": seen.get(timeout=60) + seen.get(timeout=60) + 1}

    groups = sdk.stream(None, policy := engine.policy(), curriculum(), agent=slow, max_staleness=0, groups_per_update=3)
    numbers = []
    for group in groups:
        seen.put(number := group[0].task["number"])
        numbers.append(number)
        time.sleep(0.1)
        update(policy, engine)
    assert sorted(numbers) == [0, 1, 2] and groups.dropped["stale"] > 0


def test_keep_does_not_hide_why_episodes_failed():
    async def broken(episode):
        raise KeyError("no shelf")

    with pytest.raises(sdk.UsageError, match="no shelf"):
        next(sdk.stream(None, sdk.Policy.solver(), 3, agent=broken, keep=has_spread))


def has_spread(group):
    return any(group.advantages())


@pytest.mark.parametrize("bound", [None, 0, 1])
def test_keep_drops_groups_and_draws_more(bound):
    engine = Trained()
    with endless(policy := engine.policy(), keep=has_spread, max_staleness=bound, look_ahead=6) as groups:
        for _ in range(4):
            assert [has_spread(group) for group in itertools.islice(groups, 3)] == [True] * 3
            update(policy, engine)
        state = groups.state_dict()
    assert state["dropped"]["keep"] == state["drawn"] - len(state["pending"]) - 12 > 0


def test_a_keep_that_refuses_everything_or_raises_says_so():
    policy = ScriptedEngine(["Yes."]).policy()

    async def refuse(group):
        return False

    with (
        endless(policy, keep=refuse, look_ahead=64) as groups,
        pytest.raises(sdk.UsageError, match="256 groups in a row"),
    ):
        next(groups)
    with pytest.raises(sdk.UsageError, match="refused all 3"):
        next(sdk.stream(None, policy, 3, agent=slow, keep=refuse))
    with pytest.raises(ZeroDivisionError):
        next(sdk.stream(None, policy, 3, agent=slow, keep=lambda group: 1 / 0))


@pytest.mark.parametrize("kind", ["made", "list", "iterator"])
def test_a_restored_stream_neither_repeats_nor_skips(kind):
    async def agent(episode):
        await asyncio.sleep(random.Random(episode.seed).random() / 100)
        return episode.seed % 5

    def stream(state, first=0):
        words = [{"custom_target": word} for word in ["crane", "moist", "chump"] * 4][first:]
        tasks = {"made": 12, "list": words, "iterator": iter(words)}[kind]
        return sdk.stream("wordle", policy, tasks, agent=agent, group_size=2, look_ahead=5, state=state)

    played, state = [], None
    for _ in range(4):
        policy = ScriptedEngine(["Yes."]).policy()
        with contextlib.closing(stream(state)) as groups:
            assert policy.weight_step == len(played) // 6
            played += [episode for group in itertools.islice(groups, 3) for episode in group]
            with policy.paused():
                pass
            state = json.loads(json.dumps(groups.state_dict()))
    assert list(stream(state)) == []
    undisturbed = stream({"seed": state["seed"]})
    assert essence(played) == essence(episode for group in undisturbed for episode in group)
    if kind != "made":
        with pytest.raises(sdk.UsageError, match="other tasks"):
            next(stream(state, first=1))


class Aborting(ScriptedEngine, sdk.Worker):
    """Samples half a turn, and holds it until a pause aborts it."""

    reports_versions, version = True, "old"

    def __init__(self):
        super().__init__(lambda prompt: "ef" if prompt.endswith("abcd") else [])
        self.holding, self.paused = asyncio.Event(), asyncio.Event()

    async def list_workers(self):
        return [self]

    async def pause(self):
        self.paused.set()

    async def set_version(self, version):
        self.version = version

    async def generate(self, request):
        version = self.version
        if not self.paused.is_set():
            self.script = [sdk.Generation(self.tokenizer.encode("abcd"), [-0.5] * 4, "abort")]
            self.holding.set()
            await self.paused.wait()
        generation = await super().generate(request)
        generation.weight_versions, self.script = [sdk.WeightSpan(version, 0, len(generation.token_ids))], ["ef"]
        return generation


async def test_a_turn_that_an_update_aborts_goes_on_from_its_tokens():
    async def agent(episode):
        return len((await episode.sample(episode.open([{"role": "user", "content": "Go."}]))).reply.content)

    policy = (engine := Aborting()).policy(retries=0)
    playing = asyncio.create_task(sdk.arollout(None, policy, agent=agent, max_tokens=20))
    await engine.holding.wait()
    async with policy.apaused(version="new"):
        pass
    (episode,) = await playing
    assert (episode.messages[-1]["content"], [sent.max_tokens for sent, _ in engine.log]) == ("abcdef", [20, 16])
    spans = [(span.weight_version, span.weight_step, span.end - span.start) for span in episode.turns[0].spans]
    assert spans == [("old", 0, 4), ("new", 1, 3)]
    assert_exact([episode], engine.log)


@pytest.mark.parametrize("options", [{}, {"max_staleness": 0, "groups_per_update": 4}, {"resume": True}])
def test_a_restored_stream_goes_on_in_its_file(tmp_path, options):
    policy, run = testing.ScriptedEngine("I give up.").policy(), {"group_size": 2, "out": tmp_path / "run.jsonl"}
    groups = sdk.stream("wordle", policy, 8, **run | options | {"resume": False})
    first = list(itertools.islice(groups, 3))
    state = groups.state_dict()
    next(groups)  # which a crash then loses
    groups.close()
    rest = list(sdk.stream("wordle", policy, 8, state=state, **run | options))
    saved = sorted(sdk.load(run["out"]), key=lambda episode: (episode.group, episode.sample))
    assert saved == [episode for group in sorted(first + rest, key=lambda g: g[0].group) for episode in group]
    assert len(saved) == 16 and len({episode.run_id for episode in saved}) == 1


def test_a_restored_stream_leaves_another_runs_file_alone(tmp_path):
    policy, out = testing.ScriptedEngine("I give up.").policy(), tmp_path / "other.jsonl"
    sdk.rollout("wordle", policy, 2, seed=2, out=out)
    before = out.read_bytes()
    with pytest.raises(sdk.UsageError, match="not the file of the stream"):
        next(sdk.stream("wordle", policy, 2, state=sdk.stream("wordle", policy, 2, seed=2).state_dict(), out=out))
    assert out.read_bytes() == before


def test_an_async_keep_judges_many_groups_at_once():
    everyone = asyncio.Barrier(8)

    async def keep(group):
        await asyncio.wait_for(everyone.wait(), 20)
        return group[0].group % 2

    groups = sdk.stream("wordle", testing.ScriptedEngine("I give up.").policy(), 8, keep=keep)
    assert sorted(group[0].group for group in groups) == [1, 3, 5, 7]


async def test_an_async_stream_that_has_ended_can_be_closed():
    groups = sdk.astream("wordle", sdk.Policy.solver(), 2)
    assert len([group async for group in groups]) == 2
    await groups.aclose()
