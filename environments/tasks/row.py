"""A task as it was read, and how its field names compare with an environment's."""

import difflib
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from tokengym.environments.core.messages import Task
from tokengym.environments.core.names import usual_name


class TaskRow(NamedTuple):
    place: str
    """Such as "tasks.csv, line 3"."""
    value: Task | str | int | float
    """Its fields, or the one value of a plain list."""
    header_place: str = ""
    """Where a table names its fields."""

    @property
    def env(self) -> str | None:
        """The environment that the row names, in a mixed run."""
        fields = self.value if isinstance(self.value, dict) else {}
        name = next((str(value) for key, value in fields.items() if fold(key) == "env" and value), "")
        return usual_name(name) or None


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """What "Max Turns", "maxTurns" and "max_turns" have in common."""
    return re.sub(r"[\s_\-\u200b]+", "", name).casefold()


def misspelt(name: str, fields: Iterable[str]) -> str | None:
    """The field that `name` is a slip for, if any. "request_id" is a name of its own, and no slip for "request"."""
    folded, words = fold(name), re.split(r"[\s_-]+", name.strip().casefold())
    others = {fold(field): field for field in fields if fold(field) != "".join(words[:-1])}
    if len(folded) > 2 * max(map(len, others), default=0):
        return None
    swapped = [other for other in others if sorted(other) == sorted(folded) and other[0] == folded[0]]
    nearest = swapped or difflib.get_close_matches(folded, others, n=1, cutoff=0.8)
    return others[nearest[0]] if nearest else None
