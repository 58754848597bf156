"""What a row may change of an opening, and what can never be played."""

import json

import pandas as pd
import pytest

from tests.support.served import Till, app_of, client_of, gym_call, gym_response, gym_result, gym_row, served
from tokengym import sdk
from tokengym.environments import Environment, Opening, Reply, Step, ToolEnvironment, tool
from tokengym.errors import EnvError, UsageError

PICTURE = [{"type": "input_text", "text": "What is this?"}, {"type": "input_image", "image_url": "data:,"}]
ASKING = [{"role": "user", "content": PICTURE}]


class Sorter(ToolEnvironment):
    def prompt(self):
        given = self.task.get("input", "")
        if isinstance(given, list) and isinstance(given[0], dict):
            return [{"role": "system", "content": "Be brief."}, *given] if "ideal" in self.task else "Unused."
        return f"{self.task['instruction']}: {given}"

    @tool
    def sort(self) -> None: ...

    def solve(self, rng):
        return Reply("Done.")


def play(env, *tasks, **options):
    return sdk.rollout(env, sdk.Policy.solver(), list(tasks), **options)


@pytest.mark.parametrize(
    "row",
    [
        {"input": "3 1 2"},
        {"input": [3, 1, 2]},
        {"input": "3 1 2", "tools": "hands"},
        {"input": "3 1 2", "tools": [{"name": "hammer", "kilos": 2}]},
    ],
)
def test_columns_called_input_and_tools_are_data(row):
    (episode,) = play(Sorter, {"instruction": "Sort these"} | row)
    assert episode.messages[0]["content"] == f"Sort these: {row['input']}"
    assert [each["function"]["name"] for each in episode.tools] == ["sort"]


def test_messages_replace_the_opening_unless_it_was_built_from_them():
    asked = [{"role": "user", "content": "Sort 2 1."}]
    replaced, built = play(Sorter, {"input": asked}, {"input": asked, "ideal": "1 2"})
    assert (replaced.messages[0], built.messages[0]["content"], built.messages[1]) == (*asked, "Be brief.", *asked)
    assert "Wordle" in play("wordle", {"custom_target": "chump", "input": "typed by hand"})[0].messages[0]["content"]


@pytest.mark.parametrize(
    ("env", "row"),
    [
        (Till, {"responses_create_params": {"input": ASKING}}),
        (Till, {"input": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]}),
        (Till, {"responses_create_params": {"input": [gym_call("add", {}), gym_result(PICTURE)]}}),
        (Sorter, {"instruction": "Look", "chat": ASKING}),
        ("function_calling", {"request": ASKING, "tools": [], "expected_calls": []}),
        ("function_calling", {"question": [ASKING], "function": [], "ground_truth": []}),
    ],
)
def test_a_row_with_a_damaged_image_is_refused_from_a_list_a_file_and_an_iterator(tmp_path, env, row):
    (path := tmp_path / "a.jsonl").write_text(json.dumps(row))
    for tasks in ([row], path, iter([row])):
        with pytest.raises(UsageError, match=r"(Task|line) 1: .*image must be"):
            next(sdk.stream(env, sdk.Policy.solver(), tasks))


async def test_the_server_refuses_a_damaged_image_in_every_dialect():
    client, row = client_of(app_of(Till)), {"responses_create_params": {"input": ASKING}}
    for path, body in {"/v1/start": {"task": row}, "/seed_session": row, "/reset": row}.items():
        refused = await client.post(path, json=body)
        assert refused.status_code == 400 and "image must be" in refused.text
    await client.post("/seed_session", json={"resources_session_id": "typed"})
    shown = gym_response(gym_call("add", {}), gym_result(PICTURE))
    for body in (row | {"response": gym_response()}, gym_row(response=shown)):
        assert "image must be" in (await client.post("/verify", json=body)).json()["error"]


def test_a_row_for_a_nemo_gym_server_is_refused_too():
    with served(app_of(Till)) as url, pytest.raises(UsageError, match=r"Task 1: .*image must be"):
        play(url, {"responses_create_params": {"input": ASKING}}, env_dialect="simple_agent")


async def test_an_environments_own_damaged_image_is_refused(start):
    class Camera(Environment):
        def start(self):
            return Opening(ASKING if self.task["first"] else [{"role": "user", "content": "Go."}])

        def step(self, reply):
            return Step(ASKING)

    with pytest.raises(UsageError, match=r"Camera\.start .*image must be"):
        play(Camera, {"first": True})
    with pytest.raises(EnvError, match=r"Camera\.step .*image must be"):
        await (await start(Camera, {"first": False})).reply(Reply("Look."))


def test_pandas_values_in_an_unused_column():
    odd = [pd.Timestamp(2026, 1, 2), pd.NA, pd.NaT, pd.Timedelta(days=1), pd.Period("2026-01")]
    (episode,) = play("wordle", {"custom_target": "chump", "odd": odd})
    assert episode.task["odd"] == ["2026-01-02T00:00:00", None, None, "1 days 00:00:00", "2026-01"]


def test_nemo_gyms_function_calling_rows():
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city", "day"]}
    params = {"input": "Rain in Oslo?", "tools": [{"type": "function", "name": "weather", "parameters": parameters}]}
    answers = [{"name": "weather", "arguments": {"city": "Oslo"}}]
    (episode,) = play("function_calling", {"id": 0, "responses_create_params": params, "expected_answers": answers})
    assert episode.reward == 1 and "Oslo" in episode.messages[1]["tool_calls"][0]["function"]["arguments"]
