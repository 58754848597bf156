"""Finds what a model does more or less often than before: its tools, its arguments and its phrases.

Each of those is a feature, and is counted once for an episode that has it. Words and pairs of words are counted first.
Those whose share of episodes moved most are then grown into the longest phrase that nearly the same episodes have.
"""

import math
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from os.path import commonprefix
from statistics import fmean
from typing import Literal, NamedTuple

from msgspec import Struct

from tokengym.sdk.records.branches import with_tree
from tokengym.sdk.records.credit import grouped, leave_one_out
from tokengym.sdk.records.search import Within, plain_value
from tokengym.sdk.records.trajectory import Trajectory
from tokengym.sdk.records.transcript import Place, entries
from tokengym.sdk.report.digest import Digest

Kind = Literal["tool", "argument", "phrase"]

_MOST_EPISODES, _MOST_TOKENS = 2000, 1_000_000
_LISTED = 8
"""How many tools and how many arguments are listed, and how many phrases from each part of a reply."""
_UNSURE_LISTED = 3
_REWARDED = 2
"""How many standard errors from 0 an advantage must be to count as clear."""
_LEAST_MOVE, _LARGE_MOVE = 0.01, 0.3
_STANDARD_ERRORS = 1.5
"""How many standard errors a share must move at least. The words of just one or two tasks never move that far."""
_ALIKE = 0.9
"""Two sets of episodes or tasks count as the same if they overlap by this much."""
_LONGEST = 80
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3\U00020000-\U0003ffff"
"""Each character of Thai, Lao, Burmese, Khmer, Japanese, Chinese and Korean counts as a word."""
_LETTER = rf"[^\W{_UNSPACED}]"
_WORD = rf"(?:(?<!{_LETTER}){_LETTER}++|[{_UNSPACED}])"
_WORDS = re.compile(rf"{_WORD}|[^\w\s]+")
_PAIRS = re.compile(rf"(?=({_WORD}[^\w\n]{{0,4}}{_WORD}))")
_INSIDE_A_WORD = re.compile(_LETTER * 2)
_NEXT_WORD = re.compile(rf"[^\S\n]*(?:{_LETTER}+|\S)")


class Change(Struct):
    """Something that the model does more often or less often in the second run than in the first."""

    kind: Kind
    """Whether it is a call of a tool, an argument of a call, or a phrase."""
    within: Within
    """The part of an episode in which it was found, as `Batch.search` names the parts."""
    text: str
    """The tool, argument or phrase, in lower case. `batch.search(text, within=within)` finds it, though also inside a
    longer word."""
    first: float
    """The share of the first run's episodes that have it."""
    second: float
    """The share of the second run's episodes that have it."""
    reward_with: float | None
    """The mean reward of the episodes that have it, in the run where it is commoner."""
    reward_without: float | None
    """The mean reward of that run's other episodes."""
    advantage: float | None
    """The mean advantage of the episodes that have it, in groups where some do not. Training favours it if above 0."""
    advantage_is_clear: bool
    """Whether the advantage is more than 2 standard errors from 0."""
    may_be_chance: bool
    """Whether it is listed only because it goes with high reward, as a hack does while it is still rare."""


class Behaviour(Struct):
    """What the model does differently in two runs."""

    episodes: tuple[int, int] = (0, 0)
    """How many episodes of each run were read. Those of a large run are a sample of its tasks."""
    changes: list[Change] = []
    """The changes, with the one whose share of episodes moved most first."""


class _Feature(NamedTuple):
    kind: Kind
    within: Place
    text: str


class _ModelOutput:
    """What the model wrote in one episode. Case is folded, as it is in a search."""

    def __init__(self, record: Trajectory, side: int) -> None:
        self.task, self.reward, self.advantage = record.task_id, record.reward, 0.0
        self.group = side, record.run_id, record.group
        self.calls: set[_Feature] = set()
        texts: dict[Place, list[str]] = {"said": [], "thought": [], "called": []}
        for part in (part for entry in entries(with_tree(record)) for part in entry.parts if part.place in texts):
            if part.kind != "call":
                texts[part.place].append(part.text)
                continue
            self.calls.add(_Feature("tool", "called", f"{part.tool}(".casefold()))
            for name, value in part.arguments().items():
                self.calls.add(_Feature("argument", "called", f"{part.tool}({name}=".casefold()))
                if len(value) <= _LONGEST:
                    self.calls.add(_Feature("argument", "called", f"{part.tool}({name}={value})".casefold()))
                texts["called"].append(plain_value(value))
        self.texts = {place: "\n".join(each).casefold() for place, each in texts.items()}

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
        is_enough = count >= _MOST_EPISODES or tokens >= _MOST_TOKENS
        if is_enough and episodes[number].group != episodes[own[count - 1]].group:
            return sorted(own[:count])
        tokens += episodes[number].sampled_tokens
    return sorted(own)


