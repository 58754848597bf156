"""The work that everyone gets, under Qwen3's template: a coding agent's long turns, and Wordle's six short ones."""

import contextlib
import importlib.util
import json
import random
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from tests.support.processes import ROOT, free_port, running
from tests.support.programs import CACHE, SMALL_MODEL

WORDS = ROOT / "environments" / "wordle" / "words"
TOKENS_A_TURN = 32
AT_ONCE = 64
CODING_TOKENS, CODING_RESULT, CODING_TURNS, CODING_AT_ONCE = 4000, 20_000, 20, 32
"""A coding agent's episode: tokens in a turn, characters of source in its result, turns, and episodes at once."""
_QWEN_MARKERS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]


@cache
def word_pools() -> tuple[list[str], list[str]]:
    """Targets, and guesses that are never a target, so that every game takes all its turns."""
    words = (WORDS / "targets-5.txt").read_text().split()
    random.Random(0).shuffle(words)
    return words[::2], words[1::2]


def tasks(count: int) -> list[dict[str, object]]:
    return [{"custom_target": target} for target in random.Random(count).choices(word_pools()[0], k=count)]


@cache
def source_file() -> Path:
    """Real Python from three large libraries, less any line that came before, so that none of it repeats."""
    if not (path := CACHE / "bench-source.txt").exists():
        packages = [Path(importlib.util.find_spec(name).origin).parent for name in ("torch", "transformers", "numpy")]
        files = [file for package in packages for file in sorted(package.rglob("*.py"))]
        random.Random(0).shuffle(files)
        lines = dict.fromkeys(line for file in files for line in file.read_bytes().splitlines(keepends=True))
        CACHE.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"".join(lines))
    return path


def source_text(length: int = CODING_RESULT) -> str:
    """A stretch of source code from a random place."""
    with source_file().open("rb") as file:
        file.seek(random.randrange(source_file().stat().st_size - length))
        return file.read(length).decode(errors="ignore")


@cache
def tokenizer_folder() -> Path:
    """SmolLM2's vocabulary with Qwen3's markers and template, which `renderers` also supports."""
    folder = CACHE / "bench-tokenizer"
    if not folder.exists():
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
        tokenizer.add_tokens(_QWEN_MARKERS)
        trl = Path(importlib.util.find_spec("trl").origin).parent
        tokenizer.chat_template = (trl / "chat_templates" / "qwen3.jinja").read_text()
        tokenizer.save_pretrained(folder)
    return folder


@cache
def nemotron_folder() -> Path:
    """Nemotron Nano v2's own template, with the Tekken vocabulary."""
    from tests.support.tokenizers import nemotron_tokenizer

    if not (folder := CACHE / "bench-nemotron").exists():
        nemotron_tokenizer().save_pretrained(folder)
    return folder


def call_text(guess: str, nemotron: bool = False) -> str:
    call = json.dumps({"name": "submit_guess", "arguments": {"guess": guess}})
    return f"<TOOLCALL>[{call}]</TOOLCALL>" if nemotron else f"<tool_call>\n{call}\n</tool_call>"


@contextlib.contextmanager
def instant_engine(delay: float = 0.0, folder: Path | None = None) -> Iterator[str]:
    """The URL of the scripted engine, in a process whose CPU is never counted."""
    port = free_port()
    module, more = ("slow_engine", [delay]) if delay else ("instant_engine", [])
    command = [sys.executable, "-m", f"benchmarks.{module}", port, folder or tokenizer_folder(), *more]
    with running(command, f"http://127.0.0.1:{port}/v1/models", cwd=ROOT):
        yield f"http://127.0.0.1:{port}"
