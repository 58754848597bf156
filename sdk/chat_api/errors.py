"""Defines the errors of the chat APIs. The status of each tells a client whether to try again."""

import logging
from functools import lru_cache

from tokengym.errors import (
    ContextOverflow,
    EngineError,
    EngineUnavailable,
    HistoryError,
    LimitReached,
    UsageError,
)
from tokengym.serving.guards import Refusal

log = logging.getLogger("tokengym.gateway")

OVERFLOW = "context_length_exceeded"
MAYBE_CACHED = "If the agent's client has a cache, as DSPy's does, turn it off, or it answers in the policy's place."


class ApiError(Exception):
    """A failed request. Each API writes it in its own shape."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def __reduce__(self) -> tuple[object, ...]:
        return ApiError, (self.status, self.code, str(self), self.param)

    @property
    def worth_retrying(self) -> bool:
        return self.status in (429, 503)


def invalid(param: str, message: str) -> ApiError:
    return ApiError(400, "invalid_value", message, param)


def unsupported(param: str, reason: str) -> ApiError:
    return ApiError(400, "unsupported_parameter", f"tokengym cannot honour `{param}`: {reason}.", param)


@lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    log.warning("%s", message)


def as_api_error(error: Exception) -> ApiError:
    """Return what a client is told of an exception."""
    match error:
        case ApiError():
            return error
        case Refusal():
            return ApiError(error.status, "invalid_api_key" if error.status == 401 else error.code, error.message)
        case ContextOverflow():
            # NeMo Gym, LangChain and LiteLLM know an overflow by these words.
            return ApiError(400, OVERFLOW, f"This model's maximum context length is exceeded. {error}", "messages")
        case LimitReached():
            return ApiError(400, error.stop_reason, str(error))
        case EngineUnavailable():
            return ApiError(503, "engine_unavailable", str(error))
        case EngineError():
            return ApiError(502, "engine_error", str(error))
        case HistoryError():
            return ApiError(400, "history_differs", str(error), "messages")
        case UsageError():
            return ApiError(400, "invalid_value", str(error))
    log.error("A request failed", exc_info=error)
    return ApiError(500, "internal", f"The request failed with {type(error).__name__}. The server's log has the cause.")
