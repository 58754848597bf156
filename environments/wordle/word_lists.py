"""Loads the built-in word lists, or a user's own. An entry that is not a word is refused, and never skipped.

`scripts/build_word_lists.py` builds the built-in lists.
"""

import hashlib
import re
import string
from collections import Counter
from functools import cached_property, lru_cache
from pathlib import Path

from tokengym.environments.core.task_rows import Entry, FileRules, TaskFields, fold, heading_or_entry, is_comment
from tokengym.environments.tasks import TaskRow, read_tasks
from tokengym.environments.wordle.rules import normal_word
from tokengym.environments.wordle.solver import Solver
from tokengym.errors import UsageError

MAX_WORD_LENGTH = 32
_FIELD = "custom_target"
_TITLE = re.compile(r"word|target|task|list|secret|answer|guess|export|report|:$", re.IGNORECASE)
_DRESSED_WORD = re.compile(r'[,;\s]*+("?)\s*+(\w++)\s*+\1[,;\s]*+')  # in quotes, or beside empty cells

BUILT_IN_LENGTHS = range(3, 9)


class Lexicon:
    """The words of one length: the allowed `guesses`, and the `targets` among them that may be the secret."""

    def __init__(self, targets: list[str], guesses: list[str]) -> None:
        self.targets = sorted(set(targets))
        self.guesses = frozenset(guesses).union(targets)

    def split(self, name: str, validation_share: float) -> list[str]:
        """Return a split's targets. The splits never overlap, except that with a share of 0 each is the whole list."""
        if validation_share == 0:
            return list(self.targets)
        held_out = min(max(round(len(self.targets) * validation_share), 1), len(self.targets) - 1)
        return self._scrambled[:held_out] if name == "validation" else self._scrambled[held_out:]

    @cached_property
    def alphabet(self) -> str:
        return "".join(sorted(set(string.ascii_lowercase + "".join(self.guesses))))

    @cached_property
    def _scrambled(self) -> list[str]:
        return sorted(self.targets, key=lambda word: hashlib.sha256(word.encode()).digest())

    @cached_property
    def solver(self) -> Solver:
        return Solver(self.targets, self.guesses)


@lru_cache(maxsize=16)
def lexicon_of(length: int, targets: tuple[str, ...] | None, guesses: tuple[str, ...] | None) -> Lexicon:
    """Return the words of one length, from the user's lists or the built-in ones. `targets` defaults to `guesses`."""

    def words(given: tuple[str, ...] | None, built_in: str) -> list[str]:
        if given is not None:
            return [word for word in given if len(word) == length]
        if length not in BUILT_IN_LENGTHS:
            return []
        return (Path(__file__).parent / "words" / f"{built_in}-{length}.txt").read_text("ascii").split()

    return Lexicon(words(targets or guesses, "targets"), words(guesses, "guesses"))


class WordRules(FileRules):
    """Reads files of words. A task is a single word, so a title can be recognised, and one line may list several."""

    headings = ("word", "words", "target", "targets", "answer", "answers", "secret", "solution", "guess", "guesses")

    def may_be_task(self, text: str) -> bool:
        return text.isalpha() and text.casefold() != "wordle"

    def listed(self, entries: list[Entry], file: str) -> list[Entry]:
        entries = [entry for entry in entries if entry.text.strip(",;") and not is_comment(entry.text)]
        words = [word.strip('"') for word in re.findall(r"[^\s,;]+", entries[0].text)] if len(entries) == 1 else []
        if words and all(word.isalpha() and len(word) == len(words[0]) for word in words):
            entries = [Entry(entries[0].line, word) for word in words]
        entries = [Entry(e.line, word[2]) if (word := _DRESSED_WORD.fullmatch(e.text)) else e for e in entries]
        return entries[self._heading_lines(entries, file) :]

    def completed(self, rows: list[TaskRow], path: Path | None) -> list[TaskRow]:
        """Rename a table's column of secrets, such as `Word`, to the task's field."""
        for index, row in enumerate(rows):
            if row.header_place and isinstance(row.value, dict) and row.env in (None, "wordle"):
                names = [name for name in row.value if fold(name) in (fold(_FIELD), *self.headings)]
                if len(names) == 1:
                    rows[index] = row._replace(value={_FIELD if n == names[0] else n: v for n, v in row.value.items()})
        return rows

    def _heading_lines(self, entries: list[Entry], file: str) -> int:
        """Count the leading entries that are a title or a heading."""
        start = next((index for index, entry in enumerate(entries) if entry.text.isalpha()), 0)
        titles, words = entries[:start], [entry.text for entry in entries[start:]]
        if start > 5 or any(" " in word for word in words):
            return 0
        set_apart = bool(titles) and " " in titles[-1].text and entries[start].line > titles[-1].line + 1
        if titles and not set_apart and not any(_TITLE.search(title.text) for title in titles):
            return 0
        if len(words) < 2 or words[0].casefold() not in self.headings or words[0].casefold() == "guess":
            return start
        if any(len(word) == len(words[0]) for word in words[1:]):
            raise heading_or_entry(entries[start], file)
        return start + 1


def read_word_list(source: list[str] | str, option: str, one_length: bool) -> tuple[str, ...]:
    """Return the words of a list or a file, or raise a UsageError that names the first bad entry."""
    if isinstance(source, str):
        entries = [(row.place, _word_of(row)) for row in read_tasks(source, TaskFields([_FIELD], WordRules()))]
    else:
        entries = [(f"{option}, item {number}", text) for number, text in enumerate(source, 1)]
    if not entries:
        raise UsageError(f"The list of {option} is empty.")
    words = tuple(normal_word(text) for _, text in entries)
    usual = Counter(map(len, words)).most_common(1)[0][0]
    for (place, text), word in zip(entries, words, strict=True):
        if not word.isalpha() or len(word) > MAX_WORD_LENGTH:
            raise UsageError(f"{place}: {text[:40]!r} is not one word of up to {MAX_WORD_LENGTH} letters.")
        if one_length and len(word) != usual:
            raise UsageError(
                f"{place}: {word!r} has {len(word)} letters, and most of the list {usual}. "
                "Mend it, or set `word_length` to use only the words of one length."
            )
    return words


def _word_of(row: TaskRow) -> str:
    if not isinstance(row.value, dict):
        return str(row.value)
    words = [value for name, value in row.value.items() if fold(name) in (fold(_FIELD), *WordRules.headings)]
    if len(words) != 1 or not isinstance(words[0], str):
        raise UsageError(f"{row.place}: cannot tell which field holds the word. Call that one, and no other, `word`.")
    return words[0]
