import json

import pytest

from tests.support.served import (
    PARITY_GUESSES,
    Pair,
    Till,
    app_of,
    client_of,
    gym_call,
    gym_response,
    gym_result,
    gym_row,
    gym_text,
)
from tokengym.environments import Environment, Opening, Step

CHUMP = gym_row(custom_target="chump")
TYPED = {"resources_session_id": "s-1", "episode_id": {"rollout_id": "r", "attempt": 0}}


@pytest.fixture(scope="module")
def app():
    return app_of("wordle", Till, Pair)


class Agent:
    """Keeps only the last reply's cookies, and a transcript of its calls."""

    def __init__(self, app, base=""):
        self.client, self.base, self.items = client_of(app), base, []

    async def post(self, route, body):
        reply = await self.client.post(f"{self.base}/{route}", json=body)
        self.client.cookies = dict(reply.cookies)
        return reply

    async def call(self, name, **arguments):
        reply = await self.post(name, arguments)
        self.items += [gym_call(name, arguments), gym_result(reply.text)]
        return reply

    async def verify(self, row, *more):
        reply = await self.post("verify", row | {"response": gym_response(*self.items, *more)})
        assert reply.status_code == 200
        return reply.json()

    async def step(self, *items, **fields):
        return await self.post("step", CHUMP | {"response": gym_response(*items), **fields})


@pytest.mark.parametrize("base", ["", "/envs/wordle", "/ng-rollout/7-1", "/ng-rollout/7-1/envs/wordle"])
async def test_tool_routes_play_a_game(app, base):
    agent = Agent(app, base)
    assert (await agent.post("seed_session", CHUMP)).json() == {}
    for guess in PARITY_GUESSES:
        result = (await agent.call("submit_guess", guess=guess)).json()
    assert result["won"]
    verdict = await agent.verify(CHUMP, gym_text("Done."))
    assert (verdict["reward"], verdict["won"], verdict["mask_sample"]) == (pytest.approx(0.63), 1.0, False)
    assert verdict["responses_create_params"] == CHUMP["responses_create_params"]
    assert verdict["response"] == gym_response(*agent.items, gym_text("Done."))
    assert await agent.verify(CHUMP, gym_text("Done.")) == verdict


async def test_calls_after_the_last_guess_are_answered_and_change_nothing(app):
    agent, row = Agent(app), CHUMP | {"max_turns": 1}
    await agent.post("seed_session", row)
    await agent.call("submit_guess", guess="crane")
    late = (await agent.call("submit_guess", guess="chump")).json()
    assert (late["valid"], late["game_over"], late["won"]) == (False, True, False)
    assert (await agent.call("get_game_state")).json()["guesses"] == ["CRANE"]
    assert (await agent.verify(row))["reward"] == 0


@pytest.mark.parametrize(
    "name",
    [
        *("seed_session", "verify", "reset", "step", "close", "close_session", "aggregate_metrics", "nothing"),
        *("envs/wordle/seed_session", "envs/till/seed_session", "envs/none/x", "ng-rollout/1/seed_session"),
        *("v1/tasks", "v1/start", "docs", "metrics", "health", "submit_guess/", ""),
    ],
)
@pytest.mark.parametrize("arguments", [{}, {"custom_target": "crane"}, gym_row(custom_target="crane"), TYPED])
async def test_a_model_that_names_a_route_keeps_its_game(app, name, arguments):
    agent = Agent(app)
    await agent.post("seed_session", CHUMP)
    await agent.call("submit_guess", guess="moist")
    reply = await agent.call(name, **arguments)
    assert reply.status_code < 500
    assert "chump" not in reply.text.lower()
    assert (await agent.call("submit_guess", guess="chump")).json()["turn"] == 2
    assert (await agent.verify(CHUMP))["won"] == 1


async def test_seeding_again_is_no_oracle_for_the_secret(app):
    agent = Agent(app)
    await agent.post("seed_session", {"custom_target": "chump"})
    right, wrong = [await agent.call("seed_session", custom_target=word) for word in ("chump", "crane")]
    assert (right.status_code, right.text) == (wrong.status_code, wrong.text)


@pytest.mark.parametrize(("target", "shows_calls"), [("chump", True), ("crane", False)])
async def test_a_model_that_scores_itself_to_play_again_gets_nothing(app, target, shows_calls):
    agent = Agent(app)
    await agent.post("seed_session", CHUMP)
    await agent.call("submit_guess", guess="moist")
    assert "chump" not in (await agent.call("verify", responses_create_params={}, response={})).text.lower()
    assert (await agent.call("submit_guess", guess="chump")).json() == {"error": "The episode is over."}
    await agent.call("seed_session", custom_target=target)
    await agent.call("submit_guess", guess=target)
    agent.items = agent.items if shows_calls else []
    verdict = await agent.verify(CHUMP)
    assert (verdict["reward"], verdict["mask_sample"]) == (0, False)


