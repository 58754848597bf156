"""Tells control tokens from text that only spells them.

*Markup* is a string in which every control token is meant as one. Other people's text enters markup through `shield`,
which hides the spellings behind Unicode noncharacters, and `unshield` gives back exactly the text that went in.
"""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import Any

_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_DIGITS = "".join(map(chr, range(0xFDE0, 0xFDF0)))
_TO_DIGITS = str.maketrans("0123456789abcdef", _DIGITS)
_FROM_DIGITS = str.maketrans(_DIGITS, "0123456789abcdef")
_ESCAPED = re.compile(f"{_OPEN}([{_DIGITS}]+){_CLOSE}")
_SURROGATE = re.compile("[\ud800-\udfff]")

FENCE = _OPEN + _CLOSE
"""Stands for no text. A control token cannot form across it."""


class Markup(str):
    """A message's text that we have already shielded, because it holds control tokens of our own."""

    __slots__ = ()


class Controls:
    def __init__(self, tokens: Iterable[str]) -> None:
        self.tokens = frozenset(tokens)
        spellings = _alternatives(sorted(self.tokens)) if self.tokens else "(?!)"
        self.pattern = re.compile(f"({spellings})")
        """Matches the longest control token, leftmost first, as the tokenizer does."""
        self._to_escape = re.compile(f"(?={spellings}|{_OPEN}).", re.DOTALL)

    def split(self, markup: str) -> list[str]:
        """Return text and control tokens by turns, beginning and ending with text, which may be empty."""
        parts = [""]
        for piece in markup.split(FENCE):
            found = self.pattern.split(piece)
            if _OPEN in piece:
                found = list(map(unshield, found))
            parts[-1] += found[0]
            parts += found[1:]
        return parts

    def shield(self, text: str) -> str:
        """Return markup in which nothing that `text` spells is a control token."""
        text = encodable(text)
        if _OPEN not in text and not self.pattern.search(text):
            return text
        return self._to_escape.sub(lambda match: _OPEN + f"{ord(match[0]):x}".translate(_TO_DIGITS) + _CLOSE, text)

    def fenced(self, text: str) -> str:
        """`text` shielded, and kept from completing a control token with what stands beside it."""
        return FENCE + self.shield(text) + FENCE

    def shield_all(self, value: Any) -> Any:
        """A copy of JSON data with every string shielded, keys included."""
        if isinstance(value, str):
            return str(value) if isinstance(value, Markup) else self.shield(value)
        if isinstance(value, dict):
            return {self.shield_all(key): self.shield_all(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.shield_all(item) for item in value]
        return value

    def content(self, markup: str) -> str:
        """`markup` as a message's content: ordinary text, unless it needs control tokens."""
        return Markup(markup) if self.pattern.search(markup) else unshield(markup)

    def markup(self, content: str) -> str:
        """The inverse of `content`."""
        return content if isinstance(content, Markup) else self.shield(content)


def is_shielded(markup: str) -> bool:
    return _OPEN in markup


def encodable(text: str) -> str:
    """`text` without halves of characters, which JSON can spell but no tokenizer can encode."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def unshield(markup: str) -> str:
    markup = markup.replace(FENCE, "")
    if _OPEN not in markup:
        return markup
    return _ESCAPED.sub(lambda match: chr(int(match[1].translate(_FROM_DIGITS), 16)), markup)


def _alternatives(words: list[str]) -> str:
    """A pattern for any of the sorted `words`, nested by prefix so that a thousand of them cost as little as one."""
    branches: list[str] = [
        re.escape(first) + _alternatives([word[1:] for word in group])
        for first, group in groupby(filter(None, words), key=lambda word: word[0])
    ]
    if len(branches) == 1 and words[0]:
        return branches[0]
    return f"(?:{'|'.join(branches)}){'' if words[0] else '?'}" if branches else ""
