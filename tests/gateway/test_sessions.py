"""Retries, finishing, groups, the output file, expiry and memory."""

import asyncio
import gc
import hashlib
import itertools
import json
import resource
import shutil
import tracemalloc

import pytest

from tests.support.gateway import CALL, THOUGHT, TOOLS, as_record, bare, extends, gateway, opening, result
from tests.support.scripted_engine import ScriptedEngine, assert_exact
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk
from tokengym.errors import EngineError, EngineUnavailable, UsageError
from tokengym.sdk.chat_api.errors import warn_once


class HeldEngine(ScriptedEngine):
    """Samples only while `open` is set."""

    def __init__(self):
        super().__init__(hazard_tokenizer(), [CALL])
        self.asked, self.open = asyncio.Event(), asyncio.Event()

    async def generate(self, request):
        self.asked.set()
        await self.open.wait()
        return await super().generate(request)


async def give_up_on(agent, messages, **fields):
    agent.engine.open.clear()
    agent.engine.asked.clear()
    waiting = asyncio.create_task(agent.chat(messages, "s", **fields))
    await agent.engine.asked.wait()
    waiting.cancel()
    await asyncio.wait([waiting])


def code(response):
    return response.status_code, response.json()["error"]["code"]


async def test_under_replay_a_repeated_request_gets_the_same_turn_at_any_time():
    async with gateway(on_edit="error", on_repeat="replay") as agent:
        messages, replies = await agent.play(3, "s")
        for turn in 2, 0, 1:
            assert await agent.chat(messages[: 2 + 2 * turn], "s") == replies[turn]
            assert agent.prefix == "replayed"
        assert extends(await agent.chat(messages, "s"), replies[-1])
        record = await agent.record("s")
        assert (len(record.turns), len(record.segments)) == (4, 1)
        assert_exact([record], agent.engine.log)


async def test_under_replay_concurrent_duplicates_share_one_turn():
    async with gateway(engine=HeldEngine(), on_repeat="replay") as agent:
        waiting = asyncio.gather(*(agent.chat(opening(), "s") for _ in range(5)))
        await asyncio.sleep(0.05)
        agent.engine.open.set()
        replies = await waiting
        assert len(agent.engine.log) == 1 and replies == replies[:1] * 5
        assert_exact([await agent.record("s")], agent.engine.log)


async def test_a_retry_after_a_timeout_finds_its_turn_under_way():
    async with gateway(engine=HeldEngine(), on_edit="error") as agent:
        await give_up_on(agent, opening())
        agent.engine.open.set()
        await agent.play(2, "s")
        assert len(agent.engine.log) == 2
        assert_exact([await agent.record("s")], agent.engine.log)


async def test_a_turn_that_never_reached_the_agent_is_not_trained_and_is_no_edit():
    async with gateway(engine=HeldEngine(), on_edit="error") as agent:
        agent.engine.open.set()
        messages, (first,) = await agent.play(1, "s")
        await give_up_on(agent, messages)
        agent.engine.open.set()
        await asyncio.sleep(0.01)
        await agent.chat([*messages[:-1], result(first, "found again, later")], "s")
        record = await agent.record("s")
        assert len(agent.engine.log) == 3 and len(record.segments) == 1
        assert_exact([record], agent.engine.log[::2])


@pytest.mark.parametrize("keep", [lambda reply: reply, bare], ids=["with fields", "by call ID"])
@pytest.mark.parametrize("chosen", [0, 1, 2])
async def test_of_turns_that_read_alike_the_agent_goes_on_from_its_own_and_each_is_trained(chosen, keep):
    async with gateway(on_edit="error") as agent:
        replies = [await agent.chat(opening(), "s", seed=seed) for seed in range(3)]
        assert len({tuple(reply["generation_token_ids"]) for reply in replies}) == 3
        second = await agent.chat([*opening(), keep(replies[chosen]), result(replies[chosen])], "s")
        assert extends(second, replies[chosen])
        assert_exact([await agent.record("s")], agent.engine.log)


