import asyncio
import contextlib
import re
import select
import socket
import ssl
import time

import pytest
import trustme

from tests.support.processes import free_port
from tokengym.sdk import http

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


@contextlib.asynccontextmanager
async def answering(answer, *, hang_up=False, tls=None):
    """(URL, requests by connection) of a server that writes `answer`, or what it gives for a body, byte by byte."""
    connections = []

    async def serve(reader, writer):
        connections.append(requests := [])
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, OSError):
            while not (hang_up and requests):
                requests.append(head := await reader.readuntil(b"\r\n\r\n"))
                body = await reader.readexactly(int(re.search(rb"Content-Length: (\d+)", head)[1]))
                for byte in await answer(body) if callable(answer) else answer:
                    writer.write(bytes([byte]))
                    await writer.drain()
                    await asyncio.sleep(0)

    server = await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls)
    with contextlib.closing(server):
        yield f"http{'s' if tls else ''}://127.0.0.1:{server.sockets[0].getsockname()[1]}", connections


@pytest.mark.parametrize(
    ("answer", "hang_up"),
    [
        (OK, False),
        (b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\no\r\n1\r\nk\r\n0\r\n\r\n", False),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + OK, False),
        (b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 2\r\n\r\nok", True),
        (b"HTTP/1.0 200 OK\r\n\r\nok", True),
    ],
)
async def test_every_framing_gives_the_whole_body_and_a_kept_connection_is_reused(answer, hang_up):
    async with answering(answer, hang_up=hang_up) as (url, connections):
        assert [await http.request("POST", url, b"{}") for _ in range(3)] == [(200, b"ok")] * 3
    assert len(connections) == (3 if hang_up else 1)


@pytest.mark.parametrize(
    "answer",
    [b"", OK[:20], OK[:-1], b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\no\r\n", b"SSH-2.0\r\n"],
)
async def test_a_cut_or_foreign_reply_is_no_reply(answer):
    async with answering(answer, hang_up=True) as (url, _):
        with pytest.raises(http.TransportError) as caught:
            await http.request("POST", url, b"{}")
    assert not isinstance(caught.value, http.ConnectError), "the request may have had its effect"


async def test_a_late_reply_never_reaches_the_next_request():
    async def echo(body):
        await asyncio.sleep(0.2 if body == b"1" else 0)
        return b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n" + body

    async with answering(echo) as (url, _):
        with pytest.raises(TimeoutError):
            await http.request("POST", url, b"1", timeout=0.05)
        assert await http.request("POST", url, b"2") == (200, b"2")


async def test_a_request_that_waits_to_be_written_is_not_held_up_by_slow_neighbours():
    """Each blocks the loop before it asks, so all four run in one pass."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        url, peers, arrived = f"http://127.0.0.1:{server.getsockname()[1]}", [], []

        async def ask(pause):
            time.sleep(pause)
            arrived.append(len(select.select(peers, [], [], 0)[0]))
            return await http.request("POST", url)

        def answer_four():
            peers.extend([server.accept()[0] for _ in range(4 - len(peers))])
            for peer in peers:
                peer.recv(4096)
            for peer in peers:
                peer.sendall(OK)

        await asyncio.gather(asyncio.to_thread(answer_four), *(ask(0) for _ in range(4)))
        asking = asyncio.gather(*(ask(0.02) for _ in range(4)))
        await asyncio.sleep(0)
        await asyncio.to_thread(answer_four)
        assert await asking == [(200, b"ok")] * 4 and arrived[-1] >= 2
        for peer in peers:
            peer.close()


async def test_a_reply_that_nobody_asked_for_closes_the_connection():
    async with answering(OK + OK.replace(b"ok", b"no")) as (url, connections):
        for _ in range(2):
            assert await http.request("POST", url) == (200, b"ok")
            await asyncio.sleep(0.2)
    assert len(connections) == 2


async def test_nothing_listening_is_told_apart():
    with pytest.raises(http.ConnectError):
        await http.request("GET", f"http://127.0.0.1:{free_port()}")


async def test_headers_cookies_and_logins_travel_and_text_stays_text():
    answer = OK.replace(b"\r\n\r\n", b'\r\nSet-Cookie: a="x=1"; Path=/; HttpOnly\r\n\r\n')
    async with answering(answer) as (url, connections):
        cookies, address = {"a": "0", "b": "2"}, url.replace("//", "//me:pass@") + "/a b\r\n?q=1"
        await http.request("GET", address, headers={"user-agent": "mine"}, cookies=cookies)
        with pytest.raises(http.ConnectError, match="line break"):
            await http.request("GET", url, headers={"X-Key": "a\r\nX-Other: b"})
    [[head]] = connections
    assert cookies == {"a": '"x=1"', "b": "2"}
    assert head.decode().splitlines()[:-1] == [
        "GET /a%20b?q=1 HTTP/1.1",
        f"Host: {url.removeprefix('http://')}",
        "Content-Type: application/json",
        "user-agent: mine",
        "Authorization: Basic bWU6cGFzcw==",
        "Cookie: a=0; b=2",
        "Content-Length: 0",
    ]


async def test_tls_checks_the_certificate(monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    async with answering(OK, tls=context) as (url, _):
        with pytest.raises(http.ConnectError, match="certificate"):
            await http.request("GET", url)
        with authority.cert_pem.tempfile() as path:
            monkeypatch.setenv("SSL_CERT_FILE", path)
            http.client._tls_context.cache_clear()
            assert await http.request("GET", url) == (200, b"ok")
    http.client._tls_context.cache_clear()
