"""Renders a chat template to markup, in which only the template's own control tokens count as such.

Conversations that differ only in their texts have one *shape*. The template is traced once for a shape, and that trace
is replayed for the rest: see `tracing.py`. A trace is used only if it gives the same text as a plain run.
"""

import re
import secrets
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator
from datetime import datetime
from itertools import count
from typing import Any

import jinja2
from jinja2 import meta, nodes

from tokengym.environments.core.messages import Message, Tool
from tokengym.errors import TemplateError
from tokengym.sdk.parsers.markup import Splitter
from tokengym.sdk.templates import probes
from tokengym.sdk.templates.codec import Cache, Controls, Markup, encodable, unshield
from tokengym.sdk.templates.tracing import JinjaSandbox, Trace, TracedRendering, TracingSandbox, Values, hole, to_json

MARKER = f"TurnBoundary{secrets.token_hex(8)}"
"""Marks a place in a rendering. It is random so that no other text holds it."""

_ANY_TIME = datetime(2025, 1, 1)
_PATHS_PER_SHAPE = 8
_STRUCTURE = ("role", "type")
"""The strings under these keys are part of a shape, as empty strings are."""

Carrier = Callable[[list[Message], list[Tool]], dict[str, Any]]
"""Gives the variables that bring tools to a template."""


class Conversation:
    """Messages and tools as the template takes them. It never changes, so forks of an episode share it."""

    __slots__ = ("messages", "now", "prepared", "shape", "shapes", "texts", "tools", "tools_key")

    def __init__(
        self,
        messages: list[Message],
        tools: list[Tool],
        tools_key: bytes,
        now: datetime,
        shapes: Cache[Hashable, object],
    ) -> None:
        self.messages, self.tools, self.tools_key, self.now, self.shapes = messages, tools, tools_key, now, shapes
        self.texts: list[str] = []
        parts = (tools_key, now, *_take_apart(messages, [], self.texts))
        self.shape = shapes.get(parts) or shapes.keep(parts, object(), len(tools_key) + 8 * len(parts))
        """Stands for the shape, and is hashed at no cost however long the messages are."""
        self.prepared: Cache[TracedRendering, Values | None] = Cache(64)

    def extended(self, messages: list[Message]) -> "Conversation":
        return self.replaced(self.messages + messages)

    def replaced(self, messages: list[Message]) -> "Conversation":
        return Conversation(messages, self.tools, self.tools_key, self.now, self.shapes)


