"""A convolution whose fixed weights are laid out for oneDNN once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shiftbench.fast.tail import NO_TAIL, Tail

MADE_OF_FINITE = "_shiftbench_finite"
"""Marks a result that the next layer need not check."""
onednn = torch.ops.mkldnn


class Geometry(NamedTuple):
    padding: tuple[int, ...]
    stride: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1

    def output_shape(self, shape: Sequence[int], weight_shape: Sequence[int]) -> tuple[int, ...]:
        sides = zip(shape[2:], weight_shape[2:], *self[:3], strict=True)
        size = (
            (side + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
            for side, taps, padding, stride, dilation in sides
        )
        return shape[0], weight_shape[0], *size


def _is_finite(x: Tensor | None) -> bool:
    return x is None or hasattr(x, MADE_OF_FINITE) or math.isfinite(x.detach().sum())


class Direct:
    def __init__(
        self, weight: Tensor, bias: Tensor | None, geometry: Geometry, shape: Sequence[int]
    ) -> None:
        """`shape` is a typical input's."""
        weight = weight.detach().clone(memory_format=torch.channels_last)
        bias = None if bias is None else bias.detach().clone()
        self._is_finite = _is_finite(weight) and _is_finite(bias)
        packed = onednn._reorder_convolution_weight(weight, *geometry, list(shape))
        self._arguments = (packed, bias, *geometry)

    def __call__(self, x: Tensor, tail: Tail = NO_TAIL) -> Tensor:
        """`tail` has a channels-last residual of the result's shape, or none."""
        convolve, (residual, relu) = onednn._convolution_pointwise, tail
        # PyTorch 2.11 cannot add a residual that is in both layouts at once, such as a 1×1 map.
        is_fusable = tail is not NO_TAIL and not (residual is not None and residual.is_contiguous())
        # oneDNN's ReLU turns NaN into 0, which would hide an agent that has diverged.
        if not (is_fusable and self._is_finite and _is_finite(x) and _is_finite(residual)):
            return tail(convolve.default(x, *self._arguments, "none", [], ""))
        if residual is None:
            y = convolve.default(x, *self._arguments, "relu" if relu else "none", [], "")
        else:
            after = ("add", 1.0, "relu" if relu else None)
            y = convolve.binary(x, residual, *self._arguments, *after, [], "")
        setattr(y, MADE_OF_FINITE, True)
        return y
