"""Lets a command that has no network reach chosen ports of the host's loopback, and no others.

Before the command starts, a listener is made inside its network namespace and handed out to this process, which
passes each connection on to the same port outside. It is handed out through a Unix socket, called the door.
"""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Sequence

_OPEN = """
import os, signal, socket, sys
if sys.argv[1].isdigit():
    door = socket.socket(fileno=int(sys.argv[1]))
else:
    door = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    door.connect(sys.argv[1])
with door:
    for port in sys.argv[2].split(","):
        with socket.create_server(("127.0.0.1", int(port))) as listener:
            door.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, listener.fileno().to_bytes(4, sys.byteorder))])
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
if sys.argv[3:]:
    os.execv(sys.argv[3], sys.argv[3:])
"""
_MAX_CONNECTIONS = 64


def opening(python: str, door: int | str, ports: Sequence[int]) -> list[str]:
    """Return the words that make the listeners and then run the words after them. `door` is a descriptor or a path."""
    return [python, "-I", "-S", "-c", _OPEN, str(door), ",".join(map(str, ports))]


@contextlib.asynccontextmanager
async def reaching(ports: Sequence[int], ours: socket.socket) -> AsyncIterator[None]:
    """Serve the listeners that arrive at our end of the door, which is closed afterwards."""
    loop = asyncio.get_running_loop()
    tasks: set[asyncio.Task[None]] = set()
    waiting = list(ports)

    def receive() -> None:
        for fd in (fds := socket.recv_fds(ours, 1, 1)[1]):
            tasks.add(loop.create_task(_serve(socket.socket(fileno=fd), waiting.pop(0))))
        if not (fds and waiting):
            loop.remove_reader(ours)

    with ours:
        loop.add_reader(ours, receive)
        try:
            yield
        finally:
            loop.remove_reader(ours)
            for task in tasks:
                task.cancel()


async def _serve(listener: socket.socket, port: int) -> None:
    slots = asyncio.Semaphore(_MAX_CONNECTIONS)
    with listener:
        listener.setblocking(False)
        async with asyncio.TaskGroup() as connections:
            while await slots.acquire():
                inside, _ = await asyncio.get_running_loop().sock_accept(listener)
                connections.create_task(_connect(inside, port)).add_done_callback(lambda _: slots.release())


async def _connect(inside: socket.socket, port: int) -> None:
    with inside, socket.socket() as outside, contextlib.suppress(OSError):
        for end in inside, outside:
            end.setblocking(False)
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await asyncio.get_running_loop().sock_connect(outside, ("127.0.0.1", port))
        await asyncio.gather(_pass_on(inside, outside), _pass_on(outside, inside))


async def _pass_on(source: socket.socket, sink: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    with contextlib.suppress(OSError):
        while data := await loop.sock_recv(source, 65536):
            await loop.sock_sendall(sink, data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
