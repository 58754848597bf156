"""Reads what a warm start imitates: the user's conversations, saved episodes, or the solver's."""

import contextlib
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tokengym import sdk
from tokengym.environments.tasks.reading import open_tasks
from tokengym.errors import TemplateError, UsageError, unknown_name
from tokengym.sdk.flatten import without_nulls
from tokengym.sdk.records.files import GZIP_START
from tokengym.sdk.records.trajectory import held_segments
from tokengym.training.grpo.config import WarmStart
from tokengym.training.grpo.games import Games
from tokengym.training.grpo.monitor import summarize
from tokengym.training.grpo.run_folder import by_step

Example = tuple[str, Any]
"""A conversation or an episode, after the place where a user would find it."""

_AT_ONCE = 4096
_PLAYED_AT_ONCE = 16384
"""An environment makes its tasks afresh for each batch, so only a list that fits in one is played without repeats."""
_EPISODE_START = b'{"format":'


def read_examples(source: str, min_reward: float | None) -> Iterator[Example]:
    """Yield the conversations of a file or a data set, or those of its saved episodes that are fit to imitate."""
    path = Path(source).expanduser()
    files = list(by_step(path, suffix=".jsonl.gz").values()) or ([path] if _holds_episodes(path) else [])
    for file in files:
        for number, episode in enumerate(sdk.load(file, stream=True), 1):
            # A reply that was cut off would be rendered as finished, and teach the model to stop there.
            if _earned(episode, min_reward) and episode.stop_reason not in ("length", "context"):
                yield f"{file}, episode {number}", episode
    if not files:
        if min_reward is not None:
            raise UsageError(f"`warm_start.min_reward` chooses among saved episodes, and {source} holds none.")
        is_table = path.suffix == ".parquet" or (path.is_dir() and any(path.rglob("*.parquet")))
        yield from ((row.place, without_nulls(row.value) if is_table else row.value) for row in open_tasks(path).scan())


def demonstrations(games: Games, settings: WarmStart) -> Iterator[Example]:
    """Yield the solver's episodes. Raises if all fail, or if they lack a metric that `until` waits for."""
    for first in range(0, settings.episodes, _PLAYED_AT_ONCE):
        count = min(settings.episodes - first, _PLAYED_AT_ONCE)
        batch = games.play(sdk.Policy.solver(), "demonstrations", count, first)
        summarize(batch)
        check_goals(batch, settings)
        yield from (("A demonstration", episode) for episode in batch if _earned(episode, settings.min_reward))


def check_goals(batch: sdk.Batch, settings: WarmStart) -> None:
    """Refuse a metric in `until` that these episodes do not have."""
    known = {"reward"}.union(*(episode.metrics for episode in batch))
    for name in settings.until.keys() - known:
        raise unknown_name("metric in warm_start.until:", name, known)


def flattened(
    examples: Iterable[Example], flatten: Callable[[list[Any]], sdk.Batch], longest: int | None
) -> list[sdk.Trajectory]:
    """Return each example's tokens, as a record without the messages, which would take most of the memory."""
    records, examples = [], iter(examples)
    while chunk := list(itertools.islice(examples, _AT_ONCE)):
        for (place, _), record in zip(chunk, _naming_the_fault(chunk, flatten), strict=True):
            lengths = [len(segment.token_ids) for segment in held_segments(record)]
            if longest and max(lengths, default=0) > longest:
                raise UsageError(f"{place} has {max(lengths):,} tokens, and the model's context holds {longest:,}.")
            if lengths:
                records.append(replace(record, task={}, messages=[], turns=[], tools=[], final=None))
    if not records:
        raise UsageError("The warm start has nothing to imitate. Check `warm_start.data` and `warm_start.min_reward`.")
    return records


def _naming_the_fault(chunk: list[Example], flatten: Callable[[list[Any]], sdk.Batch]) -> sdk.Batch:
    """Flatten all at once, which is quick. If that fails, halve them until one example is to blame."""
    try:
        return flatten([example for _, example in chunk])
    except (UsageError, TemplateError) as error:
        if len(chunk) == 1:
            raise UsageError(f"{chunk[0][0]}: {str(error).replace('Conversation 0', 'It', 1)}") from None
    half = len(chunk) // 2
    return _naming_the_fault(chunk[:half], flatten) + _naming_the_fault(chunk[half:], flatten)


def _earned(episode: sdk.Trajectory, min_reward: float | None) -> bool:
    return episode.reward is not None and (min_reward is None or episode.reward >= min_reward)


def _holds_episodes(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(4096)
    with contextlib.suppress(zlib.error):  # The reader of the whole file then names the damage.
        start = zlib.decompressobj(wbits=31).decompress(start, 16) if start.startswith(GZIP_START) else start
    return start.startswith(_EPISODE_START)