class Template:
    """A compiled chat template. `render` is for turns, and `render_plainly` and `attempt` are for probes."""

    def __init__(self, source: str, controls: Controls, variables: dict[str, Any]) -> None:
        self.source = source
        self.controls = controls
        self.variables = variables
        self.splitter = Splitter(controls.pattern.pattern)
        self._carry_tools: Carrier = _as_variable("tools", list)
        try:
            tree = JinjaSandbox().parse(source)
            self._plain = JinjaSandbox().from_string(source)
            self._traced = TracingSandbox().compile_traced(source)
        except jinja2.TemplateSyntaxError as error:
            raise TemplateError(f"The chat template is not valid Jinja: line {error.lineno}: {error}") from None
        self.needles = _needles(tree)
        """The strings that the template may look for, or replace, in a message's text."""
        tested = {test.node.name for test in tree.find_all(nodes.Test) if isinstance(test.node, nodes.Name)}
        taken = meta.find_undeclared_variables(tree)
        self._find_carrier(taken)
        self.options = sorted((taken & tested) - {*self._variables([probes.user()], probes.TOOLS, True, _ANY_TIME)})
        """The variables that the template takes, and that we do not set."""
        self.untraced = 0
        """How many renderings could not be traced, and so were slower."""
        self._tells_time = "strftime_now" in source
        self._shapes: Cache[Hashable, object] = Cache(8_000_000)
        self._replays: Cache[Hashable, list[TracedRendering]] = Cache(8_000_000)

    def _find_carrier(self, variables: set[str]) -> None:
        """Find how the template takes tools: usually as `tools`, or else as another variable, JSON or a field."""
        if not self.attempt([probes.user()], []):
            self.variables = {"tools": []} | self.variables  # Some loop over them without a check.
        others = sorted((name for name in variables if re.search("(tool|function)s$", name)), key=lambda n: (len(n), n))
        carriers = [_as_variable(name, form) for form in (list, to_json) for name in ("tools", *others)]
        for self._carry_tools in (*carriers, _in_system_message):
            if probes.TOOL_DESCRIPTION in self.attempt([probes.user()], probes.TOOLS):
                return
        self._carry_tools = carriers[0]

    def context(self, messages: list[Message], tools: list[Tool], tools_key: bytes) -> Conversation:
        """Make a conversation. Its time is fixed, so that a template that prints it keeps the opening as it was."""
        return Conversation(messages, tools, tools_key, self.now(), self._shapes)

    def now(self) -> datetime:
        return datetime.now().replace(second=0, microsecond=0) if self._tells_time else _ANY_TIME

    def render(self, context: Conversation, *, prompt: bool = True) -> str:
        return self._render(context, [], prompt, start_near="")

    def render_after_marker(self, context: Conversation, messages: list[Message]) -> str:
        """Return what follows MARKER in the prompt for `context` and `messages`. It is empty if that is not shown."""
        _, marker, rest = self._render(context, messages, prompt=True, start_near=MARKER).rpartition(MARKER)
        return rest if marker else ""

    def render_plainly(
        self,
        messages: list[Message],
        tools: list[Tool],
        /,
        *,
        prompt: bool = True,
        now: datetime = _ANY_TIME,
        **more: Any,
    ) -> str:
        shield = self.controls.shield_all
        try:
            return self._plain.render(self._variables(shield(messages), shield(tools), prompt, now) | more)
        except Exception as error:  # A template is a program, and can fail as any program does.
            raise TemplateError(f"The chat template cannot render this conversation: {unshield(str(error))}") from error

    def attempt(self, messages: list[Message], tools: list[Tool], *, prompt: bool = True, **more: Any) -> str:
        """Render a probe, or return an empty string if the template refuses it."""
        try:
            return self.render_plainly(messages, tools, prompt=prompt, **more)
        except TemplateError:
            return ""

    def blame(self, error: TemplateError, culprit: str) -> TemplateError:
        return TemplateError(str(error).replace("this conversation", culprit, 1))

    def _culprit(self, messages: list[Message], tools: list[Tool]) -> str:
        """Name the first tool or message with which a conversation stops rendering."""
        if not self.attempt([probes.user()], tools):
            for tool in tools if self.attempt([probes.user()], probes.TOOLS) else ():
                if not self.attempt([probes.user()], [tool]):
                    return f"the tool {tool['function']['name']!r}"
        # Many templates take no conversation that lacks a user's message.
        first = next((index for index, message in enumerate(messages) if message["role"] == "user"), len(messages))
        fails = bisect_left(range(len(messages)), True, first, key=lambda n: not self.attempt(messages[: n + 1], tools))
        if first < fails < len(messages):
            message = messages[fails]
            if MARKER not in (said := str(message.get("tool_calls") or message["content"])):
                return f"the {message['role']} message {unshield(said)[:80]!r}"
        return f"this conversation, which opens with the roles {', '.join(m['role'] for m in messages[: first + 1])}"

    def _render(self, context: Conversation, messages: list[Message], prompt: bool, start_near: str) -> str:
        texts: list[str] = []
        key = (context.shape, prompt, start_near, *_take_apart(messages, [], texts))
        replays = self._replays.get(key, [])
        for replay in replays:
            prepared = context.prepared.get(replay) or context.prepared.keep(replay, replay.prepare(context.texts))
            if prepared is not None and (markup := replay.run(prepared, len(context.texts), texts)) is not None:
                return markup

        trace = Trace(self.controls, context.texts, texts)
        output = self._trace(trace, context, context.messages + messages, prompt)
        if output is None:
            whole = context.messages + messages
            try:
                markup = self.render_plainly(whole, context.tools, prompt=prompt, now=context.now)
            except TemplateError as error:
                raise self.blame(error, self._culprit(whole, context.tools)) from error.__cause__
            self.untraced += 1
            return markup
        replay = TracedRendering(trace, output, start_near)
        self._replays.keep(key, [*replays[1 - _PATHS_PER_SHAPE :], replay], len(output) + 400 * len(trace.values))
        return replay.fill(trace.values)

    def _trace(self, trace: Trace, context: Conversation, messages: list[Message], prompt: bool) -> str | None:
        """Return the template's output with holes for the texts, or None if a plain run gives other output."""
        with_holes = _put_together(messages, map(hole, count()), self.controls.shield)
        texts = (unshield(text) if isinstance(text, Markup) else text for text in trace.values.copy())
        with_texts = _put_together(messages, texts, encodable)
        tools = self.controls.shield_all(context.tools)
        try:
            output = self._traced(trace, self._variables(with_holes, tools, prompt, context.now))
            expected = self._plain.render(self._variables(with_texts, context.tools, prompt, context.now))
        except Exception:  # If the fault is the template's, the plain run that follows reports it.
            return None
        return output if unshield(TracedRendering(trace, output).fill(trace.values)) == expected else None

    def _variables(self, messages: list[Message], tools: list[Tool], prompt: bool, now: datetime) -> dict[str, Any]:
        given = {"messages": messages, "add_generation_prompt": prompt, "strftime_now": now.strftime}
        carried = self._carry_tools(messages, tools) if tools else {}
        return {"tools": None, "documents": None} | self.variables | given | carried


