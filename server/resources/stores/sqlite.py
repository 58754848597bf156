"""Keeps sessions in a SQLite file, for the workers of one machine. A commit survives the death of any of them."""

import asyncio
import os
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from tokengym.errors import UsageError
from tokengym.serving.guards import Refusal

T = TypeVar("T")

SCHEMA_VERSION = 1
_BUSY_SECONDS = 3.0
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS tokengym_sessions (
    key TEXT PRIMARY KEY, revision INTEGER NOT NULL, live INTEGER NOT NULL, deadline REAL NOT NULL, data BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS tokengym_deadlines ON tokengym_sessions (live, deadline);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""
_COUNT = "SELECT count(*) FROM tokengym_sessions WHERE live = 1 AND deadline > ?"


class SqliteDatabase:
    def __init__(self, path: Path) -> None:
        self._thread = ThreadPoolExecutor(1, "tokengym-sqlite")
        self._path = path
        self._connection: sqlite3.Connection | None = None
        try:
            os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))  # it holds every secret and session ID
            self._create().close()
        except (sqlite3.Error, OSError) as error:
            raise UsageError(
                f"Cannot use {path.absolute()} as the store: {error}. "
                "A relative path is sqlite:///file.db, and an absolute one sqlite:////folder/file.db."
            ) from None

    async def load(self, key: str) -> tuple[int, bytes] | None:
        query = "SELECT revision, data FROM tokengym_sessions WHERE key = ? AND deadline > ?"
        row: tuple[int, bytes] | None = await self._run(lambda db: db.execute(query, (key, time.time())).fetchone())
        return row

    async def save(
        self, key: str, revision: int, data: bytes, live: bool, seconds: float, capacity: int
    ) -> bool | None:
        def replace(db: sqlite3.Connection) -> bool | None:
            now = time.time()
            row = (revision + 1, live, now + seconds, data, key)
            if revision:
                columns = "revision = ?, live = ?, deadline = ?, data = ?"
                update = f"UPDATE tokengym_sessions SET {columns} WHERE key = ? AND revision = ?"
                return db.execute(update, (*row, revision)).rowcount == 1
            with db:
                db.execute("BEGIN IMMEDIATE")
                if db.execute("SELECT 1 FROM tokengym_sessions WHERE key = ? AND deadline > ?", (key, now)).fetchone():
                    return False
                if live and db.execute(_COUNT, (now,)).fetchone()[0] >= capacity:
                    return None
                db.execute(
                    "REPLACE INTO tokengym_sessions (revision, live, deadline, data, key) VALUES (?,?,?,?,?)", row
                )
                return True

        return await self._run(replace)

    async def count(self) -> int:
        return await self._run(lambda db: int(db.execute(_COUNT, (time.time(),)).fetchone()[0]))

    async def take_expired(self, limit: int) -> list[bytes]:
        def take(db: sqlite3.Connection) -> list[bytes]:
            now = time.time()
            with db:
                db.execute("BEGIN IMMEDIATE")
                db.execute("DELETE FROM tokengym_sessions WHERE live = 0 AND deadline <= ?", (now,))
                query = "SELECT key, data FROM tokengym_sessions WHERE live = 1 AND deadline <= ? LIMIT ?"
                rows = db.execute(query, (now, limit)).fetchall()
                db.executemany("DELETE FROM tokengym_sessions WHERE key = ?", [row[:1] for row in rows])
            return [data for _, data in rows]

        return await self._run(take)

    async def close(self) -> None:
        if self._connection:
            await self._run(lambda db: db.close())
            self._connection = None

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(self._path, timeout=_BUSY_SECONDS, isolation_level=None)
        db.execute("PRAGMA synchronous = NORMAL")
        return db

    def _create(self) -> sqlite3.Connection:
        db = self._connect()
        version = db.execute("PRAGMA user_version").fetchone()[0]
        if version == 0:
            _use_write_ahead_log(db)
            db.executescript(_SCHEMA)
        elif version != SCHEMA_VERSION:
            raise UsageError(f"{self._path} has schema {version}; this tokengym reads {SCHEMA_VERSION}. Upgrade it.")
        return db

    async def _run(self, job: Callable[[sqlite3.Connection], T]) -> T:
        asked = time.monotonic()

        def on_thread() -> T:
            if time.monotonic() - asked > _BUSY_SECONDS:  # or each in the queue would wait out a lock in turn
                raise sqlite3.OperationalError("database is locked")
            self._connection = self._connection or self._connect()
            return job(self._connection)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, on_thread)
        except sqlite3.Error as error:
            raise Refusal("store_down", f"The session store is down: {error}.") from error


def _use_write_ahead_log(db: sqlite3.Connection) -> None:
    """Turn the write-ahead log on. Workers start together, and SQLite does not wait for this lock, so it is retried."""
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)
