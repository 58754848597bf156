"""An environment on our own resource server. Its tasks, steps and outcomes equal those in process."""

import contextlib
import secrets
from collections.abc import Iterator
from typing import Any, TypeVar

from msgspec.json import Decoder
from msgspec.structs import replace

from tokengym.environments.core import wire
from tokengym.environments.core.messages import Ending, FinalScore, Message, Opening, Reply, Step, Task, sendable
from tokengym.environments.core.scores import checked_reward, warn_of_bad_metrics
from tokengym.environments.registry import served_fields
from tokengym.environments.tasks import TaskRow
from tokengym.errors import EnvError, UsageError
from tokengym.sdk import http
from tokengym.sdk.http.resources.link import Link, complaint, encoded

T = TypeVar("T")

_TASKS, _STARTED, _STEP = Decoder(list[Task]), Decoder(wire.Started), Decoder(Step)
_REPLY, _OUTCOME = Decoder(Reply), Decoder(FinalScore)
_CLOSE_SECONDS, _CLOSE_TRIES = 5.0, 3


class RemoteEnv:
    def __init__(self, link: Link, info: wire.Info, options: dict[str, Any]) -> None:
        self.name = info.name
        self.task_fields = served_fields(info.name, info.task_fields)
        self._link = link
        self._options = options
        self._max_body = info.max_body

    def running(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Do nothing, since the server holds the environment's set-up."""
        return contextlib.nullcontext()

    async def make_tasks(self, split: str, seed: int, count: int) -> list[Task]:
        tasks: list[Task] = []
        while len(tasks) < count:
            request = wire.MakeTasks(split, seed, count - len(tasks), self._options, skip=len(tasks))
            tasks += await _call(self._link, "v1/tasks", request, _TASKS)
        return tasks

    async def check_tasks(self, rows: list[TaskRow]) -> list[Task]:
        """Check the rows, and return them as tasks. With no rows, it checks the options alone."""
        tasks = []
        for batch in self._batches(rows):
            tasks += await _call(self._link, "v1/check_tasks", wire.CheckTasks(batch, self._options), _TASKS)
        return tasks

    def open(self, task: Task) -> "RemoteSession":
        return RemoteSession(self._link, task, self._options)

    def _batches(self, rows: list[TaskRow]) -> Iterator[list[TaskRow]]:
        room = self._max_body - len(encoded(wire.CheckTasks([], self._options)))
        if room < 0:
            raise UsageError(f"The options are larger than the server's limit of {self._max_body:,} bytes.")
        batch: list[TaskRow] = []
        size = 0
        for row in rows:
            if (length := len(encoded(row)) + 1) > room:
                raise UsageError(
                    f"{row.place}: the task is larger than the server's limit of {self._max_body:,} bytes."
                )
            if batch and size + length > min(room, 2**20):
                yield batch
                batch, size = [], 0
            batch.append(row)
            size += length
        yield batch


class RemoteSession:
    def __init__(self, link: Link, task: Task, options: dict[str, Any]) -> None:
        self._link, self._task, self._options = link, task, options
        self._id = secrets.token_urlsafe(16)
        self._turn = 0
        self._open = False

    async def start(self) -> Opening:
        self._open = True  # already, since the request may arrive although its reply does not
        return (await _call(self._link, "v1/start", wire.Start(self._task, self._id, self._options), _STARTED)).opening

    async def step(self, reply: Reply) -> Step:
        reply.number_calls(self._turn)
        request = wire.TakeStep(self._id, self._turn, sendable(replace(reply, turn_id=None)))
        step = await _call(self._link, "v1/step", request, _STEP)
        self._turn += 1
        return step

    async def solve(self, seed: int) -> Reply:
        return await _call(self._link, "v1/solve", wire.Solve(self._id, seed), _REPLY)

    async def finish(self, transcript: list[Message], ending: Ending | None = None) -> FinalScore:
        outcome = await _call(self._link, "v1/finish", wire.Finish(self._id, sendable(transcript), ending), _OUTCOME)
        self._open = False
        checked_reward(outcome.reward, f"The reward from {self._link.url}")
        warn_of_bad_metrics(outcome.notes, self._link.url)
        return outcome

    async def close(self) -> None:
        """Never waits out an outage: a session that cannot be reached expires."""
        for _ in range(_CLOSE_TRIES):
            if self._open:
                with contextlib.suppress(*http.TransportError):
                    await self._link.once("POST", "v1/close", encoded(wire.Close(self._id)), _CLOSE_SECONDS)
                    self._open = False


async def _call(link: Link, route: str, request: object, decoder: Decoder[T]) -> T:
    status, reply = await link.post(route, request)
    if status == 200:
        return link.read(reply, decoder)
    if status == 424:
        raise EnvError(complaint(reply))
    if status == 401 or b'"code":"usage"' in reply:
        raise UsageError(complaint(reply))
    raise EnvError(f"{link.url}/{route} answered {status}: {complaint(reply)}")
