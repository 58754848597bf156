"""Finds the tokens with which a chat template ends the model's turn, by rendering small probes."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from tokengym.environments.core.messages import Message, ToolCall
from tokengym.errors import TemplateError
from tokengym.sdk.templates import probes as p
from tokengym.sdk.templates.conventions import MessageStyle, TurnBoundary
from tokengym.sdk.templates.template import MARKER


def find_boundary(style: MessageStyle, eos_token: str | None) -> TurnBoundary:
    """Return a template's boundary. If its turns cannot be bridged, the boundary's `refusal` says why."""
    end = eos_token or ""
    found = TurnBoundary(style, end, end, _any_of([end]), _any_of([end]))
    finder = _Finder(found)
    try:
        finder.find_ends(eos_token)
        found.looks_back = finder.looks_back()
    except TemplateError as error:
        found.refusal = str(error)
    return found


class _Finder:
    """Renders probes of each kind of turn, and writes what they show into `found`."""

    def __init__(self, found: TurnBoundary) -> None:
        self._found, self._style, self._template = found, found.style, found.style.template
        self._controls_in: Callable[[str], list[str]] = self._template.controls.pattern.findall
        self._tools = found.style.tools(p.TOOLS)[0]

    def _show(self, *messages: Message, prompt: bool = True, **options: Any) -> str:
        return self._template.attempt(self._style.opening([p.user(), *messages]), self._tools, prompt=prompt, **options)

    def _after_turn(self, turn: Message, word: str, answer: Message) -> tuple[str, str]:
        """Return what follows `word` when `turn` is the last one, and when `answer` comes next."""
        ongoing = self._template.render_plainly(self._style.opening([p.user(), turn, answer]), self._tools)
        if word not in ongoing:
            raise TemplateError("The chat template does not show the assistant's earlier turns.")
        return p.after(self._show(turn, prompt=False), word), p.between(ongoing, word, answer["content"])

    def find_ends(self, eos_token: str | None) -> None:
        found = self._found
        last, ongoing = self._after_turn(p.assistant(), p.ANSWER, p.user(p.FOLLOW_UP))
        if not self._controls_in(ongoing):
            raise TemplateError(
                f"The chat template ends an assistant turn with {ongoing[:60]!r}, which holds none of the tokenizer's "
                "added tokens. Use the tokenizer that the template was written for."
            )
        found.ends_with_role = not self._controls_in(last)
        found.text_end = found.call_end = self._find_text_end(last, ongoing, eos_token)
        found.head, found.lead = self._find_head(), ongoing.partition(found.text_end)[0]
        found.last_turn_is_prefill = not self._controls_in(p.after(self._show(p.assistant()), p.ANSWER))
        if self._style.shows_calls:
            self._find_call_end()
        found.stop_tokens = {found.text_end, found.call_end}
        if not found.ends_with_role and found.text_end not in last:
            found.other_ends |= {self._controls_in(last)[0], *found.stop_tokens}
        thinking = self._show(p.assistant(reasoning_content=p.THOUGHT), prompt=False)
        if found.text_end in p.between(thinking, p.THOUGHT, p.ANSWER) and (found.other_ends or eos_token):
            # It also separates the parts of one turn, so the engine must not stop on it.
            found.other_ends = (found.other_ends or {eos_token or ""}) - {found.text_end}
            found.stop_tokens -= {found.text_end} if found.other_ends else set()
        found.stop_tokens |= found.other_ends
        found.any_stop = _any_of(found.stop_tokens)
        found.end_of_text = _any_of({found.text_end, *found.other_ends})
        if found.ends_with_role:
            found.end_of_text = self._template.controls.pattern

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
        found = self._found
        last, ongoing = self._after_turn(p.calling(), p.ARGUMENT, p.result())
        final, following = self._controls_in(last), self._controls_in(ongoing)
        if found.text_end not in following or (found.ends_with_role and found.text_end not in final):
            shared = len(p.shared_start(final, following))
            is_open = shared < len(final) or (found.ends_with_role and shared < len(following))
            candidates = following[shared:] if is_open else final[-1:]
            if not candidates:
                raise TemplateError("The chat template puts no added token between a call and its result.")
            found.call_end = candidates[0]
        # The model has also been trained on what the template writes under its options.
        for option in self._template.options:
            shown = self._show(p.calling(), prompt=False, **{option: [p.FOLLOW_UP]})
            other = self._controls_in(p.after(shown, p.ARGUMENT))
            if final and other[:-1] == final[:-1] and final[-1] == found.call_end:
                found.other_ends |= set(other[-1:]) - {found.call_end}

    def looks_back(self) -> bool:
        """Tell whether a bridge depends on earlier turns. Raise if one cannot be made, or drops the new message."""
        opening = self._style.opening([p.system(), p.user()])
        history, render = list(opening), self._template.render_plainly
        differs = False
        for index, with_call in enumerate([True, True, False, False, True, False, True]):
            id_ = f"probe{index:04}"
            turn, answer = (p.calling(p.call(id_=id_)), p.result(id_=id_)) if with_call else (p.assistant(), p.user())
            shown = self._found.after_stand_in([ToolCall(p.TOOL_NAME, id=id_)], [answer])
            short, full = (
                self._found.from_end_token(p.after(render(start + shown, self._tools), MARKER), shown[0])
                for start in (opening, history)
            )
            if answer["content"] not in full:
                raise TemplateError(f"The chat template drops a {answer['role']} message in a later turn.")
            differs |= short != full
            history += self._style.exchange([turn, answer])
        return differs


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, tokens)))
