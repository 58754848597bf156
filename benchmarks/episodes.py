"""CPU for a whole six-guess episode, and the size of its record, beside NeMo Gym and the floor."""

import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import httpx

from benchmarks import stage
from benchmarks.figures import Figure, Row, cpu_seconds, interleaved, milliseconds_each, times_less, within
from benchmarks.workload import AT_ONCE, instant_engine, nemotron_folder, tasks
from tests.support.processes import TOKENGYM
from tokengym import sdk
from tokengym.sdk import http
from tokengym.sdk.records.files import encode

OUR_EPISODES, GYM_EPISODES = 1024, 128
LONG_TURNS = 24


def play(env: str, policy: sdk.Policy, games: list[dict], **options: object) -> sdk.Batch:
    batch = sdk.rollout(env, policy, games, **{"concurrency": AT_ONCE} | options)
    assert all(e.stop_reason == "done" and len(e.turns) == e.task.get("max_turns", 6) for e in batch), batch[0].error
    return batch


def measure() -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(instant_engine())
        ours, bare = stack.enter_context(stage.our_server()), stack.enter_context(stage.bare_server())
        config = stage.gym_config(engine)
        gym = {name: stack.enter_context(stage.gym_server(config, name)) for name in config}
        policy, games, rows = (
            sdk.Policy.vllm(engine, thinking=False),
            tasks(OUR_EPISODES),
            stage.gym_rows(tasks(GYM_EPISODES)),
        )
        record, long_record = play("wordle", policy, [games[0], games[0] | {"max_turns": LONG_TURNS}])
        prompts = [long_record.segments[0].token_ids[: turn.spans[0].start] for turn in long_record.turns]
        httpx.post(f"{engine}/prompts", json=prompts).raise_for_status()
        traffic = [
            (url if url.startswith(engine) else f"{bare.url}/{size}", body, headers)
            for url, body, headers, size in _traffic(lambda: play(ours.url, policy, games[:1]))
        ]
        gym_sizes, general_client = {}, stack.enter_context(stage.aiohttp_session())

        async def gym_episode(row: dict) -> None:
            status, body = await http.request("POST", f"{gym['agent'].url}/run", json.dumps(row).encode())
            assert status == 200 and body.count(b'"generation_token_ids":[') == row["max_turns"], body[:2000]
            gym_sizes[row["max_turns"]] = len(body)

        async def move_the_same_bytes(_: object) -> None:
            for url, body, headers in traffic:
                await http.request("POST", url, body, headers)

        async def move_them_with_aiohttp(_: object) -> None:
            for url, body, headers in traffic:
                async with general_client.post(url, data=body, headers=headers) as reply:
                    await reply.read()

        nemotron = stack.enter_context(instant_engine(folder=nemotron_folder()))

        def through_the_command() -> float:
            """A long run less a short one, which leaves out the start."""
            short, long = (_command_seconds(nemotron, ours, count) for count in (AT_ONCE, AT_ONCE + 2 * OUR_EPISODES))
            return (long - short) / (2 * OUR_EPISODES) * 1e3

        me, gym_pids = os.getpid(), [server.pid for server in gym.values()]
        cpu = interleaved(
            "ms",
            served=lambda: milliseconds_each(len(games), [me, ours.pid], lambda: play(ours.url, policy, games)),
            in_process=lambda: milliseconds_each(len(games), [me], lambda: play("wordle", policy, games)),
            command=through_the_command,
            floor=lambda: milliseconds_each(
                len(games), [me, bare.pid], lambda: stage.drive(move_the_same_bytes, games)
            ),
            aiohttp=lambda: milliseconds_each(
                512, [me, bare.pid], lambda: stage.drive(move_them_with_aiohttp, range(512))
            ),
            gym=lambda: milliseconds_each(len(rows), gym_pids, lambda: stage.drive(gym_episode, rows)),
        )
        stage.drive(gym_episode, [rows[0] | {"max_turns": LONG_TURNS}])
    served = "CPU per episode, client and resource server"
    yield times_less(served, cpu["served"], "NeMo Gym", cpu["gym"], None)
    command = "The same through `tokengym rollout --out`, on Nemotron's template"
    yield times_less(command, cpu["command"], "NeMo Gym", cpu["gym"], None)
    yield within(served, cpu["served"], "the floor on aiohttp", cpu["aiohttp"], 2)
    yield within(served, cpu["served"], "the floor on our own client", cpu["floor"], None)
    yield times_less("CPU per episode, environment in process", cpu["in_process"], "NeMo Gym", cpu["gym"], None)
    for episode in record, long_record:
        sizes = [Figure([size / 1e3], "kB") for size in (len(encode(episode)), gym_sizes[len(episode.turns)])]
        yield times_less(f"Record of {len(episode.turns)} turns", sizes[0], "NeMo Gym", sizes[1], None)


def rollout_command(env: str, engine: str, out: Path, count: int, concurrency: int) -> list[str]:
    flags = f"--url {engine} --no-thinking --seed 0 --tasks {count} --concurrency {concurrency} --out {out}"
    return [*TOKENGYM, "rollout", env, *flags.split()]


def _command_seconds(engine: str, server: stage.Server, count: int) -> float:
    def spent() -> float:
        return sum(os.times()[2:4]) + cpu_seconds([server.pid])

    with tempfile.TemporaryDirectory() as folder:
        out, before = Path(folder, "run.jsonl"), spent()
        subprocess.run(rollout_command(server.url, engine, out, count, AT_ONCE), capture_output=True, check=True)
        seconds = spent() - before
        assert sum(len(episode.turns) for episode in sdk.load(out, stream=True)) > 5.9 * count  # a few are won
    return seconds


def _traffic(episode: Callable[[], object]) -> list[tuple[str, bytes, dict, int]]:
    """The URL, body, headers and reply size of each request that one episode makes."""
    requests, real = [], http.request

    async def noting(method, url, body=None, headers=None, timeout=None, cookies=None):
        _, reply = response = await real(method, url, body, headers, timeout)
        if method == "POST" and not url.endswith("tasks"):
            requests.append((url, body, headers, len(reply)))
        return response

    with mock.patch.object(http, "request", noting):
        episode()
    assert len(requests) == 6 + 8, [url for url, *_ in requests]
    return requests
