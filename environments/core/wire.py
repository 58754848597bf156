"""The resource server's own protocol, shared by the server and its client.

Each request is a POST of JSON to `v1/<verb>` under an environment's URL, and each is safe to repeat.
"""

from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct

from tokengym.environments.core.messages import Ending, Message, Opening, Reply, Task
from tokengym.environments.core.task_rows import TaskRow

PROTOCOL = 1

SessionId: TypeAlias = Annotated[str, Meta(pattern="^[A-Za-z0-9_-]{22,128}$", description="Random, and kept secret.")]
Code: TypeAlias = Literal[
    "bad_request",
    "unauthorized",
    "not_found",
    "no_session",
    "conflict",
    "too_large",
    "usage",
    "episode_failed",
    "full",
    "internal",
    "store_down",
]


class Failure(Struct):
    """Why a request was refused. Only `full` and `store_down` are worth another try."""

    error: str
    code: Code


class Info(Struct):
    """The environment at this URL, the server's others, and its limits."""

    protocol: int
    name: str
    task_fields: tuple[str, ...]
    environments: list[str]
    tool_timeout: float
    max_body: int


class MakeTasks(Struct):
    """The reply holds what was made in about a second. Ask for the rest with `skip`."""

    split: str = "train"
    seed: int = 0
    count: Annotated[int, Meta(ge=0)] = 1
    options: dict[str, Any] = {}
    skip: Annotated[int, Meta(ge=0)] = 0


class CheckTasks(Struct):
    """Each row comes with its place, such as a file and line, which an error repeats."""

    rows: list[TaskRow]
    options: dict[str, Any] = {}


class Start(Struct, omit_defaults=True):
    """Name the session yourself to make this safe to repeat."""

    task: Task
    session: SessionId | None = None
    options: dict[str, Any] = {}


class Started(Struct):
    session: str
    opening: Opening


class TakeStep(Struct):
    """`turn` counts from 0. Sending the latest turn again gives the same answer, and spends nothing."""

    session: SessionId
    turn: Annotated[int, Meta(ge=0)]
    reply: Reply


class Solve(Struct):
    session: SessionId
    seed: int = 0


class Finish(Struct):
    """Without `ending`, the server tells why the episode stopped from the transcript, and knows no token counts."""

    session: SessionId
    transcript: list[Message] = []
    ending: Ending | None = None


class Close(Struct):
    session: SessionId
