"""Compares runs."""


def essence(episodes):
    """All that two equal runs share: not their IDs, their timings, or the order in which episodes ended."""
    return sorted(
        (
            e.group,
            e.sample,
            e.env,
            e.task_id,
            e.stop_reason,
            e.reward,
            repr(e.metrics),
            repr(e.segments),
            repr(e.messages),
        )
        for e in episodes
    )
