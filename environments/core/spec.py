"""Holds an environment for the length of a run: its class, its checked options and its shared set-up."""

import asyncio
import contextlib
import dataclasses
import inspect
import logging
import os
import random
import re
import typing
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec

from tokengym.environments.core.credentials import Credentials
from tokengym.environments.core.environment import Environment, Progress, new_environment
from tokengym.environments.core.messages import Message, Task, Tool
from tokengym.environments.core.responses_api import check_row_media, opening_overrides, own_opening_fields
from tokengym.environments.core.session import LocalSession
from tokengym.environments.core.task_images import image_columns, images_anywhere, with_task_images
from tokengym.environments.core.task_rows import (
    FileRules,
    TaskFields,
    choices_of,
    declared_fields,
    read_cells,
    with_checked_values,
)
from tokengym.environments.core.values import simpler
from tokengym.errors import EnvError, TokengymError, UsageError, unknown_name

SPLITS = ("train", "validation")

_CLOSE_SECONDS = 30.0
_log = logging.getLogger("tokengym")


class Snapshot(msgspec.Struct):
    """What another process needs, besides the task, to continue an episode."""

    progress: Progress
    state: Any


class EnvSpec:
    """An environment class with its checked options. It makes tasks, checks them, and opens sessions.

    `credentials` are kept out of the environment's errors and notes. By default they are those in `options`.
    """

    def __init__(
        self,
        cls: type[Environment],
        options: Mapping[str, Any] | None = None,
        name: str = "",
        credentials: Credentials | None = None,
    ) -> None:
        self.cls = cls
        self.name = name or own_name(cls)
        self.task_type, self.options_type, self.state_type = _declared_types(typing.cast(type, cls))
        self.task_fields = TaskFields(declared_fields(self.task_type), file_rules(cls))
        self.given_options = {
            key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in (options or {}).items()
        }
        self.credentials = credentials or Credentials(self.given_options)
        with self.credentials.hidden_in_errors():
            self.options = self._check_options(self.given_options)
        self.set_up = RunSetUp(cls, self.options, self.credentials)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run the environment's `set_up_run` around a block. Sessions opened in the block get what it yields."""
        try:
            await self.set_up.begin()
            yield
        finally:
            await self.set_up.end()

    def with_remote_options(self, options: Mapping[str, Any]) -> "EnvSpec":
        """Return a copy with a client's options added. A client may not name a file on the server."""
        if options and getattr(self.cls, "_has_fixed_options", False):
            raise UsageError(f"The options of {self.name} can only be set where the server starts.")
        for field in declared_fields(self.options_type):
            if options.get(field) is not None and _names_a_file(self.options_type, field, options[field]):
                raise UsageError(f"Option {field!r} names a file, so it can only be set where the server starts.")
            if field in options and field in getattr(self.options_type, "server_only", ()):
                raise UsageError(f"Option {field!r} can only be set where the server starts.")
        return EnvSpec(self.cls, self.given_options | dict(options), self.name)

    def make_tasks(self, split: str, seed: int) -> Iterator[Task]:
        """Yield the environment's own tasks as rows, without end. The same seed gives the same rows."""
        if split not in SPLITS:
            raise unknown_name("split", split, SPLITS)
        rng = random.Random(f"{self.name}/{split}/{seed}")
        while True:
            empty = True
            with self._explaining("tasks"):
                for task in self.cls.tasks(self.options, split, rng):
                    empty = False
                    if not isinstance(row := msgspec.json.decode(msgspec.json.encode(task, enc_hook=simpler)), dict):
                        raise UsageError(f"{self.cls.__name__}.tasks must give dataclasses or dicts, not {task!r:.60}.")
                    yield row
            if empty:
                raise UsageError(f"{self.name} has no tasks in the {split!r} split.")

    def check_task(self, row: Task) -> Any:
        """Convert a row to the environment's task type, or raise UsageError. Undeclared fields are ignored."""
        try:
            task = dict(row) if self.task_type is None else msgspec.convert(row, self.task_type, strict=False)
            self.cls.check_task(task, self.options)
        except (msgspec.ValidationError, ValueError) as error:
            cause = self.credentials.hide(_with_value(error, row, self.task_type))
            raise UsageError(f"Not a valid {self.name} task: {cause}") from None
        except Exception:
            with self._explaining("check_task"):
                raise
        return task

    def clean_task(self, row: Task) -> Task:
        """Check a row, and return it with each value in its usual form, so that equal tasks have equal IDs."""
        fields = declared_fields(self.task_type)
        row = read_cells(row, fields)
        self._opening_of(row)
        try:
            msgspec.json.encode(row)
        except (UnicodeError, RecursionError) as error:
            raise UsageError(f"The task cannot be written as JSON: {error}") from None
        return with_checked_values(row, self.check_task(row), fields)

    def open(self, row: Task, snapshot: Snapshot | None = None) -> LocalSession:
        """Return a session for a task. It has yet to start, unless it continues from a `snapshot`."""
        task = self.check_task(row)
        overrides = self._opening_of(row)
        try:
            if snapshot is not None:
                state = msgspec.convert(snapshot.state, self.state_type, str_keys=True)
            else:
                state = self.state_type and self.state_type()
            if self.set_up.is_ready:
                env = new_environment(self.cls, task, self.options, state, {"_tokengym_shared": self.set_up.shared})
            else:
                env = self.cls.for_episode(task, self.options, state)
            if snapshot is not None:
                env._tokengym_progress = snapshot.progress  # noqa: SLF001
            return LocalSession(env, self.credentials, *overrides, place_images=self._image_placer(row))
        except Exception as error:
            with self.credentials.hidden_in_errors():
                raise EnvError(f"Creating {self.cls.__name__} raised {type(error).__name__}: {error}") from error

    def snapshot(self, session: LocalSession) -> Snapshot:
        return Snapshot(
            msgspec.structs.replace(session.progress), msgspec.to_builtins(session.env.state, str_keys=True)
        )

    def _opening_of(self, row: Task) -> tuple[list[Message] | None, list[Tool] | None]:
        check_row_media(row)
        if "input" not in row and "tools" not in row and "responses_create_params" not in row:
            return None, None
        return opening_overrides(row, own_opening_fields(row, self.task_fields, self.task_type is None))

    def _image_placer(self, row: Task) -> Callable[[list[Message]], list[Message]] | None:
        """Return what puts a row's images into the opening. One that the environment cannot read is always shown."""
        if not ((columns := image_columns(row)) or images_anywhere(row)):
            return None
        is_unread = self.task_type is not None and not any(name in self.task_fields for name in columns)
        return partial(with_task_images, row=row, must_show=is_unread)

    @contextlib.contextmanager
    def _explaining(self, method: str) -> Iterator[None]:
        """Turn what one of the environment's class methods raises into an error that names that method."""
        with self.credentials.hidden_in_errors():
            try:
                yield
            except TokengymError:
                raise
            except Exception as error:
                name = f"{self.cls.__name__}.{method}"
                if isinstance(error, TypeError) and inspect.isfunction(inspect.getattr_static(self.cls, method)):
                    raise UsageError(f"{name} must be a @classmethod.") from error
                raise EnvError(f"{name} raised {type(error).__name__}: {error}") from error

    def _check_options(self, options: dict[str, Any]) -> Any:
        for name in options:
            if name not in declared_fields(self.options_type):
                raise unknown_name(f"{self.name} option", name, declared_fields(self.options_type))
        if self.options_type is None:
            return None
        try:
            options = read_cells(options, declared_fields(self.options_type))
            return msgspec.convert(options, self.options_type, strict=False, dec_hook=lambda kind, value: Path(value))
        except msgspec.ValidationError as error:
            raise UsageError(f"Invalid {self.name} options: {_with_value(error, options, self.options_type)}") from None


