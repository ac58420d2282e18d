"""Moments and affines of feature maps, image by image, quick in either memory layout."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shiftbench.fast import norm_loops as loops
from shiftbench.fast.compiling import pixels
from shiftbench.fast.conditions import learns
from shiftbench.fast.norm_passes import (
    before_relu,
    goes_back_in_loops,
    pass_back,
    pass_forward,
    suits_loops,
)
from shiftbench.fast.tail import NO_TAIL, Tail


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Shape [C] or [B,C] values so that they broadcast over `x`, which is [B,C,...]."""
    return values.reshape(-1, values.shape[-1], *[1] * (x.ndim - 2))


def per_image_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The [B,C] means and biased variances of [B,C,...], over each image's positions."""
    if suits_loops(x):
        if not learns(x):
            return _moments(x)
        mean, variance = _Moments.apply(x)
        return mean.clone(), variance  # the way back needs the mean as it was
    if x.ndim == 2:
        return x, torch.zeros_like(x)
    # Two passes are many times faster on a CPU than torch.var_mean over these axes.
    positions = tuple(range(2, x.ndim))
    mean = x.mean(positions)
    centred = x - per_channel(mean, x)
    squares = centred.square() if centred.requires_grad else centred.mul_(centred)
    return mean, squares.mean(positions)


def scale_and_shift(x: Tensor, slope: Tensor, offset: Tensor, tail: Tail = NO_TAIL) -> Tensor:
    """tail(slope·x + offset), with [C] or [B,C] values for [B,C,...]."""
    if slope.dtype != x.dtype or offset.dtype != x.dtype:
        slope, offset = slope.to(x.dtype), offset.to(x.dtype)
    if suits_loops(x, slope, offset) and _fits(slope, x) and _fits(offset, x):
        fused, rest = tail.split(x.shape)
        if learns(x, slope, offset, fused.residual):
            return rest(_Affine.apply(x, slope, offset, *fused))
        return rest(_Affine.forward(None, x, slope, offset, *fused))
    # With x first, the result has its layout.
    return tail(torch.addcmul(per_channel(offset, x), x, per_channel(slope, x)))


def group_normalize(x: Tensor, layer: nn.GroupNorm, tail: Tail = NO_TAIL) -> Tensor:
    """Return `tail(layer(x))`. PyTorch's own CPU kernel is slow on channels-last maps."""
    groups, weight, bias = layer.num_groups, layer.weight, layer.bias
    if weight is None or bias is None or not suits_loops(x) or x.shape[1] != layer.num_channels:
        return tail(F.group_norm(x, groups, weight, bias, layer.eps))
    means, variances = (part.view(len(x), groups, -1) for part in per_image_moments(x))
    mean = means.mean(2, keepdim=True)
    variance = (variances + (means - mean).square()).mean(2, keepdim=True)
    slope = weight.view(groups, -1) * (variance + layer.eps).rsqrt()
    offset = torch.addcmul(bias.view(groups, -1), slope, mean, value=-1)
    return scale_and_shift(x, slope.flatten(1), offset.flatten(1), tail)


def _fits(values: Tensor, x: Tensor) -> bool:
    """Compiled loops check no bounds."""
    return values.shape in (x.shape[:2], x.shape[1:2])


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    found = np.empty((x.shape[0], 2, x.shape[1]), np.float32)
    loops.moments(pixels(x), found)
    return torch.from_numpy(found[:, 0].copy()), torch.from_numpy(found[:, 1].copy())


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = _moments(x)
        ctx.save_for_backward(x, mean)
        return mean, variance

    @staticmethod
    def backward(ctx: Any, of_mean: Tensor, of_variance: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        positions = x.shape[2] * x.shape[3]
        slope = of_variance * (2 / positions)
        offset = of_mean / positions - slope * mean
        if goes_back_in_loops(offset):
            return scale_and_shift(x, slope, offset)
        return torch.addcmul(per_channel(offset, x), x, per_channel(slope, x))


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, slope: Tensor, offset: Tensor, residual: Tensor | None, relu: bool
    ) -> Tensor:
        both = (
            (slope, offset) if slope.ndim == offset.ndim else torch.broadcast_tensors(slope, offset)
        )
        terms = torch.stack(both, -2).numpy().reshape(-1, 2, x.shape[1])
        if ctx:
            ctx.terms = terms
        return pass_forward(loops.affine, ctx, x, slope, (terms,), Tail(residual, relu))[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Autograd sums the gradient of [C] values over the images."""
        (x, slope, mask), to_residual = ctx.saved_tensors, ctx.needs_input_grad[3]
        if not goes_back_in_loops(gradient):
            g = before_relu(gradient, mask)
            of_affine = (g * x).sum((2, 3)), g.sum((2, 3))
            return g * per_channel(slope, x), *of_affine, g if to_residual else None, None
        loop = loops.affine_backward
        of_x, of_residual, sums = pass_back(loop, gradient, mask, x, ctx.terms, to_residual)
        of_offset, of_slope = torch.from_numpy(sums).unbind(1)
        return of_x, of_slope, of_offset, of_residual, None
