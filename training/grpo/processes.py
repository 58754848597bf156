"""The processes of a run. All of them compute gradients; the main one alone plays episodes and writes files."""

import os
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs
from accelerate.utils import gather_object, parse_flag_from_env, patch_environment

from tokengym.errors import UsageError
from tokengym.training.grpo.config import Config
from tokengym.training.grpo.run_folder import RunFolder

_LONGEST_ROLLOUT = timedelta(days=1)


def start_accelerator() -> Accelerator:
    # Unless told that they are on a CPU, launched processes would each take themselves for the only one.
    patience = InitProcessGroupKwargs(backend=None, timeout=_LONGEST_ROLLOUT)
    # accelerate shards only on a GPU, so we do it, in one way everywhere. Every process must then load real weights.
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
    with patch_environment(accelerate_use_fsdp="false"):
        accelerator = Accelerator(cpu=not torch.accelerator.is_available(), kwargs_handlers=[patience])
    if accelerator.distributed_type in (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM):
        raise UsageError(f"`tokengym train` cannot use {accelerator.distributed_type}. Launch it with --use_fsdp.")
    return accelerator


def shard_count(config: Config) -> int:
    """Return over how many processes the model is sharded. That is 1 without `accelerate launch --use_fsdp`."""
    count = int(os.environ.get("WORLD_SIZE", 1)) if parse_flag_from_env("ACCELERATE_USE_FSDP") else 1
    if count > 1 and (config.engine == "local" or (config.warm_start and config.warm_start.until)):
        raise UsageError(
            "The local engine cannot sample from a sharded model, so --use_fsdp needs a server as its `engine`, "
            "and no `warm_start.until`. Or launch with --multi_gpu."
        )
    if count > 1 and config.optimizer == "muon":
        raise UsageError("`optimizer: muon` needs whole matrices. Launch with --multi_gpu in place of --use_fsdp.")
    return count


def writing_on_main(accelerator: Accelerator, folder: RunFolder, target: Path) -> AbstractContextManager[Path | None]:
    """Give the main process a draft path, as `folder.writing` does, and give the other processes None."""
    return folder.writing(target) if accelerator.is_main_process else nullcontext()


def on_any_process(condition: bool) -> bool:
    """Tell all processes whether `condition` holds on at least one of them."""
    return any(gather_object([condition]))
