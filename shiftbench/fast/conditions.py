"""When a tensor may take the fast path."""

import sys
from typing import Any

import torch
from torch import Tensor

from shiftbench.fast.private_api import has_private_api

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_ordinary(value: Any) -> bool:
    """Float32 in the processor's memory, and of no subclass."""
    return type(value) in PLAIN_TYPES and value.is_cpu and value.dtype is torch.float32


def runs_eagerly() -> bool:
    """Whether nothing is recording or changing PyTorch's operations."""
    return not (
        torch.compiler.is_compiling()
        or not has_private_api()
        or torch.is_autocast_enabled("cpu")
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch.autograd.forward_ad._current_level >= 0
    )


def has_global_hooks() -> bool:
    """Return whether a hook is registered for all modules or for all optimizers."""
    optimizer = sys.modules[torch.optim.Optimizer.__module__]
    return bool(
        torch.nn.modules.module._has_any_global_hook()
        or optimizer._global_optimizer_pre_hooks
        or optimizer._global_optimizer_post_hooks
    )


def is_batched(gradient: Tensor) -> bool:
    """Whether it stands for several, under either form of `vmap`."""
    functorch = torch._C._are_functorch_transforms_active()
    return functorch or torch._C._functorch.is_legacy_batchedtensor(gradient)


def learns(*values: Any) -> bool:
    if torch.is_grad_enabled():
        for value in values:
            if isinstance(value, Tensor) and value.requires_grad:
                return True
    return False
