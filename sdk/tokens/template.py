"""Renders a chat template to markup, in which only the template's own control tokens count as such."""

from datetime import datetime
from typing import Any

import jinja2
from jinja2 import nodes

from tokengym.environments.messages import Message, Tool
from tokengym.errors import TemplateError
from tokengym.sdk.tokens.controls import Controls
from tokengym.sdk.tokens.sandbox import Sandbox


class Context:
    """The start of a conversation, as the template takes it. It never changes, so episodes can share it."""

    def __init__(self, messages: list[Message], tools: list[Tool], now: datetime) -> None:
        self.messages, self.tools, self.now = messages, tools, now

    def extended(self, messages: list[Message]) -> "Context":
        return Context(self.messages + messages, self.tools, self.now)

    def replaced(self, messages: list[Message]) -> "Context":
        return Context(messages, self.tools, self.now)


class Template:
    def __init__(self, source: str, controls: Controls, variables: dict[str, Any]) -> None:
        self.source = source
        self.controls = controls
        self.variables = variables
        try:
            tree = Sandbox().parse(source)
            self._compiled = Sandbox().from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise TemplateError(f"The chat template is not valid Jinja: line {error.lineno}: {error}") from None
        self.needles = _needles(tree)
        """The strings that the template may look for, or replace, in a message's text."""

    def context(self, messages: list[Message], tools: list[Tool]) -> Context:
        return Context(messages, tools, datetime.now())

    def render(self, context: Context, *, prompt: bool = True) -> str:
        return self.render_once(context.messages, context.tools, prompt=prompt, now=context.now)

    def render_after(self, context: Context, messages: list[Message], marker: str) -> str:
        """What follows `marker` in the prompt for `context` and `messages`; nothing if it is not shown."""
        _, found, rest = self.render(context.extended(messages)).rpartition(marker)
        return rest if found else ""

    def render_once(
        self,
        messages: list[Message],
        tools: list[Tool],
        *,
        prompt: bool = True,
        now: datetime = datetime(2025, 1, 1),
        **variables: Any,
    ) -> str:
        try:
            return self._compiled.render(
                self.variables | variables,
                messages=self.controls.shield_all(messages),
                tools=self.controls.shield_all(tools) or None,
                documents=None,
                add_generation_prompt=prompt,
                strftime_now=now.strftime,
            )
        except Exception as error:  # A template is a program, and can fail as any program does.
            raise TemplateError(f"The chat template cannot render this conversation: {error}") from error

    def attempt(self, messages: list[Message], tools: list[Tool], *, prompt: bool = True, **variables: Any) -> str:
        """The rendering of a probe, or nothing if the template refuses it."""
        try:
            return self.render_once(messages, tools, prompt=prompt, **variables)
        except TemplateError:
            return ""


def _needles(tree: nodes.Template) -> tuple[str, ...]:
    operands = [test.expr for test in tree.find_all(nodes.Compare) if test.ops[0].op in ("in", "notin")]
    operands += [call.args[0] for call in tree.find_all(nodes.Call) if call.args and _is_search(call.node)]
    operands += [use.args[0] for use in tree.find_all(nodes.Filter) if use.name == "replace" and use.args]
    constants = {node.value for node in operands if isinstance(node, nodes.Const) and isinstance(node.value, str)}
    # A bare name is the key of a message or a schema.
    return tuple(sorted(text for text in constants if text.strip() and not text.isidentifier()))


def _is_search(callee: nodes.Node) -> bool:
    return isinstance(callee, nodes.Getattr) and callee.attr in ("replace", "split", "startswith", "endswith", "find")
