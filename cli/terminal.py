"""Prints other people's text as text: never as markup, and never as a terminal's control codes."""

import re
import sys

_CONTROL_CODES = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Return `text` with control codes spelt out. Wrap it in `rich.text.Text` before giving it to rich."""
    return _CONTROL_CODES.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def print_error(message: str) -> None:
    print(f"error: {printable(message)}", file=sys.stderr)
