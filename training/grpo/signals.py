"""Holds back Ctrl-C and SIGTERM while a run changes or saves its weights, so that it stops between two steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType


class Signals:
    def __init__(self) -> None:
        self.received = False
        """Whether someone has asked this process to stop."""
        self.forced = False
        """Whether a second Ctrl-C has broken into work that was not to be interrupted."""
        self._interruptible = False

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Note a signal that comes during this block, and raise nothing outside `interruptible`."""
        with ExitStack() as stack:
            # Python gives signals to the main thread alone.
            if threading.current_thread() is threading.main_thread():
                for number in signal.SIGINT, signal.SIGTERM:
                    stack.callback(signal.signal, number, signal.signal(number, self._handle))
            yield

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Raise KeyboardInterrupt as soon as a signal comes, or now if one has come already."""
        try:
            self._interruptible = True
            if self.received:
                raise KeyboardInterrupt
            yield
        finally:
            self._interruptible = False

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        is_repeated, self.received = self.received, True
        if is_repeated and number == signal.SIGTERM:
            return  # a scheduler and a launcher may each send one, and neither means to give up the checkpoint
        if self._interruptible or is_repeated:
            self.forced = not self._interruptible
            raise KeyboardInterrupt
