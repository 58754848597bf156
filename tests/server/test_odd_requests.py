"""Whatever a client sends to a live session, and whatever an environment gets wrong, the server does not fail."""

import asyncio
import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.served import Till, app_of, client_of, gym_row
from tests.support.store_contract import session_id, start, step
from tokengym.environments import Step

ITEM_KEYS = ("type", "role", "name", "arguments", "call_id", "output", "content", "summary", "text", "tool_calls")
ROW_KEYS = ("input", "tools", "function", "task_data", "task_input", "custom_target", "guess", "max_turns")
RESULT_KEYS = ("reward", "mask_sample", "instance_config", "_ng_task_index", "usage")
KINDS = ("function_call", "function_call_output", "message", "reasoning", "assistant", "user", "tool")
NAMES = st.sampled_from(ITEM_KEYS + ROW_KEYS + RESULT_KEYS)
WORDS = st.sampled_from((*KINDS, "submit_guess", "chump", "{}", "\x00", "\ud800"))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.just(10**400),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=4),
    max_leaves=8,
)
ITEMS = st.lists(st.dictionaries(NAMES, WORDS | VALUES, max_size=5), max_size=3)
wordle = functools.cache(app_of)


@settings(max_examples=100)
@given(st.dictionaries(NAMES, VALUES, max_size=3), ITEMS)
def test_no_body_gives_a_500_or_fails_a_game(fields, items):
    row = gym_row(custom_target="chump")

    async def send_all():
        client, session = client_of(wordle()), session_id()
        await start(client, session, custom_target="chump")
        requests = [
            ("v1/step", {"session": session, "turn": 0, "reply": {"calls": [{"name": "submit_guess", **fields}]}}),
            ("v1/finish", {"session": session, "transcript": items}),
            ("v1/start", {"task": row | fields}),
            ("v1/check_tasks", {"rows": [["here", fields]]}),
            ("aggregate_metrics", {"verify_responses": [fields, *items]}),
            ("reset", {"custom_target": "chump", "responses_create_params": fields}),
            ("reset", row),
            ("step", row | {"response": {"output": items}}),
            ("seed_session", {"resources_session_id": session, "episode_id": fields, "task_data": row}),
            ("submit_guess", fields),
            ("verify", fields | {"responses_create_params": fields, "response": {"output": items}}),
        ]
        for route, body in requests:
            reply = await client.post(f"/{route}", content=json.dumps(body))
            assert reply.status_code < 424, (route, reply.text)
            assert '"verifier_error"' not in reply.text

    asyncio.run(send_all())


class Faulty(Till):
    async def step(self, reply):
        match reply.calls[0].name:
            case "cancelled":
                raise asyncio.CancelledError
            case "object":
                return Step([{"role": "user", "content": object()}])
            case "surrogate":
                raise ValueError("\ud800")
            case "timeout":
                raise TimeoutError("its own")
            case "state":
                self.state.total = object()
        return Step(reward=float("nan") if reply.calls[0].name == "nan" else 0.0)


@pytest.mark.parametrize("fault", ["cancelled", "object", "surrogate", "timeout", "state", "nan"])
async def test_a_fault_of_the_environment_fails_its_episode_for_good(fault, tmp_path):
    client, session = client_of(app_of(Faulty, store=f"sqlite:///{tmp_path}/s.db")), session_id()
    await start(client, session)
    first, again = await step(client, session, 0, fault), await step(client, session, 0, "harmless")
    assert (first.status_code, first.text) == (424, again.text)
    assert "Traceback" not in first.text
    assert "limit" not in first.text


async def test_a_fault_while_making_or_checking_tasks_is_named():
    class Taskless(Till):
        tasks = classmethod(lambda cls, options, split, rng: {}["goal"])
        check_task = classmethod(lambda cls, task, options: 1 / 0)

    client = client_of(app_of(Taskless))
    made = await client.post("/v1/tasks", json={"split": "train", "seed": 0, "count": 1})
    checked = await client.post("/v1/check_tasks", json={"rows": [["line 1", {"goal": 1}]]})
    assert (made.status_code, made.json()["error"]) == (424, "Taskless.tasks raised KeyError: 'goal'")
    assert checked.status_code == 424 and "Taskless.check_task raised ZeroDivisionError" in checked.text
