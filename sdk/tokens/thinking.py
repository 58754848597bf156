"""How a template switches reasoning on and off, and how it closes it."""

from typing import Any

from tokengym.errors import TemplateError
from tokengym.sdk.tokens import probes as p
from tokengym.sdk.tokens.dialect import Dialect
from tokengym.sdk.tokens.template import Template

_VARIABLES = ("enable_thinking", "thinking")
_SWITCHES = {True: "/think", False: "/no_think"}


def find_switch(template: Template, dialect: Dialect) -> str | None:
    """The variable that turns reasoning on and off, or `/think` if the system message does."""
    question = dialect.opening([p.system(), p.user()])
    for name in _VARIABLES:
        on, off = (template.attempt(question, [], **{name: value}) for value in (True, False))
        if on and off and on != off:
            return name
    on, off = (template.attempt(dialect.opening([p.system(), p.user()], word), []) for word in _SWITCHES.values())
    return _SWITCHES[True] if on != off and on.replace(_SWITCHES[True], _SWITCHES[False]) != off else None


def set_thinking(switch: str | None, thinking: bool | None) -> tuple[dict[str, Any], str]:
    """The template variables, and the text for the system message, that give this setting."""
    if thinking is None:
        return {}, ""
    if switch is None:
        raise TemplateError(
            f"`thinking` is {thinking}, but the chat template ignores both `enable_thinking` and the /think and "
            "/no_think switches. Leave `thinking` unset, or pass a template that has a switch as `chat_template`."
        )
    return ({switch: thinking}, "") if switch in _VARIABLES else ({}, _SWITCHES[thinking])


def find_tags(template: Template, dialect: Dialect) -> tuple[str, str] | None:
    """The tags around reasoning, if the template or the tokenizer knows any."""
    pairs = dialect.format.reasoning_tags
    for opening, closing in pairs:
        if opening in template.source or closing in template.source:
            return opening, closing
    return next((pair for pair in pairs if pair[1] in template.controls.tokens), None)


def closing_text(template: Template, dialect: Dialect, closing_tag: str) -> str:
    """What the template writes between reasoning and the answer."""
    turn = dialect.opening([p.user(), p.assistant(reasoning_content=p.THOUGHT)])
    text = p.between(template.attempt(turn, [], prompt=False), p.THOUGHT, p.ANSWER)
    return text if closing_tag in text else f"\n{closing_tag}\n\n"
