"""Checks that an engine samples from the trainer's weights, by the mean distance between their logprobs."""

from collections.abc import Callable
from typing import Any

from tokengym.environments.core import background
from tokengym.errors import EngineError, TokengymError
from tokengym.sdk.engines.http_engine import HttpServer
from tokengym.training.grpo.config import Config

# Mean logprob gaps. Other trainers report 0.01 to 0.04 from bfloat16 alone, and more for a mixture of experts, where
# rounding can send a token to another expert.
_FLOAT32_ROUNDING, _FLOAT32_LIMIT = 1e-4, 0.01
_DENSE_LIMIT, _EXPERTS_LIMIT = 0.1, 0.2


class GapLimit:
    """Tells an engine that has other weights than the trainer from one that only rounds in another way."""

    def __init__(
        self, config: Config, *, is_float32: bool | None, has_experts: bool, say: Callable[[str], None]
    ) -> None:
        """`is_float32` tells whether both sides compute in float32. It is None if only the trainer is known to."""
        self._limit, self._say = config.logprob_gap_limit, say
        self._rounding_limit = _EXPERTS_LIMIT if has_experts else _DENSE_LIMIT
        if self._limit is None and is_float32 is not None:
            self._limit = _FLOAT32_LIMIT if is_float32 else self._rounding_limit

    def settle(self, first_gap: float) -> float:
        """Return the limit. If the server's type is unknown, the first gap that is given here decides it."""
        if self._limit is None:
            self._limit = _FLOAT32_LIMIT if first_gap < _FLOAT32_ROUNDING else self._rounding_limit
            if _FLOAT32_LIMIT < first_gap <= self._limit:
                self._say(
                    f"warning: the server's logprobs are {first_gap:.2g} a token away from the trainer's, and it does "
                    "not say which type it computes in. That is normal for bfloat16. If it runs in float32, it has "
                    f"other weights, and logprob_gap_limit={_FLOAT32_LIMIT} would stop such a run."
                )
        return self._limit

    def check(self, step: int, gap: float | None) -> None:
        if gap is None:
            return
        limit = self.settle(gap)
        if not gap <= limit:
            raise TokengymError(
                f"At step {step} the engine's logprobs are {gap:.2g} a token away from the trainer's, and the limit is "
                f"{limit:g}, so the engine seems to have other weights. Check that it serves this model, that "
                "no worker has restarted or joined, and that no other run updates it. If it differs on purpose, as a "
                "quantized engine does, raise `logprob_gap_limit`."
            )


def engine_is_float32(config: Config) -> bool | None:
    """Tell whether the engine of a float32 trainer computes in float32 too, or return None if it does not say.

    A server's checkpoint is no guide, since vLLM and SGLang load float32 weights in 16 bits unless told otherwise.
    """
    if config.engine == "local":
        return True
    if config.engine == "dynamo":
        return None
    urls = config.router.workers if config.router else config.policy.get("workers") or [config.url]
    access = {name: config.policy.get(name) for name in ("api_key", "headers")}
    answers = {background.run(_says_float32(HttpServer(url, **access))) for url in urls}
    return None if None in answers else all(answers)


async def _says_float32(server: HttpServer) -> bool | None:
    try:
        info = await server.get("/server_info?config_format=json", dict[str, Any])
    except EngineError:
        return None  # vLLM has this route only in dev mode
    if vllm := info.get("vllm_config"):
        model, cache_type = vllm.get("model_config", {}), vllm.get("cache_config", {}).get("cache_dtype")
    else:
        model, cache_type = info, info.get("kv_cache_dtype")
    if model.get("dtype") in (None, "auto"):
        return None
    is_rounded = model.get("quantization") or cache_type not in (None, "auto")
    return model["dtype"] in ("torch.float32", "float32", "float") and not is_rounded
