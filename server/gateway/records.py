"""Ends a session in a record, once, however often it is asked to. A record that cannot be saved ends nothing."""

import asyncio
import contextlib
import secrets
from typing import TYPE_CHECKING, Annotated
from weakref import WeakValueDictionary

import msgspec
from cachetools import LRUCache
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from tokengym.environments.core.messages import Task
from tokengym.environments.core.scores import checked_reward
from tokengym.errors import EnvError
from tokengym.sdk.chat_api import matching
from tokengym.sdk.chat_api.errors import ApiError, invalid, log
from tokengym.sdk.episodes.records import ending_of, fill
from tokengym.sdk.episodes.tree import Node
from tokengym.sdk.records.files import encode
from tokengym.sdk.records.output import CannotWrite, Output
from tokengym.sdk.records.trajectory import StopReason, Trajectory
from tokengym.sdk.seeds import derive_seed, task_id
from tokengym.server.gateway.session import GatewaySession
from tokengym.server.gateway.sessions import Sessions

if TYPE_CHECKING:
    from tokengym.server.gateway.desk import Desk

_RESTARTED = "The gateway was restarted during this episode, so its earlier turns are lost."
_SAFE_INTEGERS = 2**53  # what every reader of JSON keeps exact
_Number = Annotated[int, Meta(ge=0, lt=_SAFE_INTEGERS)]
_Name = Annotated[str, Meta(min_length=1, max_length=1000)]


class Outcome(Struct, kw_only=True, forbid_unknown_fields=True):
    """The body of `finish`."""

    reward: float | UnsetType | None = UNSET
    """Required unless there is an `error`. Null is for an episode that could not be scored."""
    error: str | None = None
    """Why there is no reward. A sample that crashed before its first request keeps its place in its group this way."""
    stop_reason: StopReason | None = None
    """By default, that of the final turn."""
    metrics: dict[str, float | bool] = {}
    group: _Number | _Name | None = None
    """A number or a label. By default the episode is alone in its group, so its advantage is 0."""
    sample: _Number | None = None
    """The episode's number in its group; by default they are counted."""
    task: Task | None = None
    """With `env`, it gives the `task_id`. With no task, the opening messages do."""
    env: _Name = "gateway"
    run_id: _Name | None = None
    """By default new at each start of the gateway. Set it where one group spans several gateways."""
    final: _Name | None = None
    """The ID of the reply, or of the choice, that the agent submitted."""
    notes: dict[str, str] = {}

    def encoded(self) -> bytes:
        return msgspec.json.encode(self, order="sorted")


class Recorder:
    """Numbers and saves the records of all desks."""

    def __init__(self, file: Output | None) -> None:
        self._file, self._run_id = file, secrets.token_hex(6)
        self._group_sizes: LRUCache[int, int] = LRUCache(100_000)
        self._finishing: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.problem: str | None = None
        """Why the last record could not be saved."""

    async def finish(self, desk: "Desk", id_: str, outcome: Outcome) -> bytes:
        """The record's line."""
        _check(outcome)
        async with self._finishing.setdefault(id_, asyncio.Lock()):
            if isinstance(record := await desk.record(id_, outcome, self._run_id), bytes):
                return record
            group = hash((record.run_id, record.group))
            if outcome.sample is None:
                record.sample = self._group_sizes.get(group, 0)
            self._save(id_, record)
            self._group_sizes[group] = record.sample + 1
            with contextlib.suppress(ApiError):  # its worker has died, and a retry would save a second record
                await desk.close(id_, outcome, record.stop_reason, line := encode(record))
            return line

    def _save(self, id_: str, record: Trajectory) -> None:
        try:
            if self._file:
                self._file.write(record)
        except CannotWrite as error:
            self.problem = str(error)
            log.error("The record of session %r was not saved. %s", id_, error)
            raise ApiError(503, "cannot_save", f"{error} The session is kept: finish it again later.") from None
        self.problem = None


def record_of(sessions: Sessions, id_: str, outcome: Outcome, run_id: str) -> Trajectory | bytes:
    if (session := sessions.get(id_)) is None:
        if (ended := sessions.ended.get(id_)) and ended.outcome is not None:
            if ended.outcome != outcome.encoded():
                raise ApiError(409, "session_finished", f"Session {id_!r} was finished with other values, which stand.")
            return ended.record
        # A sample that crashed before its first request must still take its place in its group.
        session = GatewaySession(id_, sessions)
        session.lost_turns = sessions.journal.is_open(id_)
        if isinstance(outcome.reward, float) and not session.lost_turns:
            raise sessions.missing(id_)
    return _record(session, outcome, run_id)


def _record(session: GatewaySession, outcome: Outcome, run_id: str) -> Trajectory:
    tree, played = session.tree, session.played()
    said = session.named(outcome.final, "final") if outcome.final else matching.main_turn(played)
    turns, final = [said.turn for said in played], said.turn if said else None
    group = outcome.group
    if not isinstance(group, int):
        group = derive_seed(group or tree.key) % _SAFE_INTEGERS
    opening = {"messages": said.line()[0].messages[:-1] if said else []}
    stop_reason, error = _ending(session, outcome, turns, final)
    record = Trajectory(
        run_id=outcome.run_id or run_id,
        env=outcome.env,
        task=outcome.task or {},
        task_id=task_id(outcome.env, outcome.task or opening),
        group=group,
        sample=outcome.sample or 0,
        reward=None if stop_reason == "error" else outcome.reward or 0.0,
        stop_reason=stop_reason,
        error=error,
        on_policy=True,
        metrics={name: float(value) for name, value in outcome.metrics.items()},
        episode_id=session.name,
        group_label=outcome.group if isinstance(outcome.group, str) else None,
        notes=outcome.notes,
    )
    asked = final.settings if final else tree.settings  # the run's values are those of the final turn's request
    usual = replace(tree.settings, sampling=asked.sampling, max_tokens=asked.max_tokens)
    fill(record, tree, turns, final, usual)
    return record


def _check(outcome: Outcome) -> None:
    failed = outcome.error is not None or outcome.stop_reason == "error"
    if outcome.reward is UNSET and not failed:
        raise invalid("reward", 'Give the episode\'s `reward`, as in {"reward": 0.5}, or an `error` if it has none.')
    if failed and isinstance(outcome.reward, float):
        raise invalid("reward", "An episode that ended in an error has no `reward`. Give one or the other.")
    try:
        checked_reward(outcome.reward or 0.0, "`reward`")
    except EnvError as error:
        raise invalid("reward", str(error)) from None


def _ending(
    session: GatewaySession, outcome: Outcome, turns: list[Node], final: Node | None
) -> tuple[StopReason, str | None]:
    tree = session.tree
    fault = _RESTARTED if session.lost_turns else next(map(str, tree.outages.values()), None)
    if not isinstance(outcome.reward, float):
        return "error", outcome.error or fault or "The episode was finished with no reward."
    if outcome.stop_reason:
        return outcome.stop_reason, None
    if fault:  # an agent's 0 for an outage must not enter a baseline
        return "error", fault
    if not (turns or tree.limit):
        return "error", "No reply of the model reached the agent."
    return ending_of(tree, turns, final).stop_reason, None
