"""Warns when a run can teach nothing: none of the model's tool calls is ever parsed, or the agent trains no turn."""

import logging

from tokengym.environments.core.messages import text_of
from tokengym.sdk.records.trajectory import Trajectory

_TURNS_BEFORE_SAYING = 8
_SHOWN_CHARACTERS = 500
_log = logging.getLogger("tokengym")

UNTRAINED = "The agent gave no turn to train. It must call `episode.sample`, and not only with `train=False`."


def is_untrained(record: Trajectory) -> bool:
    """Say whether an episode ended by the agent's own choice with nothing to train."""
    return record.stop_reason == "done" and not any(turn.train for turn in record.turns)


class RunWatch:
    """Looks at a run's records as they come, and logs each of the two warnings at most once."""

    def __init__(self) -> None:
        self._is_untrained: bool | None = None
        self._watches_calls = True
        self._turns_without_call = 0
        self._example: Trajectory | None = None

    def see(self, record: Trajectory) -> None:
        if self._is_untrained is not False and record.run.agent:
            self._is_untrained = is_untrained(record)
        if self._watches_calls and record.tools and record.turns:
            self._watches_calls = not any("tool_calls" in turn.messages[-1] for turn in record.turns)
            self._turns_without_call += len(record.turns)
            self._example = record
            if self._turns_without_call >= _TURNS_BEFORE_SAYING:
                self._warn_of_no_calls()

    def close(self) -> None:
        if self._is_untrained:
            _log.warning(UNTRAINED)
        self._warn_of_no_calls()

    def _warn_of_no_calls(self) -> None:
        if self._example and self._watches_calls:
            reply, run = self._example.turns[0].messages[-1], self._example.run
            _log.warning(
                "Tools are offered, but no call was read in the first %s%s. One reply was: %r",
                "turn" if self._turns_without_call == 1 else f"{self._turns_without_call} turns",
                f" (tool format {run.tool_format}; check it with `tokengym doctor`)" if run.tool_format else "",
                (text_of(reply["content"]) or reply.get("reasoning_content", ""))[:_SHOWN_CHARACTERS],
            )
        self._watches_calls = False
