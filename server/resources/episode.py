"""One session on the server: the environment, and what must be remembered to answer a repeated request."""

from typing import Any

import msgspec

from tokengym.environments.core.messages import Ending, FinalScore, Message, Opening, Task, ToolCall
from tokengym.environments.core.session import LocalSession
from tokengym.environments.core.spec import EnvSpec
from tokengym.environments.core.wire import Failure
from tokengym.server.resources.hosted import Hosted
from tokengym.serving.guards import Refusal


class Record(msgspec.Struct, omit_defaults=True):
    """All of a session but the environment itself. Shared stores keep it, so fields may only be added."""

    env: str
    task: Task = {}
    options: dict[str, Any] = {}
    answers: dict[str, msgspec.Raw] = {}
    """Replies already given, by what identifies their request."""
    transcript: list[Message] = []
    """Kept for a client that sends none."""
    tools: list[str] = []
    calls: list[ToolCall] = []
    """Those that came one at a time, by a route for each tool."""
    follows_another: bool = False
    """Whether it was begun by a request that carried an earlier session's cookie."""
    steps_on_cut_off: bool = False
    sampled_tokens: int | None = None
    """Over all turns so far, for a client that reports each turn's alone."""
    outcome: FinalScore | None = None
    failure: Failure | None = None
    ended: bool = False


class HostedSession:
    __slots__ = ("host", "record", "session")

    def __init__(self, host: Hosted, record: Record, session: LocalSession | None = None) -> None:
        self.host, self.record, self.session = host, record, session

    @property
    def spec(self) -> EnvSpec:
        return self.host.with_options(self.record.options)

    async def start(self) -> Opening:
        self.check_open()
        self.session = (await self.host.ready(self.record.options)).open(self.record.task)
        return await self.session.start()

    def check_open(self) -> None:
        if failure := self.record.failure:
            raise Refusal(failure.code, failure.error)
        if self.record.ended:
            raise Refusal("conflict", "This session has ended.")

    def live(self) -> LocalSession:
        self.check_open()
        assert self.session is not None
        return self.session

    async def finish(self, transcript: list[Message], ending: Ending | None = None) -> FinalScore:
        """Score the episode and end it. Asked again, it gives the same outcome."""
        if self.record.outcome is None:
            self.end(await self.live().finish(transcript, ending))
        assert self.record.outcome is not None
        return self.record.outcome

    def end(self, outcome: FinalScore | None = None, failure: Failure | None = None) -> None:
        """Keep only how it ended. The store then closes the environment."""
        if not self.record.ended:
            self.record = Record(self.record.env, outcome=outcome, failure=failure, ended=True)


async def close(episode: HostedSession) -> bytes:
    episode.end()
    return b"{}"
