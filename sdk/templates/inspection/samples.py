"""A turn as the model would sample it: the template's own rendering, from the prompt's end to the stop token."""

import re
from typing import Any, NamedTuple

from tokengym.environments.core.messages import Reply, Tool, ToolCall
from tokengym.sdk.templates.inspection import probes as p
from tokengym.sdk.templates.inspection.dialect import Dialect
from tokengym.sdk.templates.inspection.seam import Seam
from tokengym.sdk.templates.template import Template


class Sample(NamedTuple):
    text: str
    stop: str
    in_reasoning: bool


class Samples:
    def __init__(self, template: Template, dialect: Dialect, seam: Seam, tools: list[Tool]) -> None:
        self._template, self._dialect, self._seam = template, dialect, seam
        self.splitter = template.splitter
        self._tools = dialect.tools(tools)[0]
        self.prompt = template.render_plainly(dialect.opening([p.user()]), self._tools)
        opening, closing = (re.escape(tag) for tag in dialect.format.reasoning_tags[0])
        # The prompt without the reasoning that it opens or closes. Its first token ends the user's message.
        self._header = re.sub(
            rf"(?!\A)(?:(?:{opening}|{closing})\s*)+\Z", "", p.after(self.prompt, p.QUESTION), count=1
        )
        self._no_reasoning = re.compile(rf"\s*(?:{opening})?\s*{closing}")

    def of(self, reply: Reply) -> Sample:
        """Raises TemplateError if the template cannot render the turn."""
        dialect, seam = self._dialect, self._seam
        reply.number_calls(0)
        # A turn that is answered is rendered as in play. But the last one keeps its reasoning, and ends as sampled.
        is_answered = (dialect.shows_calls if reply.calls else seam.last_turn_is_prefill) and not seam.refusal
        answers = ([call.result(p.RESULT) for call in reply.calls] or [p.user(p.FOLLOW_UP)]) if is_answered else []
        messages = dialect.opening([p.user(), reply.to_message(), *answers])
        if reply.calls and not dialect.shows_calls:
            messages[-1] = reply.to_message() | {"content": None}
        # A model's own text is not shielded, so the template may act on the markers in it.
        unshielded: dict[str, Any] = {"messages": messages} if reply.calls else {}
        shown = self._template.render_plainly(messages, self._tools, prompt=is_answered, **unshielded)
        shown = p.after(shown, p.QUESTION)
        text = shown[len(self.splitter.shared_start(self._header, shown)) :]
        end = re.search(re.escape(self._ending()) + r"\Z", text) if seam.refusal else seam.any_stop.search(text)
        text, stop = (text[: end.start()], end[0]) if end else (text, "")
        if reply.reasoning and reply.reasoning in text:
            return Sample(text, stop, dialect.format.reasoning_tags[0][0] not in text)
        return Sample(self._no_reasoning.sub("", text, 1) if self._no_reasoning.match(text) else text, stop, False)

    def of_calls(self, calls: list[ToolCall]) -> str:
        return self.of(Reply(calls=calls)).text

    def _ending(self) -> str:
        """What ends a turn, where no token does."""
        messages = self._dialect.opening([p.user(), p.assistant()])
        return p.after(self._template.attempt(messages, self._tools, prompt=False), p.ANSWER)
