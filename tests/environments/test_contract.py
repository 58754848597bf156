import asyncio
import enum
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pydantic
import pytest

from tokengym.environments import Reply, ToolCall, ToolEnvironment, ToolError, tool
from tokengym.environments.core.responses_api import chat_messages, response_params
from tokengym.environments.registry import load, name_of
from tokengym.errors import EnvError, UsageError


class Size(enum.Enum):
    SMALL = "small"


@dataclass
class Line:
    item: str
    size: Size = Size.SMALL


@dataclass
class Till:
    log: Path


@dataclass
class Settings:
    menu: Path | None = None
    closing_time: int = 22
    till: Till | None = None


class CoffeeShop(ToolEnvironment):
    options: Settings
    closed = 0

    def prompt(self):
        return "Order something."

    def tools(self):
        return [each for each in super().tools() if each["function"]["name"] not in self.task.get("hide", ())]

    def on_text(self, text):
        return None if "bye" in text else "Anything else?"

    @tool
    async def order(self, lines: list[Line], pay: Literal["cash", "card"] = "cash") -> dict:
        """Place an order.

        Args:
            lines: What to bring,
                in order.
        """
        if not lines:
            raise ToolError("Order at least one thing.")
        self.add_reward(0.25)
        return {"size": lines[0].size.name, "pay": pay}

    @tool(name="close")
    def leave(self) -> str:
        self.end_episode()
        return "Goodbye."

    @tool
    def spill(self) -> None:
        raise OSError("wet floor")

    async def reward(self, transcript):
        return len(transcript)

    def close(self):
        self.closed += 1


async def test_schemas_and_checks_come_from_the_signature(start):
    game = await start(CoffeeShop, {})
    order = game.opening.tools[0]["function"]
    assert order["description"] == "Place an order." and order["parameters"]["required"] == ["lines"]
    lines = order["parameters"]["properties"]["lines"]
    assert lines["description"] == "What to bring, in order."
    assert lines["items"]["properties"]["size"] == {"type": "string", "enum": ["small"], "default": "small"}
    assert await game.call("order", lines=[{"item": "tea"}]) == {"size": "SMALL", "pay": "cash"}
    assert await game.call("order", lines=[]) == {"error": "Order at least one thing."}
    for arguments in ({}, {"lines": "tea"}, {"lines": [], "pay": "gold"}, {"lines": [], "tip": 1}):
        assert "Invalid arguments" in (await game.call("order", **arguments))["error"]


async def test_turn_rewards_a_simulated_user_and_the_final_reward(start):
    game = await start(CoffeeShop, {})
    assert (await game.reply(Reply(calls=[ToolCall("order", {"lines": [{"item": "tea"}]})] * 2))).reward == 0.5
    assert (await game.reply(Reply("Thanks"))).messages == [{"role": "user", "content": "Anything else?"}]
    assert "cut short" in (await game.reply(Reply(errors=["cut short"]))).messages[0]["content"]
    assert (await game.reply(Reply("bye"))).done
    assert (await game.session.finish([{}, {}])).reward == 2.5
    with pytest.raises(EnvError, match="over"):
        await game.reply(Reply("bye"))


async def test_a_tool_that_the_task_hides_cannot_be_called(start):
    game = await start(CoffeeShop, {"hide": ["spill"]})
    assert "Unknown tool" in (await game.call("spill"))["error"]


async def test_nothing_runs_after_the_end(start):
    step = await (await start(CoffeeShop, {})).reply(Reply(calls=[ToolCall("close"), ToolCall("spill")]))
    assert step.done and "over" in step.messages[1]["content"]


async def test_a_tool_that_raises_is_an_error_and_close_runs_once(start):
    game = await start(CoffeeShop, {})
    with pytest.raises(EnvError, match=r"CoffeeShop\.spill raised OSError: wet floor"):
        await game.call("spill")
    await game.session.close()
    await game.session.close()
    assert game.session.env.closed == 1


async def test_blocking_tools_do_not_stall_each_other(start):
    barrier = threading.Barrier(40, timeout=60)

    class Waits(CoffeeShop):
        @tool
        def wait(self) -> int:
            return barrier.wait()

    games = [await start(Waits, {}) for _ in range(40)]
    assert sorted(await asyncio.gather(*(game.call("wait") for game in games))) == list(range(40))


def test_options_are_typed_and_a_client_cannot_name_a_file():
    spec = load(CoffeeShop, {"menu": "menu.txt", "closing_time": "20"})
    assert (spec.name, spec.options) == ("coffee_shop", Settings(Path("menu.txt"), 20))
    assert spec.with_remote_options({"closing_time": 9}).options == Settings(Path("menu.txt"), 9)
    for options in ({"menu": "other.txt"}, {"till": {"log": "other.txt"}}):
        with pytest.raises(UsageError, match="names a file"):
            spec.with_remote_options(options)


def test_a_misspelt_choice_gets_the_nearest_one():
    with pytest.raises(UsageError, match=r"Did you mean 'shaped'\? Valid: shaped, standard"):
        load("wordle", {"reward": "shapd"})


def test_an_installed_package_registers_by_entry_point(tmp_path, monkeypatch):
    (tmp_path / "plugin_env.py").write_text("from tokengym.environments import Environment\nclass A(Environment): ...")
    (info := tmp_path / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[tokengym.environments]\nplugged = plugin_env:A\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert name_of("plugged") == "plugged" and load("plugged").cls is sys.modules["plugin_env"].A
    with pytest.raises(UsageError, match="Did you mean 'plugged'"):
        load("pluged")


def test_a_file_is_loaded_by_its_path_whatever_it_is_called(tmp_path):
    for folder in ("one", "two"):
        (tmp_path / folder).mkdir()
        source = f"from tokengym.environments import Environment\nclass A(Environment): name = {folder!r}"
        (tmp_path / folder / "random.py").write_text(source)
        assert load(f"{tmp_path / folder / 'random.py'}:A").name == folder
    assert hasattr(sys.modules["random"], "Random")
    with pytest.raises(UsageError, match="no such file"):
        load(f"{tmp_path / 'json.py'}:A")


def test_a_pydantic_task_is_refused_with_the_types_that_work():
    class Order(pydantic.BaseModel):
        count: int

    class Shop(ToolEnvironment):
        task: Order

    with pytest.raises(UsageError, match=r"Shop\.task must be a dataclass"):
        load(Shop)


async def test_an_opening_survives_the_responses_form(start):
    opening = (await start("wordle", {"custom_target": "chump"}, examples=True)).opening
    assert chat_messages(response_params(opening.messages, opening.tools)["input"]) == opening.messages
