"""Finds what a model does more or less often than before: its tools, its arguments and its phrases.

Each is counted once for an episode that has it. Words and pairs of words are counted first, and those whose share
moved most are then grown into the longest phrase that nearly the same episodes have.
"""

import math
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Literal, NamedTuple

from msgspec import Struct

from tokengym.sdk.records.lines import with_tree
from tokengym.sdk.records.search import plain_value
from tokengym.sdk.records.trajectory import Trajectory
from tokengym.sdk.records.transcript import Place, entries
from tokengym.sdk.report.digest import Digest

Kind = Literal["tool", "argument", "phrase"]

_MOST_EPISODES, _MOST_TOKENS = 2000, 1_000_000
_LISTED = 8
"""Of each kind, and of the phrases in each place."""
_TRIED = 60
_LEAST_MOVE = 0.01
_STANDARD_ERRORS = 1.5
"""A move must be larger than this many, which the words of one or two tasks never are."""
_ALIKE = 0.9
_LONGEST = 80
_WORDS = re.compile(r"\w+|[^\w\s]+")
_PAIRS = re.compile(r"(?=\b(\w+[^\w\n]{1,4}\w+))")
_INSIDE_A_WORD = re.compile(r"\w\w")
_NEXT_WORD = re.compile(r"[^\S\n]*(?:\w+|\S)")


class Change(Struct):
    """Something that the model does in another share of the second run's episodes than of the first's."""

    kind: Kind
    text: str
    within: Place
    """`batch.search(text, within=within)` gives its episodes, and any that have it inside a longer word."""
    first: float
    second: float
    """These two are the shares of episodes that have it."""
    reward_with: float | None
    reward_without: float | None
    """These two are mean rewards, over the episodes of both runs."""
    advantage: float | None
    """The mean advantage of the episodes that have it, in groups where some do not. Training favours it if above 0."""


class Behaviour(Struct):
    """What changed between two runs, with the largest move first."""

    episodes: tuple[int, int] = (0, 0)
    """How many episodes of each run were read. Those of a large run are a sample of its tasks."""
    changes: list[Change] = []


class _Feature(NamedTuple):
    kind: Kind
    within: Place
    text: str


class _Episode:
    """What the model wrote in one episode, in lower case."""

    def __init__(self, record: Trajectory, side: int) -> None:
        self.side, self.task, self.reward = side, record.task_id, record.reward
        self.group = side, record.run_id, record.group
        self.calls: set[_Feature] = set()
        texts: dict[Place, list[str]] = {"said": [], "thought": [], "called": []}
        for part in (part for entry in entries(with_tree(record)) for part in entry.parts if part.place in texts):
            if part.kind != "call":
                texts[part.place].append(part.text)
                continue
            self.calls.add(_Feature("tool", "called", f"{part.tool}("))
            for name, value in part.arguments().items():
                self.calls.add(_Feature("argument", "called", f"{part.tool}({name}="))
                if len(value) <= _LONGEST:
                    self.calls.add(_Feature("argument", "called", f"{part.tool}({name}={value})"))
                texts["called"].append(plain_value(value))
        self.texts = {place: "\n".join(each).lower() for place, each in texts.items()}

    def features(self, kind: Kind, within: Place) -> set[str]:
        if kind == "phrase":
            return {*_WORDS.findall(self.texts[within]), *_PAIRS.findall(self.texts[within])}
        return {call.text for call in self.calls if call.kind == kind}


def sample_to_read(episodes: Sequence[Digest]) -> list[int]:
    """Choose whole groups of the main seat, up to a budget. Two runs of the same tasks choose the same ones."""
    own = [number for number, episode in enumerate(episodes) if not episode.seat and episode.turns]
    own.sort(key=lambda number: (zlib.crc32(episodes[number].task_id.encode()), episodes[number].group))
    tokens = 0
    for count, number in enumerate(own):
        if (count >= _MOST_EPISODES or tokens >= _MOST_TOKENS) and episodes[number].group != episodes[
            own[count - 1]
        ].group:
            return sorted(own[:count])
        tokens += episodes[number].sampled_tokens
    return sorted(own)


def compare_behaviour(first: Iterable[Trajectory], second: Iterable[Trajectory]) -> Behaviour:
    """List the tools, arguments and phrases whose share of episodes moved most. The runs need share no task."""
    sides = [[_Episode(record, side) for record in records] for side, records in enumerate((first, second))]
    sizes, episodes = (len(sides[0]), len(sides[1])), sides[0] + sides[1]
    if not all(sizes):
        return Behaviour(sizes)
    listed: dict[_Feature, set[_Episode]] = {}
    searches: list[tuple[Kind, Place]] = [("tool", "called"), ("argument", "called")]
    searches += [("phrase", "called"), ("phrase", "said"), ("phrase", "thought")]
    for kind, within in searches:
        room = len(listed) + _LISTED
        for text in _moved_most(sides, kind, within):
            feature = _Feature(kind, within, text)
            holders = _holders(feature, episodes)
            if kind == "phrase" and not _repeats(feature, holders, listed):
                feature = feature._replace(text=_grown(feature, [each for each in episodes if each in holders]))
                holders = _holders(feature, episodes)
            if holders and not _repeats(feature, holders, listed):
                listed[feature] = holders
            if len(listed) == room:
                break
    changes = [_change(feature, holders, sides) for feature, holders in listed.items()]
    return Behaviour(sizes, sorted(changes, key=lambda change: -abs(change.second - change.first)))