@pytest.mark.parametrize("submitted", [None, 0, 1])
async def test_each_of_several_replies_is_trained_and_finish_names_the_one_that_was_submitted(submitted):
    words = iter(["one", "two", "three"])
    async with gateway(lambda *_: THOUGHT + next(words)) as agent:
        ids = [(await agent.post(opening(), "s", seed=seed)).json()["id"] for seed in range(3)]
        assert code(await agent.finish("s", reward=1, final="chatcmpl-0")) == (400, "invalid_value")
        record = await agent.record("s", **{} if submitted is None else {"final": ids[submitted]})
        assert record.messages[-1]["content"] == {None: "three", 0: "one", 1: "two"}[submitted]
        assert_exact([record], agent.engine.log)


async def test_several_choices_are_a_branch():
    numbers = itertools.count()
    async with gateway(lambda *_: THOUGHT + f"Word {next(numbers)}.") as agent:
        choices = (await agent.post(opening(), "s", n=3, seed=1)).json()["choices"]
        assert len({choice["message"]["content"] for choice in choices}) == 3
        assert len({sent.seed for sent, _ in agent.engine.log}) == 3
        record = await agent.record("s", final=choices[1]["id"])
        assert (len(record.segments), record.messages[-1]["content"]) == (3, choices[1]["message"]["content"])
        assert_exact([record], agent.engine.log)


TITLE = [{"role": "user", "content": "Give this chat a title."}]


@pytest.mark.parametrize("tools", [TOOLS, []], ids=["tools", "no tools"])
@pytest.mark.parametrize("when", ["first", "last"])
async def test_a_side_request_is_trained_and_does_not_replace_the_conversation(when, tools):
    async with gateway([THOUGHT + "Some words."]) as agent:
        if when == "first":
            await agent.chat(TITLE, "s", tools=[], max_tokens=2)
        first = await agent.chat(opening(), "s", tools=tools)
        await agent.chat([*opening(), first, {"role": "user", "content": "More."}], "s", tools=tools)
        if when == "last":
            await agent.chat(TITLE, "s", tools=[], max_tokens=2)
        record = await agent.record("s")
        assert (record.messages[:2], len(record.messages), record.tools) == (opening(), 5, tools)
        assert (record.stop_reason, record.run.max_tokens) == ("done", 1024)
        assert [turn.max_tokens for turn in record.turns if turn.max_tokens] == [2]
        assert not any(turn.prefix_lost_at is not None for turn in record.turns)
        assert_exact([record], agent.engine.log)


async def test_a_side_request_does_not_clear_an_outage():
    script = iter([CALL, EngineUnavailable("down"), "Hm.</think>A title."])
    async with gateway(lambda *_: next(script)) as agent:
        messages, _ = await agent.play(1, "s")
        assert (await agent.post(messages, "s")).status_code == 503
        await agent.chat(TITLE, "s", tools=[])
        record = await agent.record("s", reward=0)
        assert (record.stop_reason, record.reward, record.error) == ("error", None, "down")


@pytest.mark.parametrize("trace", ["the output's folder", "call IDs", "token fields"])
async def test_an_episode_that_a_restart_cut_in_two_is_an_error(trace, tmp_path):
    script = [CALL if trace == "call IDs" else THOUGHT + "Yes."]
    settings = {"out": tmp_path / "out.jsonl"} if "folder" in trace else {}
    async with gateway(script, **settings) as agent:
        first = await agent.chat(opening(), "s")
        await agent.chat(opening(), "again")
    first = first if trace == "token fields" else bare(first)
    async with gateway(script, **settings) as agent:
        await agent.chat([*opening(), first, {"role": "user", "content": "More."}], "s")
        record = await agent.record("s")
        assert (record.stop_reason, record.reward) == ("error", None) and "restarted" in record.error
        await agent.chat(opening(), "again")
        assert (await agent.record("again")).reward == 1
    assert [path.name for path in tmp_path.iterdir()] == ["out.jsonl"] * len(settings)


