"""CPU for the six-guess episode under verifiers' own runner, and on OpenEnv's own server and client."""

import contextlib
import os
import subprocess
from collections.abc import Callable, Iterator

from benchmarks import stage
from benchmarks.episodes import play
from benchmarks.figures import Row, cpu_seconds, interleaved, milliseconds_each, times_less
from benchmarks.workload import instant_engine, tasks, tokenizer_folder
from tests.support.processes import ROOT
from tests.support.programs import tokengym_with
from tokengym import sdk

_OFFLINE = {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1", "GRADIO_ANALYTICS_ENABLED": "False"}


@contextlib.contextmanager
def runner(*command: object, server_pids: tuple[int, ...] = ()) -> Iterator[Callable[[str, int], float]]:
    """Gives the milliseconds for an episode in one of a peer's forms. The peer checks that each had all its turns."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), env=os.environ | _OFFLINE, **pipes) as peer:

        def milliseconds(form: str, count: int) -> float:
            before = cpu_seconds(server_pids)
            print(form, count, file=peer.stdin, flush=True)
            seconds = peer.stdout.readline()
            assert seconds, f"{command[1]} failed."
            return (float(seconds) + cpu_seconds(server_pids) - before) / count * 1e3

        yield milliseconds


def measure() -> Iterator[Row]:
    with_openenv, with_verifiers = tokengym_with("openenv"), tokengym_with("verifiers")
    with (
        instant_engine() as engine,
        stage.our_server() as ours,
        stage.server(with_openenv, "-m", "benchmarks.peers.openenv_wordle") as theirs,
        runner(with_openenv, stage.PEERS / "openenv_loop.py", engine, theirs.url, server_pids=(theirs.pid,)) as openenv,
        runner(with_verifiers, stage.PEERS / "verifiers_episode.py", engine, tokenizer_folder()) as verifiers,
    ):
        policy, games, me = sdk.Policy.vllm(engine, thinking=False), tasks(512), os.getpid()
        cpu = interleaved(
            "ms",
            served=lambda: milliseconds_each(len(games), [me, ours.pid], lambda: play(ours.url, policy, games)),
            usual=lambda: openenv("usual", 64),
            bare=lambda: openenv("bare", 256),
            in_process=lambda: milliseconds_each(len(games), [me], lambda: play("wordle", policy, games)),
            train=lambda: verifiers("train", 64),
            eval=lambda: verifiers("eval", 64),
        )
    served, in_process = "CPU per episode, client and resource server", "CPU per episode, environment in process"
    yield times_less(served, cpu["served"], "OpenEnv and `openai`, no token IDs", cpu["usual"], None)
    yield times_less(served, cpu["served"], "OpenEnv and a bare client, no token IDs", cpu["bare"], None)
    yield times_less(in_process, cpu["in_process"], "verifiers, exact tokens", cpu["train"], None)
    yield times_less(in_process, cpu["in_process"], "verifiers, no token IDs", cpu["eval"], None)
