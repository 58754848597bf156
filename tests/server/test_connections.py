"""How `tokengym serve` treats a connection: the order of replies, idleness and shutdown."""

import asyncio
import contextlib
import json
import socket

import pytest
import uvicorn

from tests.support.served import Till
from tests.support.store_contract import eventually, session_id
from tokengym.server import Settings
from tokengym.server.resources.application import lean_app
from tokengym.serving.guards import UVICORN_OPTIONS

TOKEN = "authorization: Bearer s3cret"


class Served:
    def __init__(self, listener, stack):
        app = lean_app(Settings(envs=[Till], token="s3cret", max_sessions=1, max_body=1000))
        self._listener, self._stack = listener, stack
        options = UVICORN_OPTIONS | {"timeout_keep_alive": 0.5, "log_config": None}
        self.server = uvicorn.Server(uvicorn.Config(app, **options))
        self.serving = asyncio.create_task(self.server.serve([listener]))

    async def connect(self):
        self.reader, self.writer = await asyncio.open_connection(*self._listener.getsockname())
        self._stack.callback(self.writer.close)

    async def reply(self):
        head = await asyncio.wait_for(self.reader.readuntil(b"\r\n\r\n"), 20)
        return head + await self.reader.readexactly(int(head.partition(b"content-length: ")[2].split()[0]))

    async def ask(self, *pieces):
        for piece in pieces:
            self.writer.write(piece)
            await asyncio.sleep(0.01)
        return await self.reply()

    async def begin_slow_step(self, wait=0.2):
        await self.ask(post("v1/start", {"task": {}, "session": (session := session_id())}))
        self.writer.write(adding(session, 0, wait=wait))
        await eventually(lambda: self.server.server_state.tasks)
        return session


@contextlib.asynccontextmanager
async def serving():
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as stack:
        served = Served(listener, stack)
        await served.connect()
        yield served
        served.server.should_exit = True
        await served.serving


def post(route, body, *headers, token=TOKEN):
    text = body if isinstance(body, str) else json.dumps(body)
    return "\r\n".join([f"POST /{route} HTTP/1.1", token, *headers, f"Content-Length: {len(text)}", "", text]).encode()


def adding(session, turn, name="add", **arguments):
    call = {"name": name, "arguments": {"amount": 1, **arguments} if name == "add" else {}}
    return post("v1/step", {"session": session, "turn": turn, "reply": {"calls": [call]}})


async def test_one_connection_carries_replies_and_refusals_in_turn():
    session = session_id()
    requests = [
        (200, post("v1/start", {"task": {}, "session": session}, "Connection: keep-alive")),
        (429, post("envs/till/v1/start", {"task": {}})),
        *[(200, adding(session, 0))] * 2,
        (409, adding(session, 5)),
        (404, adding(session_id(), 0)),
        (400, post("v1/step", "{")),
        (400, post("v1/start", '{"task": {"a": ' + "[" * 200 + "]" * 200 + "}}")),
        (424, adding(session, 1, "crash")),
        (401, post("v1/tasks", {}, token="authorization: Bearer wrong")),
        (413, post("v1/tasks", "{}".ljust(1001))),
        (200, post("v1/tasks?a=1", {})),
        (200, post("v1/tasks", {}, f"Cookie: tokengym_tools_till={session}")),
        (405, post("v1/info", {})),
    ]
    async with serving() as served:
        for status, sent in requests:
            assert int((await served.ask(sent))[9:12]) == status


@pytest.mark.parametrize("header", ["Connection: close", "Transfer-Encoding: chunked", "Content-Length: 2", "a b: c"])
async def test_a_request_that_ends_its_connection_still_does(header):
    async with serving() as served:
        served.writer.write(post("v1/tasks", {}, header))
        reply = await asyncio.wait_for(served.reader.read(), 20)
        assert reply[9:12] == (b"200" if "close" in header else b"400")
        assert b"connection: close" in reply


async def test_a_body_that_looks_like_a_request_is_a_body():
    async with serving() as served:
        inner = post("v1/tasks", {})
        reply = await served.ask(post("v1/tasks", inner.decode()).removesuffix(inner), inner)
        assert reply[9:12] == b"400"


async def test_requests_sent_early_are_answered_in_order():
    async with serving() as served:
        session = await served.begin_slow_step()
        served.writer.write(adding(session, 1) + adding(session, 2))
        replies = [await served.reply() for _ in range(3)] + [await served.ask(adding(session, 3))]
        assert [b'total\\": %d' % total in reply for total, reply in enumerate(replies, 1)] == [True] * 4


async def test_a_step_outlives_its_connection():
    async with serving() as served:
        session = await served.begin_slow_step()
        served.writer.close()
        await served.connect()
        assert b'total\\": 2' in await served.ask(adding(session, 1))


async def test_a_connection_is_closed_once_idle_and_not_during_a_slow_step():
    async with serving() as served:
        await served.begin_slow_step(wait=1.2)
        assert (await served.reply())[9:12] == b"200"
        assert await asyncio.wait_for(served.reader.read(), 20) == b""


async def test_a_shutdown_waits_for_the_reply():
    async with serving() as served:
        await served.begin_slow_step(wait=0.7)
        served.server.should_exit = True
        reply = await asyncio.wait_for(served.reader.read(), 20)
        assert reply[9:12] == b"200" and b"connection: close" in reply
