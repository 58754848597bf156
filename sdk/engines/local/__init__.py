"""A transformers model in this process. Importing this loads no torch; the first rollout does."""

from tokengym.sdk.engines.local.engine import LocalEngine

__all__ = ["LocalEngine"]
