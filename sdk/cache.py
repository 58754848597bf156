"""A cache whose memory is bounded, and whose hits cost one dictionary look-up."""

from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

ENTRY_COST = 64
"""What an entry costs beyond its text, where sizes are counted in characters."""


class Cache(dict[Key, Value]):
    """Forgets everything when full. What is still in use comes back after one miss, so hits need no bookkeeping."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._used = 0

    def keep(self, key: Key, value: Value, size: int = 1) -> Value:
        if size <= self._capacity:
            if self._used + size > self._capacity:
                self.clear()
                self._used = 0
            self._used += size
            self[key] = value
        return value
