"""Handing tensors to the norm loops, there and back."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from shiftbench.fast.compiling import Loop, allocate_map, can_run_loops, pixels
from shiftbench.fast.conditions import is_batched, is_ordinary, runs_eagerly
from shiftbench.fast.layout import in_channels_last
from shiftbench.fast.tail import Tail

FEWEST_VALUES = 2**13
"""In a smaller map, PyTorch's own operations are as quick."""
NO_MASK = np.empty((0, 0, 0, 0), np.uint8)


def suits_loops(x: Tensor, *others: Tensor) -> bool:
    return (
        runs_eagerly()
        and is_ordinary(x)
        and x.numel() >= FEWEST_VALUES
        and x.is_contiguous(memory_format=torch.channels_last)
        and all(map(is_ordinary, others))
        and can_run_loops(x.shape[0])
    )


def pass_forward(
    loop: Loop, ctx: Any, x: Tensor, weight: Tensor, terms: tuple[Any, ...], tail: Tail
) -> tuple[Tensor, Any]:
    """The map that `loop` writes, and what it returns.

    Autograd's `ctx`, unless it is None, keeps `x`, `weight` and a byte for each value of the ReLU.
    """
    y, given = allocate_map(x.shape), pixels(x)
    mask = np.empty(given.shape, np.uint8) if ctx and tail.relu else NO_MASK
    found = loop(given, *terms, pixels(tail.residual), tail.relu, pixels(y), mask)
    if ctx:
        ctx.save_for_backward(x, weight, torch.from_numpy(mask) if tail.relu else None)
    return y, found


def pass_back(
    loop: Loop, gradient: Tensor, mask: Tensor | None, x: Tensor, terms: Any, to_residual: bool
) -> tuple[Tensor, Tensor | None, np.ndarray]:
    """The gradients of `x` and of the residual, and what `loop` returns."""
    gradient, x = in_channels_last(gradient), in_channels_last(x)
    of_x, through = allocate_map(x.shape), NO_MASK if mask is None else mask.numpy()
    masked = allocate_map(x.shape) if to_residual and mask is not None else None
    found = loop(pixels(gradient), through, pixels(x), terms, pixels(of_x), pixels(masked))
    return of_x, gradient if to_residual and masked is None else masked, found


def goes_back_in_loops(gradient: Tensor) -> bool:
    """Second derivatives and batched gradients need PyTorch's own operations."""
    if torch.is_grad_enabled() or is_batched(gradient):
        return False
    return is_ordinary(gradient) and can_run_loops(gradient.shape[0])


def before_relu(gradient: Tensor, mask: Tensor | None) -> Tensor:
    return gradient if mask is None else gradient.masked_fill(mask.permute(0, 3, 1, 2) == 0, 0)
