"""Keeps an episode that a limit stopped before it was scored from ranking above the rest of its group.

A missing score counts as 0. Where the other episodes pay a cost, that would reward a model for running into the limit.
"""

from collections.abc import Sequence

from tokengym.sdk.records.trajectory import Scorer, Trajectory


def rank_unscored_last(group: Sequence[Trajectory]) -> None:
    """Give each unscored record that may have escaped a cost the lowest reward of its seat in this group."""
    for record in group:
        if record.unscored_by and record.reward is not None:
            rivals = [other for other in group if other.seat == record.seat and other.reward is not None]
            if any(costs_of(rival).intersection(record.unscored_by) for rival in rivals):
                record.reward = min(rival.reward for rival in rivals if rival.reward is not None)


def costs_of(record: Trajectory) -> set[Scorer]:
    """Return who gave this record a reward below 0."""
    from_agent = record.agent_reward or 0.0
    from_environment = [turn.reward for turn in record.turns]
    if not record.unscored_by:  # otherwise its total may be one that it was given for ranking last
        from_environment.append((record.reward or 0.0) - from_agent)
    lowest: dict[Scorer, float] = {"agent": from_agent, "environment": min(from_environment, default=0.0)}
    return {scorer for scorer, reward in lowest.items() if reward < 0}
