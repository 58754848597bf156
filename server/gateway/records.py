"""Makes a session's record from the request that finishes it."""

from typing import Annotated

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from tokengym.environments.core.messages import Task
from tokengym.environments.core.scores import checked_reward
from tokengym.errors import EnvError
from tokengym.sdk.chat_api import matching
from tokengym.sdk.chat_api.errors import invalid
from tokengym.sdk.episodes.tree import Node, ending_of, fill
from tokengym.sdk.records.trajectory import StopReason, Trajectory, task_id
from tokengym.sdk.types import derive_seed
from tokengym.server.gateway.sessions import OpenSession

_SAFE_INTEGERS = 2**53  # what every reader of JSON keeps exact
_Number = Annotated[int, Meta(ge=0, lt=_SAFE_INTEGERS)]
_Name = Annotated[str, Meta(min_length=1, max_length=1000)]


class Outcome(Struct, kw_only=True, forbid_unknown_fields=True):
    """The JSON body of `POST /sessions/ID/finish`, which ends a session and gives its reward."""

    reward: float | UnsetType | None = UNSET
    """The episode's reward. It is required unless there is an `error`. Send null if it could not be scored."""
    error: str | None = None
    """Why there is no reward. Send it even if the agent crashed before its first request, so that its group is
    complete."""
    stop_reason: StopReason | None = None
    """Why the episode ended. By default it follows from the final turn."""
    metrics: dict[str, float | bool] = {}
    """Numbers to record, such as `{"won": true}`. They are not part of the reward."""
    group: _Number | _Name | None = None
    """A number or a label that the episodes of one group share. By default the episode is alone in its group, so its
    advantage is 0."""
    sample: _Number | None = None
    """The episode's number in its group. By default, episodes are numbered as they finish."""
    task: Task | None = None
    """The task that was played. The `task_id` is a hash of it and `env`, or with no task, of the opening messages."""
    env: _Name = "gateway"
    """The name to record as the episode's environment."""
    run_id: _Name | None = None
    """The run to record it in. By default each start of the gateway is a new run. Set it if one group spans several
    gateways."""
    final: _Name | None = None
    """The ID of the reply, or of the choice, that the agent submitted. By default it is the last of the main
    conversation."""
    notes: dict[str, str] = {}
    """Text to record, such as a judge's reasons."""

    def check(self) -> None:
        """Refuse a reward that is missing, that is out of range, or that comes with an error."""
        failed = self.error is not None or self.stop_reason == "error"
        if self.reward is UNSET and not failed:
            raise invalid(
                "reward", 'Give the episode\'s `reward`, as in {"reward": 0.5}, or an `error` if it has none.'
            )
        if failed and isinstance(self.reward, float):
            raise invalid("reward", "An episode that ended in an error has no `reward`. Give one or the other.")
        try:
            checked_reward(self.reward or 0.0, "`reward`")
        except EnvError as error:
            raise invalid("reward", str(error)) from None

    def encoded(self) -> bytes:
        return msgspec.json.encode(self, order="sorted")


def record_of(session: OpenSession, finish: Outcome, run_id: str) -> Trajectory:
    """Return a session's record. The session stays open."""
    chat = session.chat
    tree, played = chat.tree, chat.played()
    last = chat.named(finish.final, "final") if finish.final else matching.main_turn(played)
    nodes, final = [turn.node for turn in played], last.node if last else None
    group = finish.group
    if not isinstance(group, int):
        group = derive_seed(group or tree.key) % _SAFE_INTEGERS
    opening = {"messages": last.path()[0].messages[:-1] if last else []}
    stop_reason, error = _ending(session, finish, nodes, final)
    record = Trajectory(
        run_id=finish.run_id or run_id,
        env=finish.env,
        task=finish.task or {},
        task_id=task_id(finish.env, finish.task or opening),
        group=group,
        sample=finish.sample or 0,
        reward=None if stop_reason == "error" else finish.reward or 0.0,
        stop_reason=stop_reason,
        error=error,
        on_policy=True,
        metrics={name: float(value) for name, value in finish.metrics.items()},
        episode_id=chat.name,
        group_label=finish.group if isinstance(finish.group, str) else None,
        notes=finish.notes,
    )
    asked = final.settings if final else tree.settings  # the run's values are those of the final turn's request
    usual = replace(tree.settings, sampling=asked.sampling, max_tokens=asked.max_tokens)
    fill(record, tree, nodes, final, usual)
    return record


def _ending(
    session: OpenSession, finish: Outcome, nodes: list[Node], final: Node | None
) -> tuple[StopReason, str | None]:
    """Return an episode's stop reason and its error."""
    tree = session.chat.tree
    fault = session.fault or next(map(str, tree.outages.values()), None)
    if not isinstance(finish.reward, float):
        return "error", finish.error or fault or "The episode was finished with no reward."
    if finish.stop_reason:
        return finish.stop_reason, None
    if fault:  # an agent's 0 for an outage must not enter a baseline
        return "error", fault
    if not (nodes or tree.limit):
        return "error", "No reply of the model reached the agent."
    return ending_of(tree, nodes, final).stop_reason, None