async def test_a_sample_that_never_chatted_or_was_lost_whole_keeps_its_place_in_its_group(tmp_path):
    async with gateway(out=tmp_path / "out.jsonl") as agent:
        await agent.play(1, "lost")
    async with gateway(out=tmp_path / "out.jsonl") as agent:
        for _ in range(2):
            as_record(await agent.finish("crashed", error="It crashed.", group="step 1"))
        await agent.record("lost", group="step 1")
    rows = [(e.episode_id, e.sample, e.reward, e.group_label) for e in sdk.load(tmp_path / "out.jsonl")]
    assert rows == [("crashed", 0, None, "step 1"), ("lost", 1, None, "step 1")]


async def test_a_deleted_output_file_is_made_again(tmp_path, caplog):
    async with gateway(out=tmp_path / "runs" / "out.jsonl") as agent:
        await agent.play(1, "s")
        shutil.rmtree(tmp_path / "runs")
        assert [await agent.record("s")] == list(sdk.load(tmp_path / "runs" / "out.jsonl"))
    assert "was deleted" in caplog.text


async def test_a_judges_call_in_a_session_is_refused_and_logged(caplog):
    async with gateway() as agent:
        await agent.play(1, "s", model="policy")
        refused = await agent.post(TITLE, "s", model="gpt-4.1")
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "model")
        await agent.chat(TITLE, "s", model="scripted")
        assert len((await agent.record("s")).turns) == 2
    assert "400" in caplog.text and "gpt-4.1" in caplog.text


async def test_a_request_with_no_session_says_that_it_is_not_recorded(tmp_path, caplog):
    warn_once.cache_clear()
    async with gateway(out=tmp_path / "out.jsonl") as agent:
        await agent.play(2)
    assert caplog.text.count("not recorded") == 1


async def test_sessions_are_listed_and_counted():
    async with gateway() as agent:
        await agent.play(2, "a")
        await agent.play(1, "b")
        await agent.record("b")
        assert [(row["id"], row["turns"]) for row in (await agent.http.get("/sessions")).json()["data"]] == [("a", 2)]
        lines = (await agent.http.get("/metrics")).text.splitlines()
    assert {
        "tokengym_gateway_sessions 1.0",
        'tokengym_gateway_sessions_ended_total{stop_reason="done"} 1.0',
        'tokengym_gateway_replies_total{prefix="continued"} 1.0',
        'tokengym_gateway_requests_total{route="chat/completions",status="200"} 3.0',
    } <= set(lines)


async def test_without_token_fields_a_history_that_is_sent_back_as_it_came_grows_linearly():
    async with gateway(token_fields=False, on_edit="error") as agent:
        messages, _ = await agent.play(20, "s")
        assert len(json.dumps(messages)) < 2.1 * len(json.dumps(messages[:22]))
        assert_exact([await agent.record("s")], agent.engine.log)


async def test_a_branch_does_not_train_its_trunk_again():
    async with gateway() as agent:
        messages, (first, _) = await agent.play(2, "s")
        assert extends(await agent.chat([*messages[:3], result(first, "other")], "s"), first)
        await agent.chat(messages, "s")
        record = await agent.record("s")
        assert [turn.spans[0].segment for turn in record.turns] == [0, 0, 1, 0]
        assert_exact([record], agent.engine.log)


async def test_a_failed_request_leaves_the_session_as_it_was():
    script = iter([CALL, EngineUnavailable("down"), CALL])
    async with gateway(lambda *_: next(script), on_edit="error") as agent:
        messages, (first,) = await agent.play(1, "s")
        assert code(await agent.post(messages, "s")) == (503, "engine_unavailable")
        assert extends(await agent.chat(messages, "s"), first)
        record = await agent.record("s")
        assert record.stop_reason == "done"
        assert_exact([record], agent.engine.log)


