"""The options of one rollout call: named once for type checkers, and once with their defaults and checks."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict, TypeVar

import msgspec
from msgspec import Meta, Struct

from tokengym.errors import UsageError, require_extra, unknown_name

S = TypeVar("S", bound=Struct)

Count = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0)]


class SamplingKeywords(TypedDict, total=False):
    temperature: float | None
    top_p: float | None
    top_k: int | None
    max_tokens: int | None
    max_context: int | None


class RolloutKeywords(SamplingKeywords, total=False):
    group_size: int
    seed: int | None
    split: str
    env_options: Mapping[str, Any] | None
    env_api_key: str | None
    env_dialect: str | None
    env_timeout: float | None
    concurrency: int
    max_steps: int
    on_length: Literal["stop", "continue"]
    out: str | os.PathLike[str] | None
    resume: bool
    overwrite: bool
    ray: str | None
    ray_workers: int | None


class SamplingOptions(Struct, kw_only=True):
    """Set on a policy, or on one call, which wins. None leaves the value to the policy, or to the default."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    max_tokens: Count | None = None
    """The most tokens in one turn; 1,024 by default."""
    max_context: Count | None = None
    """The most tokens in one episode; by default, and at most, what the engine holds."""


class RolloutOptions(SamplingOptions, kw_only=True):
    group_size: Count = 1
    """Episodes for each task."""
    seed: int | None = None
    """Picks the tasks and every turn's sampling seed. None draws a fresh one, and records it."""
    split: str = "train"
    env_options: dict[str, Any] | None = None
    env_api_key: str | None = None
    """The resource server's bearer token."""
    env_dialect: str | None = None
    """Which protocol the resource server speaks, where it cannot be told."""
    env_timeout: Seconds | None = 600.0
    """The longest wait for an environment to start, step or score."""
    concurrency: Count = 256
    """The most episodes in play at once."""
    max_steps: Count = 30
    """The most model turns in one episode."""
    on_length: Literal["stop", "continue"] = "stop"
    """Whether a turn cut off at `max_tokens` ends the episode, or goes to the environment as it is."""
    out: str | None = None
    """A trajectory file, which gets each episode as it ends."""
    resume: bool = False
    overwrite: bool = False
    ray: str | None = None
    """`auto`, or a Ray cluster's address, to play on its nodes."""
    ray_workers: Count | None = None
    """How many processes play there; by default one for each 256 episodes at once, and at least one on each node."""

    def __post_init__(self) -> None:
        if self.ray:
            require_extra("ray", "ray")
        if self.resume and self.overwrite:
            raise UsageError("Choose either `resume` or `overwrite`.")
        if self.resume and self.out is None:
            raise UsageError("`resume` needs `out`, the file to continue.")


def read_options(kind: type[S], keywords: Mapping[str, Any]) -> S:
    for name in keywords:
        if name not in kind.__struct_fields__:
            raise unknown_name("option", name, kind.__struct_fields__)
    try:
        return msgspec.convert({name: _plain(value) for name, value in keywords.items()}, kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"Invalid option: {error}") from None


def _plain(value: Any) -> Any:
    """Paths, and the NumPy scalars that a training loop has at hand, as built-in values."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Path):
        return str(value)
    return value.tolist() if type(value).__module__ == "numpy" else value
