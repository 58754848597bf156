"""A turn as the model would sample it: the template's own rendering, from the prompt's end to the stop token."""

import re
from typing import Any, NamedTuple

from tokengym.environments.core.messages import Reply, Tool, ToolCall
from tokengym.sdk.templates import probes as p
from tokengym.sdk.templates.conventions import MessageStyle, TurnBoundary
from tokengym.sdk.templates.template import Template


class Sample(NamedTuple):
    text: str
    stop: str
    in_reasoning: bool


class Samples:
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
        """Raises TemplateError if the template cannot render the turn."""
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
        """What ends a turn, where no token does."""
        messages = self._style.opening([p.user(), p.assistant()])
        return p.after(self._template.attempt(messages, self._tools, prompt=False), p.ANSWER)
