"""Keeping the channels-last layout inside a model, and the usual one outside it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftbench.fast.conditions import is_batched, is_ordinary, learns

FEWEST_SHUFFLED = 2**16


def keeping_layout(x: Tensor) -> Tensor:
    """`x`, with a channels-last gradient. Pooling and slicing would hand back the other layout."""
    if x.grad_fn and x.ndim == 4:
        x.register_hook(partial(_laid_out, torch.channels_last))
    return x


def with_usual_gradient(x: Any) -> Any:
    """For a tensor whose gradient the caller may `view`."""
    if learns(x):
        x = x.view_as(x)
        x.register_hook(partial(_laid_out, torch.contiguous_format))
    return x


def subsample(x: Any, stride: int) -> Any:
    """`x[:, :, ::stride, ::stride]`, with a channels-last gradient."""
    if isinstance(x, Tensor) and x.ndim == 4 and x.requires_grad:
        return x.permute(0, 2, 3, 1)[:, ::stride, ::stride].permute(0, 3, 1, 2)
    return x[:, :, ::stride, ::stride]


def in_usual_layout(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if _is_worth_shuffling(value, torch.channels_last):
        flat = _transposed(value.permute(0, 2, 3, 1), value.shape[2] * value.shape[3])
        # Not a view, which could not be changed in place if it were made under `no_grad`.
        return flat.view_as(value).detach()
    return value.contiguous()


def in_channels_last(x: Tensor) -> Tensor:
    if x.is_contiguous(memory_format=torch.channels_last):
        return x
    if _is_worth_shuffling(x, torch.contiguous_format):
        images, channels, height, width = x.shape
        return _transposed(x, channels).view(images, height, width, channels).permute(0, 3, 1, 2)
    return x.contiguous(memory_format=torch.channels_last)


def _is_worth_shuffling(x: Tensor, layout: torch.memory_format) -> bool:
    large = x.ndim == 4 and x.numel() >= FEWEST_SHUFFLED and is_ordinary(x)
    return large and x.is_contiguous(memory_format=layout) and not learns(x)


def _transposed(images: Tensor, rows: int) -> Tensor:
    """Each image as a matrix of so many rows. This is up to five times as fast as `contiguous`."""
    return F.channel_shuffle(images.view(len(images), 1, 1, -1).permute(0, 3, 1, 2), rows)


def _laid_out(layout: torch.memory_format, gradient: Tensor | None) -> Tensor | None:
    if gradient is None or is_batched(gradient):
        return gradient
    return gradient.contiguous(memory_format=layout)
