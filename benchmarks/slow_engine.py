"""The scripted vLLM with a fixed time for each turn, which notes when it worked: `PORT TOKENIZER_FOLDER SECONDS`.

It stands for a fleet on other machines, and yet shares this one's cores. So it speaks HTTP with no server in between.
"""

import asyncio
import gc
import sys
import time

import httptools
import msgspec
import uvloop

from benchmarks.instant_engine import Completion, InstantEngine
from tokengym.serving.open_files import raise_open_file_limit


class Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport, self.parser = transport, httptools.HttpRequestParser(self)

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_message_begin(self) -> None:
        self.path = self.body = b""

    def on_url(self, part: bytes) -> None:
        self.path += part

    def on_body(self, part: bytes) -> None:
        self.body += part

    def on_message_complete(self) -> None:
        if self.path == b"/v1/completions":
            busy.append((started := time.monotonic(), started + seconds))  # lateness here is not work either
            loop.call_later(seconds, self.reply, engine.complete(msgspec.json.decode(self.body, type=Completion)))
        elif self.path == b"/busy":
            self.reply(busy)
            busy.clear()
        else:
            self.reply(engine.models())

    def reply(self, value: object) -> None:
        body = msgspec.json.encode(value)
        head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n" % len(body)
        self.transport.write(head + body)


port, engine, seconds = int(sys.argv[1]), InstantEngine(sys.argv[2]), float(sys.argv[3])
busy: list[tuple[float, float]] = []
raise_open_file_limit()
gc.freeze()
gc.set_threshold(100_000)
loop = uvloop.new_event_loop()
server = loop.run_until_complete(loop.create_server(Connection, "127.0.0.1", port, backlog=8192))
loop.run_forever()
