"""Every error that tokengym raises on purpose. Each message names the cause and, where there is one, the way out.

```text
TokengymError
  UsageError            the call, a file or a setting is wrong; nothing was played
    TemplateError       the chat template cannot give exact tokens as asked
    Unsupported         the engine or the model cannot do this, such as see an image
    SetupError          an episode has found that the call is wrong, so the run stops
  HistoryError          in `strict` mode, the template would have shown other text
  EnvError              an environment failed; its episode ends as `error`
    EnvUnavailable      its server cannot be reached
  EngineError           an engine failed, or gave a reply that cannot be trusted
    EngineUnavailable   it cannot be reached, is overloaded or aborted; worth another try
    SchemaIgnored       a finished reply breaks the schema that it was sampled under
    ContextOverflow     the prompt does not fit; it is a LimitReached too
  LimitReached          an episode has used up its turns or its tokens; it is still scored
```
"""

import difflib
import importlib.util
from collections.abc import Iterable, Mapping
from typing import Literal


class TokengymError(Exception):
    metrics: Mapping[str, float] = {}
    """Where an episode's reward failed, the metrics that it has all the same."""


class UsageError(TokengymError, ValueError):
    pass


class TemplateError(UsageError):
    pass


class Unsupported(UsageError):
    pass


class SetupError(UsageError):
    pass


class HistoryError(TokengymError):
    pass


class EnvError(TokengymError):
    pass


class EnvUnavailable(EnvError):
    pass


class EngineError(TokengymError):
    pass


class EngineUnavailable(EngineError):
    retry_after: float | None = None
    """The seconds to wait before another try, where the engine has said so."""


class SchemaIgnored(EngineError):
    pass


class LimitReached(TokengymError):
    episode_key: str | None = None
    """Tells an episode's own limit from that of a judge which its agent asked."""

    def __init__(self, message: str = "", stop_reason: Literal["max_steps", "length", "context"] = "context") -> None:
        super().__init__(message)
        self.stop_reason = stop_reason


class ContextOverflow(EngineError, LimitReached):
    pass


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