class RunSetUp:
    """Holds what `set_up_run` yields, from before a run's first episode until after its last.

    The set-up begins and ends in one task of its own, because clients built on anyio need that.
    """

    def __init__(self, cls: type[Environment], options: Any, credentials: Credentials) -> None:
        self._cls, self._options, self._credentials = cls, options, credentials
        self._name = f"{cls.__name__}.set_up_run"
        self._holder: asyncio.Task[None] | None = None
        self.is_needed = getattr(cls.set_up_run, "__module__", None) != Environment.__module__
        self.is_ready = False
        self.shared: Any = None

    async def begin(self) -> None:
        """Run the set-up if it has not run. Many callers may wait at once, and after a failure the next tries again."""
        if self.is_ready or not self.is_needed:
            return
        if self._holder is None or self._holder.done():
            self._settled, self._ending = asyncio.Event(), asyncio.Event()
            self._holder = asyncio.create_task(self._hold())
        holder = self._holder
        await self._settled.wait()
        if not self.is_ready:
            await holder

    async def end(self) -> None:
        """Close the set-up. A failure is only logged, since the episodes are still valid."""
        holder, self._holder = self._holder, None
        if holder is None or holder.done():
            return
        if self.is_ready:
            self._ending.set()
        else:
            holder.cancel()
        await asyncio.wait([holder], timeout=_CLOSE_SECONDS)
        if holder.cancel():
            _log.warning("%s did not end within %g s.", self._name, _CLOSE_SECONDS)
        elif not holder.cancelled() and holder.exception():
            _log.warning("%s", holder.exception(), exc_info=holder.exception())

    async def _hold(self) -> None:
        try:
            async with contextlib.AsyncExitStack() as stack:
                self.shared = await self._enter(stack)
                self.is_ready = True
                self._settled.set()
                await self._ending.wait()
        except (Exception, SystemExit) as error:
            with self._credentials.hidden_in_errors():
                if isinstance(error, TokengymError):
                    raise
                raise EnvError(f"{self._name} raised {type(error).__name__}: {error}") from error
        finally:
            self.is_ready, self.shared = False, None
            self._settled.set()

    async def _enter(self, stack: contextlib.AsyncExitStack) -> Any:
        if inspect.isfunction(inspect.getattr_static(self._cls, "set_up_run")):
            raise UsageError(f"{self._name} must be a @classmethod.")
        made: Any = self._cls.set_up_run(self._options)
        if inspect.isasyncgen(made):
            return await stack.enter_async_context(contextlib.asynccontextmanager(lambda: made)())
        if inspect.isgenerator(made):
            return stack.enter_context(contextlib.contextmanager(lambda: made)())
        if isinstance(made, contextlib.AbstractAsyncContextManager):
            return await stack.enter_async_context(made)
        if isinstance(made, contextlib.AbstractContextManager):
            return stack.enter_context(made)
        return await made if inspect.isawaitable(made) else made


