"""Seeds and IDs that are the same in every process and every release, and touch no global RNG."""

import hashlib

import msgspec

from tokengym.environments.core.messages import Task


def derive_seed(*parts: object) -> int:
    """63 bits, so that no two turns share a seed and every engine's signed integer holds it."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def task_id(env: str, task: Task) -> str:
    return hashlib.blake2b(msgspec.json.encode([str(env), task], order="sorted"), digest_size=8).hexdigest()
