"""Which kind of logprobs records hold, so that no trainer takes one kind for the other in silence."""

import warnings
from collections.abc import Iterable, Iterator

from tokengym.errors import UsageError, unknown_name
from tokengym.sdk.records.trajectory import Trajectory, Turn
from tokengym.sdk.types import LogprobMode, Sampling, Span

_MEANINGS = {
    "raw": "their logprobs are raw: taken before those, with logits that are not divided by the temperature",
    "processed": "their logprobs are processed: taken after those",
    "unknown": "their engine did not say whether its logprobs come before or after those",
}


def modes_of(episodes: Iterable[Trajectory]) -> set[LogprobMode]:
    """Of the episodes for which the mode makes a difference."""
    return {
        episode.run.logprob_mode or "unknown"
        for episode in episodes
        if episode.on_policy and any(_sampling(episode, turn).changes_logprobs for turn in episode.turns)
    }


def check_mode(episodes: Iterable[Trajectory], wanted: str | None) -> None:
    if wanted not in (None, "raw", "processed"):
        raise unknown_name("logprob_mode", wanted, ("raw", "processed"))
    if not (others := modes_of(episodes) - {wanted}):
        return
    fact = f"These episodes were sampled with a temperature, top_p or top_k, and {_MEANINGS[min(others)]}."
    if wanted:
        way_out = "Choose the mode with `logprob_mode` on Policy.local or your engine, or vLLM's --logprobs-mode."
        raise UsageError(f"{fact} They cannot be taken as {wanted}. {way_out}")
    warnings.warn(f"{fact} Pass `logprob_mode` to say which kind your trainer computes.", stacklevel=4)


def temperatures(episode: Trajectory) -> Iterator[tuple[Span, float]]:
    """What the logits of each span were divided by. Greedy sampling divides by nothing."""
    return ((span, _sampling(episode, turn).temperature or 1) for turn in episode.turns for span in turn.spans)


def _sampling(episode: Trajectory, turn: Turn) -> Sampling:
    return turn.sampling or episode.run.sampling or Sampling()
