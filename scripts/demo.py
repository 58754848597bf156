"""What `make run` does: SmolLM2-135M plays against a resource server, and its record is drawn and checked.

It uses the public API alone, and every figure that it prints comes from this run.
"""

import contextlib
import itertools
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tokengym import sdk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EASY_CALLS = {"level": "easy", "examples": True}
NAMING = "Invent five strange names for a dragon."
LONGEST_PROMPT_SHOWN = 80

console = Console(highlight=False, markup=False)


def main() -> None:
    with resource_server("function_calling", "wordle") as url:
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        heading(f"1. {MODEL} plays on your CPU")
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        policy = sdk.Policy.local(model, tokenizer=tokenizer, max_tokens=40)
        calls = play("calls", f"{url}/envs/function_calling", policy, 2, group_size=4, env_options=EASY_CALLS)
        console.print(f"It makes the right call in {sum(episode.reward == 1 for episode in calls)} of {len(calls)}.")
        games = play("wordle", f"{url}/envs/wordle", policy, 1, group_size=2, env_options={"examples": True})
        console.print("Wordle is beyond a model this small, so each game stops after three turns.")
    prose = play("prose", None, policy, [NAMING], group_size=16, agent=answer, max_tokens=32)

    heading("2. One game, as a trainer gets it: only the tokens with mask 1 are trained")
    console.print("The prompt holds an example game, whose end is shown first.\n")
    console.print(drawing(max(games, key=lambda episode: len(episode.turns)), tokenizer))

    heading("3. One plain forward pass must give every recorded logprob")
    console.print(str(check := sdk.verify(calls + games + prose, model)))
    if not check.ok:
        sys.exit(1)

    heading("4. What decoding each reply and encoding it again would have changed")
    console.print("Tool calls:", changes(calls + games, tokenizer))
    console.print("Prose:", changes(prose, tokenizer))

    heading("Next")
    console.print(".venv/bin/tokengym view runs    # these episodes, token by token")
    console.print("make learn                      # train a tiny model until it wins a game")
    console.print("The guide starts at docs/guide/first-rollout.md.")


def play(name: str, env: str | None, policy: sdk.Policy, tasks: Any, **options: Any) -> sdk.Batch:
    out = f"runs/demo-{name}.jsonl"
    with console.status(f"Playing {name}"):
        batch = sdk.rollout(env, policy, tasks, seed=0, max_steps=3, out=out, overwrite=True, **options)
    if errors := [episode.error for episode in batch if episode.error]:
        sys.exit(errors[0])
    console.print(f"{out}: {len(batch)} episodes.", end="\n" if env is None else " ")
    return batch


async def answer(episode: sdk.Episode) -> float:
    await episode.sample(episode.open([{"role": "user", "content": episode.task["prompt"]}]))
    return 0.0


def drawing(episode: sdk.Trajectory, tokenizer: Any) -> Table:
    """A row for each stretch of the first segment that has one mask."""
    table = Table("mask", "tokens", "text", box=None)
    table.columns[2].overflow = "fold"
    segment = episode.segments[0]
    for mask, stretch in itertools.groupby(zip(segment.loss_mask, segment.token_ids, strict=True), lambda x: x[0]):
        ids = [id_ for _, id_ in stretch]
        if mask:
            shades = itertools.cycle(["black on green", "black on bright_green"])
            text = Text.assemble(*((visible(tokenizer.decode([id_])), next(shades)) for id_ in ids))
        else:
            dots = "... " * (len(ids) > LONGEST_PROMPT_SHOWN)
            text = Text(dots + visible(tokenizer.decode(ids[-LONGEST_PROMPT_SHOWN:])), "dim")
        table.add_row(str(mask), str(len(ids)), text)
    return table


def changes(batch: sdk.Batch, tokenizer: Any) -> str:
    """How many replies come back from their text as other IDs, and the shortest difference that is visible."""
    replies = [
        episode.segments[span.segment].token_ids[span.start : span.end]
        for episode in batch
        for turn in episode.turns
        for span in turn.spans
    ]
    pairs = [(ids, tokenizer.encode(tokenizer.decode(ids), add_special_tokens=False)) for ids in replies]
    differences = [differing_parts(sampled, again) for sampled, again in pairs if sampled != again]
    lines = [f"{len(differences)} of {len(replies)} replies would get IDs that the model never sampled."]
    if differences:
        shortest = min(differences, key=lambda parts: (tokenizer.decode(parts[0]).isspace(), len(parts[0])))
        for label, ids in zip(("sampled:", "encoded:"), shortest, strict=True):
            lines.append(f"  {label} {'|'.join(visible(tokenizer.decode([id_])) for id_ in ids)}  {ids}")
    return "\n".join(lines)


def differing_parts(one: list[int], other: list[int]) -> tuple[list[int], list[int]]:
    for end, rest in ((0, slice(1, None)), (-1, slice(-1))):
        while one and other and one[end] == other[end]:
            one, other = one[rest], other[rest]
    return one, other


def visible(text: str) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def heading(text: str) -> None:
    console.print(f"\n{text}\n", style="bold")


@contextlib.contextmanager
def resource_server(*envs: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tokengym", "serve", *envs, "--port", str(port), "--log-level", "warning"]
    with subprocess.Popen(command) as server:
        try:
            wait_for(server, port)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def wait_for(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        try:
            return socket.create_connection(("127.0.0.1", port)).close()
        except ConnectionRefusedError:
            time.sleep(0.1)
    sys.exit("The resource server did not start.")


if __name__ == "__main__":
    main()
