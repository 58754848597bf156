"""Finds how the model writes its tool calls. A template that knows tools is played in its own syntax, or not at all.

The syntax comes from the calls that the template writes, and is proved on them. Where it writes none, it comes from the
template's instructions or the tokenizer's tokens. Only a template that knows no tools is taught ours unasked.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokengym.environments.core.messages import Reply, ToolCall
from tokengym.errors import TemplateError
from tokengym.sdk.parsers import FORMATS, ToolFormat, get_format, parse_reply
from tokengym.sdk.parsers.core import adapted
from tokengym.sdk.parsers.derive import DERIVED, Underivable, derive
from tokengym.sdk.parsers.syntax import Envelope, Syntax
from tokengym.sdk.templates import probes as p
from tokengym.sdk.templates.conventions import DEFAULT_FORMAT, MessageStyle, TurnBoundary
from tokengym.sdk.templates.inspection.boundary import find_boundary
from tokengym.sdk.templates.inspection.message_style import show, teach
from tokengym.sdk.templates.inspection.proof import TOOLS, FormatProof, Misreading, Samples
from tokengym.sdk.templates.template import Template

TEACH = "teach:"
_CALL = ToolCall(p.TOOL_NAME, {"text": p.ARGUMENT})
_TEACHING = f"teach the model another syntax: set `tool_format` (--tool-format) to {TEACH}{DEFAULT_FORMAT.name}."
_WAYS_OUT = f"Add its parser with `sdk.register_tool_format`, or {_TEACHING}"


class Reading(NamedTuple):
    """A tool format, and how sure we are that it is the model's."""

    format: ToolFormat
    source: str
    """Where the format came from, in words."""
    limits: tuple[str, ...] = ()
    """The values that the template cannot write so that they are read back."""
    doubt: str = ""
    """Why the format may still not be the model's."""


def named_format(option: str | ToolFormat | None) -> ToolFormat | None:
    """Return the format that a `tool_format` option names, or raise if it names none."""
    if option is None or option == DERIVED:
        return None
    return get_format(option.removeprefix(TEACH) if isinstance(option, str) else option)


