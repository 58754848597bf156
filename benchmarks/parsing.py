"""Parsing a reply in each named format, and deriving a format from a template."""

import contextlib
import time
from collections.abc import Iterator
from functools import partial

from benchmarks.figures import Figure, Row, interleaved
from tests.parsers.invariants import EVERY_TYPE, TOOLS
from tests.support.programs import llama_cpp_templates
from tests.support.tokenizers import package_folder
from tests.tokens.corpus import tokenizer_of
from tokengym.environments import ToolCall
from tokengym.errors import TemplateError
from tokengym.sdk import parsers
from tokengym.sdk.templates import ChatFormat
from tokengym.sdk.templates.inspection.thinking import find_tags
from tokengym.sdk.templates.inspection.tool_syntax import SyntaxFinder

THOUGHT = "The word has five letters, and two of them are known.\n" * 8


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


def microseconds(name: str, texts: list[str]) -> float:
    """The least of many short runs, which other work on the machine does not reach."""
    spent = []
    for _ in range(20):
        started = time.perf_counter()
        for text in texts * 10:
            parsers.parse_reply(text, name, TOOLS, in_reasoning=False)
        spent.append(time.perf_counter() - started)
    return min(spent) / (10 * len(texts)) * 1e6


def parsing_rows() -> Iterator[Row]:
    measures = {name: partial(microseconds, name, replies(each)) for name, each in parsers.FORMATS.items()}
    figures = interleaved("µs", **measures)
    rounds = zip(*(figure.values for figure in figures.values()), strict=True)
    mean = Figure([sum(values) / len(values) for values in rounds], "µs")
    yield Row(f"Parse a reply, mean of {len(figures)} formats", str(mean))


def deriving_row() -> Row:
    seconds = {}
    for folder in (llama_cpp_templates(), package_folder("trl") / "chat_templates"):
        for path in folder.glob("*.jinja"):
            if "tool_calls" in (source := path.read_text()):
                with contextlib.suppress(TemplateError):
                    known = ChatFormat(tokenizer := tokenizer_of(path.stem, source))
                    started = time.process_time()
                    tags = find_tags(known.template, known.style, known.thinking_switch, None)
                    SyntaxFinder(known.template, known.style, tokenizer, tags).settle(None, needs_seam=True)
                    seconds[path] = time.process_time() - started
    slowest = max(seconds.values())
    figure = Figure([value * 1000 for value in seconds.values()], "ms")
    return Row(f"Derive and prove a format, CPU over {len(seconds)} templates", str(figure), "", "", "1 s", slowest < 1)


def measure() -> Iterator[Row]:
    yield from parsing_rows()
    yield deriving_row()
