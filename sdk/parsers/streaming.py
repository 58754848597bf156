"""Takes the calls out of a reply as it arrives, and passes all other text on unchanged, reasoning included.

However the reply is cut into parts, the text and calls add up to the same. For formats with a fixed opener and closer.
"""

from tokengym.environments.core.messages import ToolCall
from tokengym.sdk.parsers.core import ToolFormat, is_mention, read_reply, scan

_RESCANS = 32


class CallStream:
    def __init__(self, tool_format: ToolFormat, *, eager: bool = False) -> None:
        """A call that no reasoning tag precedes may still prove a draft, if the prompt opened the reasoning.

        It is held until `finish`. An `eager` stream gives it at once, for callers that cannot tell when the reply ends.
        """
        self._format = tool_format
        self._eager = eager
        self._text = ""
        self._sent = 0
        self._scanned = 0
        self._endings = [tool_format.closer, *(closing for _, closing in tool_format.reasoning_tags)]

    def feed(self, part: str) -> tuple[str, list[ToolCall]]:
        """The text and calls that nothing later can change."""
        seen = len(self._text)
        self._text += part
        text = ""
        calls: list[ToolCall] = []
        has_ending = any(self._text.find(ending, max(seen - len(ending) + 1, 0)) >= 0 for ending in self._endings)
        # A model that loops on a tag would otherwise make the time quadratic. Skipping only delays what is sent.
        if has_ending and self._scanned < _RESCANS * len(self._text):
            self._scanned += len(self._text)
            text, calls = self._release(self._settled())
        start, self._sent = self._sent, self._next_opener()
        return text + self._text[start : self._sent], calls

    def finish(self, part: str = "") -> tuple[str, list[ToolCall]]:
        """All that is left, after the reply's last `part`."""
        self._text += part
        return self._release(len(self._text))

    def _next_opener(self) -> int:
        """Where an opener begins, or may be about to."""
        text, opener = self._text, self._format.opener
        if (found := text.find(opener, self._sent)) >= 0:
            return found
        tail = range(max(self._sent, len(text) - len(opener)), len(text))
        return next((start for start in tail if opener.startswith(text[start:])), len(text))

    def _settled(self) -> int:
        settled, in_answer = 0, self._eager
        for piece in scan(self._text, self._format, ()):
            if piece.kind in ("think", "end_think"):
                in_answer = piece.kind == "end_think"
            elif piece.kind != "block" and not is_mention(self._text, piece):
                break  # It may yet become a call, with the tags after it inside a string.
            if in_answer:
                settled = piece.end
        return settled

    def _release(self, end: int) -> tuple[str, list[ToolCall]]:
        if end <= self._sent:
            return "", []
        text: list[str] = []
        calls: list[ToolCall] = []
        for piece in read_reply(self._text[:end], self._format, (), None)[1]:
            if piece.calls and piece.start >= self._sent:
                # A block with a malformed entry stays in the text too, so that the entry is not lost.
                text.append(self._text[self._sent : piece.end if piece.errors else piece.start])
                calls += piece.calls
                self._sent = piece.end
        text.append(self._text[self._sent : end])
        self._sent = end
        return "".join(text), calls