@pytest.mark.parametrize("outcome, ending", [({}, ("error", None)), ({"stop_reason": "done"}, ("done", 0))])
async def test_an_outage_is_never_a_zero_unless_the_caller_insists(outcome, ending):
    async with gateway([CALL, EngineError("broken")]) as agent:
        messages, _ = await agent.play(1, "s")
        assert code(await agent.post(messages, "s")) == (502, "engine_error")
        record = await agent.record("s", reward=0, **outcome)
        assert (record.stop_reason, record.reward) == ending


@pytest.mark.parametrize("size", [1000, 10**6])
async def test_an_overflow_keeps_the_reward(size):
    async with gateway(policy={"max_context": 400}) as agent:
        first = await agent.chat(opening(), "s")
        refused = await agent.post([*opening(), first, result(first, "z" * size)], "s")
        assert code(refused) == (400, "context_length_exceeded") and "maximum context length" in refused.text
        record = await agent.record("s", reward=0.5)
        assert (record.stop_reason, record.reward, len(record.turns)) == ("context", 0.5, 1)


async def test_finishing_again_gives_the_same_record_and_saves_it_once(tmp_path):
    async with gateway(out=tmp_path / "out.jsonl") as agent:
        messages, _ = await agent.play(2, "a/models/b c")
        answers = await asyncio.gather(*(agent.finish("a%2Fmodels%2Fb%20c", reward=0.5) for _ in range(3)))
        assert list(sdk.load(tmp_path / "out.jsonl")) * 3 == list(map(as_record, answers))
        assert code(await agent.finish("a/models/b c", reward=1)) == (409, "session_finished")
        assert code(await agent.post(messages[:4], "a/models/b c")) == (409, "session_finished")
        unknown = await agent.finish("never", reward=1)
        assert code(unknown) == (404, "session_not_found") and "has a cache" in unknown.text
        await agent.play(1, "a/models/b c")
        assert len((await agent.record("a/models/b c")).turns) == 1
        assert_exact(sdk.load(tmp_path / "out.jsonl"), agent.engine.log)


async def test_finishing_does_not_wait_for_a_turn():
    async with gateway(engine=HeldEngine()) as agent:
        waiting = asyncio.create_task(agent.post(opening(), "s"))
        await agent.engine.asked.wait()
        record = await agent.record("s", reward=0)
        assert (record.stop_reason, record.reward, record.segments) == ("error", None, [])
        assert code(await waiting) == (409, "session_finished")


@pytest.mark.parametrize(
    "body, named",
    [
        (b"", "reward"),
        (b'{"reward": "high"}', "reward"),
        (b'{"reward": 1e999}', "reward"),
        (b'{"reward": NaN}', "malformed"),
        (b'{"reward": 1, "error": "crash"}', "reward"),
        (b'{"rewrad": 1}', "rewrad"),
        (b'{"reward": 1, "group": -1}', "group"),
        (b'{"reward": 1, "metrics": {"won": "yes"}}', "metrics"),
    ],
)
async def test_a_wrong_finish_loses_nothing(body, named):
    async with gateway() as agent:
        await agent.play(1, "s")
        refused = await agent.http.post("/sessions/s/finish", content=body)
        assert refused.status_code == 400 and named in refused.json()["error"]["message"]
        assert_exact([await agent.record("s")], agent.engine.log)


async def test_groups_give_advantages_and_no_baseline_is_shared_by_accident(tmp_path):
    outcomes = [
        {"reward": 1, "group": "step 1/chump", "task": {"word": "chump"}, "metrics": {"won": True}},
        {"reward": 0, "group": "step 1/chump", "task": {"word": "chump"}},
        {"error": "The judge is down.", "group": "step 1/chump"},
        {"reward": 3, "group": 0},
        {"reward": 1, "group": 0},
        {"reward": 5},
        {"reward": 7},
    ]
    for _ in range(2):
        async with gateway(out=tmp_path / "out.jsonl") as agent:
            for number, outcome in enumerate(outcomes):
                await agent.play(1, f"s{number}")
                as_record(await agent.finish(f"s{number}", **outcome))
        with open(tmp_path / "out.jsonl", "ab") as file:
            file.write(b'{"format":1,"run_id":"torn')
    with pytest.warns(UserWarning, match="torn"):
        batch = sdk.load(tmp_path / "out.jsonl")
    assert batch.advantages() == [1, -1, 0, 2, -2, 0, 0] * 2
    assert [episode.sample for episode in batch[:7]] == [0, 1, 2, 0, 1, 0, 0]
    assert batch[0].task_id == batch[1].task_id != batch[3].task_id and batch[0].metrics == {"won": 1}
    assert (batch[2].error, batch[0].run.history, batch[0].on_policy) == ("The judge is down.", "append", True)


