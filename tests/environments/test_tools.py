import asyncio
import datetime
import json
import os
import sqlite3
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np
import pandas as pd
import pydantic
import pytest

from tests.support.served import app_of, play_with_solver, served
from tokengym import environments, sdk
from tokengym.environments import Reply, ToolCall, ToolEnvironment, tool
from tokengym.errors import EnvError, UsageError
from tokengym.sdk.http.resources import connect

ENDLESS = "with recursive n(i) as (select 1 union all select i + 1 from n) select count(*) from n"


def with_tool(method, blocking=True, **marks):
    members = {"prompt": lambda self: "Go.", "blocking": blocking, method.__name__: tool(**marks)(method)}
    return type("Shop", (ToolEnvironment,), members)


def properties(game):
    return game.opening.tools[0]["function"]["parameters"]["properties"]


class Address(pydantic.BaseModel):
    title: str = pydantic.Field(description="Who lives there")
    floor: pydantic.PositiveInt = 1


@dataclass
class Box:
    weight: Annotated[float, pydantic.Field(le=10)]


async def test_pydantic_types_limits_and_descriptions_reach_the_schema_and_the_check(start):
    def order(
        self,
        count: Annotated[int, pydantic.Field(ge=1, description="How many")],
        to: Address,
        size: Annotated[int, msgspec.Meta(le=3)] = 1,
        note: Annotated[str, "For the driver"] = "",
        box: Box | None = None,
        schema: str = pydantic.Field("a", max_length=2),
        tags: list[str] = ["new"],  # noqa: B006
    ) -> list:
        return [count, to.floor, schema, tags, box and box.weight]

    game = await start(with_tool(order), {})
    shown = properties(game)
    assert shown["count"] == {"type": "integer", "minimum": 1, "description": "How many"}
    assert shown["to"]["properties"]["title"] == {"type": "string", "description": "Who lives there"}
    assert (shown["note"]["description"], shown["schema"]["default"]) == ("For the driver", "a")
    assert game.opening.tools[0]["function"]["parameters"]["required"] == ["count", "to"]
    good = {"count": 2, "to": {"title": "Dr"}}
    assert await game.call("order", **good, box={"weight": 3}) == [2, 1, "a", ["new"], 3]
    for name, wrong in {
        "count": -5,
        "to": {"title": "Dr", "floor": 0},
        "size": 4,
        "box": {"weight": 11},
        "schema": "abc",
    }.items():
        assert f"$.{name}" in (await game.call("order", **good | {name: wrong}))["error"]


async def test_a_parameter_may_have_the_name_of_a_schema_keyword(start):
    def pick(self, enum: Literal["a"], type: str, title: int, properties: dict = {"enum": ["x"]}) -> None: ...  # noqa: B006

    assert properties(await start(with_tool(pick), {})) == {
        "enum": {"type": "string", "enum": ["a"]},
        "type": {"type": "string"},
        "title": {"type": "integer"},
        "properties": {"type": "object", "default": {"enum": ["x"]}},
    }


@pytest.mark.parametrize(
    "rest",
    [
        "Args:\n    city: Where\n        to look.\n\nNote:\n    Slow.",
        "Args:\n    city (str): Where to look.\nYields:\n    Lines.\nSee also:\n    Maps.",
        "Parameters\n----------\ncity : str\n    Where to look.\n\nNotes\n-----\nSlow.",
        ":param city: Where to look.\n:returns: Words.",
    ],
)
async def test_descriptions_survive_any_other_section(start, rest):
    def weather(self, city: str) -> None: ...

    weather.__doc__ = f"Give the weather.\n\nIn words: sun or rain.\n\n{rest}"
    game = await start(with_tool(weather), {})
    assert game.opening.tools[0]["function"]["description"] == "Give the weather. In words: sun or rain."
    assert properties(game)["city"]["description"] == "Where to look."


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ({"mean": np.mean([1, 2]), np.int64(3): np.bool_(True)}, {"mean": 1.5, "3": True}),
        (np.arange(4).reshape(2, 2), [[0, 1], [2, 3]]),
        ([Address(title="Dr"), Box(np.float32(2))], [{"title": "Dr", "floor": 1}, {"weight": 2}]),
        ({"files": [Path("a/b"), os.fsdecode(b"caf\xe9")]}, {"files": ["a/b", "caf?"]}),
        ({"out": "é".encode(), "err": bytearray(b"\xff")}, {"out": "é", "err": "\ufffd"}),
        (b"[1]", [1]),
        (pd.DataFrame({"day": [pd.Timestamp(2026, 1, 2), pd.NaT]}), [{"day": "2026-01-02T00:00:00"}, {"day": None}]),
        (pd.DataFrame({"k": ["a", "a"], "v": [1, 2]}).groupby("k").sum(), [{"k": "a", "v": 3}]),
        (pd.Series(["a", "a"]).value_counts(), {"a": 2}),
        (np.array(["2026-01-02"], "datetime64[ns]"), ["2026-01-02T00:00:00.000000000"]),
        (
            {(1, 2): {"a": 1}.keys(), None: range(2), "on": datetime.date(2026, 1, 2)},
            {"[1,2]": ["a"], "null": [0, 1], "on": "2026-01-02"},
        ),
    ],
)
async def test_ordinary_results_reach_the_model(start, value, shown):
    def look(self) -> object:
        return value

    assert await (await start(with_tool(look), {})).call("look") == shown


