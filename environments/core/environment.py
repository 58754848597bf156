"""Defines `Environment`, the class that every environment extends."""

import random
from collections.abc import Awaitable, Iterable, Mapping
from functools import cached_property
from typing import Any, ClassVar, NewType, Self, TypeAlias, TypeVar

import msgspec

from tokengym.environments.core.messages import Ending, Message, Opening, Reply, Step, result_text
from tokengym.errors import UsageError

T = TypeVar("T")
E = TypeVar("E", bound="Environment")
MaybeAsync: TypeAlias = T | Awaitable[T]

PathText = NewType("PathText", str)
"""For an option that is a list or the name of a file: `list[str] | PathText`. `Path` cannot be part of such a union."""


class Progress(msgspec.Struct, omit_defaults=True):
    """What tokengym counts during an episode. It moves between a server's workers along with the `state`."""

    turns: int = 0
    earned: float = 0.0
    done: bool = False
    opened_with: int = 0
    """How many messages of the transcript are the opening."""
    unpaid: float = 0.0
    """Reward from `add_reward` that no step has carried yet."""
    told_to_end: bool = False
    notes: dict[str, str] = {}
    ending: Ending | None = None
    scores: dict[str, Any] = {}
    """The score of each part of a rubric. They are reported as metrics."""


class Environment:
    """The base class of all environments. One instance plays one episode of one task.

    tokengym calls `start`, then `step` for each of the model's replies, then `reward` and `metrics`, and last `close`.
    Each of these, and `solve`, may be plain or async.

    Annotate `task`, `options` and `state` with a dataclass or a `msgspec.Struct` to have them checked and converted.
    All three are set before `__init__` runs, which takes no arguments.
    """

    task: Any
    """This episode's task. If you declare no type, it is the task's row as a dict."""

    options: Any
    """The settings that a whole run shares. They come from `env_options`."""

    state: Any
    """Everything that changes during an episode. It starts with its type's defaults. If you declare it, a server can
    move the episode between workers, so do not declare it if the episode holds a live resource."""

    name: ClassVar[str] = ""
    """The name in records and URLs. By default it is the class's name in snake case."""

    deterministic: ClassVar[bool] = True
    """Whether the same task and replies always give the same steps."""

    solver_can_lose: ClassVar[bool] = False
    """Whether `solve` plays without knowing the answer. If so, `tokengym check` does not report a lost game."""

    blocking: ClassVar[bool] = True
    """Whether plain methods run on a thread of the episode's own. False is faster, for methods that never wait."""

    @cached_property
    def _tokengym_progress(self) -> Progress:
        return Progress()

    @cached_property  # not a property, so that an attribute of this name which a subclass sets stays its own
    def ending(self) -> Ending:
        """Why the episode stopped, and how many tokens it took. Only `reward` and `metrics` can read this."""
        if (ending := self._tokengym_progress.ending) is None:
            raise AttributeError("`ending` is known only in reward() and metrics(), once the episode has stopped.")
        return ending

    @cached_property
    def shared(self) -> Any:
        """The value that `set_up_run` yielded, which all of a run's episodes share."""
        if "_tokengym_shared" not in vars(self):
            raise AttributeError("`shared` is what set_up_run() yields, and it has not run. In a unit test, assign it.")
        return vars(self)["_tokengym_shared"]

    def add_note(self, name: str, text: object) -> None:
        """Keep a text with the episode's record, such as a judge's reasons. The model never sees it."""
        self._tokengym_progress.notes[str(name)] = result_text(text)

    @classmethod
    def for_episode(cls, task: Any, options: Any = None, state: Any = None) -> Self:
        """Make an instance from a task, options and state of the declared types. Use it to unit-test a tool."""
        return new_environment(cls, task, options, state, {})

    @classmethod
    def set_up_run(cls, options: Any) -> Any:
        """Create what all of a run's episodes share, such as a client, `yield` it, and then close it.

        Episodes find it in `self.shared`. This method may be plain or async. It runs on the run's event loop, once in
        each process that plays episodes.
        """
        yield None

    @classmethod
    def tasks(cls, options: Any, split: str, rng: random.Random) -> Iterable[Any]:
        """Yield the tasks of the `train` or `validation` split. Use only `rng` for randomness.

        This is called again whenever a run needs more tasks than it has yielded.
        """
        raise UsageError(f"{cls.__name__} makes no tasks of its own. Pass a list or a file of tasks.")

    @classmethod
    def check_task(cls, task: Any, options: Any) -> None:
        """Raise ValueError for a task that cannot be played, so that it is refused before any episode."""

    def start(self) -> MaybeAsync[Opening]:
        """Set up the episode, and return its opening messages and tools."""
        raise NotImplementedError(f"{type(self).__name__} must define start()")

    def step(self, reply: Reply) -> MaybeAsync[Step]:
        """Answer one reply. Give `call.result(...)` for each call, in order, and then `reply.error_messages()`."""
        raise NotImplementedError(f"{type(self).__name__} must define step()")

    def reward(self, transcript: list[Message]) -> MaybeAsync[float]:
        """Return the final reward, which is added to the turn rewards. It also scores an episode that a limit stopped.

        If you do not define it, such an episode cannot outrank those of its group that played on and paid turn costs.
        """
        return 0.0

    def metrics(self) -> MaybeAsync[Mapping[str, float]]:
        """Return numbers to report beside the reward, such as `won`."""
        return {}

    def solve(self, rng: random.Random) -> MaybeAsync[Reply]:
        """Return the next reply of a reference player. `Policy.solver()` plays it, for baselines and demonstrations."""
        raise UsageError(f"{type(self).__name__} has no solver. Define solve(), or use a model.")

    def close(self) -> MaybeAsync[None]:
        """Release what the episode holds. This runs once, even after an error, a cancellation or expiry on a server."""
        return None


def progress_of(env: Environment) -> Progress:
    """Return an episode's `Progress`. Its attribute has a prefix, so that it cannot clash with a subclass's."""
    return env._tokengym_progress  # noqa: SLF001


def new_environment(cls: type[E], task: Any, options: Any, state: Any, attributes: Mapping[str, Any]) -> E:
    """Make an environment whose `__init__` can already read its task, options, state and any other `attributes`."""
    env = cls.__new__(cls)
    vars(env).update(attributes)
    env.task, env.options = task, options
    if state is not None:
        env.state = state
    env.__init__()  # type: ignore[misc]
    return env