def compare_behaviour(first: Iterable[Trajectory], second: Iterable[Trajectory]) -> Behaviour:
    """List the tools, arguments and phrases whose share of episodes moved most. The runs need share no task."""
    sides = [[_ModelOutput(record, side) for record in records] for side, records in enumerate((first, second))]
    sizes, episodes = (len(sides[0]), len(sides[1])), sides[0] + sides[1]
    if not all(sizes):
        return Behaviour(sizes)
    _set_advantages(episodes)
    listed: dict[_Feature, set[_ModelOutput]] = {}
    changes = []
    searches: list[tuple[Kind, Place]] = [("tool", "called"), ("argument", "called")]
    searches += [("phrase", "called"), ("phrase", "said"), ("phrase", "thought")]
    for kind, within in searches:
        room = len(listed) + _LISTED
        passages: dict[str, float] = {}
        for text, move, may_be_chance in _moved_most(sides, kind, within):
            # The other words of a listed passage came and went with it.
            larger = [passage for passage, its_move in passages.items() if 0 < move / its_move <= 1 / _ALIKE]
            if any(_find(text, passage) >= 0 for passage in larger):
                continue
            feature = _Feature(kind, within, text)
            having = _episodes_with(feature, episodes)
            if kind == "phrase" and not _repeats(feature, having, listed):
                texts = [each.texts[within] for each in episodes if each in having]
                feature = feature._replace(text=_grown(text, texts[:: max(len(texts) // 40, 1)]))
                passage, is_pair = _passage(feature.text, texts), not _WORDS.fullmatch(text)
                # So did its pairs with whatever stood next to it. A neighbour that moved by itself is tried alone.
                if is_pair and any(other in passage and len(passage) <= len(other + text) for other in larger):
                    continue
                passages[passage] = move
                having = _episodes_with(feature, episodes)
            if having and not _repeats(feature, having, listed):
                listed[feature] = having
                changes.append(_change(feature, having, sides, may_be_chance))
            if len(listed) == room:
                break
    return Behaviour(sizes, sorted(changes, key=lambda change: -abs(change.second - change.first)))


def _moved_most(sides: list[list[_ModelOutput]], kind: Kind, within: Place) -> list[tuple[str, float, bool]]:
    """Return the features whose share moved, each with its move and whether that may be chance.

    First come a few that may be chance, but that grew and go with high reward. Then come those that clearly moved. The
    more features there are, the further one must move to count as clear.
    """
    tasks = [{episode.task for episode in side} for side in sides]
    by_task = len(tasks[0] & tasks[1]) < _ALIKE * len(tasks[0] | tasks[1])
    before, after = (_Shares(side, kind, within, by_task) for side in sides)
    counts = before.counts + after.counts
    texts = [text for text, count in counts.items() if count > 1 and text.strip(".,\u3002\uff0c")]
    by_chance = max(math.sqrt(2 * math.log(len(texts) + 1)), _STANDARD_ERRORS)
    spread = math.sqrt(fmean(episode.advantage**2 for episode in sides[1]))
    clear, rewarded = [], []
    for text in texts:
        move, error = after.share(text) - before.share(text), math.sqrt(before.variance(text) + after.variance(text))
        if abs(move) < _LEAST_MOVE or abs(move) <= _STANDARD_ERRORS * error:
            continue
        if abs(move) > by_chance * error or abs(move) >= _LARGE_MOVE:
            clear.append((-abs(move), -len(text), (text, move, False)))
        elif move > 0 and (gain := after.advantages[text] / math.sqrt(after.counts[text])) > _REWARDED * spread:
            rewarded.append((-gain, -len(text), (text, move, True)))
    return [moved for *_, moved in sorted(rewarded)[:_UNSURE_LISTED] + sorted(clear)]


class _Shares:
    """The share of one run's episodes that have each feature, and its variance.

    Where the runs played different tasks, a task's own words come and go with it, so tasks are the independent unit.
    """

    def __init__(self, episodes: list[_ModelOutput], kind: Kind, within: Place, by_task: bool) -> None:
        tasks = grouped(episodes, lambda episode: episode.task)
        units = list(tasks.values()) if by_task and len(tasks) > 1 else [[episode] for episode in episodes]
        self._total, self._squared_sizes = len(episodes), sum(len(unit) ** 2 for unit in units)
        self.counts, self._squares, self._by_size = Counter[str](), Counter[str](), Counter[str]()
        self.advantages = defaultdict[str, float](float)
        """The sum over the episodes that have each feature."""
        for unit in units:
            counts = Counter[str]()
            for episode in unit:
                counts.update(features := episode.features(kind, within))
                for text in features if episode.advantage else ():
                    self.advantages[text] += episode.advantage
            for text, count in counts.items():
                self.counts[text] += count
                self._squares[text] += count * count
                self._by_size[text] += count * len(unit)

    def share(self, text: str) -> float:
        return self.counts[text] / self._total

    def variance(self, text: str) -> float:
        share = self.share(text)
        deviations = self._squares[text] - 2 * share * self._by_size[text] + share**2 * self._squared_sizes
        # A few tasks can agree by luck, so the variance is never taken as less than that of independent episodes.
        return max(deviations / self._total, share * (1 - share)) / self._total


def _episodes_with(feature: _Feature, episodes: Iterable[_ModelOutput]) -> set[_ModelOutput]:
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


def _grown(phrase: str, texts: list[str]) -> str:
    """Add a word at a time to either end of a phrase, for as long as nearly all its episodes still have it."""
    while longer := next((each for each in _one_word_longer(phrase, texts[:3]) if _most_have(each, texts)), None):
        phrase = longer
    return phrase


def _passage(phrase: str, texts: list[str]) -> str:
    """Return a phrase with all the text, however long, that stands around it in nearly all the texts that have it."""
    cuts = [(text[:at][::-1], text[at:]) for text in texts if (at := _find(phrase, text)) >= 0]
    odd = len(cuts) // 20  # Sorting puts the texts that differ from the rest at the two ends.
    usual = (sorted(cut[side] for cut in cuts)[odd : len(cuts) - odd] for side in (0, 1))
    before, after = map(commonprefix, usual)
    return before[::-1] + after


def _one_word_longer(phrase: str, examples: list[str]) -> Iterator[str]:
    for text in examples:
        if (start := _find(phrase, text)) >= 0 and len(phrase) < _LONGEST:
            if after := _NEXT_WORD.match(text, start + len(phrase)):
                yield phrase + after[0]
            if before := _NEXT_WORD.match(text[max(start - _LONGEST, 0) : start][::-1]):
                yield before[0][::-1] + phrase


def _most_have(phrase: str, texts: list[str]) -> bool:
    return sum(_find(phrase, text) >= 0 for text in texts) >= _ALIKE * len(texts)


def _repeats(feature: _Feature, having: set[_ModelOutput], listed: dict[_Feature, set[_ModelOutput]]) -> bool:
    """Tell whether a feature adds nothing to a listed one, because it has nearly the same episodes and no new words."""
    for other, theirs in listed.items():
        is_part = feature.text in other.text
        is_usual_argument = feature.text.endswith("=") and feature.text.startswith(other.text)
        is_alike = len(having & theirs) >= _ALIKE * len(having | theirs)
        if feature.within == other.within and (is_part or is_usual_argument) and is_alike:
            return True
    return False


def _scored_groups(episodes: list[_ModelOutput]) -> Iterable[list[_ModelOutput]]:
    return grouped([each for each in episodes if each.reward is not None], lambda each: each.group).values()


def _set_advantages(episodes: list[_ModelOutput]) -> None:
    for group in _scored_groups(episodes):
        rewards = {index: episode.reward or 0.0 for index, episode in enumerate(group)}
        for index, advantage in leave_one_out(rewards, normalize=False).items():
            group[index].advantage = advantage


def _change(
    feature: _Feature, having: set[_ModelOutput], sides: list[list[_ModelOutput]], may_be_chance: bool
) -> Change:
    first, second = (sum(episode in having for episode in side) / len(side) for side in sides)
    # Over both runs, whatever grew while the reward rose would seem to be rewarded.
    commoner = sides[second > first]
    rewards = (
        [episode.reward for episode in commoner if episode.reward is not None and (episode in having) is has]
        for has in (True, False)
    )
    reward_with, reward_without = (fmean(each) if each else None for each in rewards)
    advantage, is_clear = _advantage(having, sides[0] + sides[1])
    kind, text = feature.kind, feature.text
    within: Within = "arguments" if (kind, feature.within) == ("phrase", "called") else feature.within
    return Change(kind, within, text, first, second, reward_with, reward_without, advantage, is_clear, may_be_chance)


def _advantage(having: set[_ModelOutput], episodes: list[_ModelOutput]) -> tuple[float | None, bool]:
    """Return the mean advantage of the episodes `having` a feature, and whether it is clearly not 0.

    Only groups in which some episodes lack the feature count. The standard error is what it would be if the feature
    fell on each group's episodes at random.
    """
    advantages, variance = [], 0.0
    for group in _scored_groups(episodes):
        own, size = [episode.advantage for episode in group if episode in having], len(group)
        if 0 < len(own) < size:
            advantages += own
            variance += len(own) * (size - len(own)) / (size - 1) * fmean(episode.advantage**2 for episode in group)
    return fmean(advantages) if advantages else None, abs(sum(advantages)) > _REWARDED * math.sqrt(variance)
