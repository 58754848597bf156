"""Opens the store in which sessions are kept: `memory`, `sqlite:///file` or `redis://host`."""

from pathlib import Path

from tokengym.errors import UsageError, require_extra
from tokengym.server.resources.hosted import HostedEnv
from tokengym.server.resources.settings import Settings
from tokengym.server.resources.stores.base import Store
from tokengym.server.resources.stores.memory import MemoryStore
from tokengym.server.resources.stores.shared import SharedStore


def store_kind(url: str) -> str:
    """Return what may be shown of a store's URL, which can hold a password."""
    return url.partition(":")[0].lower()


def check_workers(url: str, workers: int) -> None:
    if workers > 1 and store_kind(url) == "memory":
        raise UsageError(
            f"{workers} workers cannot share the memory store: each would know only its own sessions. "
            "Use one worker, or set --store (TOKENGYM_STORE) to sqlite:///sessions.db or redis://HOST."
        )


def open_store(settings: Settings, hosted: dict[str, HostedEnv]) -> Store:
    kind, address = store_kind(settings.store), settings.store.partition("://")[2]
    if kind == "memory":
        return MemoryStore(settings, hosted)
    if kind == "sqlite":
        from tokengym.server.resources.stores.sqlite import SqliteDatabase

        if not address.startswith("/") or address in ("/", "/:memory:"):
            raise UsageError("A SQLite store names a file: sqlite:///relative.db or sqlite:////absolute/path.db.")
        return SharedStore(settings, hosted, SqliteDatabase(Path(address[1:]).expanduser()))
    if kind in ("redis", "rediss", "valkey", "valkeys"):
        require_extra("redis", "redis")
        from tokengym.server.resources.stores.redis import RedisDatabase

        return SharedStore(settings, hosted, RedisDatabase(f"{kind.replace('valkey', 'redis')}://{address}"))
    raise UsageError(f"Unknown store {kind!r}. Use memory, sqlite:///sessions.db or redis://HOST:PORT.")