def _moved_most(sides: list[list[_Episode]], kind: Kind, within: Place) -> list[str]:
    """Rank features by how far their share moved, less what the draw of tasks could explain."""
    before, after = (_Shares(side, kind, within) for side in sides)
    ranked = []
    for text in before.counts.keys() | after.counts.keys():
        move = abs(after.share(text) - before.share(text))
        if move >= _LEAST_MOVE and before.counts[text] + after.counts[text] > 1:
            surplus = move - _STANDARD_ERRORS * math.sqrt(before.variance(text) + after.variance(text))
            if surplus > 0:
                ranked.append((-surplus, -len(text), text))
    return [text for _, _, text in sorted(ranked)[:_TRIED]]


class _Shares:
    """The share of one run's episodes that have each feature, and its variance with tasks as the independent unit."""

    def __init__(self, episodes: list[_Episode], kind: Kind, within: Place) -> None:
        tasks: dict[str, list[_Episode]] = {}
        for episode in episodes:
            tasks.setdefault(episode.task, []).append(episode)
        units = list(tasks.values()) if len(tasks) > 1 else [[episode] for episode in episodes]
        self._total, self._squared_sizes = len(episodes), sum(len(unit) ** 2 for unit in units)
        self.counts, self._squares, self._by_size = Counter[str](), Counter[str](), Counter[str]()
        for unit in units:
            for text, count in Counter(text for each in unit for text in each.features(kind, within)).items():
                self.counts[text] += count
                self._squares[text] += count * count
                self._by_size[text] += count * len(unit)

    def share(self, text: str) -> float:
        return self.counts[text] / self._total

    def variance(self, text: str) -> float:
        share = self.share(text)
        deviations = self._squares[text] - 2 * share * self._by_size[text] + share**2 * self._squared_sizes
        return max(deviations, 0) / self._total**2


def _holders(feature: _Feature, episodes: Iterable[_Episode]) -> set[_Episode]:
    if feature.kind != "phrase":
        return {episode for episode in episodes if feature in episode.calls}
    return {episode for episode in episodes if _find(feature.text, episode.texts[feature.within]) >= 0}


def _find(phrase: str, text: str) -> int:
    """Return where a phrase first stands other than inside a longer word, or -1."""
    start = text.find(phrase)
    while start >= 0:
        before, after = text[start - 1 : start], text[start + len(phrase) : start + len(phrase) + 1]
        if not _INSIDE_A_WORD.match(before + phrase[0]) and not _INSIDE_A_WORD.match(phrase[-1] + after):
            break
        start = text.find(phrase, start + 1)
    return start


def _grown(feature: _Feature, holders: list[_Episode]) -> str:
    """Add a word at a time to either end of a phrase, for as long as nearly all its episodes still have it."""
    texts = [episode.texts[feature.within] for episode in holders[:: max(len(holders) // 40, 1)]]
    phrase = feature.text
    while longer := next((each for each in _one_word_longer(phrase, texts[:3]) if _most_have(each, texts)), None):
        phrase = longer
    return phrase


def _one_word_longer(phrase: str, examples: list[str]) -> Iterator[str]:
    for text in examples:
        if (start := _find(phrase, text)) >= 0 and len(phrase) < _LONGEST:
            if after := _NEXT_WORD.match(text, start + len(phrase)):
                yield phrase + after[0]
            if before := _NEXT_WORD.match(text[max(start - _LONGEST, 0) : start][::-1]):
                yield before[0][::-1] + phrase


def _most_have(phrase: str, texts: list[str]) -> bool:
    return sum(_find(phrase, text) >= 0 for text in texts) >= _ALIKE * len(texts)


def _repeats(feature: _Feature, holders: set[_Episode], listed: dict[_Feature, set[_Episode]]) -> bool:
    """Tell whether a feature only repeats a listed one: it has nearly the same episodes, and no other words."""
    for other, theirs in listed.items():
        is_part = feature.text.lower() in other.text.lower()
        is_usual_argument = feature.text.endswith("=") and feature.text.startswith(other.text)
        is_alike = len(holders & theirs) >= _ALIKE * len(holders | theirs)
        if feature.within == other.within and (is_part or is_usual_argument) and is_alike:
            return True
    return False


def _change(feature: _Feature, holders: set[_Episode], sides: list[list[_Episode]]) -> Change:
    groups: dict[object, tuple[list[float], list[float]]] = {}
    for episode in sides[0] + sides[1]:
        if episode.reward is not None:
            groups.setdefault(episode.group, ([], []))[episode not in holders].append(episode.reward)
    advantages = [
        reward - (sum(having + lacking) - reward) / (len(having + lacking) - 1)
        for having, lacking in groups.values()
        if lacking
        for reward in having
    ]
    first, second = (sum(episode in holders for episode in side) / len(side) for side in sides)
    rewards = [[reward for group in groups.values() for reward in group[index]] for index in (0, 1)]
    reward_with, reward_without, advantage = (fmean(each) if each else None for each in (*rewards, advantages))
    return Change(feature.kind, feature.text, feature.within, first, second, reward_with, reward_without, advantage)
