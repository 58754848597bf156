"""Runs work on a trainer's main process for all of its processes, such as sending the weights to the engine.

`tokengym train` and the TRL adapter both publish weights in this way. Every process must make the same calls.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from tokengym.environments.core import background
from tokengym.errors import TokengymError, UsageError
from tokengym.sdk.engines.base import NoAdapters
from tokengym.sdk.policies.copies import WeightState, follow, state_of
from tokengym.sdk.policy import Policy, sampler_of

T = TypeVar("T")


def publish_weights(
    accelerator: Accelerator, policy: Policy, folder: Path, *, as_adapter: bool, version: str | None = None
) -> None:
    """Have the engine load a saved model or adapter, and bring every process's `policy` to that version."""

    def send() -> WeightState:
        (policy.load_adapter if as_adapter else policy.update_weights)(folder, version=version)
        return state_of(sampler_of(policy))

    state = from_main(accelerator, send)
    if not accelerator.is_main_process:
        background.run(follow(sampler_of(policy), state))


def from_main(accelerator: Accelerator, function: Callable[[], T]) -> T:
    """Run `function` on the main process. The others wait for it, and get its result or raise as it does."""
    try:
        result = function() if accelerator.is_main_process else None
    except BaseException as error:
        broadcast_object_list([None, _plain_copy(error)])
        raise
    shared: list[Any] = broadcast_object_list([result, None])
    if shared[1]:
        raise shared[1]
    return cast(T, shared[0])


def _plain_copy(error: BaseException) -> BaseException:
    """Return an exception that is handled in the same way, and that can be pickled whatever the original holds."""
    for kind in KeyboardInterrupt, NoAdapters, UsageError, TokengymError, OSError:
        if isinstance(error, kind):
            return kind(str(error))
    return RuntimeError(f"The main process failed with {error!r}.")