class SyntaxFinder:
    def __init__(self, template: Template, style: MessageStyle, tokenizer: Any, tags: tuple[str, str] | None) -> None:
        self._template, self._style, self._tokenizer, self._tags = template, style, tokenizer, tags

    def settle(self, option: str | ToolFormat | None, *, needs_seam: bool) -> tuple[Reading, TurnBoundary]:
        """Give the style its format. If none is found and none was named, tools are refused once they are offered."""
        style, asked = self._style, named_format(option)
        if style.knows_tools and not str(option).startswith(TEACH):
            try:
                return self._own(asked, option == DERIVED, needs_seam)
            except TemplateError as error:
                if option is not None:
                    raise
                refusal = str(error)
            settled = self._taught(DEFAULT_FORMAT)
            style.refusal = refusal
            return settled
        return self._taught(asked or DEFAULT_FORMAT)

    def _taught(self, tool_format: ToolFormat) -> tuple[Reading, TurnBoundary]:
        teach(self._style, self._tagged(tool_format))
        source = "taught in place of the template's own" if self._style.knows_tools else "the template knows no tools"
        return self._without_proof(Reading(self._style.format, source))

    def _without_proof(self, reading: Reading) -> tuple[Reading, TurnBoundary]:
        self._style.format = reading.format
        boundary = find_boundary(self._style, self._tokenizer.eos_token)
        if not boundary.refusal:
            samples = Samples(self._template, self._style, boundary, [])
            proof = FormatProof(samples, boundary, reasons=self._reasons, most_calls=0, markers="")
            self._style.format = proof.framed(reading.format)
        return reading._replace(format=self._style.format), boundary

    def _own(self, asked: ToolFormat | None, only_derived: bool, needs_seam: bool) -> tuple[Reading, TurnBoundary]:
        style = self._style
        if style.fault:
            raise TemplateError(f"{style.fault} Pass a `chat_template` that can, or {_TEACHING}")
        if not style.writes_calls:
            return self._without_proof(self._inferred(asked))
        style.format = self._tagged(DEFAULT_FORMAT)
        boundary = find_boundary(style, self._tokenizer.eos_token)
        if boundary.refusal and needs_seam:
            raise TemplateError(f"{boundary.refusal} Pass a `chat_template` of your own, or {_TEACHING}")
        reading = self._proved(Samples(self._template, style, boundary, TOOLS), boundary, asked, only_derived)
        style.format = reading.format
        return reading, boundary

    def _proved(
        self, samples: Samples, boundary: TurnBoundary, asked: ToolFormat | None, only_derived: bool
    ) -> Reading:
        derived, cause = None, ""
        try:
            derived = self._tagged(self._derive(samples, boundary))
        except Underivable as error:
            cause = str(error)
        known = derived or asked or DEFAULT_FORMAT
        markers = " ".join([known.closer, known.opener, *reversed(self._tags or ())])
        most_calls = 1 if self._style.one_call_a_turn else 2
        proof = FormatProof(samples, boundary, reasons=self._reasons, most_calls=most_calls, markers=markers)
        limits = None
        if derived:
            mismatches = list(proof.mismatches(derived := proof.framed(derived)))
            if fault := next((mismatch for mismatch in mismatches if not mismatch.is_limit), None):
                derived, cause = None, f"what was learnt does not read {_told(fault)}"
            else:
                limits = {mismatch.what for mismatch in mismatches}

        def failure(tool_format: ToolFormat) -> Misreading | None:
            """A value is no limit of the template if the derived format reads it."""
            found = proof.mismatches(tool_format)
            return next((m for m in found if not m.is_limit or (limits is not None and m.what not in limits)), None)

        # A named format also reads what its models write and the template never shows, so it comes first.
        candidates = () if only_derived else map(self._tagged, FORMATS.values())
        chosen = next((candidate for candidate in candidates if not failure(candidate)), derived)
        if asked:
            if fault := failure(asked := proof.framed(self._tagged(asked))):
                raise _misnamed(asked, _told(fault))
            chosen = asked
        if chosen is None:
            raise TemplateError(f"No parser reads the chat template's own tool calls: {cause}. {_WAYS_OUT}")
        sample = samples.of(Reply(calls=[ToolCall(_CALL.name, _CALL.arguments)]))
        doubt = ""
        if self._has_schema and not self._schema_reads(sample.text + sample.stop):
            doubt = "The tokenizer's `response_template` does not read the calls that the chat template writes."
        source = "as asked" if asked else "detected from the template"
        found = tuple(mismatch.what for mismatch in proof.mismatches(chosen))
        return Reading(chosen, f"{source}, and proved on its calls", found, doubt)

    def _derive(self, samples: Samples, boundary: TurnBoundary) -> ToolFormat:
        splitter = self._template.splitter
        answer = samples.of(Reply(p.ANSWER)).text
        elsewhere = answer + samples.of(Reply(p.ANSWER, reasoning=p.THOUGHT)).text + "".join(self._tags or ())

        def learn(primer: str) -> ToolFormat:
            before, _, after = (primer + answer).partition(p.ANSWER)
            return derive(lambda calls: primer + samples.of_calls(calls), (before, after), elsewhere, splitter)

        try:
            return learn("")
        except Underivable:
            # The prompt may end with the first call's opener.
            two = samples.of_calls([ToolCall(_CALL.name, _CALL.arguments) for _ in range(2)])
            if not (primer := splitter.shared_end(samples.prompt, two.rpartition(_CALL.name)[0]).strip()):
                raise
        tool_format, boundary.primer = learn(primer), primer
        return tool_format

    def _inferred(self, asked: ToolFormat | None) -> Reading:
        """Find the format of a template that writes no calls, and expects them in the assistant's text."""
        hinted = [(self._tagged(tool_format), hint) for tool_format, hint in self._hints()]
        if self._has_schema:
            known = [(self._tagged(tool_format), "the tokenizer") for tool_format in FORMATS.values()]
            for tool_format, _ in [(self._tagged(asked), "")] if asked else hinted + known:
                if self._schema_reads(tool_format.render_calls([_CALL])):
                    return Reading(tool_format, "checked against the tokenizer's `response_template`")
            cause = f"the {asked.name} format" if asked else "any format that is known or that the template hints at"
            raise TemplateError(f"The tokenizer's `response_template` does not read {cause}. {_WAYS_OUT}")
        doubt = "The chat template writes no calls, so the tool format cannot be proved on it."
        if asked:
            if hinted and not any(parse_reply(own.render_calls([_CALL]), asked).calls for own, _ in hinted):
                raise _misnamed(asked, f"a call as {hinted[0][1]} have it, {hinted[0][0].render_calls([_CALL])!r}")
            return Reading(self._tagged(asked), "as asked", doubt=doubt)
        if not hinted:
            raise TemplateError(
                "The chat template knows tools, but neither it nor the tokenizer shows how the model writes a call. "
                f"Name its format as `tool_format`, or {_TEACHING}"
            )
        return Reading(hinted[0][0], f"taken from {hinted[0][1]}", doubt=doubt)

    def _hints(self) -> Iterator[tuple[ToolFormat, str]]:
        """Yield what the model's syntax may be, the likeliest first."""
        template, style = self._template, self._style
        lesson, bare = show(style, [p.user()]), show(style, [p.user()], [])
        tagged = [tool_format for tool_format in FORMATS.values() if tool_format.closer]
        taught = [f for f in tagged if f.opener in lesson and f.closer in lesson]
        # Several formats have the same opener, and differ in the tags inside.
        taught.sort(key=lambda f: -sum(tag in lesson for tag in set(re.findall(r"<\w+", f.render_calls([_CALL])))))
        yield from ((tool_format, "the template's instructions") for tool_format in taught)
        # The markers that only tools bring into the prompt, less the pair around the list itself.
        before, _, after = lesson.partition(p.TOOL_NAME)
        around = template.splitter.markers(before)[-1:] + template.splitter.markers(after)[:1]
        markers = [marker for marker in template.splitter.markers(lesson) if marker not in bare + "".join(around)]
        if markers and "json" in lesson.lower():
            yield _json_between(markers, "list" in p.after(lesson, markers[0])[:80]), "the template's instructions"
        tokens = template.controls.tokens
        yield from ((f, "the tokenizer's tokens") for f in tagged if {f.opener, f.closer} <= tokens)
        if spelt := sorted((token for token in tokens if re.fullmatch(r"\W+tool_?calls?\W+", token, re.I)), key=len):
            yield _json_between(spelt, is_list=True), "the tokenizer's tokens"

    @property
    def _reasons(self) -> bool:
        return self._tags is not None and self._style.reads_reasoning

    @property
    def _has_schema(self) -> bool:
        return "tool_calls" in (getattr(self._tokenizer, "response_template", None) or {}).get("fields", ())

    def _schema_reads(self, turn: str) -> bool:
        """Tell whether the tokenizer's own response parser finds the probe's call in `turn`."""
        try:
            read = Reply.from_message(self._tokenizer.parse_response(turn, prefix=""))
        except Exception:  # It raises whatever its patterns and converters do.
            return False
        return [(call.name, call.arguments) for call in read.calls] == [(_CALL.name, _CALL.arguments)]

    def _tagged(self, tool_format: ToolFormat) -> ToolFormat:
        if self._tags is None or self._tags == tool_format.reasoning_tags[0]:
            return tool_format
        others = [pair for pair in tool_format.reasoning_tags if pair != self._tags]
        is_known = len(others) < len(tool_format.reasoning_tags)
        return adapted(tool_format, reasoning_tags=(self._tags, *(others if is_known else ())))


def _json_between(markers: list[str], is_list: bool) -> ToolFormat:
    """Make a format of JSON calls after the first marker, up to its closing form if that is there too."""
    opener = markers[0]
    closer = next((marker for marker in markers if marker != opener and marker.replace("/", "") == opener), "")
    before, between, after = ("[", ", ", "]") if is_list else ("\n", "\n", "\n")
    return Syntax(DERIVED, opener, closer, "", Envelope(), "", before, after, between=between, grouped=is_list)


def _misnamed(asked: ToolFormat, call: str) -> TemplateError:
    return TemplateError(
        f"The {asked.name} format does not read {call}. Leave out --tool-format, or set it to {TEACH}{asked.name} to "
        "teach the model this syntax in place of its own."
    )


def _told(mismatch: Misreading) -> str:
    return f"{mismatch.what} as the chat template writes it, {mismatch.text.strip()[:300]!r}"
