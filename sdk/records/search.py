"""Finds text in what an episode's model was shown, said, thought and called. It never looks inside an image.

Decoding a line costs far more than looking at its bytes, so a search of a file decodes only the lines that may match.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, get_args

import msgspec

from tokengym.errors import UsageError, unknown_name
from tokengym.sdk.records.branches import with_tree
from tokengym.sdk.records.files import FilePath, is_torn, read_lines, scan
from tokengym.sdk.records.trajectory import Trajectory
from tokengym.sdk.records.transcript import Place, TranscriptPart, entries

Within = Literal["all", "said", "thought", "called", "arguments", "returned", "prompt"]
"""`arguments` is a part of `called`: the values alone, without the names of tools and arguments."""

_CONTEXT = 60
_LITERAL_RUN = re.compile(r'(?:[^\x00-\x20"\\/(),=:]|(?<=\w) (?=\w))+')
"""Matches a stretch of the search text that a file must hold byte for byte. JSON may escape the other characters, and
the different spellings of a call may add them."""
_SEGMENTS, _NEXT_SEGMENT = b',"segments":[{"token_ids":[', b'},{"token_ids":['


class Match(NamedTuple):
    """Where an episode holds the text, and what stands around it."""

    place: Place
    turn: int | None
    before: str
    text: str
    after: str


class Search:
    """Looks for one piece of text, in any case, `within` one place of an episode or in all of them."""

    def __init__(self, text: str, within: Within = "all") -> None:
        if not isinstance(text, str) or not text:
            raise UsageError(f"A search needs some text to look for, not {text!r:.40}.")
        if within not in get_args(Within):
            raise unknown_name("place to search", within, get_args(Within))
        self._folded, self._within = text.casefold(), within
        self._pattern = re.compile(re.escape(text), re.IGNORECASE)
        runs = sorted(set(_LITERAL_RUN.findall(self._folded)), key=len, reverse=True)
        self._runs = [run.encode(errors="replace") for run in runs]

    def finds(self, episode: Trajectory) -> bool:
        """Tell whether any branch of an episode holds the text."""
        return any(self.matches(episode))

    def matches(self, episode: Trajectory) -> Iterator[Match]:
        """Yield a match for each part of a message that holds the text, in the order of the turns."""
        for entry in entries(with_tree(episode)):
            for part in entry.parts:
                if text := self.spelling_in(part):
                    # The pattern fails only where folding changes a length, as it does for ß.
                    found, start = self._pattern.search(text), text.casefold().find(self._folded)
                    start, end = found.span() if found else (start, start + len(self._folded))
                    before, after = text[max(start - _CONTEXT, 0) : start], text[end : end + _CONTEXT]
                    yield Match(part.place, entry.turn, before, text[start:end], after)

    def spelling_in(self, part: TranscriptPart) -> str | None:
        """Return a part's text if it holds the search text, or else None. A call is tried in several spellings."""
        texts: Iterable[str] = ()
        if self._within == "arguments" and part.place == "called":
            texts = map(plain_value, part.arguments().values())
        elif part.kind != "image" and self._within in ("all", part.place):
            texts = _spellings(part) if part.kind == "call" else [part.text]
        return next((text for text in texts if self._folded in text.casefold()), None)

    def candidate(self, line: bytes) -> bytes | None:
        """Return a file's line without its tokens, or None if its bytes alone show that it cannot match."""
        line = without_tokens(line)
        folded = line.lower() if line.isascii() else line.decode(errors="replace").casefold().encode()
        return line if all(run in folded for run in self._runs) or b"\\u" in line else None


class FileSearch:
    """Goes through a file, and yields each episode that matches, without its tokens, with its first match."""

    def __init__(self, path: FilePath, search: Search) -> None:
        self._path, self._search = path, search
        self.searched = 0
        """How many episodes it has looked at."""

    def __iter__(self) -> Iterator[tuple[Trajectory, Match]]:
        for _, _, episode in scan(self._path, Trajectory, map(self._kept, map(bytes, read_lines(self._path)))):
            if match := next(self._search.matches(episode), None):
                yield episode, match

    def _kept(self, line: bytes) -> bytes:
        """Return a line that may match, or else a blank one, which keeps the line numbers right.

        The first line is always returned, so that a file of another kind is refused.
        """
        if line.isspace() or is_torn(line):
            return line
        self.searched += 1
        return line if self.searched == 1 else self._search.candidate(line) or b"\n"


def without_tokens(line: bytes) -> bytes:
    """Cut the segments, which are most of its bytes, out of a line that tokengym wrote. Any other line stays whole."""
    if (start := line.rfind(_SEGMENTS)) < 0:
        return line
    end = line.find(b"}", start)
    while line.startswith(_NEXT_SEGMENT, end):
        end = line.find(b"}", end + 1)
    return line[:start] + line[end + 2 :] if line.startswith(b"}]", end) else line


def decode_messages(lines: Iterable[bytes]) -> Iterator[Trajectory]:
    """Decode lines quickly, with no tokens and only a name for each image.

    A line that is no whole record is skipped.
    """
    for line in lines:
        try:
            record = msgspec.json.decode(without_tokens(line).removeprefix(BOM_UTF8), type=Trajectory)
        except (ValueError, RecursionError):
            continue
        yield record


def _spellings(call: TranscriptPart) -> Iterator[str]:
    """Yield a call as it is shown, then as code or JSON would have it, and then its strings without their escapes."""
    yield from [f"{call.tool} {call.text}"] if call.text.startswith("{") else [call.tool, call.text]
    arguments = call.arguments()
    named = [f"{name}={value}" for name, value in arguments.items()]
    for inside in ", ".join(arguments.values()), ", ".join(named), *named, *arguments.values():
        yield f"{call.tool}({inside})"
    yield from (f'"{name}":{space}{value}' for name, value in arguments.items() for space in ("", " "))
    yield from (plain_value(value) for value in arguments.values() if "\\" in value)


def plain_value(json: str) -> str:
    """Return the text of an argument that is a string, and the JSON of any other."""
    try:
        return msgspec.json.decode(json, type=str)
    except ValueError:
        return json