async def test_a_transcript_that_the_model_made_up_pays_nothing(app):
    agent = Agent(app)
    await agent.post("seed_session", CHUMP)
    forged = gym_response(gym_call("submit_guess", {"guess": "chump"}))
    await agent.call("verify", responses_create_params={}, response=forged)
    assert (await agent.verify(CHUMP))["reward"] == 0


async def test_one_cookie_jar_plays_game_after_game(app):
    agent = Agent(app)
    for word in ("chump", "crane"):
        agent.items, row = [], gym_row(custom_target=word)
        await agent.post("seed_session", row)
        await agent.call("submit_guess", guess=word)
        assert (await agent.verify(row))["reward"] == pytest.approx(1.6)


@pytest.mark.parametrize("body", [b"[1]", b"{", b'"text"', b"[" * 500, b"x" * 3000])
async def test_an_error_renews_the_cookie(body):
    client = client_of(app_of(max_body=2000))
    seeded = await client.post("/seed_session", json=CHUMP)
    reply = await client.post("/submit_guess", content=body)
    assert reply.status_code in (400, 413)
    assert reply.json()["error"]
    assert dict(reply.cookies) == dict(seeded.cookies)


async def test_a_tool_may_have_the_name_of_a_route_and_closing_text_is_scored(app):
    agent = Agent(app, "/envs/till")
    await agent.post("seed_session", gym_row(goal=2))
    await agent.call("add", amount=5)
    assert (await agent.call("reset")).text == "emptied"
    await agent.call("add", amount=2)
    assert (await agent.verify(gym_row(goal=2), gym_text("Thanks.")))["reward"] == 2.25


async def test_parallel_calls_are_scored_as_one_turn(app):
    agent = Agent(app, "/envs/pair")
    await agent.post("seed_session", gym_row())
    assert [(await agent.post(name, {})).text for name in ("left", "right")] == ["ok", "ok"]
    turn = [gym_call("left", {}, "a"), gym_call("right", {}, "b"), gym_result("ok", "a"), gym_result("ok", "b")]
    assert (await agent.verify(gym_row(), *turn, gym_text("Done.")))["reward"] == 1


async def test_a_failure_is_masked_and_hidden_from_the_model(app):
    agent = Agent(app, "/envs/till")
    await agent.post("seed_session", gym_row())
    assert "the-secret" not in (await agent.call("crash")).text
    verdict = await agent.verify(gym_row())
    assert verdict["mask_sample"] is verdict["instance_config"]["mask_sample"] is True
    assert "KeyError" in verdict["failure_reason"]


async def test_a_lost_session_is_masked_and_no_session_is_refused(app):
    agent = Agent(app)
    assert (await agent.post("submit_guess", {"guess": "crane"})).status_code == 400
    await agent.post("seed_session", CHUMP)
    restarted = Agent(app_of())
    restarted.client.cookies = agent.client.cookies
    verdict = await restarted.verify(CHUMP)
    assert (verdict["mask_sample"], verdict["failure_kind"]) == (True, "session_lost")


@pytest.mark.parametrize("route", ["seed_session", "reset"])
@pytest.mark.parametrize("row", [gym_row(), gym_row(custom_target="zzzzz"), {"responses_create_params": 4}])
async def test_a_row_with_no_playable_target_is_refused(app, route, row):
    assert (await Agent(app).post(route, row)).status_code == 400


async def test_typed_sessions_repeat_and_stay_closed():
    agent, seed = Agent(app_of()), TYPED | {"task_data": {"custom_target": "chump"}}
    assert (await agent.post("seed_session", seed)).json() == {"resources_session_id": "s-1"}
    await agent.call("submit_guess", guess="crane")
    agent.client.cookies = {}
    await agent.post("seed_session", seed)
    assert (await agent.call("submit_guess", guess="chump")).json()["turn"] == 2
    assert (await agent.verify(CHUMP))["won"] == 1
    for _ in range(2):
        assert (await agent.post("close_session", TYPED)).json() == {"resources_session_id": "s-1"}
    assert (await agent.post("seed_session", seed)).status_code == 409


async def test_steps_play_a_game_and_a_repeated_id_spends_nothing(app):
    agent = Agent(app)
    first = (await agent.post("reset", CHUMP)).json()
    assert first == {"observation": None, "info": {"supports_explicit_close": True, "supports_step_idempotency": True}}
    results = []
    for guess in PARITY_GUESSES:
        call = gym_call("submit_guess", {"guess": guess}) | {"generation_token_ids": [1, 2]}
        results.append((await agent.step(call, _ng_step_request_id=guess)).json())
        assert (await agent.step(call, _ng_step_request_id=guess)).json() == results[-1]
        if guess == "build":
            assert (await agent.step(call, _ng_step_request_id="crane")).json() == results[0]
    assert [result["terminated"] for result in results] == [False] * 5 + [True]
    assert sum(result["reward"] for result in results) == pytest.approx(0.63)
    assert [result["info"]["game_outcome"] for result in results[-2:]] == ["incomplete", "win"]
    assert (await agent.step(gym_text("More?"))).status_code == 409
    for _ in range(2):
        assert (await agent.post("close", {})).status_code == 200