def file_rules(cls: type[Environment]) -> FileRules | None:
    return getattr(cls, "_file_rules", None)


def own_name(cls: type[Environment]) -> str:
    return cls.name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()


def _with_value(error: Exception, given: Mapping[str, Any], declared: Any) -> str:
    """Add the wrong value, or the valid choices, to an error of msgspec's, which only says where the fault is."""
    found = re.search(r" - at `\$\.(\w+)`$", str(error))
    if not found or (name := found[1]) not in given:
        return str(error)
    field = declared_fields(declared).get(name)
    if field and str(error).startswith("Invalid enum value") and (choices := choices_of(field.type)):
        return str(unknown_name(name, str(given[name])[:60], map(str, choices)))
    return f"{error}, which is {Credentials({name: given[name]}).options[name]!r:.60}"


def _names_a_file(options_type: type, field: str, value: object) -> bool:
    declared = declared_fields(options_type)[field]
    hint = typing.get_type_hints(options_type)[declared.name]
    holds_path = "Path" in repr(hint) or "pathlib" in repr(declared.type)  # the second looks inside nested types
    return holds_path and not (isinstance(value, list) and list[str] in typing.get_args(hint))


@cache
def _declared_types(cls: type[Environment]) -> tuple[Any, ...]:
    try:
        hints = typing.get_type_hints(cls, localns=dict(vars(cls)))
    except NameError as error:
        raise UsageError(f"Cannot read the annotations of {cls.__name__}: {error}") from None
    if hasattr(hints["task"], "__pydantic_fields__") and not dataclasses.is_dataclass(hints["task"]):
        raise UsageError(f"{cls.__name__}.task must be a dataclass, a TypedDict or a msgspec Struct, not pydantic's.")
    return tuple(None if hints[name] is Any else hints[name] for name in ("task", "options", "state"))
