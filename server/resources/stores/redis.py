"""Keeps sessions in Redis or Valkey, for workers on any machine. Each change is one script, on the database's clock."""

from collections.abc import Awaitable
from typing import Any

from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from tokengym.errors import UsageError
from tokengym.serving.guards import Refusal

_PREFIX = "tokengym:1:"
_LIVE = _PREFIX + "live"  # the keys of the live sessions, sorted by deadline
_TIMEOUT_SECONDS = 3.0
_NOW = "local time = redis.call('TIME'); local now = time[1] * 1000 + math.floor(time[2] / 1000)\n"
_LOAD = """
local found = redis.call('HMGET', KEYS[1], 'revision', 'data', 'deadline')
if found[1] and tonumber(found[3]) > now then return {found[1], found[2]} end
"""
# A live session's key outlasts its deadline by an hour, for a sweep to run the environment's close().
_SAVE = """
local revision, live, deadline = tonumber(ARGV[1]), ARGV[3] == '1', now + tonumber(ARGV[4])
local found = redis.call('HMGET', KEYS[1], 'revision', 'deadline')
if revision > 0 then
    if tonumber(found[1]) ~= revision then return 0 end
elseif found[1] and tonumber(found[2]) > now then return 0
elseif live and redis.call('ZCOUNT', KEYS[2], now + 1, '+inf') >= tonumber(ARGV[5]) then return -1 end
redis.call('HSET', KEYS[1], 'revision', revision + 1, 'data', ARGV[2], 'deadline', deadline)
redis.call('PEXPIREAT', KEYS[1], live and deadline + 3600000 or deadline)
if live then redis.call('ZADD', KEYS[2], deadline, KEYS[1]) else redis.call('ZREM', KEYS[2], KEYS[1]) end
return 1
"""
_COUNT = "return redis.call('ZCOUNT', KEYS[1], now + 1, '+inf')"
_TAKE_EXPIRED = """
local taken = {}
for _, key in ipairs(redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', now, 'LIMIT', 0, ARGV[1])) do
    taken[#taken + 1] = redis.call('HGET', key, 'data') or nil
    redis.call('DEL', key)
    redis.call('ZREM', KEYS[1], key)
end
return taken
"""


class RedisDatabase:
    def __init__(self, url: str) -> None:
        try:
            pool = BlockingConnectionPool.from_url(
                url,
                max_connections=64,
                timeout=_TIMEOUT_SECONDS,
                socket_timeout=_TIMEOUT_SECONDS,
                socket_connect_timeout=_TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 0),  # a save sent twice would look like a lost race, and step again
            )
        except ValueError as error:
            raise UsageError(f"The store's URL is not valid: {error}") from None
        self._redis = Redis.from_pool(pool)
        self._load, self._save, self._count, self._take_expired = (
            self._redis.register_script(_NOW + script) for script in (_LOAD, _SAVE, _COUNT, _TAKE_EXPIRED)
        )

    async def load(self, key: str) -> tuple[int, bytes] | None:
        try:
            found = await _ask(self._load([_PREFIX + key]))
        except Refusal as refusal:
            if "Timeout" in type(refusal.__cause__).__name__:
                raise
            found = await _ask(self._load([_PREFIX + key]))  # the connection may date from before a restart
        return (int(found[0]), found[1]) if found else None

    async def save(
        self, key: str, revision: int, data: bytes, live: bool, seconds: float, capacity: int
    ) -> bool | None:
        saved = await _ask(
            self._save([_PREFIX + key, _LIVE], [revision, data, int(live), int(seconds * 1e3), capacity])
        )
        return None if saved < 0 else bool(saved)

    async def count(self) -> int:
        return int(await _ask(self._count([_LIVE])))

    async def take_expired(self, limit: int) -> list[bytes]:
        return list(await _ask(self._take_expired([_LIVE], [limit])))

    async def close(self) -> None:
        await self._redis.aclose()


async def _ask(command: Awaitable[Any]) -> Any:
    try:
        return await command
    except (RedisError, OSError) as error:
        raise Refusal("store_down", f"The session store is down: {type(error).__name__}.") from error
