"""A resource server for a test, the environments that exercise it, and requests in NeMo Gym's forms."""

import asyncio
import contextlib
import json
import math
import socket
import threading
import time
from dataclasses import dataclass, field
from typing import ClassVar

import httpx
import uvicorn

from tokengym.environments import Environment, Opening, Reply, Step, ToolCall, ToolEnvironment, tool
from tokengym.server import Settings, create_app

PARITY_GUESSES = ("crane", "moist", "build", "foggy", "whelp", "chump")


@dataclass
class TillTask:
    goal: int = 3
    frozen: bool = False


@dataclass
class TillOptions:
    bonus: float = 1.0


@dataclass
class TillState:
    total: int = 0
    lowest: float = math.inf
    counts: dict[int, int] = field(default_factory=dict)


class Till(ToolEnvironment):
    """Has turn rewards, a simulated user, tools that differ by task, a judge of the transcript, and clean-up."""

    task: TillTask
    options: TillOptions
    state: TillState
    closed: ClassVar[list] = []

    @classmethod
    def tasks(cls, options, split, rng):
        yield TillTask(rng.randint(1, 9), rng.random() < 0.2)

    def prompt(self):
        return f"Reach {self.task.goal}."

    def tools(self):
        return [tool for tool in super().tools() if not (self.task.frozen and tool["function"]["name"] == "add")]

    @tool
    async def add(self, amount: int, wait: float = 0.0) -> dict:
        """Add to the till."""
        await asyncio.sleep(wait)
        self.state.total += amount
        self.state.counts[amount] = self.state.counts.get(amount, 0) + 1
        self.add_reward(0.125)
        return {"total": self.state.total, "times": self.state.counts[amount], "lowest": str(self.state.lowest)}

    @tool
    def block(self, seconds: float) -> str:
        """Hold a thread."""
        time.sleep(seconds)
        return "rested"

    @tool
    def crash(self) -> str:
        """Raise."""
        raise KeyError("the-secret")

    @tool(name="reset")
    def empty(self) -> str:
        """A tool with the name of a route."""
        self.state.total = 0
        return "emptied"

    def on_text(self, text):
        return "Go on." if text.endswith("?") else None

    async def reward(self, transcript):
        return self.options.bonus * (self.state.total == self.task.goal) + (transcript[-1]["content"] == "Thanks.")

    def metrics(self):
        return {"total": self.state.total}

    def solve(self, rng):
        if self.state.total == self.task.goal or self.task.frozen:
            return Reply(rng.choice(["Am I done?", "Thanks."]))
        return Reply(calls=[ToolCall("add", {"amount": 1})])

    def close(self):
        self.closed.append(self.task.goal)


@dataclass
class PairState:
    names: list[str] = field(default_factory=list)


class Pair(Environment):
    """One turn, which must hold two calls."""

    state: PairState
    blocking = False

    def start(self):
        return Opening([{"role": "user", "content": "Call left and right at once."}])

    def step(self, reply):
        self.state.names = [call.name for call in reply.calls]
        return Step([call.result("ok") for call in reply.calls], done=True)

    def reward(self, transcript):
        return float(sorted(self.state.names) == self.task.get("expected", ["left", "right"]))


class Scribe(ToolEnvironment):
    """Pays in its prompt, keeps notes, and has one bad metric."""

    state: PairState

    def prompt(self):
        self.add_reward(0.5)
        self.add_note("opened", "yes")
        return "Hello."

    def on_text(self, text):
        return None if text == "Bye" else "Go on."

    def reward(self, transcript):
        self.add_note("ending", self.ending)
        return 1

    def metrics(self):
        return {"turns": self.ending.turns, "ratio": math.nan}


class Holder(ToolEnvironment):
    """Holds a live resource, so it declares no state."""

    def prompt(self):
        self.lock = threading.Lock()
        return "Hello."


def app_of(*envs, **settings):
    return create_app(Settings(envs=list(envs or ["wordle"]), **settings))


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")


@contextlib.contextmanager
def served(app, port=0, ws="none"):
    """The URL of an ASGI app under uvicorn, on a thread."""
    with socket.create_server(("127.0.0.1", port), backlog=4096) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, ws=ws))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        while not server.started and thread.is_alive():
            time.sleep(0.005)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@contextlib.asynccontextmanager
async def dropping_replies(url, should_drop):
    """The URL of a relay that cuts the connection in place of a reply whenever `should_drop()` says so."""
    relays = set()

    async def relay(client_reader, client_writer):
        async def pipe(reader, writer, is_reply):
            while chunk := await reader.read(2**16):
                if is_reply and chunk.startswith(b"HTTP/1.1") and should_drop():
                    break
                writer.write(chunk)

        with contextlib.closing(client_writer), contextlib.suppress(OSError):
            reader, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(url).port)
            with contextlib.closing(writer):
                pipes = [asyncio.create_task(pipe(client_reader, writer, False))]
                pipes.append(asyncio.create_task(pipe(reader, client_writer, True)))
                relays.update(pipes)
                await asyncio.wait(pipes, return_when=asyncio.FIRST_COMPLETED)
                for task in pipes:
                    task.cancel()
                await asyncio.gather(*pipes, return_exceptions=True)
                relays.difference_update(pipes)

    server = await asyncio.start_server(relay, "127.0.0.1", 0)
    try:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()
        for task in list(relays):
            task.cancel()
        await asyncio.sleep(0.01)


async def play_with_solver(session, seed=0):
    """All that an episode shows: its opening, steps and outcome."""
    try:
        opening = await session.start()
        transcript, steps = list(opening.messages), []
        while not (steps and steps[-1].done) and len(steps) < 30:
            reply = await session.solve(seed + len(steps))
            steps.append(await session.step(reply))
            transcript += [reply.to_message(), *steps[-1].messages]
        return opening, steps, await session.finish(transcript)
    finally:
        await session.close()


def gym_row(**task):
    return {"responses_create_params": {"input": [{"role": "user", "content": "Play."}]}, **task}


def gym_call(name, arguments, call_id="call"):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": text}


def gym_result(output, call_id="call"):
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def gym_text(text):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": "msg", "role": "assistant", "content": content}


def gym_response(*items):
    fixed = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    return {"id": "resp", "object": "response", "created_at": 0, "model": "scripted", "output": list(items), **fixed}
