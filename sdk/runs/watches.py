"""Says early when a run can teach nothing: none of the model's calls is ever read, or the agent samples no turn."""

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


class TurnWatch:
    def __init__(self) -> None:
        self._untrained: bool | None = None

    def see(self, record: Trajectory) -> None:
        if self._untrained is not False and record.run.agent:
            self._untrained = is_untrained(record)

    def close(self) -> None:
        if self._untrained:
            _log.warning(UNTRAINED)


class CallWatch:
    def __init__(self) -> None:
        self._turns = 0
        self._sample: Trajectory | None = None
        self._settled = False

    def see(self, record: Trajectory) -> None:
        if self._settled or not (record.tools and record.turns):
            return
        self._settled = any("tool_calls" in turn.messages[-1] for turn in record.turns)
        self._turns, self._sample = self._turns + len(record.turns), record
        if self._turns >= _TURNS_BEFORE_SAYING:
            self.close()

    def close(self) -> None:
        if self._sample and not self._settled:
            reply, run = self._sample.turns[0].messages[-1], self._sample.run
            _log.warning(
                "Tools are offered, but no call was read in the first %d turns%s. One reply was: %r",
                self._turns,
                f" (tool format {run.tool_format}; check it with `tokengym doctor`)" if run.tool_format else "",
                (text_of(reply["content"]) or reply.get("reasoning_content", ""))[:_SHOWN_CHARACTERS],
            )
        self._settled = True
