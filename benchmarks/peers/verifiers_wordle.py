"""Wordle under verifiers' own runner: `ENGINE_URL TOKENIZER_FOLDER`. This module is also its taskset and its harness.

The harness plays in the runner's process, as verifiers allows. Those that it ships start a process for each episode.
"""

import functools
import sys
import tempfile

import uvloop
import verifiers.v1 as vf
from renderers import Qwen3RendererConfig
from transformers import AutoTokenizer
from verifiers.v1.runtimes import ProgramResult
from verifiers.v1.utils.loaders import resolve_env_config

from benchmarks.peers.plain_loop import bare_chat, new_game, play, serve_rounds
from benchmarks.workload import TOKENS_A_TURN

__all__ = ["InProcess", "WordleTaskset"]


class WordleData(vf.TaskData):
    target: str


class WordleTask(vf.Task[WordleData]):
    pass


class WordleTaskset(vf.Taskset[WordleTask, vf.TasksetConfig]):
    def load(self):
        yield self.task_for("crane")

    def task_for(self, target):
        return WordleTask(WordleData(prompt="New game. Make your first guess.", target=target), self.config.task)


class InProcess(vf.Harness[vf.HarnessConfig]):
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        game = new_game(data.target)

        async def submit_guess(guess):
            return game.submit_guess(guess)

        await play(game.prompt(), bare_chat(endpoint, secret), submit_guess)
        trace.record_reward("game", game.reward([]), 1.0)
        return ProgramResult(exit_code=0, stdout="", stderr="")


async def main(engine: str, tokenizer: str) -> None:
    async def episode(client, _, target):
        (slot,) = env.slots(env.taskset.task_for(target))
        (trace,) = (await env.run_slot(slot, vf.ModelContext("instant", client))).traces
        (branch,) = trace.branches
        assert trace.num_turns == 6 and "game" in trace.rewards, trace.errors
        assert client is relaying or sum(branch.sampled_mask) == 6 * TOKENS_A_TURN

    where = {"base_url": f"{engine}/v1", "api_key_var": "NO_KEY"}
    renderer = Qwen3RendererConfig(enable_thinking=False)
    exact = vf.TrainClientConfig(renderer=renderer, renderer_model_name=tokenizer, **where)
    relaying = vf.EvalClientConfig(**where)
    agent = {"harness": {"id": __name__}, "runtime": {"type": "subprocess"}}
    env = vf.load_environment(resolve_env_config({"taskset": {"id": __name__}, "agent": agent}))
    async with env.serving():
        await serve_rounds(train=functools.partial(episode, exact), eval=functools.partial(episode, relaying))


if __name__ == "__main__":
    import verifiers_wordle  # verifiers finds a taskset by its module's name

    with tempfile.TemporaryDirectory() as folder:
        # The renderer refuses a vocabulary whose end of text is also its unknown token.
        AutoTokenizer.from_pretrained(sys.argv[2], unk_token=None).save_pretrained(folder)
        uvloop.run(verifiers_wordle.main(sys.argv[1], folder))
