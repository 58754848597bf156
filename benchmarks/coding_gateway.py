"""The gateway's CPU for a coding turn, with the session's record, beside a rollout's. The agent's CPU is left out."""

import contextlib
import secrets
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec
from msgspec import Raw, Struct

from benchmarks import stage
from benchmarks.coding import POLICY, Repository, coding_engine, cpu_for_a_turn
from benchmarks.figures import Row, interleaved, milliseconds_each, within
from benchmarks.workload import CODING_AT_ONCE, CODING_TURNS, source_text
from tests.support.gateway import TOKEN_FIELDS
from tests.support.processes import TOKENGYM
from tokengym import sdk
from tokengym.sdk import http

_ROUNDS = 2
_TOOLS = Repository().tools()


class _Choice(Struct):
    message: dict[str, Raw]


class _Reply(Struct):
    choices: tuple[_Choice]


@contextlib.contextmanager
def gateway_before(engine: stage.Server) -> Iterator[stage.Server]:
    with tempfile.TemporaryDirectory() as folder:
        flags = "--url", engine.url, "--no-thinking", "--max-tokens", POLICY["max_tokens"]
        with stage.server(*TOKENGYM, "gateway", *flags, "--out", Path(folder, "run.jsonl"), "--port") as gateway:
            yield gateway


async def episode(url: str, sends_tokens_back: bool, _: object) -> None:
    session = f"{url}/sessions/{secrets.token_hex(8)}"
    messages: list[object] = [{"role": "user", "content": f"Fix the bug.\n{source_text()}"}]
    for turn in range(CODING_TURNS):
        body = msgspec.json.encode({"model": "instant", "messages": messages, "tools": _TOOLS})
        status, reply = response = await http.request("POST", f"{session}/v1/chat/completions", body)
        assert status == 200 and [*response.values(b"x-tokengym-prefix")] == ["continued" if turn else "new"], reply
        message = msgspec.json.decode(reply, type=_Reply).choices[0].message
        assert message.keys() > set(TOKEN_FIELDS)
        (call,) = msgspec.json.decode(message["tool_calls"])
        messages.append({name: raw for name, raw in message.items() if sends_tokens_back or name not in TOKEN_FIELDS})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": source_text()})
    status, record = await http.request("POST", f"{session}/finish", b'{"reward":0}')
    assert status == 200 and record.count(b'"loss_mask":[') == 1, record[:2000]


def cpu_in_gateway(gateway: stage.Server, sends_tokens_back: bool, count: int = CODING_AT_ONCE) -> float:
    playing = partial(stage.drive, partial(episode, gateway.url, sends_tokens_back), range(count), CODING_AT_ONCE)
    return milliseconds_each(count * CODING_TURNS, [gateway.pid], playing)


def measure() -> Iterator[Row]:
    with coding_engine() as engine, gateway_before(engine) as gateway:
        policy = sdk.Policy.vllm(engine.url, **POLICY)
        cpu = interleaved(
            "ms",
            _ROUNDS,
            own=lambda: cpu_for_a_turn(policy),
            plain=lambda: cpu_in_gateway(gateway, False),
            back=lambda: cpu_in_gateway(gateway, True),
        )
    work, beside = "CPU for a coding turn through the gateway", ("a rollout's own", cpu["own"])
    yield within(work, cpu["plain"], *beside, 1.5)
    yield within(f"{work}, with token fields sent back", cpu["back"], *beside, 2.5)
