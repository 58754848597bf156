"""The one way to wait before another try: pauses that double, with jitter, and none shorter than a server asks for."""

import asyncio
import math
import random

LONGEST_ASKED_SECONDS = 600.0
_jitter = random.Random()


class Backoff:
    """The tries of one call. After each failure: `if not await backoff.wait(): raise`."""

    def __init__(self, first: float, longest: float = 10.0, *, retries: float = math.inf) -> None:
        self.failures = 0
        self._pause, self._longest, self._retries = first, longest, retries

    async def wait(self, asked: float | None = None) -> bool:
        """Pause, or return False at once if the retries are spent, or if the server has `asked` for too long a wait."""
        self.failures += 1
        if self.failures > self._retries or (asked or 0) > LONGEST_ASKED_SECONDS:
            return False
        pause, self._pause = self._pause, min(2 * self._pause, self._longest)
        await asyncio.sleep(max(0.75 * pause, asked or 0) + _jitter.uniform(0, pause / 2 + (asked or 0) / 10))
        return True