async def test_a_record_that_cannot_be_saved_can_be_finished_later(tmp_path, caplog):
    async with gateway(out=tmp_path / "out.jsonl") as agent:
        await agent.play(1, "s")
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            refused = await agent.finish("s", reward=1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert code(refused) == (503, "cannot_save")
        assert code(await agent.http.get("/health")) == (503, "cannot_save") and "was not saved" in caplog.text
        assert [await agent.record("s")] == list(sdk.load(tmp_path / "out.jsonl"))
        assert (await agent.http.get("/health")).status_code == 200


async def test_a_file_that_is_not_ours_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("My notes.")
    with pytest.raises(UsageError, match="not a trajectory"):
        async with gateway(out=tmp_path / "notes.txt"):
            pass
    assert (tmp_path / "notes.txt").read_text() == "My notes."


async def test_a_record_holds_each_turns_sampling():
    async with gateway() as agent:
        messages, _ = await agent.play(1, "s", temperature=0.5, max_tokens=200)
        await agent.chat(messages, "s", temperature=0.7, max_tokens=300)
        record = await agent.record("s")
        assert (record.run.sampling.temperature, record.run.max_tokens, record.run.logprob_mode) == (
            0.7,
            300,
            "processed",
        )
        assert [(t.sampling, t.max_tokens) for t in record.turns] == [
            (sdk.Sampling(temperature=0.5), 200),
            (None, None),
        ]
        assert [sent.sampling.temperature for sent, _ in agent.engine.log] == [0.5, 0.7]


async def test_an_idle_session_expires_and_a_waiting_one_does_not():
    async with gateway(engine=HeldEngine(), session_ttl=0.05) as agent:
        waiting = asyncio.create_task(agent.chat(opening(), "s"))
        await asyncio.sleep(0.2)
        agent.engine.open.set()
        first = await waiting
        await asyncio.sleep(0.2)
        assert code(await agent.post([*opening(), first, result(first)], "s")) == (404, "session_expired")
        assert code(await agent.finish("s", reward=1)) == (404, "session_expired")


async def test_a_session_that_began_with_a_side_request_does_not_go_on_as_new_after_it_expired():
    async with gateway([THOUGHT + "Yes."], session_ttl=0.5) as agent:
        await agent.chat(TITLE, "s", tools=[])
        messages = [*opening(), bare(await agent.chat(opening(), "s")), {"role": "user", "content": "More."}]
        await asyncio.sleep(0.6)
        assert code(await agent.post(messages, "s")) == (404, "session_expired")


async def test_a_full_gateway_refuses_new_sessions_within_its_memory_and_lets_the_others_end():
    limit = 1_000_000
    async with gateway([THOUGHT + "Hello."], max_memory=limit) as agent:
        first = await agent.chat(opening(), "first")
        tracemalloc.start()
        try:
            for number in range(10**4):
                if (response := await agent.post(opening(), f"s{number}")).status_code != 200:
                    break
            agent.engine.log.clear()
            gc.collect()
            used = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        assert code(response) == (429, "gateway_full") and limit / 4 < used < limit * 0.7
        await agent.chat([*opening(), first, {"role": "user", "content": "More."}], "first")
        for id_ in "first", "s0", "s1":
            await agent.record(id_)
        await agent.chat(opening(), "new")


async def talk(agent, session, turns, text="word " * 2000):
    """Play some long turns, and return the first response that is not a reply, or else the last."""
    messages = [{"role": "user", "content": "Begin."}]
    for _ in range(turns):
        if (response := await agent.post(messages, session, tools=[])).status_code != 200:
            break
        messages += [response.json()["choices"][0]["message"], {"role": "user", "content": text}]
    return response


async def test_the_open_sessions_of_a_full_gateway_all_end_one_after_another_within_its_memory():
    limit, sizes = 1_000_000, []

    async def play(name):
        assert (await talk(agent, name, 6)).status_code == 200
        metrics = (await agent.http.get("/metrics")).text
        sizes.append(float(metrics.rpartition("\ntokengym_gateway_session_bytes ")[2]))
        return await agent.record(name)

    async with gateway([THOUGHT + "Yes."], max_memory=limit, token_fields=False) as agent:
        records = await asyncio.gather(*map(play, "abcdefgh"))
    assert {(record.stop_reason, len(record.turns)) for record in records} == {("done", 6)}
    assert 0.8 * limit < max(sizes) < 1.3 * limit


async def test_sessions_that_nobody_finishes_neither_block_a_full_gateway_nor_grow_it_without_end(monkeypatch):
    monkeypatch.setattr("tokengym.server.gateway.sessions.IDLE_SECONDS", 0.05)
    async with gateway([THOUGHT + "Yes."], max_memory=1_000_000, token_fields=False) as agent:
        for name in "abcdefgh":
            await talk(agent, name, 1)
        responses = {name: await talk(agent, name, 4) for name in "abcdefgh"}
        responses |= {name: await talk(agent, name, 4, "other " * 2000) for name in "abcd"}
        assert responses["g"].status_code == 200 and code(responses["d"]) == (429, "gateway_full")
        refused = await agent.record("d", reward=0)
        assert (refused.reward, refused.stop_reason) == (None, "error") and "too full" in refused.error


@pytest.mark.parametrize("text", ["word " * 4000, "word " * 4000 + "\N{GRINNING FACE}"], ids=["ASCII", "an emoji"])
async def test_a_session_takes_no_more_memory_than_is_counted_for_it(text):
    async with gateway([THOUGHT + "Yes."], token_fields=False) as agent:
        await talk(agent, "first", 2, text)
        await agent.record("first")
        tracemalloc.start()
        try:
            for name in "abc":
                await talk(agent, name, 4, text)
            agent.engine.log.clear()
            gc.collect()
            used = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        counted = float((await agent.http.get("/metrics")).text.rpartition("\ntokengym_gateway_session_bytes ")[2])
    assert counted / 4 < used < counted


async def test_a_stored_journal_still_tells_a_lost_session_from_one_that_starts_again(tmp_path):
    def digest(value):
        return hashlib.blake2b(json.dumps(value, separators=(",", ":")).encode(), digest_size=16).hexdigest()

    (tmp_path / "out.jsonl").touch()
    (folder := tmp_path / ".out.jsonl.sessions").mkdir()
    for name in "again", "lost":
        (folder / digest(name)).write_text(digest(opening()))
    async with gateway(out=tmp_path / "out.jsonl") as agent:
        await agent.chat(opening(), "again")
        await agent.chat(TITLE, "lost")
        assert [(await agent.record(name)).reward for name in ("again", "lost")] == [1, None]


async def test_the_engine_gets_one_key_for_each_episode():
    async with gateway(
        policy={"thinking": False}, engine=ScriptedEngine(hazard_tokenizer(), [CALL], odd_splits=False)
    ) as agent:
        for session in "run-1", "run-2", None, None:
            await agent.play(3, session)
        keys = [sent.session for sent, _ in agent.engine.log]
        assert len(set(keys)) == 4 and keys == [key for key in keys[::3] for _ in range(3)]
        assert "run-1" not in json.dumps(keys)


async def test_requests_with_no_session_leave_no_prompt_behind():
    async with gateway() as agent:
        await agent.play(2)
        assert not agent.app._completer._id_lists
