"""The processes of a run. All of them compute gradients; the main one alone plays episodes and writes files."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs
from accelerate.utils import broadcast_object_list

from tokengym.errors import UsageError

T = TypeVar("T")

_SHARDED = (DistributedType.FSDP, DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM)
_LONGEST_ROLLOUT = timedelta(days=1)


def start_accelerator() -> Accelerator:
    # Unless told that they are on a CPU, launched processes would each take themselves for the only one.
    patience = InitProcessGroupKwargs(backend=None, timeout=_LONGEST_ROLLOUT)
    accelerator = Accelerator(cpu=not torch.accelerator.is_available(), kwargs_handlers=[patience])
    if accelerator.distributed_type in _SHARDED:
        raise UsageError(
            f"Each process of `tokengym train` holds the whole model, so it cannot use {accelerator.distributed_type}. "
            "Launch it with --multi_gpu, and use `lora` if the model does not fit; or train with TRL or NeMo RL."
        )
    return accelerator


def from_main(accelerator: Accelerator, function: Callable[[], T]) -> T:
    """Runs `function` on the main process. The others wait for it, and get its result."""
    results: list[Any] = [function() if accelerator.is_main_process else None]
    result: T = broadcast_object_list(results)[0]
    return result
