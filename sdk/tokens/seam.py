"""Where the model's turn ends and the template's text takes over, found by rendering a stand-in turn.

The stand-in holds a marker. The first turn-ending token after the marker, and all that follows, is the bridge to the
next prompt. Nothing is counted and nothing is compared with an earlier rendering, so it does not matter what the
template does to history.
"""

import re
import secrets
from collections.abc import Iterable

from tokengym.environments.messages import Message, ToolCall
from tokengym.errors import TemplateError
from tokengym.sdk.tokens import probes as p
from tokengym.sdk.tokens.controls import Markup
from tokengym.sdk.tokens.dialect import Dialect
from tokengym.sdk.tokens.template import Context, Template

MARKER = Markup(f"Seam{secrets.token_hex(8)}")
_WAY_OUT = "Use the tokenizer that the template was written for, or pass another template as `chat_template`."


class Seam:
    def __init__(self, template: Template, dialect: Dialect, eos_token: str | None) -> None:
        self._template, self._dialect = template, dialect
        self._controls_in = template.controls.pattern.findall
        self._tools = dialect.tools(p.TOOLS)[0]

        last, ongoing = self._after_turn(p.assistant(), p.ANSWER, p.user(p.FOLLOW_UP))
        if not self._controls_in(ongoing):
            raise TemplateError(
                f"The chat template ends an assistant turn with {ongoing[:60]!r}, which holds none of the tokenizer's "
                f"added tokens, so an engine could not tell where a turn ends. {_WAY_OUT}"
            )
        shared = self._controls_in(p.shared_start(last, ongoing))
        self.ends_with_role = not self._controls_in(last)
        """A turn has no closing token: the model ends it by sampling the next role's marker."""
        self.text_end: str = (
            (eos_token if eos_token in shared else shared[-1]) if shared else self._controls_in(ongoing)[0]
        )
        self.lead = ongoing.partition(self.text_end)[0]
        """The template's text between an answer and the token that ends it."""
        self.call_end = self.text_end
        self.closers: set[str] = set()
        """Tokens that the model samples in place of the one that history shows."""
        if not shared and not self.ends_with_role:
            self.closers.add(self._controls_in(last)[0])
        self.last_turn_is_prefill = False
        if dialect.shows_calls:
            self._find_call_end()
        ends = {self.text_end, self.call_end}
        sampled_ends = ends - {self.text_end} if self.closers else ends
        if self.closers:
            self.closers |= sampled_ends
        self.stop_tokens = sampled_ends | self.closers
        self._end_of_calls = _any_of([self.call_end] if self.closers else ends)
        self._end_of_text = template.controls.pattern if self.ends_with_role else _any_of([self.text_end])
        self.looks_back = self._looks_back()
        """The text for new messages depends on earlier turns, so they must be rendered too."""

    def bridge(self, context: Context, calls: list[ToolCall], messages: list[Message]) -> str:
        """The markup from the token that ends a turn with these `calls`, through `messages`, to the next turn."""
        shown = self._exchange(calls, messages)
        return self._cut(self._template.render_after(context, shown, MARKER), shown[0])

    def end_of(self, turn: Message) -> re.Pattern[str]:
        """Finds the token with which history ends this assistant turn."""
        return self._end_of_calls if "tool_calls" in turn else self._end_of_text

    def _exchange(self, calls: list[ToolCall], messages: list[Message]) -> list[Message]:
        stand_in = p.assistant(MARKER)
        if messages and self._dialect.shows_calls and messages[0].get("role") == "tool":
            # Results may show their call's name or ID, so the stand-in keeps those.
            named = [(call.id, call.name) for call in calls] or [
                (m.get("tool_call_id"), m.get("name") or p.TOOL_NAME) for m in messages if m.get("role") == "tool"
            ]
            stand_in = p.calling(
                *(
                    {"id": id_, "function": {"name": name, "arguments": {"text": MARKER}}}
                    for id_, name in (named[:1] if self._dialect.one_call_a_turn else named)
                )
            )
        elif not messages and self.last_turn_is_prefill:
            messages = [p.assistant("")]
        return self._dialect.exchange([stand_in, *messages])

    def _cut(self, rest: str, stand_in: Message) -> str:
        if not (end := self.end_of(stand_in).search(rest)):
            raise TemplateError(
                "The chat template does not end the assistant's turn before these messages, so they cannot be "
                'appended. Set `history` to "template" to render every prompt whole.'
            )
        return rest[end.start() :]

    def _after_turn(self, turn: Message, word: str, answer: Message) -> tuple[str, str]:
        """What follows `word` when `turn` is the last one, and when `answer` comes next."""
        last = self._template.attempt(self._dialect.opening([p.user(), turn]), self._tools, prompt=False)
        ongoing = self._template.render_once(self._dialect.opening([p.user(), turn, answer]), self._tools)
        if word not in ongoing:
            raise TemplateError(f"The chat template does not show the assistant's earlier turns. {_WAY_OUT}")
        # Some templates add the generation prompt even when they are not asked to.
        first = self._template.attempt(self._dialect.opening([p.user()]), self._tools, prompt=False)
        if first == self._template.attempt(self._dialect.opening([p.user()]), self._tools):
            header = p.shared_start(first[::-1], last[::-1])[::-1]
            last = last.removesuffix(header[self._last_control_start(header) :])
        return p.after(last, word), p.between(ongoing, word, answer["content"])

    def _last_control_start(self, markup: str) -> int:
        found = list(self._template.controls.pattern.finditer(markup))
        return found[-1].start() if len(found) > 1 else len(markup)

    def _find_call_end(self) -> None:
        last, ongoing = self._after_turn(p.calling(), p.ARGUMENT, p.result())
        self.last_turn_is_prefill = not last
        if self.text_end in self._controls_in(ongoing) and not self.ends_with_role:
            return
        final, following = self._controls_in(last), self._controls_in(ongoing)
        shared = len(p.shared_start(final, following))
        candidates = following[shared:] if self.ends_with_role or shared < len(final) else final[-1:]
        if not candidates:
            raise TemplateError(f"The chat template puts no added token between a call and its result. {_WAY_OUT}")
        self.call_end = candidates[0]

    def _looks_back(self) -> bool:
        """Also proves that each kind of turn can be bridged, and that the bridge shows the new messages."""
        opening = self._dialect.opening([p.system(), p.user()])
        history = list(opening)
        differs = False
        for index, with_call in enumerate([True, True, False, False, True, False, True]):
            id_ = f"probe{index:04}"
            turn, answer = (p.calling(p.call(id_=id_)), p.result(id_=id_)) if with_call else (p.assistant(), p.user())
            shown = self._exchange([ToolCall(p.TOOL_NAME, id=id_)], [answer])
            short, full = (
                self._cut(p.after(self._template.render_once(start + shown, self._tools), MARKER), shown[0])
                for start in (opening, history)
            )
            if answer["content"] not in full:
                raise TemplateError(f"The chat template drops a {answer['role']} message in a later turn. {_WAY_OUT}")
            differs |= short != full
            history += self._dialect.exchange([turn, answer])
        return differs


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, tokens)))
