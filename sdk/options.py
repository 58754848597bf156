"""Declares the options of a rollout. The command line's flags and the reference are made from these structs."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Any, Literal, TypedDict

import msgspec
from msgspec import Meta, Struct

from tokengym.environments.core.importing import import_named
from tokengym.errors import UsageError, require_extra
from tokengym.sdk.records.trajectory import RunSettings, Trajectory
from tokengym.sdk.types import Sampling

Count = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0)]
_Stop = Annotated[str, Meta(min_length=1, max_length=1000)]
Stops = _Stop | Annotated[list[_Stop], Meta(max_length=64)]
GroupScorer = Callable[[Sequence[Trajectory]], Sequence[float] | Awaitable[Sequence[float]]]


class SamplingKeywords(TypedDict, total=False):
    temperature: float | None
    top_p: float | None
    top_k: int | None
    max_tokens: int | None
    max_context: int | None
    stop: str | Sequence[str] | None


class SamplingOptions(Struct, kw_only=True):
    """Options for sampling. Set them on a policy, or on one call, whose values win.

    An option that is None leaves the value to the policy, or else to the default.
    """

    temperature: float | None = None
    """The sampling temperature; 1 by default."""
    top_p: float | None = None
    """Draws only from the likeliest tokens that have this much probability together; 1 by default, which is off."""
    top_k: int | None = None
    """Draws only from this many of the likeliest tokens; 0 by default, which is off."""
    max_tokens: Count | None = None
    """The most tokens in one turn; 1,024 by default."""
    max_context: Count | None = None
    """The most tokens in one episode; by default, and at most, what the engine holds."""
    stop: Stops | None = None
    """Strings that end a turn. The reply's text ends before the string, but its tokens include it."""

    def over(self, settings: RunSettings) -> RunSettings:
        """Return `settings` with the values that are given here. A context window can only shrink."""
        given = {name: value for name in Sampling.__struct_fields__ if (value := getattr(self, name)) is not None}
        stop = settings.stop if self.stop is None else [self.stop] if isinstance(self.stop, str) else self.stop
        return msgspec.structs.replace(
            settings,
            sampling=Sampling(**msgspec.structs.asdict(settings.sampling or Sampling()) | given),
            max_tokens=self.max_tokens or settings.max_tokens,
            max_context=min(filter(None, (self.max_context, settings.max_context)), default=None),
            stop=tuple(stop),
        )


class RolloutOptions(SamplingOptions, kw_only=True):
    """The keyword arguments of `rollout`. Most are also flags of `tokengym rollout`."""

    agent: Any = None
    """An async function that plays an episode, or its name as `module:function`. By default, the model and the
    environment simply take turns."""
    seats: dict[str, Any] | None = None
    """For an episode with several players, the policy of each further seat, by the seat's name."""
    score_group: Any = None
    """A function, plain or async, that takes a group's scored episodes and returns a new reward for each. It may be
    named as `module:function`."""
    teacher: Any = None
    """A policy that scores each sampled token, for distillation. It must have the same vocabulary."""
    teacher_top_k: Annotated[int, Meta(ge=0)] = 0
    """How many of the teacher's likeliest tokens to record at each position."""
    group_size: Count = 1
    """How many episodes to play of each task."""
    seed: int | None = None
    """Decides the tasks and every turn's sampling seed. By default a fresh one is drawn, and recorded."""
    split: str = "train"
    """`train` or `validation`, for tasks that the environment makes."""
    env_options: dict[str, Any] | None = None
    """The environment's own options, by name. With several environments, write a name as `ENV.KEY`."""
    env_api_key: str | None = None
    """The resource server's bearer token."""
    env_dialect: str | None = None
    """The resource server's protocol: `tokengym`, `simple_agent` or `gymnasium_agent`. By default it is detected."""
    env_timeout: Seconds | None = 600.0
    """The most seconds to wait for an environment to start, step or score."""
    concurrency: Count = 256
    """The most episodes in play at once. The open-file limit is raised to fit, or this is lowered with a warning."""
    max_steps: Count = 30
    """The most model turns in one episode, for each seat and over all branches."""
    on_length: Literal["stop", "continue"] = "stop"
    """After a turn is cut off at `max_tokens`, `stop` ends the episode, and `continue` gives it to the environment."""
    out: str | None = None
    """A trajectory file, to which each episode is written as it ends."""
    resume: bool = False
    """Continue the run in `out`: play the episodes that it lacks, and those that were errors."""
    overwrite: bool = False
    """Replace `out` if it exists."""
    workers: Annotated[int, Meta(ge=0)] | None = None
    """How many worker processes on this machine play the episodes. By default, the calling process plays them."""
    ray: str | None = None
    """`auto`, or a Ray cluster's address, to play on its nodes."""
    ray_workers: Count | None = None
    """How many processes play on Ray. By default there is one for each 256 of `concurrency`, with at most one for each
    core and at least one on each node."""

    def __post_init__(self) -> None:
        if self.ray and self.workers:
            raise UsageError("Choose either `workers` or `ray`. On Ray, `ray_workers` sets the number of processes.")
        if self.ray:
            require_extra("ray", "ray")
        if self.teacher_top_k and self.teacher is None:
            raise UsageError("`teacher_top_k` needs a `teacher`.")
        if self.resume and self.overwrite:
            raise UsageError("Choose either `resume` or `overwrite`.")
        if self.resume and self.out is None:
            raise UsageError("`resume` needs `out`, the file to continue.")


class StreamOptions(RolloutOptions, kw_only=True):
    """The keyword arguments of `stream`, besides those of `rollout`."""

    look_ahead: Count | None = None
    """The most groups that may be started but not yet yielded. By default it is twice as many as `concurrency` can play
    at once."""
    max_staleness: Annotated[int, Meta(ge=0)] | None = None
    """The most weight updates that may lie between sampling a token and yielding it. If no update comes, the stream
    warns after 32 groups, or with `groups_per_update` raises after `max_staleness + 2` steps."""
    groups_per_update: Count | None = None
    """How many groups a training step takes. By default it is learnt from the first step."""
    keep: Any = None
    """A function, plain or async, that takes a finished group and says whether to yield it."""
    curriculum: Any = None
    """A `Curriculum`, which skips for a while the tasks that are always or never solved."""
    state: dict[str, Any] | None = None
    """An earlier stream's `state_dict()`, to go on from. If `out` is that stream's file, it is continued too."""

    def __post_init__(self) -> None:
        if self.resume and self.state is None:
            raise UsageError("A stream goes on from a `state`, and not from a file. Or use rollout(resume=True).")
        if not (self.keep is None or callable(self.keep)):
            raise UsageError(f"`keep` must be a function of a group, not {self.keep!r:.60}.")
        super().__post_init__()


def named_function(given: Any, option: str) -> Any:
    """Return the function that an option holds or names, or None."""
    function = import_named(given) if isinstance(given, str) and ":" in given else given
    if not (function is None or callable(function)):
        raise UsageError(f"`{option}` must be a function, or its name as module:function, not {given!r:.80}.")
    return function


def function_name(function: Any) -> str | None:
    """Return what a record calls a function."""
    function = getattr(function, "func", function)  # of a partial
    return None if function is None else getattr(function, "__name__", type(function).__name__)
