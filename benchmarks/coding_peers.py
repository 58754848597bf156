"""CPU for a coding turn beside NeMo Gym and verifiers, on the same engine. Only our side saves a record."""

import contextlib
import json
from collections.abc import Iterator

import httpx

from benchmarks import stage
from benchmarks.coding import POLICY, Repository, coding_engine, cpu_for_a_turn, play
from benchmarks.figures import Figure, Row, milliseconds_each, times_less
from benchmarks.runners import runner
from benchmarks.workload import CODING_RESULT, CODING_TURNS, source_file, source_text, tokenizer_folder
from tests.support.processes import TOKENGYM
from tests.support.programs import tokengym_with
from tokengym import sdk
from tokengym.environments.core.responses_api import response_params
from tokengym.sdk import http

_ROUNDS, _PEER_EPISODES = 2, 2


def _beside_nemo_gym(engine: stage.Server, policy: sdk.Policy) -> Row:
    """Each side has its environment in a server. Gym gets the IDs from the engine, so it tokenizes nothing."""

    async def gym_episode(turns: int) -> None:
        params = response_params([{"role": "user", "content": f"Fix the bug.\n{source_text()}"}], Repository().tools())
        row = json.dumps({"responses_create_params": params, "turns": turns}).encode()
        status, body = await http.request("POST", f"{gym['agent'].url}/run", row)
        assert status == 200 and body.count(b'"generation_token_ids":[') == turns, body[:2000]

    def gym_turn() -> float:
        pids, episodes = [server.pid for server in gym.values()], [CODING_TURNS] * _PEER_EPISODES
        return milliseconds_each(sum(episodes), pids, lambda: stage.drive(gym_episode, episodes))

    (record,) = play(policy, 1)
    prompts = [record.segments[0].token_ids[: turn.spans[0].start] for turn in record.turns]
    httpx.post(f"{engine.url}/prompts", json=prompts, timeout=60).raise_for_status()
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(stage.server(*TOKENGYM, "serve", "benchmarks.coding:Repository", "--port"))
        config, scripts = stage.gym_config(engine.url, "repository"), {}
        scripts["repository"] = stage.PEERS / "gym_repository.py", source_file(), CODING_RESULT
        gym = {name: stack.enter_context(stage.gym_server(config, name, *scripts.get(name, ()))) for name in config}
        stage.drive(gym_episode, [2])
        rounds = [(cpu_for_a_turn(policy, servers=(ours.pid,), env=ours.url), gym_turn()) for _ in range(_ROUNDS)]
    return _row("CPU for a coding turn, client and resource server", "NeMo Gym", rounds)


def _beside_verifiers(engine: stage.Server, policy: sdk.Policy) -> Row:
    script = stage.PEERS / "verifiers_episode.py"
    with runner(tokengym_with("verifiers"), script, engine.url, tokenizer_folder()) as verifiers:
        verifiers("coding", 1)
        rounds = [(cpu_for_a_turn(policy), verifiers("coding", _PEER_EPISODES) / CODING_TURNS) for _ in range(_ROUNDS)]
    return _row("CPU for a coding turn, environment in process", "verifiers, exact tokens", rounds)


def _row(work: str, peer: str, rounds: list[tuple[float, float]]) -> Row:
    ours, theirs = (Figure(list(side), "ms") for side in zip(*rounds, strict=True))
    return times_less(work, ours, peer, theirs, 10)


def measure() -> Iterator[Row]:
    with coding_engine() as engine:
        policy = sdk.Policy.vllm(engine.url, **POLICY)
        yield _beside_nemo_gym(engine, policy)
        yield _beside_verifiers(engine, policy)
