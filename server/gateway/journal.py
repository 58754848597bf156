"""Notes the open sessions beside the output file, so that a gateway knows after a restart which ones it has lost."""

import contextlib
import hashlib
import time
from pathlib import Path

import msgspec

from tokengym.environments.core.messages import Message
from tokengym.sdk.chat_api.errors import log

_KEPT_SECONDS = 7 * 24 * 3600


class Journal:
    """Keeps one small file for each open session, which holds a digest of its first request."""

    def __init__(self, out: Path | None) -> None:
        self._folder = out.with_name(f".{out.name}.sessions") if out and out.is_file() else None
        for file in self._folder.glob("*") if self._folder else ():
            with contextlib.suppress(OSError):
                if time.time() - file.stat().st_mtime > _KEPT_SECONDS:
                    file.unlink()

    def is_open(self, id_: str) -> bool:
        return self._folder is not None and (self._folder / _digest(id_)).exists()

    def open(self, id_: str, first_messages: list[Message]) -> bool:
        """Note a session. Return True if it was open already, and this request does not simply start it again."""
        if self._folder is None:
            return False
        file, opening = self._folder / _digest(id_), _digest(first_messages)
        try:
            if file.exists():
                return file.read_text() != opening
            while not file.exists():
                self._folder.mkdir(exist_ok=True)
                with contextlib.suppress(FileNotFoundError):  # another worker has just removed the empty folder
                    file.write_text(opening)
        except OSError as error:
            log.warning("Cannot note a session in %s, so a restart may go unnoticed: %s", self._folder, error.strerror)
        return False

    def close(self, id_: str) -> None:
        if self._folder:
            with contextlib.suppress(OSError):
                (self._folder / _digest(id_)).unlink()
                self._folder.rmdir()  # if that was the last


def _digest(value: object) -> str:
    return hashlib.blake2b(msgspec.json.encode(value), digest_size=16).hexdigest()