async def test_a_result_with_no_text_form_names_its_tool(start):
    def look(self) -> object:
        return {"lock": threading.Lock()}

    with pytest.raises(EnvError, match=r"Shop\.look returned .* holds a lock"):
        await (await start(with_tool(look), {})).call("look")


async def test_half_a_surrogate_pair_plays_alike_in_process_and_served(start):
    class Echo(ToolEnvironment):
        def prompt(self):
            return "a\udce9"

        def on_text(self, text):
            return None if text == "Bye" else f"{text}\ud83d"

        def solve(self, rng):
            self.said = getattr(self, "said", 0) + 1
            return Reply("b\udce9" if self.said == 1 else "Bye")

    here = await play_with_solver(environments.registry.load(Echo).open({}))
    with served(app_of(Echo)) as url:
        remote = await connect(url)
        assert await play_with_solver(remote.open({})) == here
        await (session := remote.open({})).start()
        assert await session.step(Reply("b\udce9")) == here[1][0]
    assert (here[0].messages[0]["content"], here[1][0].messages[0]["content"]) == ("a?", "b??")


async def test_an_endless_query_is_stopped_and_its_connection_still_works(start):
    def query(self, sql: str) -> list:
        self.db = getattr(self, "db", None) or sqlite3.connect(":memory:")
        environments.on_cancel(self.db.interrupt)
        return self.db.execute(sql).fetchall()

    game = await start(with_tool(query, timeout=0.5), {})
    assert await game.call("query", sql=ENDLESS) == {"error": "The call was stopped at its time limit of 0.5 s."}
    assert await game.call("query", sql="select 1") == [[1]]


@pytest.mark.parametrize("blocking", [True, False])
def test_an_endless_loop_is_stopped_and_the_episode_scored(blocking):
    stopped = threading.Event()

    def spin(self) -> None:
        try:
            while True:
                try:  # noqa: SIM105
                    sum(range(99))
                except Exception:
                    pass
        finally:
            stopped.set()

    env = with_tool(spin, blocking, timeout=0.2)
    env.solve = lambda self, rng: Reply(calls=[ToolCall("spin")])
    env.reward = lambda self, transcript: -("time limit" in transcript[-1]["content"])
    (episode,) = sdk.rollout(env, sdk.Policy.solver(), [{"id": 1}], max_steps=1)
    assert (episode.reward, stopped.is_set()) == (-1, True)


async def test_a_call_that_nothing_stops_is_left_behind(start, caplog):
    release = threading.Lock()
    release.acquire()

    def wait(self, hang: bool) -> bool:
        return release.acquire(timeout=30 if hang else 0)

    game = await start(with_tool(wait, timeout=0.3), {})
    assert "time limit" in (await game.call("wait", hang=True))["error"]
    assert await game.call("wait", hang=False) is False and "on_cancel" in caplog.text
    release.release()


async def test_an_async_tool_is_cancelled_and_its_own_timeout_is_no_limit(start):
    async def fetch(self, fail: bool) -> None:
        if fail:
            raise TimeoutError("the site")
        await asyncio.sleep(60)

    game = await start(with_tool(fetch, timeout=0.05), {})
    assert "time limit" in (await game.call("fetch", fail=False))["error"]
    with pytest.raises(EnvError, match="the site"):
        await game.call("fetch", fail=True)


def test_a_cancelled_episode_stops_its_tool():
    stop = threading.Event()

    def wait(self) -> None:
        environments.on_cancel(stop.set)
        stop.wait(60)

    env = with_tool(wait)
    env.solve = lambda self, rng: Reply(calls=[ToolCall("wait")])
    started = time.monotonic()
    (episode,) = sdk.rollout(env, sdk.Policy.solver(), [{"id": 1}], env_timeout=0.5)
    assert "env_timeout" in episode.error and stop.is_set() and time.monotonic() < started + 25


async def test_a_long_result_is_cut_and_says_so(start):
    def rows(self, count: int) -> list:
        return [1] * count

    game = await start(with_tool(rows, max_output=6), {})
    step = await game.reply(Reply(calls=[ToolCall("rows", {"count": count}) for count in (2, 100)]))
    assert json.loads(step.messages[0]["content"]) == [1, 1]
    assert step.messages[1]["content"] == "[1, 1,\n[Cut off: these are the first 6 of 300 characters.]"
    with pytest.raises(UsageError, match="above 0"):
        tool(timeout=0)
