"""How a template switches reasoning on and off, and how it closes it."""

import re
from itertools import chain, permutations
from typing import Any

from tokengym.environments.core.messages import Message
from tokengym.errors import TemplateError
from tokengym.sdk.parsers import FORMATS, ToolFormat
from tokengym.sdk.parsers.markup import Splitter
from tokengym.sdk.templates import probes as p
from tokengym.sdk.templates.conventions import MessageStyle
from tokengym.sdk.templates.template import Template

_VARIABLES = ("enable_thinking", "thinking")
_PARTS = [{"type": "thinking", "thinking": p.THOUGHT}, {"type": "text", "text": p.ANSWER}]
_SWITCHES = {True: "/think", False: "/no_think"}


def find_switch(template: Template, style: MessageStyle) -> str | None:
    """The variable that turns reasoning on and off, or `/think` if the system message does."""
    question = style.opening([p.system(), p.user()])
    for name in _VARIABLES:
        on, off = (template.attempt(question, [], **{name: value}) for value in (True, False))
        if on and off and on != off:
            return name
    on, off = (template.attempt(style.opening([p.system(), p.user()], word), []) for word in _SWITCHES.values())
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


def find_tags(
    template: Template, style: MessageStyle, switch: str | None, asked: ToolFormat | None
) -> tuple[str, str] | None:
    """The tags around reasoning, if the template or the tokenizer knows any."""

    def show(*messages: Message, prompt: bool = False, on: bool = True, last: Message | None = None) -> str:
        variables, text = set_thinking(switch, on if switch else None)
        shown = style.opening([p.user(), *messages], text) + ([last] if last else [])
        return p.after(template.attempt(shown, [], prompt=prompt, **variables), p.QUESTION)

    def cuts(opening: str, closing: str) -> bool:
        turn = p.assistant(template.controls.content(opening + p.THOUGHT + closing + p.ANSWER))
        return p.ANSWER in (shown := show(turn, p.user(p.FOLLOW_UP))) and p.THOUGHT not in shown

    splitter, formats = template.splitter, [*([asked] if asked else []), *FORMATS.values()]
    prompt, earlier = show(prompt=True), show(p.assistant(), p.user(p.FOLLOW_UP)).partition(p.ANSWER)[0]
    with_call = show(p.calling(reasoning_content=p.THOUGHT), p.result()) if style.shows_calls else ""
    turns = [turn for turn in (show(p.assistant(reasoning_content=p.THOUGHT)), with_call) if p.THOUGHT in turn]
    if not turns:
        in_parts = show(last={"role": "assistant", "content": _PARTS})
        turns = [in_parts] if p.THOUGHT in in_parts and not re.search("type.{3,4}thinking", in_parts) else []
    if turns:
        before, _, after = turns[0].partition(p.THOUGHT)
        for opening, closing in (pair for tool_format in formats for pair in tool_format.reasoning_tags):
            if before.rstrip().endswith(opening) and after.lstrip().startswith(closing):
                return opening, closing
        return _shown_tags(splitter, turns, prompt, earlier)

    # In a turn of several messages, the closing tag is also that of any other message.
    known = [pair for tool_format in formats if not tool_format.framing for pair in tool_format.reasoning_tags]
    if pair := next((pair for pair in known if any(tag in template.source for tag in pair)), None):
        return pair
    # The template has no field for reasoning. It may still cut it out of history, or open or close it in the prompt.
    prompts = (prompt, show(prompt=True, on=False))
    added = [splitter.markers(text.removeprefix(splitter.shared_start(text, earlier))) for text in prompts]
    tags = [needle for needle in template.needles if splitter.is_marker(needle)]
    closings = [tag for tag in tags if cuts("", tag)] + [marker for marker in added[1] if "/" in marker]
    closings += [tag for marker in added[0] if (tag := f"{marker[0]}/{marker[1:]}") in template.controls.tokens]
    for closing in closings:
        opening = next((marker for marker in added[0] + added[1] if marker != closing), closing.replace("/", ""))
        if opening != closing:
            return opening, closing
    enclosing = (pair for pair in permutations(tags[:8], 2) if cuts(*pair))
    return next(chain(enclosing, (pair for pair in known if pair[1] in template.controls.tokens)), None)


def _shown_tags(splitter: Splitter, turns: list[str], prompt: str, earlier: str) -> tuple[str, str] | None:
    """The least markup on each side of the thought in `turns` that tells it from the rest of a turn."""
    before, _, after = turns[0].partition(p.THOUGHT)
    ending = splitter.shared_start(*(re.split(f"{p.THOUGHT}|{p.ANSWER}", turn)[1] for turn in turns))
    closing = "".join(splitter.markers(ending)[:1])
    if closing and ending.partition(closing)[2][:1].isalnum():
        closing = splitter.telling_start(ending, p.after(after, p.ANSWER))  # The marker only begins a tag.
    closing, shared = (closing or ending).strip(), splitter.shared_start(before, prompt)
    if not closing:
        return None
    # The model opens its reasoning; or only the prompt does, and history leaves that out; or both do.
    in_both = max(splitter.telling_end(before, after), before[len(splitter.shared_start(before, earlier)) :], key=len)
    openings = (before[len(shared) :], prompt[len(shared) :].partition(closing)[0], in_both)
    return next(((opening.strip(), closing) for opening in openings if opening.strip()), None)


def closing_text(template: Template, style: MessageStyle, closing_tag: str) -> str:
    """What the template writes between reasoning and the answer."""
    turn = style.opening([p.user(), p.assistant(reasoning_content=p.THOUGHT)])
    text = p.between(template.attempt(turn, [], prompt=False), p.THOUGHT, p.ANSWER)
    return text if closing_tag in text else f"\n{closing_tag}\n\n"
