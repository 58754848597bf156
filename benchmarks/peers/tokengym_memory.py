"""Prints one figure of memory, from a fresh process: `WHAT ENGINE_URL [FILE]`."""

import gc
import json
import os
import sys
import time

import psutil

from benchmarks.workload import tokenizer_folder
from tokengym import sdk
from tokengym.environments import ToolEnvironment, tool


def megabytes_more(work):
    """The peak, over what the process held before."""
    gc.collect()
    with open(f"/proc/{os.getpid()}/clear_refs", "w") as peak:
        peak.write("5")
    before = psutil.Process().memory_info().rss
    work()
    with open(f"/proc/{os.getpid()}/status") as status:
        return (next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024 - before) / 1e6


def load_megabytes():
    return megabytes_more(lambda: sdk.load(sys.argv[3]))


def wide_tree():
    """Play and save 500 branches on a trunk of 40,000 tokens. The arguments are the tokenizer's folder and a file."""

    class Engine(sdk.Engine):
        async def generate(self, request):
            return sdk.Generation([1000] * 99 + [request.stop_token_ids[0]], [-1.0] * 100)

    async def agent(episode):
        trunk = episode.open([{"role": "user", "content": " village" * 40_000}])
        for _ in range(episode.task["branches"]):
            await episode.sample(trunk)
        return 0.0

    def play(branches):
        options = {"agent": agent, "max_steps": branches, "out": sys.argv[3], "overwrite": True}
        assert len(sdk.rollout(None, policy, [{"branches": branches}], **options)[0].turns) == branches

    policy = sdk.Policy(Engine(), tokenizer=sys.argv[2])
    play(1)
    return megabytes_more(lambda: play(500))


class Endless(ToolEnvironment):
    blocking = False

    def prompt(self):
        return "Guess on."

    @tool
    def submit_guess(self, guess: str) -> dict:
        """Guess a word."""
        return {"valid": True, "guess": guess, "feedback": "_Y__G", "won": False, "game_over": False, "error": None}

    def reward(self, transcript):
        return 0.0


def template_run():
    player = sdk.Policy.vllm(sys.argv[2], thinking=False, history="template")
    sdk.rollout(Endless, player, [{}], max_steps=3)

    batch, began = [], time.process_time()
    megabytes = megabytes_more(lambda: batch.extend(sdk.rollout(Endless, player, [{}], max_steps=300)))
    seconds = time.process_time() - began
    assert len(batch[0].turns) == 300
    return megabytes, seconds, seconds_to_render(batch[0])


def seconds_to_render(episode):
    """Each of its prompts, as text."""
    from transformers import AutoTokenizer

    render = AutoTokenizer.from_pretrained(tokenizer_folder()).apply_chat_template
    began = time.process_time()
    for end, message in enumerate(episode.messages):
        if message["role"] == "assistant":
            render(episode.messages[:end], tools=episode.tools, tokenize=False, add_generation_prompt=True)
    return time.process_time() - began


print(json.dumps(globals()[sys.argv[1]]()))
