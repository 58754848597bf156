"""Wordle and the coding episode under verifiers' own runner: `ENGINE_URL TOKENIZER_FOLDER`.

This module is also its taskset and its harness. The harness plays in the runner's process, as verifiers allows. Those
that it ships start a process for each episode.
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

from benchmarks.coding import Repository
from benchmarks.peers.plain_loop import bare_chat, new_game, play, serve_rounds
from benchmarks.workload import CODING_TOKENS, CODING_TURNS, TOKENS_A_TURN, source_text

__all__ = ["EpisodeTaskset", "InProcess"]


class EpisodeData(vf.TaskData):
    target: str | None
    """The word to guess, or None for the coding episode."""


class EpisodeTask(vf.Task[EpisodeData]):
    pass


class EpisodeTaskset(vf.Taskset[EpisodeTask, vf.TasksetConfig]):
    def load(self):
        yield self.task_for("crane")

    def task_for(self, target):
        return EpisodeTask(EpisodeData(prompt="New game. Make your first guess.", target=target), self.config.task)


async def wordle(target, endpoint, secret):
    async def submit_guess(guess):
        return game.submit_guess(guess)

    game = new_game(target)
    await play(game.prompt(), bare_chat(endpoint, secret), submit_guess)
    return game.reward([])


async def coding(endpoint, secret):
    chat = bare_chat(endpoint, secret, Repository().tools())
    messages = [{"role": "user", "content": f"Fix the bug.\n{source_text()}"}]
    for _ in range(CODING_TURNS):
        messages.append(message := await chat(messages))
        messages.append({"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": source_text()})
    return 0.0


class InProcess(vf.Harness[vf.HarnessConfig]):
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        reward = await (wordle(data.target, endpoint, secret) if data.target else coding(endpoint, secret))
        trace.record_reward("game", reward, 1.0)
        return ProgramResult(exit_code=0, stdout="", stderr="")


async def main(engine: str, tokenizer: str) -> None:
    async def episode(client, _, target):
        turns, tokens = (6, TOKENS_A_TURN) if target else (CODING_TURNS, CODING_TOKENS)
        (slot,) = env.slots(env.taskset.task_for(target))
        (trace,) = (await env.run_slot(slot, vf.ModelContext("instant", client))).traces
        (branch,) = trace.branches
        assert trace.num_turns == turns and "game" in trace.rewards, trace.errors
        assert client is relaying or sum(branch.sampled_mask) == turns * tokens

    where = {"base_url": f"{engine}/v1", "api_key_var": "NO_KEY"}
    renderer = Qwen3RendererConfig(enable_thinking=False)
    exact = vf.TrainClientConfig(renderer=renderer, renderer_model_name=tokenizer, **where)
    relaying = vf.EvalClientConfig(**where)
    agent = {"harness": {"id": __name__}, "runtime": {"type": "subprocess"}}
    env = vf.load_environment(resolve_env_config({"taskset": {"id": __name__}, "agent": agent}))
    async with env.serving():
        await serve_rounds(
            train=functools.partial(episode, exact),
            eval=functools.partial(episode, relaying),
            coding=lambda lane, _: episode(exact, lane, None),
        )


if __name__ == "__main__":
    import verifiers_episode  # verifiers finds a taskset by its module's name

    with tempfile.TemporaryDirectory() as folder:
        # The renderer refuses a vocabulary whose end of text is also its unknown token.
        AutoTokenizer.from_pretrained(sys.argv[2], unk_token=None).save_pretrained(folder)
        uvloop.run(verifiers_episode.main(sys.argv[1], folder))
