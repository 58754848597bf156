"""Building the next prompt after 1k, 8k and 32k tokens of history, beside `renderers`. Both must give the same IDs.

Each timed turn has a tool result that has not been seen before. Parsing the reply is left out on both sides.
"""

import json
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import stage
from benchmarks.figures import ROUNDS, Figure, Row, times_less
from benchmarks.workload import call_text, tokenizer_folder, word_pools
from tests.support.programs import python_env
from tokengym.environments.core import background
from tokengym.environments.registry import load
from tokengym.sdk.templates import ChatFormat, Renderer, RenderState
from tokengym.sdk.templates.tokenizer.loading import load_tokenizer

HISTORIES = {"1k": 1_000, "8k": 8_000, "32k": 32_000}
TURNS = 200
_rng = random.Random(0)


def new_turn(tokenizer) -> tuple[list[int], list[dict]]:
    guess = _rng.choice(word_pools()[1])
    result = {"valid": True, "guess": guess, "feedback": "".join(_rng.choices("GY_", k=5)), "won": False}
    result |= {"game_over": False, "turn": _rng.randrange(10**6), "error": None, "target_word": None}
    message = {"role": "tool", "tool_call_id": "c00000000", "name": "submit_guess", "content": json.dumps(result)}
    return tokenizer.encode(call_text(guess) + "<|im_end|>"), [message]


def extended(
    renderer: Renderer, state: RenderState, sampled: list[int], messages: list[dict]
) -> tuple[RenderState, float]:
    """Return the next state, and the seconds that it took without the parsing."""
    started = time.perf_counter()
    state = renderer.add_sampled(state, sampled)
    spent = time.perf_counter() - started
    state, _ = renderer.parse(state)
    started = time.perf_counter()
    state = renderer.extend(state, messages)
    return state, spent + time.perf_counter() - started


def measure() -> Iterator[Row]:
    python = python_env("renderers", "renderers==0.1.12", "httpx", "transformers")
    tokenizer = load_tokenizer(tokenizer_folder())
    opening = background.run(load("wordle").open({"custom_target": "chump"}).start())
    renderer = Renderer(ChatFormat(tokenizer))
    state = renderer.open(opening.messages, opening.tools)
    cases, ours = [], []
    for length in HISTORIES.values():
        while state.prompt.length < length:
            state, _ = extended(renderer, state, *new_turn(tokenizer))
        for _ in range(ROUNDS):
            turns, spent, added = [new_turn(tokenizer) for _ in range(TURNS)], 0.0, []
            for turn in turns:
                branch, seconds = extended(renderer, state, *turn)
                spent += seconds
                added.append(branch.prompt.ids(state.prompt.length))
            cases.append({"prompt": state.prompt.ids(), "tools": opening.tools, "turns": turns})
            ours.append({"seconds": spent / TURNS, "added": added})
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "cases.json")).write_text(json.dumps(cases))
        theirs = stage.ask(python, "renderers_bridge.py", tokenizer_folder(), path)
    assert [result["added"] for result in ours] == [result["added"] for result in theirs]
    for index, name in enumerate(HISTORIES):
        rounds = slice(index * ROUNDS, (index + 1) * ROUNDS)
        figures = [Figure([result["seconds"] * 1e6 for result in side[rounds]], "µs") for side in (ours, theirs)]
        yield times_less(f"Next prompt after {name} tokens", figures[0], "renderers", figures[1], 3)
