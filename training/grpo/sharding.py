"""Spreads a model, its gradients and its optimizer's state over the processes, with FSDP 2.

What is saved is whole, so a checkpoint does not depend on how many processes wrote it. Each function here must be
called by all processes alike, and leaves a tensor that is not sharded as it is.
"""

from typing import Any

import torch
from accelerate import Accelerator
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.modeling_layers import GradientCheckpointingLayer


def layers_of(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def shard(model: Any, dtype: torch.dtype, accelerator: Accelerator) -> None:
    """Shard a model that is on the CPU. It is cast a layer at a time, so all of it is never held in float32."""
    mesh = init_device_mesh(accelerator.device.type, (accelerator.num_processes,))
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for module in *layers_of(model), model:
        for parameter in module.parameters():
            if not is_sharded(parameter):
                parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else dtype)
        fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
        if accelerator.device.type == "cpu":  # where torch 2.8, when asked for the mean, gives the sum
            module.set_force_sum_reduction_for_comms(True)


def is_sharded(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, DTensor)


def whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sharded_like(parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """This process's part of a whole tensor that belongs to `parameter`."""
    if not (isinstance(parameter, DTensor) and tensor.dim()):
        return tensor.clone()
    return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)
