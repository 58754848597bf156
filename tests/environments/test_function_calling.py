import itertools
import json

import pyarrow
import pytest

from tokengym.environments import Reply, ToolCall
from tokengym.environments.registry import load
from tokengym.environments.tasks import check_rows, read_tasks
from tokengym.errors import UsageError

SPEC = load("function_calling")
PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer", "default": 1},
    "note": {"type": "string"},
    "where": {"type": "object", "properties": {"lat": {}, "lon": {}, "exact": {"default": False}}},
}
FUNCTION = {"name": "weather", "parameters": {"type": "object", "properties": PROPERTIES, "required": ["city"]}}
ROME = {"city": "Rome"}


def row(*expected, tool=FUNCTION):
    calls = [{"name": "weather", "arguments": arguments} for arguments in expected]
    return {"request": "Weather?", "tools": [tool], "expected_calls": calls}


@pytest.fixture
def score(start):
    async def score(task, *arguments, errors=(), name="weather", text="Here you are.", **options):
        game = await start("function_calling", task, **options)
        calls = [ToolCall(name, each) for each in arguments]
        assert (await game.reply(Reply(text, calls, errors=list(errors)))).done
        return (await game.outcome()).reward

    return score


@pytest.mark.parametrize(
    ("expected", "given", "reward"),
    [
        ({"city": "Rome", "days": 2}, {"days": 2.0, "city": "Rome"}, 1),
        (ROME, ROME | {"days": 1}, 1),
        (ROME | {"days": 1}, ROME, 1),
        (ROME, ROME | {"note": None}, 1),
        (ROME, ROME | {"days": 2}, 0),
        (ROME | {"days": 2}, ROME, 0),
        (ROME | {"days": 1}, ROME | {"days": True}, 0),
        (ROME | {"days": 2}, ROME | {"days": "2"}, 0),
        (ROME, {"city": "rome"}, 0),
        (ROME, {}, 0),
        (ROME, ROME | {"invented": None}, 0),
        ({"city": {"$one_of": ["Rome", "Roma"]}}, {"city": "Roma"}, 1),
        ({"city": {"$one_of": ["Rome", "Roma"]}}, {"city": {"$one_of": ["Rome", "Roma"]}}, 0),
        (ROME | {"note": {"$one_of": ["hi"], "$optional": True}}, ROME, 1),
        (ROME | {"note": {"$one_of": ["hi"]}}, ROME, 0),
        (ROME | {"where": {"lat": 1, "lon": 2}}, ROME | {"where": {"lon": 2, "lat": 1, "exact": False}}, 1),
        (ROME | {"where": {"lat": [1, 2]}}, ROME | {"where": {"lat": [2, 1]}}, 0),
    ],
)
async def test_arguments(score, expected, given, reward):
    assert await score(row(expected), given) == reward


async def test_parallel_calls_pair_up_in_any_order(score):
    task, oslo = row({"city": {"$one_of": ["Rome", "Oslo"]}}, ROME), {"city": "Oslo"}
    assert await score(task, ROME, oslo) == await score(task, oslo, ROME) == 1
    assert await score(task, oslo, oslo) == await score(task, ROME) == await score(task, ROME, oslo, oslo) == 0
    assert await score(task, ROME, reward="partial") == await score(task, *[ROME] * 4, reward="partial") == 0.5


async def test_no_call(score, start):
    assert await score(row()) == 1
    assert await score(row(), ROME) == await score(row(), errors=["cut short"]) == await score(row(ROME)) == 0
    assert (await (await start("function_calling", row())).outcome()).reward == 0, "it never replied"
    assert [await score(row(), text=text) for text in ("", " \n", "Weather?", "Weather? I cannot say.")] == [0, 0, 0, 1]
    assert await score(row(ROME), ROME, text="") == 1


def padded(*rows):
    """The rows as Arrow gives them back, each object with the keys of all the others in its place."""
    return pyarrow.Table.from_pylist(list(rows)).to_pylist()


@pytest.mark.parametrize("column", ["expected_calls", "expected_answers"])
async def test_arrows_nulls_are_no_arguments(score, start, column):
    price = {"name": "price", "parameters": {"type": "object", "properties": {"ticker": {"type": "string"}}}}
    arguments = [ROME, ROME | {"days": 3, "where": {"lat": 1}}, ROME | {"where": {"lon": 2, "exact": True}}]
    calls = [{"name": "weather", "arguments": each} for each in arguments]
    calls.append({"function": {"name": "weather", "arguments": ROME}})
    calls.append({"name": "price", "arguments": {"ticker": "XYZ"}})
    tasks = padded(*({"request": "Go.", "tools": [FUNCTION, price], column: [call]} for call in calls))
    for task, right in zip(tasks, [*arguments, ROME], strict=False):
        assert (await score(task, right), await score(task, right | {"days": 2})) == (1, 0)
    for task in tasks:
        game = await start("function_calling", task)
        assert "None" not in str((await game.session.solve(0)).calls) and (await game.solve()).reward == 1


