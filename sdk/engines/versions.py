"""Weight versions for engines whose replies carry none, from what was seen before and after a generation."""

from tokengym.sdk.engines.base import WeightSpan


def one_span(before: str | None, after: str | None, length: int) -> list[WeightSpan]:
    """A generation that an update may have crossed is labelled `old..new`, never as either alone."""
    if after is None:
        return []
    return [WeightSpan(after if before == after else f"{before or 'default'}..{after}", 0, length)]
