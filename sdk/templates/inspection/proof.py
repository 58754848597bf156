"""Proves a tool format on a template: the template writes awkward turns, and the format must read each back."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokengym.environments.core.messages import Reply, Tool, ToolCall
from tokengym.errors import TemplateError
from tokengym.sdk.parsers import ToolFormat, parse_reply
from tokengym.sdk.parsers.core import adapted
from tokengym.sdk.templates import probes as p
from tokengym.sdk.templates.conventions import MessageStyle, TurnBoundary
from tokengym.sdk.templates.template import Template

_TEXT, _NUMBERS = {"type": "string"}, {"type": "array", "items": {"type": "integer"}}
_PROPERTIES: dict[str, dict[str, Any]] = {
    "text": _TEXT,
    "code": _TEXT,
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "limit": {"type": ["integer", "null"]},
    "numbers": _NUMBERS,
    "options": {"type": "object", "properties": {"name": _TEXT, "sizes": _NUMBERS}, "additionalProperties": _TEXT},
}
_OTHER_TOOL = "other-tool_2"
TOOLS: list[Tool] = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": p.TOOL_DESCRIPTION,
            "parameters": {
                "type": "object",
                "properties": {key: schema | {"description": "Any."} for key, schema in _PROPERTIES.items()},
                "required": [],
            },
        },
    }
    for name in (p.TOOL_NAME, _OTHER_TOOL)
]
_PLAIN: dict[str, dict[str, Any]] = {
    "values of each type": {"text": "two words, é 日本", "code": "12", "count": -7, "ratio": 2.5, "flag": True},
    "nested values": {"numbers": [1, 2], "options": {"name": "x", "sizes": [3]}},
    "no arguments": {},
}
_AWKWARD: dict[str, dict[str, Any]] = {
    "quotes in a string": {"text": 'it\'s "so", {a: [1]}', "count": 1},
    "a backslash in a string": {"text": "a\\nb\\", "count": 1},
    "lines in a string": {"text": "if a < b & c:\n\treturn <i>d</i>"},
    "white space around a string": {"text": "\n  a \n"},
    "an empty string": {"text": "", "count": 1},
    "an empty list": {"numbers": []},
    "null": {"limit": None},
}
_MARKERS, _ENDING = "its own markers in a string", "the end of a call in a string"
_PROSE = 'So <b>a</b> [1] > {"b": 2}, and\n>>> f(c=3)\ngives 4.'


class Sample(NamedTuple):
    text: str
    stop: str
    in_reasoning: bool


class Samples:
    """Writes a turn as the model would sample it: the template's rendering, from the prompt's end to the stop token."""

    def __init__(self, template: Template, style: MessageStyle, boundary: TurnBoundary, tools: list[Tool]) -> None:
        self._template, self._style, self._boundary = template, style, boundary
        self.splitter = template.splitter
        self._tools = style.tools(tools)[0]
        self.prompt = template.render_plainly(style.opening([p.user()]), self._tools)
        opening, closing = (re.escape(tag) for tag in style.format.reasoning_tags[0])
        # The prompt without the reasoning that it opens or closes. Its first token ends the user's message.
        self._header = re.sub(
            rf"(?!\A)(?:(?:{opening}|{closing})\s*)+\Z", "", p.after(self.prompt, p.QUESTION), count=1
        )
        self._no_reasoning = re.compile(rf"\s*(?:{opening})?\s*{closing}")

    def of(self, reply: Reply) -> Sample:
        """Return the turn that says `reply`. Raise TemplateError if the template cannot render it."""
        style, boundary = self._style, self._boundary
        reply.number_calls(0)
        # A turn that is answered is rendered as in play. But the last one keeps its reasoning, and ends as sampled.
        is_answered = (style.shows_calls if reply.calls else boundary.last_turn_is_prefill) and not boundary.refusal
        answers = ([call.result(p.RESULT) for call in reply.calls] or [p.user(p.FOLLOW_UP)]) if is_answered else []
        messages = style.opening([p.user(), reply.to_message(), *answers])
        if reply.calls and not style.shows_calls:
            messages[-1] = reply.to_message() | {"content": None}
        # A model's own text is not shielded, so the template may act on the markers in it.
        unshielded: dict[str, Any] = {"messages": messages} if reply.calls else {}
        shown = self._template.render_plainly(messages, self._tools, prompt=is_answered, **unshielded)
        shown = p.after(shown, p.QUESTION)
        text = shown[len(self.splitter.shared_start(self._header, shown)) :]
        end = re.search(re.escape(self._ending()) + r"\Z", text) if boundary.refusal else boundary.any_stop.search(text)
        text, stop = (text[: end.start()], end[0]) if end else (text, "")
        if reply.reasoning and reply.reasoning in text:
            return Sample(text, stop, style.format.reasoning_tags[0][0] not in text)
        return Sample(self._no_reasoning.sub("", text, 1) if self._no_reasoning.match(text) else text, stop, False)

    def of_calls(self, calls: list[ToolCall]) -> str:
        return self.of(Reply(calls=calls)).text

    def _ending(self) -> str:
        """Return what ends a turn, where no token does."""
        messages = self._style.opening([p.user(), p.assistant()])
        return p.after(self._template.attempt(messages, self._tools, prompt=False), p.ANSWER)


class Misreading(NamedTuple):
    """A turn that a format does not read back as it was written."""

    what: str
    text: str
    is_limit: bool
    """The template writes the value so that no reader could be sure of it."""


class FormatProof:
    def __init__(
        self, samples: Samples, boundary: TurnBoundary, *, reasons: bool, most_calls: int, markers: str
    ) -> None:
        """`markers` is text to put in a string. With `most_calls` 0, only turns of text are tried."""
        self._samples, self._boundary = samples, boundary
        calls = [ToolCall(p.TOOL_NAME, {"text": p.ARGUMENT}), ToolCall(_OTHER_TOOL, {"count": 2})]
        self._turns = [
            (reply, self._sample(reply))
            for count in range(most_calls + 1)
            for thought in (p.THOUGHT, "")[not reasons :]
            for answer in (p.ANSWER, "")[: 1 + bool(count)]
            for reply in [Reply(answer, calls[:count], thought)]
        ]
        values: dict[str, dict[str, Any]] = {}
        if most_calls:
            ending = p.after(self._sample(Reply(calls=calls[:1])).text, p.ARGUMENT)
            values = _PLAIN | _AWKWARD
            for what, text in ((_MARKERS, f"a {markers} b"), (_ENDING, f"a {ending} b")):
                values[what] = {"text": text, "options": {"name": text}}
        replies = {what: Reply(calls=[ToolCall(p.TOOL_NAME, arguments)]) for what, arguments in values.items()}
        self._values = {what: (reply, self._sample(reply)) for what, reply in replies.items()}

    def framed(self, tool_format: ToolFormat) -> ToolFormat:
        """Return the format, told of any markup that the template puts around a turn's parts and it leaves over."""
        if not self._leftovers(tool_format):
            return tool_format
        frames = sorted(self._leftovers(adapted(tool_format, framing=tool_format.framing or "(?!)")), key=len)
        patterns = [self._frame_pattern(frame, tool_format) for frame in reversed(frames) if re.search(r"\w", frame)]
        return adapted(tool_format, framing="|".join(filter(None, [*patterns, tool_format.framing])))

    def _frame_pattern(self, frame: str, tool_format: ToolFormat) -> str:
        """Plain words, such as `Answer:`, frame only the start of a part. Anywhere else they are the model's text."""
        is_markup = self._samples.splitter.markers(frame) or tool_format.opener in frame
        return r"(?<![^\n>])" * (not is_markup) + re.escape(frame) + r"(?![\w.:/-])" * frame[-1].isalnum()

    def mismatches(self, tool_format: ToolFormat) -> Iterator[Misreading]:
        for reply, sample in self._turns:
            read = self._read(tool_format, sample)
            words = "".join(word for word in (p.THOUGHT, p.ANSWER) if word in sample.text)
            said = (read.reasoning + read.content).replace("\n", "")
            if not _same_calls(read, reply) or said != words or not (reply.calls or read.content == p.ANSWER):
                yield Misreading(("an answer", "a call", "two calls")[len(reply.calls)], sample.text, False)
        for what, (reply, sample) in self._values.items():
            if not _same_calls(read := self._read(tool_format, sample), reply) or read.content:
                yield Misreading(what, sample.text, what not in _PLAIN and self._is_limit(what, read))
        if self._values and parse_reply(_PROSE, tool_format, TOOLS) != Reply(_PROSE):
            yield Misreading("ordinary text", _PROSE, False)

    def _is_limit(self, what: str, read: Reply) -> bool:
        """Tell whether the string is written with no escapes, or what was read is written just as the value is."""
        if what in (_MARKERS, _ENDING):
            return True
        reply, sample = self._values[what]
        text = reply.calls[0].arguments.get("text")
        return bool(text and text in sample.text) or (bool(read.calls) and self._sample(read).text == sample.text)

    def _leftovers(self, tool_format: ToolFormat) -> set[str]:
        reads = ((reply, self._read(tool_format, sample)) for reply, sample in self._turns)
        texts = (read.content.replace(p.ANSWER, "\n") for reply, read in reads if _same_calls(read, reply))
        return {line.strip() for text in texts for line in text.split("\n") if line.strip() and p.THOUGHT not in line}

    def _sample(self, reply: Reply) -> Sample:
        try:
            return self._samples.of(reply)
        except TemplateError as error:
            return Sample(str(error), "", False)

    def _read(self, tool_format: ToolFormat, sample: Sample) -> Reply:
        text = self._boundary.unframed(sample.text, tool_format)
        return parse_reply(text, tool_format, TOOLS, in_reasoning=sample.in_reasoning)


def _same_calls(read: Reply, written: Reply) -> bool:
    ours, theirs = ([(call.name, call.arguments) for call in reply.calls] for reply in (read, written))
    return ours == theirs and not read.errors