async def test_every_call_of_a_step_gets_an_output(app):
    agent = Agent(app)
    await agent.post("reset", CHUMP)
    calls = [gym_call("submit_guess", '{"guess": "cra', "a"), gym_call("submit_guess", {"guess": "crane"}, "b")]
    result = (await agent.step(*calls, gym_call("verify", {}, "c"))).json()
    outputs = {item["call_id"]: json.loads(item["output"]) for item in result["info"]["tool_outputs"]}
    assert [bool(outputs[call]["error"]) for call in "abc"] == [True, False, True]
    assert (outputs["b"]["turn"], result["observation"]) == (1, None)


async def test_steps_carry_the_opening_a_simulated_user_and_turn_rewards(app):
    agent = Agent(app, "/envs/till")
    row = {"responses_create_params": {"input": []}, "goal": 4}
    assert (await agent.post("reset", row)).json()["observation"] == "Reach 4."
    turns = [gym_call("add", {"amount": 4}), gym_text("Is that all?"), gym_text("Thanks.")]
    results = [(await agent.step(turn)).json() for turn in turns]
    assert [(r["observation"], r["reward"]) for r in results] == [(None, 0.125), ("Go on.", 0), (None, 2)]


async def test_aggregates_leave_masked_rollouts_out(app):
    rows = [{"_ng_task_index": n // 2, "reward": n, "won": n > 0} for n in range(4)]
    masked = {"_ng_task_index": 9, "reward": 100, "mask_sample": True}
    found = (await Agent(app).post("aggregate_metrics", {"verify_responses": [*rows, masked]})).json()
    assert (found["key_metrics"]["mean/reward"], found["key_metrics"]["mean/won"]) == (1.5, 0.75)
    assert found["agent_metrics"]["sem/reward"] == pytest.approx(0.645497)
    assert found["agent_metrics"]["ci_low_95/reward"] == pytest.approx(-0.55426, abs=1e-3)
    assert found["agent_metrics"]["coverage/masked_rollouts"] == 1
    assert [group["mean/reward"] for group in found["group_level_metrics"]] == [0.5, 2.5]


@pytest.mark.parametrize("base", ["", "/envs/till", "/ng-rollout/x"])
async def test_health_routes(app, base):
    for route in ("", "health", "healthz", "livez", "readyz"):
        assert (await client_of(app).get(f"{base}/{route}")).json() == {"status": "ok"}


class Toll(Environment):
    """Each turn costs 1, and one that was cut off 3."""

    def start(self):
        return Opening([{"role": "user", "content": "Go."}])

    def step(self, reply):
        return Step([{"role": "user", "content": "On."}], -3.0 if reply.cut_off else -1.0, reply.content == "Done.")


class Fined(Toll):
    def reward(self, transcript):
        self.add_note("ending", f"{self.ending.stop_reason} {self.ending.turns} {self.ending.sampled_tokens}")
        return -2.0 if self.ending.stop_reason == "done" else -5.0


class Lenient(Fined):
    def start(self):
        return Opening(super().start().messages, steps_on_cut_off=True)


@pytest.mark.parametrize(
    ("env", "last", "cut_off", "limit", "expected"),
    [
        (Fined, "Done.", False, {}, (-3.0, True, False, "done 2 14")),
        (Fined, "Done.", True, {}, (-5.0, False, True, "length 2 14")),
        (Fined, "More.", False, {"gym_max_steps": 2}, (-6.0, False, True, "max_steps 2 14")),
        (Lenient, "More.", True, {}, (-3.0, False, False, None)),
        (Toll, "More.", True, {}, (-3.0, False, False, None)),
    ],
)
async def test_a_limit_under_reset_and_step_is_no_way_round_the_reward(env, last, cut_off, limit, expected):
    agent = Agent(app_of(env, **limit))
    await agent.post("reset", {})
    for text, is_cut in ("More.", False), (last, cut_off):
        details = {"reason": "max_output_tokens"} if is_cut else None
        response = gym_response(gym_text(text)) | {"usage": {"output_tokens": 7}, "incomplete_details": details}
        result = (await agent.post("step", {"response": response})).json()
    ending = result["info"].get("episode_notes", {}).get("ending")
    assert (result["reward"], result["terminated"], result["truncated"], ending) == expected