async def test_arrows_nulls_in_choices_and_in_the_leaderboards_answers(score):
    optional, either = {"$one_of": ["a"], "$optional": True}, {"$one_of": ["a", "b"]}
    _, task = padded(row(ROME | {"note": optional}), row(ROME | {"note": either}))
    assert (await score(task, ROME | {"note": "b"}), await score(task, ROME)) == (1, 0)
    asked = {"question": "Go.", "function": [FUNCTION]}
    truths = [{"weather": {"city": ["Rome"]}}, {"weather": {"days": [2]}}, {"price": {"ticker": ["XYZ"]}}]
    task, *_ = padded(*(asked | {"ground_truth": [truth]} for truth in truths))
    assert (await score(task, ROME), await score(task, ROME | {"days": 2})) == (1, 0)


async def test_a_null_that_the_schema_names_is_an_argument(score):
    limit = {"type": ["integer", "null"], "default": 10}
    task = row({"limit": None}, tool={"name": "weather", "parameters": {"properties": {"limit": limit}}})
    assert (await score(task, {"limit": None}), await score(task, {})) == (1, 0)


async def test_each_layout_of_a_row(score):
    chat_call = {"type": "function", "function": {"name": "weather", "arguments": json.dumps(ROME)}}
    flat = {"type": "function", **FUNCTION, "strict": True}
    for task in (
        row(ROME, tool={"type": "function", "function": FUNCTION}),
        row(ROME, tool=flat),
        {"responses_create_params": {"input": "Weather?", "tools": [flat]}, "expected_calls": [chat_call]},
    ):
        assert (await score(task, ROME), await score(task, {"city": "Oslo"})) == (1, 0)


async def test_the_leaderboards_layout(tmp_path, score, start):
    properties = {"city": {"type": "string"}, "unit": {"type": "any"}, "area": {"type": "dict"}}
    function = {"name": "sky.look", "parameters": {"type": "dict", "properties": properties, "required": ["city"]}}
    question = {"question": [[{"role": "user", "content": "Look."}]], "function": [function]}
    truth = [{"sky.look": {"city": ["New York, NY"], "unit": ["", "km"], "area": [{"radius": [5, 6], "skip": []}]}}]
    path = tmp_path / "questions.json"
    path.write_text("\n".join(json.dumps({"id": name} | question) for name in ("simple_0", "irrelevance_0")))
    with pytest.raises(UsageError, match=r"line 1: .*possible_answer"):
        check_rows(SPEC, read_tasks(path))
    (tmp_path / "possible_answer").mkdir()
    (tmp_path / "possible_answer" / path.name).write_text(json.dumps({"id": "simple_0", "ground_truth": truth}))
    simple, irrelevant = check_rows(SPEC, read_tasks(path, SPEC.task_fields))
    right = {"city": "new york NY", "area": {"radius": 6, "skip": []}}
    assert await score(simple, right, name="sky.look") == await score(irrelevant) == 1
    assert await score(simple, right | {"unit": "mi"}, name="sky.look") == 0
    assert await score(irrelevant, right, name="sky.look") == 0
    game = await start("function_calling", simple)
    assert "dict" not in str(game.opening.tools) and (await game.solve()).reward == 1


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"request": "Hi", "tools": []}, "`expected_calls` is missing"),
        (row(ROME) | {"expected_calls": [{"name": "wether"}]}, "Did you mean 'weather'"),
        (row(ROME) | {"expected_calls": [{"name": "weather", "argumnts": ROME}]}, "Did you mean 'arguments'"),
        (row(ROME) | {"expected_calls": [{"name": "weather", "arguments": "{"}]}, "truncated"),
        (row(ROME | {"day": 2}), "Did you mean 'days'"),
        (row({}), "lacks 'city'"),
        (row({"city": {"$one_of": "Rome"}}), "a choice must look like"),
        (row(ROME, tool={}), "has no 'name'"),
        ({"question": [[], []], "function": [], "ground_truth": [["cd()"], []]}, "single-turn"),
    ],
)
def test_rows_that_cannot_be_got_right_are_refused(task, message):
    with pytest.raises(UsageError, match=message):
        SPEC.check_task(task)


@pytest.mark.parametrize("level", ["easy", "medium", "hard"])
async def test_generated_tasks(start, score, level):
    spec = load("function_calling", {"level": level})
    train, validation = (list(itertools.islice(spec.make_tasks(split, 0), 600)) for split in ("train", "validation"))
    assert not {task["request"] for task in train} & {task["request"] for task in validation}
    assert all([(await (await start("function_calling", task)).solve()).reward == 1 for task in validation[:100]])
    assert sum([await score(task) for task in validation[:100]]) < 25, "never calling scores badly"


async def test_the_easy_level_has_one_opening_up_to_the_request(start):
    tasks = itertools.islice(load("function_calling", {"level": "easy"}).make_tasks("train", 0), 20)
    openings = [(await start("function_calling", task, level="easy", examples=True)).opening for task in tasks]
    assert len({str((opening.messages[:-1], opening.tools)) for opening in openings}) == 1
    assert "tool_calls" in openings[0].messages[1]
