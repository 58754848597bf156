"""Works out which distribution each turn's logprobs are from, so that no trainer takes one for another."""

from collections.abc import Iterable

from tokengym.errors import UsageError, unknown_name
from tokengym.sdk.records.trajectory import Trajectory, Turn
from tokengym.sdk.types import LogprobMode, Sampling

_MEANINGS = {
    "raw": "their logprobs are raw: taken before those, with logits that are not divided by the temperature",
    "processed": "their logprobs are processed: taken after those",
    "unknown": "their engine did not say whether its logprobs come before or after those",
}
_FOR_A_TEMPERATURE = (
    'Start vLLM with --logprobs-mode processed_logprobs, or give Policy.local or your engine logprob_mode="processed".'
)
_FOR_KEPT_SETS = (
    "Start vLLM with --return-sampling-mask --logprobs-mode processed_logprobs --enable-scale-out, or sample on SGLang "
    'with a top_k above 0, or give Policy.local logprob_mode="processed".'
)


def sampling_of(episode: Trajectory, turn: Turn) -> Sampling:
    """Return the settings with which a turn was sampled."""
    return turn.sampling or episode.run.sampling or Sampling()


def mode_of(episode: Trajectory, turn: Turn) -> LogprobMode | None:
    """Return the kind of a turn's logprobs, or None if it trains nothing or if the two kinds are the same for it."""
    if not (episode.on_policy and turn.spans):
        return None
    if turn.kept:
        return "processed"
    return (episode.run.logprob_mode or "unknown") if sampling_of(episode, turn).changes_logprobs else None


def modes_of(episodes: Iterable[Trajectory]) -> set[LogprobMode]:
    """Return the kinds of logprobs that these episodes hold, where the kind makes a difference."""
    return {mode for episode in episodes for turn in episode.turns if (mode := mode_of(episode, turn))}


def temperature_of(episode: Trajectory, turn: Turn) -> float:
    """Return what the logits were divided by for a turn's logprobs. Greedy sampling divides by nothing."""
    return (sampling_of(episode, turn).temperature or 1) if mode_of(episode, turn) == "processed" else 1


def check_mode(episodes: Iterable[Trajectory], wanted: str | None) -> None:
    """Refuse logprobs that are not of the `wanted` kind. With None, refuse those that are not the sampler's own."""
    if wanted is None:
        episodes = list(episodes)
        for episode in episodes:
            for turn in episode.turns:
                _check_exact(episode, turn, episodes)
    elif wanted not in ("raw", "processed"):
        raise unknown_name("logprob_mode", wanted, ("raw", "processed"))
    elif others := modes_of(episodes) - {wanted}:
        raise UsageError(
            f"These episodes were sampled with a temperature, top_p, top_k or a schema, and {_MEANINGS[min(others)]}. "
            f"They cannot be taken as {wanted}. Choose the mode with `logprob_mode` on Policy.local or your engine, or "
            "vLLM's --logprobs-mode."
        )


def _check_exact(episode: Trajectory, turn: Turn, batch: list[Trajectory]) -> None:
    mode, sampling = mode_of(episode, turn), sampling_of(episode, turn)
    if mode is None or turn.kept or (mode == "processed" and not sampling.truncates):
        return
    if sampling.truncates:
        cause = (
            f"top_p={sampling.top_p:g} and top_k={sampling.top_k}, and their engine did not say which tokens it kept"
        )
        remedy = _FOR_KEPT_SETS
    else:
        cause, remedy = f"temperature={sampling.temperature:g}, and {_MEANINGS[mode]}", _FOR_A_TEMPERATURE
    is_one_kind = modes_of(batch) == {mode} != {"unknown"}
    anyway = f' If your trainer allows for this, pass logprob_mode="{mode}" to to_torch().' if is_one_kind else ""
    raise UsageError(
        f"These episodes were sampled with {cause}. A gradient from their logprobs would be biased. {remedy}{anyway}"
    )
