"""Where the model's turn ends and the template's text takes over, found by rendering a stand-in turn.

The stand-in holds a marker. The first turn-ending token after the marker, and all that follows, is the bridge to the
next prompt. Nothing is counted and nothing is compared with an earlier rendering, so it does not matter what the
template does to history.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

from tokengym.environments.core.messages import Message, ToolCall
from tokengym.errors import TemplateError
from tokengym.sdk.parsers import ToolFormat
from tokengym.sdk.templates import probes as p
from tokengym.sdk.templates.inspection.message_style import MessageStyle
from tokengym.sdk.templates.template import MARKER, Conversation, Template


class TurnBoundary:
    def __init__(self, template: Template, style: MessageStyle, eos_token: str | None) -> None:
        self._template, self._style = template, style
        self._controls_in: Callable[[str], list[str]] = template.controls.pattern.findall
        self._tools = style.tools(p.TOOLS)[0]
        self.text_end = self.call_end = eos_token or ""
        """The tokens with which history ends a turn of text, and a turn of calls."""
        self.stop_tokens: set[str] = set()
        self.other_ends: set[str] = set()
        """Tokens with which the model may end a turn, in place of the one that history shows."""
        self.head = self.lead = ""
        """The template's text between the prompt and an answer, and between an answer and the end token."""
        self.primer = ""
        """The end of the prompt, where it is also the start of the turn's own markup."""
        self.any_stop = self._end_of_text = _any_of([self.text_end])
        self.ends_with_role = False
        """A turn has no closing token: the model ends it by sampling the next role's marker."""
        self.last_turn_is_prefill = False
        """A last assistant turn is left open, for the model to go on with."""
        self.looks_back = False
        """The text for new messages depends on earlier turns, so they must be rendered too."""
        self.refusal = ""
        """Why turns cannot be bridged, if they cannot."""
        try:
            self._find_ends(eos_token)
            self.looks_back = self._looks_back()
        except TemplateError as error:
            self.refusal = str(error)

    def bridge(self, context: Conversation, calls: list[ToolCall], messages: list[Message]) -> str:
        """The markup from the token that ends a turn with these `calls`, through `messages`, to the next turn."""
        shown = self._exchange(calls, messages)
        return self._cut(self._template.render_after_marker(context, shown), shown[0])

    def unframed(self, turn: str, tool_format: ToolFormat | None = None) -> str:
        """A turn's text without what the template itself puts around an answer, unless its parser needs that."""
        if not (tool_format or self._style.format).framing:
            turn = turn.removeprefix(self.head).removesuffix(self.lead)
        return self.primer + turn

    def end_of(self, turn: Message) -> re.Pattern[str]:
        """Finds the token with which history ends this assistant turn."""
        return self.any_stop if "tool_calls" in turn else self._end_of_text

    def _exchange(self, calls: list[ToolCall], messages: list[Message]) -> list[Message]:
        stand_in = p.assistant(MARKER)
        if messages and self._style.shows_calls and messages[0].get("role") == "tool":
            # Results may show their call's name or ID, so the stand-in keeps those.
            named = [(call.id, call.name) for call in calls] or [
                (m.get("tool_call_id", ""), m.get("name") or p.TOOL_NAME) for m in messages if m.get("role") == "tool"
            ]
            stand_in = p.calling(
                *(
                    {"id": id_, "function": {"name": name, "arguments": {"text": MARKER}}}
                    for id_, name in (named[:1] if self._style.one_call_a_turn else named)
                )
            )
        elif not messages and self.last_turn_is_prefill:
            messages = [p.assistant("")]
        return self._style.exchange([stand_in, *messages])

    def _cut(self, rest: str, stand_in: Message) -> str:
        if not (end := self.end_of(stand_in).search(rest)):
            raise TemplateError("The chat template does not end the assistant's turn, so messages cannot be appended.")
        return rest[end.start() :]

    def _show(self, *messages: Message, prompt: bool = True, **options: Any) -> str:
        return self._template.attempt(self._style.opening([p.user(), *messages]), self._tools, prompt=prompt, **options)

    def _after_turn(self, turn: Message, word: str, answer: Message) -> tuple[str, str]:
        """What follows `word` when `turn` is the last one, and when `answer` comes next."""
        ongoing = self._template.render_plainly(self._style.opening([p.user(), turn, answer]), self._tools)
        if word not in ongoing:
            raise TemplateError("The chat template does not show the assistant's earlier turns.")
        return p.after(self._show(turn, prompt=False), word), p.between(ongoing, word, answer["content"])

    def _find_ends(self, eos_token: str | None) -> None:
        last, ongoing = self._after_turn(p.assistant(), p.ANSWER, p.user(p.FOLLOW_UP))
        if not self._controls_in(ongoing):
            raise TemplateError(
                f"The chat template ends an assistant turn with {ongoing[:60]!r}, which holds none of the tokenizer's "
                "added tokens. Use the tokenizer that the template was written for."
            )
        self.ends_with_role = not self._controls_in(last)
        self.text_end = self.call_end = self._find_text_end(last, ongoing, eos_token)
        self.head, self.lead = self._find_head(), ongoing.partition(self.text_end)[0]
        self.last_turn_is_prefill = not self._controls_in(p.after(self._show(p.assistant()), p.ANSWER))
        if self._style.shows_calls:
            self._find_call_end()
        self.stop_tokens = {self.text_end, self.call_end}
        if not self.ends_with_role and self.text_end not in last:
            self.other_ends |= {self._controls_in(last)[0], *self.stop_tokens}
        thinking = self._show(p.assistant(reasoning_content=p.THOUGHT), prompt=False)
        if self.text_end in p.between(thinking, p.THOUGHT, p.ANSWER) and (self.other_ends or eos_token):
            # It also separates the parts of one turn, so the engine must not stop on it.
            self.other_ends = (self.other_ends or {eos_token or ""}) - {self.text_end}
            self.stop_tokens -= {self.text_end} if self.other_ends else set()
        self.stop_tokens |= self.other_ends
        self.any_stop = _any_of(self.stop_tokens)
        self._end_of_text = _any_of({self.text_end, *self.other_ends})
        if self.ends_with_role:
            self._end_of_text = self._template.controls.pattern

    def _find_text_end(self, last: str, ongoing: str, eos_token: str | None) -> str:
        shared = self._controls_in(p.shared_start(last, ongoing))
        likely = [eos_token or ""]
        after_user = self._controls_in(p.after(self._show(prompt=False), p.QUESTION))
        before_answer = self._controls_in(p.between(self._show(p.assistant()), p.QUESTION, p.ANSWER))
        if after_user[1:] and (self._show() == self._show(prompt=False) or len(after_user) > len(before_answer)):
            # A header or a message is always added, so `shared` runs on past the end. A user's turn ends alike.
            likely += after_user[:1]
        return next((t for t in likely if t in shared), shared[-1] if shared else self._controls_in(ongoing)[0])

    def _find_head(self) -> str:
        prompt = p.after(self._show(), p.QUESTION)
        before_answer = p.between(self._show(p.assistant(), p.user(p.FOLLOW_UP)), p.QUESTION, p.ANSWER)
        head = before_answer[len(prompt) :] if before_answer.startswith(prompt) else ""
        return "" if any(tag in head for pair in self._style.format.reasoning_tags for tag in pair) else head

    def _find_call_end(self) -> None:
        last, ongoing = self._after_turn(p.calling(), p.ARGUMENT, p.result())
        final, following = self._controls_in(last), self._controls_in(ongoing)
        if self.text_end not in following or (self.ends_with_role and self.text_end not in final):
            shared = len(p.shared_start(final, following))
            is_open = shared < len(final) or (self.ends_with_role and shared < len(following))
            candidates = following[shared:] if is_open else final[-1:]
            if not candidates:
                raise TemplateError("The chat template puts no added token between a call and its result.")
            self.call_end = candidates[0]
        # The model has also been trained on what the template writes under its options.
        for option in self._template.options:
            shown = self._show(p.calling(), prompt=False, **{option: [p.FOLLOW_UP]})
            other = self._controls_in(p.after(shown, p.ARGUMENT))
            if final and other[:-1] == final[:-1] and final[-1] == self.call_end:
                self.other_ends |= set(other[-1:]) - {self.call_end}

    def _looks_back(self) -> bool:
        """Also proves that each kind of turn can be bridged, and that the bridge shows the new messages."""
        opening = self._style.opening([p.system(), p.user()])
        history = list(opening)
        differs = False
        for index, with_call in enumerate([True, True, False, False, True, False, True]):
            id_ = f"probe{index:04}"
            turn, answer = (p.calling(p.call(id_=id_)), p.result(id_=id_)) if with_call else (p.assistant(), p.user())
            shown = self._exchange([ToolCall(p.TOOL_NAME, id=id_)], [answer])
            short, full = (
                self._cut(p.after(self._template.render_plainly(start + shown, self._tools), MARKER), shown[0])
                for start in (opening, history)
            )
            if answer["content"] not in full:
                raise TemplateError(f"The chat template drops a {answer['role']} message in a later turn.")
            differs |= short != full
            history += self._style.exchange([turn, answer])
        return differs


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, tokens)))