def _as_variable(name: str, form: Callable[[list[Tool]], object]) -> Carrier:
    return lambda _, tools: {name: form(tools)}


def _in_system_message(messages: list[Message], tools: list[Tool]) -> dict[str, Any]:
    system, *others = messages if messages[0]["role"] == "system" else [probes.system(""), *messages]
    return {"messages": [system | {"tools": to_json([tool["function"] for tool in tools])}, *others]}


def _take_apart(value: Any, shape: list[Hashable], texts: list[str]) -> list[Hashable]:
    """Add the shape of a list or dictionary to `shape`, and its texts to `texts`. It runs on every turn."""
    is_dict = isinstance(value, dict)
    shape += (~len(value), *value) if is_dict else (len(value),)  # flat, as a long history's shape is kept each turn
    for key, item in value.items() if is_dict else enumerate(value):
        if isinstance(item, str):
            if item and key not in _STRUCTURE and MARKER not in item:
                shape.append(type(item))
                texts.append(item if item.isascii() or type(item) is Markup else encodable(item))
            else:
                shape.append(item)
        elif isinstance(item, (dict, list)):
            _take_apart(item, shape, texts)
        else:
            shape += (None, repr(item))
    return shape


def _put_together(value: Any, texts: Iterator[str], literal: Callable[[Any], Any], key: Any = None) -> Any:
    """Copy `value` with `texts` in place of its own, and with `literal` applied to its other strings."""
    if isinstance(value, str):
        return next(texts) if value and key not in _STRUCTURE and MARKER not in value else literal(value)
    if isinstance(value, dict):
        return {literal(name): _put_together(item, texts, literal, name) for name, item in value.items()}
    return [_put_together(item, texts, literal) for item in value] if isinstance(value, list) else value


def _needles(tree: nodes.Template) -> tuple[str, ...]:
    operands = [test.expr for test in tree.find_all(nodes.Compare) if test.ops[0].op in ("in", "notin")]
    operands += [call.args[0] for call in tree.find_all(nodes.Call) if call.args and _is_search(call.node)]
    operands += [use.args[0] for use in tree.find_all(nodes.Filter) if use.name == "replace" and use.args]
    constants = {node.value for node in operands if isinstance(node, nodes.Const) and isinstance(node.value, str)}
    # A bare name is the key of a message or a schema.
    return tuple(sorted(text for text in constants if text.strip() and not text.isidentifier()))


def _is_search(callee: nodes.Node) -> bool:
    return isinstance(callee, nodes.Getattr) and callee.attr in ("replace", "split", "startswith", "endswith", "find")
