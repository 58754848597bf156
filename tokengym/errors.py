"""Defines every error that tokengym raises on purpose.

Each message names the cause and, where there is one, the remedy.
"""

import difflib
import importlib.util
from collections.abc import Iterable, Mapping
from typing import Literal


class TokengymError(Exception):
    """The base class of every error that tokengym raises on purpose."""

    metrics: Mapping[str, float] = {}
    """If an episode's reward function failed, the metrics that the episode has all the same."""


class UsageError(TokengymError, ValueError):
    """An argument, a file or a setting is wrong. It is also a `ValueError`."""


class TemplateError(UsageError):
    """The chat template cannot give exact tokens with these options."""


class Unsupported(UsageError):
    """The engine or the model cannot do what was asked, such as see an image."""


class SetupError(UsageError):
    """An episode has found a mistake in how the run was set up. This stops the whole run, and not just that episode."""


class HistoryError(TokengymError):
    """With `history="strict"`, the chat template would have shown the model other text than its tokens hold."""


class EnvError(TokengymError):
    """An environment failed. Its episode ends with the stop reason `error`, and has no reward."""


class EnvUnavailable(EnvError):
    """An environment's server cannot be reached."""


class EngineError(TokengymError):
    """An engine failed, or gave a reply that cannot be trusted."""


class EngineUnavailable(EngineError):
    """An engine cannot be reached, is overloaded, or aborted the request. Another try may succeed."""

    retry_after: float | None = None
    """The seconds to wait before another try, where the engine has said so."""


class SchemaIgnored(EngineError):
    """A finished reply breaks the JSON Schema that it was sampled under."""


class LimitReached(TokengymError):
    """An episode has used up its turns or its tokens. It is still scored, and `stop_reason` names the limit."""

    episode_key: str | None = None
    """Identifies the episode that reached the limit. It tells an agent's own limit from that of a judge that it
    asked."""

    def __init__(self, message: str = "", stop_reason: Literal["max_steps", "length", "context"] = "context") -> None:
        super().__init__(message)
        self.stop_reason = stop_reason


class ContextOverflow(EngineError, LimitReached):
    """The prompt does not fit in the context window."""


def unknown_name(kind: str, name: object, valid: Iterable[str]) -> UsageError:
    """Make the error for a name that is not one of `valid`, with the nearest one that is."""
    choices = sorted(valid)
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UsageError(f"Unknown {kind} {name!r}.{hint} Valid: {', '.join(choices) or 'none'}.")


def require_extra(extra: str, *modules: str) -> None:
    """Raise the command that installs `extra` unless all its `modules` are there."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise UsageError(
                f"This needs {module}, from tokengym's `{extra}` extra. "
                f'Install it with `pip install ".[{extra}]"` in a tokengym checkout, '
                f'or `pip install "tokengym[{extra}] @ URL"` with the wheel or git URL that you installed from.'
            )
