"""Lets verifiers run its own episode against the episode's endpoints, and takes over its rewards.

Its first agent is the main seat, and each other one a seat of that name, unless it has a `client` of its own.
"""

import contextlib
import copy
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.configs.agent import agent_config_fields

from tokengym.environments.integrations.from_verifiers import FromVerifiers
from tokengym.errors import EnvError, LimitReached, UsageError
from tokengym.sdk.agents.episode import Episode, Seat, tree_of


async def play(episode: Episode, adapted: FromVerifiers, timeout: float | None) -> None:
    roles = {name: role for name, role in agent_config_fields(adapted.env.config).items() if role.client is None}
    if not roles:
        raise UsageError(f"Each agent of {adapted.name} has a `client` of its own, so none is left for the policy.")
    seats = {name: episode.seat(name) if number else episode for number, name in enumerate(roles)}
    most = tree_of(episode).settings.max_steps
    async with contextlib.AsyncExitStack() as stack:
        for name, role in roles.items():
            api = await stack.enter_async_context(seats[name].endpoint())
            # It overwrites whichever header its dialect reads a key from, and the other one then serves.
            headers = {"authorization": f"Bearer {api.key}", "x-api-key": api.key}
            client = vf.EvalClientConfig(base_url=api.openai_url, api_key_var="TOKENGYM_NO_KEY", headers=headers)
            # At a limit of its own it still scores the episode, which it does not after a refusal of ours.
            turns = min(filter(None, (role.max_turns, most)), default=None)
            roles[name] = role.model_copy(update={"client": client, "max_turns": turns})
        env = copy.copy(adapted.env)
        env.config = env.config.model_copy(update=roles)
        played = await env.run_episode(adapted.built(adapted.task), vf.ModelContext("policy", client))
        errors = [*played.errors, *(error for trace in played.traces for error in trace.errors)]
        failure = EnvError(f"{adapted.name} failed. " + " ".join(f"{e.type}: {e.message}" for e in errors[-2:]))
        if not played.ok and any(error.type in ("ProviderError", "HarnessError") for error in errors):
            raise failure  # in here, so that an endpoint can name the limit or the outage behind it
    if not played.ok:
        raise failure
    for trace in played.traces:
        if trace.is_timeout and trace.stop_condition != "agent_timeout":
            raise EnvError(f"{adapted.name} stopped with {trace.stop_condition}, so it has no reward.")
    for name, traces in played.by_agent.items():
        if name in seats:
            _score(seats[name], name, traces)
    if any(trace.stop_condition == "max_turns" for trace in played.by_agent.get(next(iter(seats)), ())):
        raise LimitReached("The episode has used up its turns.", "max_steps")


def _score(seat: Seat, name: str, traces: list[Any]) -> None:
    if not any(trace.agent.trainable for trace in traces):  # a simulated user, or a judge
        for node in tree_of(seat).nodes:
            node.train = False
        return
    if len(traces) > 1:
        raise UsageError(f"The agent {name!r} ran {len(traces)} times in one episode, and a seat has only one reward.")
    (trace,) = traces
    parts = {part: reward.score for part, reward in trace.rewards.items() if reward is not None}
    metrics = {metric: value for metric, value in trace.metrics.items() if value is not None}
    seat.score(trace.reward, metrics=parts | metrics, notes={"stop_condition": trace.stop_condition})
