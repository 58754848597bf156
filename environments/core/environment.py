"""The contract: start from a task, step on whole replies, give a reward, close.

One instance plays one episode. `start`, `step`, `reward`, `metrics`, `solve` and `close` may each be plain or async.
"""

import random
from collections.abc import Awaitable, Iterable, Mapping
from functools import cached_property
from typing import Any, ClassVar, NewType, Self, TypeAlias, TypeVar

import msgspec

from tokengym.environments.core.messages import Ending, Message, Opening, Reply, Step, result_text
from tokengym.errors import UsageError

T = TypeVar("T")
MaybeAsync: TypeAlias = T | Awaitable[T]

PathText = NewType("PathText", str)
"""For an option that is a list or the name of a file: `list[str] | PathText`. `Path` cannot be part of such a union."""


E = TypeVar("E", bound="Environment")


class Progress(msgspec.Struct, omit_defaults=True):
    """All that is known of an episode beside the environment's own state. It moves between workers with that."""

    turns: int = 0
    earned: float = 0.0
    done: bool = False
    opened_with: int = 0
    """How many messages of the transcript are the opening."""
    unpaid: float = 0.0
    """Added by `add_reward`, and not yet part of a step."""
    told_to_end: bool = False
    notes: dict[str, str] = {}
    ending: Ending | None = None
    scores: dict[str, Any] = {}
    """The parts of a rubric, which join the metrics."""


class Environment:
    """Annotate `task`, `options` and `state` with a dataclass or `msgspec.Struct` to have them checked and filled.

    All three are set before `__init__`, which takes no arguments.
    """

    task: Any
    """This episode's task; the row as a dict where no type is declared."""

    options: Any
    """Settings shared by a whole run, from `env_options`."""

    state: Any
    """All that changes in an episode, starting from the type's defaults. Declaring it lets a session move between
    workers. An environment that holds a live resource declares none."""

    name: ClassVar[str] = ""
    """Its name in records and URLs; by default the class name in snake case."""

    deterministic: ClassVar[bool] = True
    """Whether the same task and replies always give the same steps."""

    solver_can_lose: ClassVar[bool] = False
    """Whether `solve` plays without knowing the answer, so that `tokengym check` takes a lost game for no fault."""

    blocking: ClassVar[bool] = True
    """Whether plain methods run on a thread of the episode's own. False is faster, for methods that never wait."""

    @cached_property
    def _tokengym_progress(self) -> Progress:
        return Progress()

    @cached_property  # not a property, so that an attribute of this name which a subclass sets stays its own
    def ending(self) -> Ending:
        """Why the episode stopped and how many tokens it took, for `reward` and `metrics`."""
        if (ending := self._tokengym_progress.ending) is None:
            raise AttributeError("`ending` is known only in reward() and metrics(), once the episode has stopped.")
        return ending

    @cached_property
    def shared(self) -> Any:
        """What `set_up_run` yielded."""
        if "_tokengym_shared" not in vars(self):
            raise AttributeError("`shared` is what set_up_run() yields, and it has not run. In a unit test, assign it.")
        return vars(self)["_tokengym_shared"]

    def add_note(self, name: str, text: object) -> None:
        """Keep a text with the episode's record, such as a judge's reasons. The model never sees it."""
        self._tokengym_progress.notes[str(name)] = result_text(text)

    @classmethod
    def for_episode(cls, task: Any, options: Any = None, state: Any = None) -> Self:
        """An instance for one episode, from values of the declared types. Handy in a test of one tool."""
        return new_environment(cls, task, options, state, {})

    @classmethod
    def set_up_run(cls, options: Any) -> Any:
        """Make what a whole run shares, such as a client or a pool, `yield` it as `self.shared`, and then close it.

        It may be plain or async, and runs on the run's event loop, once in each process that plays episodes.
        """
        yield None

    @classmethod
    def tasks(cls, options: Any, split: str, rng: random.Random) -> Iterable[Any]:
        """Yield tasks of the `train` or `validation` split, drawing only on `rng`. Called again if it runs out."""
        raise UsageError(f"{cls.__name__} makes no tasks of its own. Pass a list or a file of tasks.")

    @classmethod
    def check_task(cls, task: Any, options: Any) -> None:
        """Raise ValueError for a task that cannot be played, so that it is refused before any episode."""

    def start(self) -> MaybeAsync[Opening]:
        """Set up, and give the opening messages and tools."""
        raise NotImplementedError(f"{type(self).__name__} must define start()")

    def step(self, reply: Reply) -> MaybeAsync[Step]:
        """Answer each call with `call.result(...)`, in order, and malformed ones with `reply.error_messages()`."""
        raise NotImplementedError(f"{type(self).__name__} must define step()")

    def reward(self, transcript: list[Message]) -> MaybeAsync[float]:
        """The final reward, added to the turn rewards. Also asked of an episode that a limit cut short.

        If you do not define it, such an episode is kept from ranking above those of its group that paid a cost.
        """
        return 0.0

    def metrics(self) -> MaybeAsync[Mapping[str, float]]:
        """Numbers to report beside the reward, such as `won`."""
        return {}

    def solve(self, rng: random.Random) -> MaybeAsync[Reply]:
        """A reference player's next reply, for baselines and demonstrations."""
        raise UsageError(f"{type(self).__name__} has no solver. Define solve(), or use a model.")

    def close(self) -> MaybeAsync[None]:
        """Free what `start` took. Runs once, also after an error, a cancellation or expiry."""
        return None


def progress_of(env: Environment) -> Progress:
    """Return what has been counted of an episode. It is kept apart from the names that a subclass may use."""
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


def restore_progress(env: Environment, progress: Progress) -> None:
    env._tokengym_progress = progress  # noqa: SLF001
