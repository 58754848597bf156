"""Parsing a reply in each named format, beside the first release's parsers; and deriving a format from a template."""

import contextlib
import importlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import ModuleType

from benchmarks.figures import Figure, Row, interleaved, within
from tests.parsers.invariants import EVERY_TYPE, TOOLS
from tests.support.processes import ROOT
from tests.support.programs import llama_cpp_templates
from tests.support.tokenizers import package_folder
from tests.tokens.corpus import tokenizer_of
from tokengym.environments import ToolCall
from tokengym.errors import TemplateError
from tokengym.sdk import parsers
from tokengym.sdk.templates import ChatFormat
from tokengym.sdk.templates.inspection.thinking import find_tags
from tokengym.sdk.templates.inspection.tool_syntax import SyntaxFinder

RELEASE = "090a42f"
THOUGHT = "The word has five letters, and two of them are known.\n" * 8


def released_parsers(folder: Path) -> ModuleType:
    """The release's parsers, from this repository's history, under another package name."""
    git = partial(subprocess.check_output, cwd=ROOT, text=True)
    files = git(["git", "ls-tree", "-r", "--name-only", RELEASE, "sdk/parsers"]).split()
    for file in [*files, "environments/messages.py", "tokengym/errors.py"]:
        path = folder / "released" / file.removeprefix("tokengym/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(git(["git", "show", f"{RELEASE}:{file}"]).replace("from tokengym.", "from released."))
    sys.path.insert(0, str(folder))
    return importlib.import_module("released.sdk.parsers")


def replies(tool_format: parsers.ToolFormat) -> list[str]:
    """A short call; reasoning, text and two calls with every type of value; and reasoning with an answer."""
    opening, closing = tool_format.reasoning_tags[0]
    short = ToolCall("f", {"s": "crane"})
    both = tool_format.render_calls([EVERY_TYPE, short])
    return [
        tool_format.render_calls([short]),
        f"{opening}{THOUGHT}{closing}\n\nTrying two.\n{both}",
        f"{opening}{THOUGHT}{closing}\n\nIt is crane.",
    ]


def microseconds(module: ModuleType, name: str, texts: list[str]) -> float:
    """The least of many short runs, which other work on the machine does not reach."""
    spent = []
    for _ in range(20):
        started = time.perf_counter()
        for text in texts * 10:
            module.parse_reply(text, name, TOOLS, in_reasoning=False)
        spent.append(time.perf_counter() - started)
    return min(spent) / (10 * len(texts)) * 1e6


def parsing_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        released = released_parsers(Path(folder))
    figures = {}
    for name, tool_format in parsers.FORMATS.items():
        texts = replies(tool_format)
        for text in texts:
            assert repr(parsers.parse_reply(text, name, TOOLS)) == repr(released.parse_reply(text, name, TOOLS))
        sides = {"ours": parsers, "theirs": released}
        figures[name] = interleaved("µs", **{k: partial(microseconds, v, name, texts) for k, v in sides.items()})
    ours, theirs = (
        Figure([sum(run) / len(run) for run in zip(*(f[side].values for f in figures.values()), strict=True)], "µs")
        for side in sides
    )
    yield within(f"Parse a reply, mean of {len(figures)} formats", ours, "the first release", theirs, 1)
    name, worst = max(figures.items(), key=lambda item: item[1]["ours"].median / item[1]["theirs"].median)
    yield within(f"Parse a reply, worst format (`{name}`)", worst["ours"], "the first release", worst["theirs"], 1)


def deriving_row() -> Row:
    seconds = {}
    for folder in (llama_cpp_templates(), package_folder("trl") / "chat_templates"):
        for path in folder.glob("*.jinja"):
            if "tool_calls" in (source := path.read_text()):
                with contextlib.suppress(TemplateError):
                    known = ChatFormat(tokenizer := tokenizer_of(path.stem, source))
                    started = time.process_time()
                    tags = find_tags(known.template, known.dialect, known.thinking_switch, None)
                    SyntaxFinder(known.template, known.dialect, tokenizer, tags).settle(None, needs_seam=True)
                    seconds[path] = time.process_time() - started
    slowest = max(seconds.values())
    figure = Figure([value * 1000 for value in seconds.values()], "ms")
    return Row(f"Derive and prove a format, CPU over {len(seconds)} templates", str(figure), "", "", "1 s", slowest < 1)


def measure() -> Iterator[Row]:
    yield from parsing_rows()
    yield deriving_row()
