"""Convolutions and linear layers whose fixed weights are prepared once."""

import inspect
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_weights

from shiftbench.fast import winograd
from shiftbench.fast.batch_norm import batch_normalize
from shiftbench.fast.compiling import can_run_loops
from shiftbench.fast.conditions import is_batched, is_ordinary, learns
from shiftbench.fast.derived import Derived
from shiftbench.fast.direct import Direct, Geometry, onednn
from shiftbench.fast.layout import in_channels_last, with_usual_gradient
from shiftbench.fast.per_image import group_normalize
from shiftbench.fast.tail import NO_TAIL, Tail

Step = Callable[..., Tensor]


@lru_cache(maxsize=1024)
def _plan(shape: torch.Size, weight_shape: torch.Size, geometry: Geometry) -> tuple[Any, Any]:
    """The kind of kernel, and the shape of its result."""
    kind = winograd.kind_for(shape, weight_shape, geometry) or Direct
    return kind, geometry.output_shape(shape, weight_shape)


class _Convolution:
    """Fixed weights, and the quickest kernel for each shape of input."""

    def __init__(self, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> None:
        self.weight, self.geometry = weight.detach(), geometry
        self._bias = None if bias is None else bias.detach()
        self._kernels: dict[type, Step] = {}

    def __call__(self, x: Tensor, tail: Tail = NO_TAIL) -> Tensor:
        x, weight = in_channels_last(x), self.weight
        kind, result = _plan(shape := x.shape, weight.shape, self.geometry)
        if kind is not Direct and not (type(x) is Tensor and can_run_loops(shape[0])):
            kind = Direct
        if (kernel := self._kernels.get(kind)) is None:
            kernel = self._kernels[kind] = kind(weight, self._bias, self.geometry, shape)
        if tail.residual is None:
            return kernel(x, tail)
        fused, rest = (NO_TAIL, tail) if learns(tail.residual) else tail.split(result)
        return rest(kernel(x, fused))

    def differentiably(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight, self._bias, **self.geometry._asdict())


class _FixedLinearMap(torch.autograd.Function):
    """A layer whose weights take no gradient. Its input need not be kept for the way back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forth: Step, back: Step, differentiable_back: Step) -> Tensor:
        ctx.backs = back, differentiable_back
        return forth(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return (
            ctx.backs[torch.is_grad_enabled() or is_batched(gradient)](gradient),
            None,
            None,
            None,
        )


def can_pack(conv: nn.Module) -> bool:
    return (
        type(conv) is nn.Conv2d
        and conv.padding_mode == "zeros"
        and not isinstance(conv.padding, str)
    )


def _takes_tail(norm: nn.Module) -> bool:
    parameter = inspect.signature(norm.forward).parameters.get("tail")
    return parameter is not None and isinstance(parameter.default, Tail)


class ConvUnit:
    """relu(norm(conv(x)) + other), where all but the convolution are optional."""

    def __init__(self, conv: Any, norm: Any = None, *, relu: bool) -> None:
        self._conv, self._norm, self._relu = conv, norm, relu
        self._geometry = Geometry(conv.padding, conv.stride, conv.dilation, conv.groups)
        sides = zip(conv.dilation, conv.kernel_size, conv.padding, strict=True)
        self._back_padding = tuple(dilation * (side - 1) - pad for dilation, side, pad in sides)
        self._reversible = (
            conv.stride == (1, 1) and conv.groups == 1 and min(self._back_padding) >= 0
        )
        self._is_batch_norm = type(norm) is nn.BatchNorm2d
        self._takes_tail = norm is not None and _takes_tail(norm)
        self._folded: Derived[_Convolution] = Derived()
        self._plain: Derived[_Convolution] = Derived()
        self._reverse: Derived[_Convolution] = Derived()

    def __call__(self, x: Tensor, other: Any = None) -> Tensor:
        conv, norm, tail = self._conv, self._norm, Tail(other, self._relu)
        weight, bias = conv._parameters["weight"], conv._parameters["bias"]
        if x.ndim == 4 and not x.is_cpu:
            return self._run_on_gpu(x.contiguous(memory_format=torch.channels_last), tail)
        if x.ndim != 4 or x.dtype != torch.float32 or x.shape[1] != conv.in_channels:
            return self._normalise(conv(x), tail)
        if norm is None or self._has_fixed_statistics():
            of_norm = (*norm._parameters.values(), *norm._buffers.values()) if norm else ()
            if not learns(x, weight, bias, *of_norm):
                return self._folded.get(self._fold, weight, bias, *of_norm)(x, tail)
        return self._normalise(self._convolve(x, weight, bias), tail)

    def _run_on_gpu(self, x: Tensor, tail: Tail) -> Tensor:
        conv = self._conv
        y = conv._conv_forward(x, with_usual_gradient(conv.weight), conv.bias)
        return self._normalise(y, tail)

    def _has_fixed_statistics(self) -> bool:
        norm = self._norm
        return self._is_batch_norm and not norm.training and norm.running_mean is not None

    def _fold(self) -> _Convolution:
        weight, bias, norm = self._conv.weight, self._conv.bias, self._norm
        if norm is not None:
            statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
            weight, bias = fuse_conv_bn_weights(weight, bias, *statistics)
        return _Convolution(weight, bias, self._geometry)

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        passes_gradient = learns(x)
        if learns(weight, bias) or (passes_gradient and not self._reversible):
            return self._conv._conv_forward(in_channels_last(x), with_usual_gradient(weight), bias)
        forth = self._plain.get(partial(_Convolution, weight, bias, self._geometry), weight, bias)
        if not passes_gradient:
            return forth(x)
        back = self._reverse.get(self._back, weight)
        return _FixedLinearMap.apply(x, forth, back, back.differentiably)

    def _back(self) -> _Convolution:
        """The gradient of a convolution is another, with the kernel turned about."""
        turned = self._conv.weight.transpose(0, 1).flip(2, 3)
        return _Convolution(turned, None, self._geometry._replace(padding=self._back_padding))

    def _normalise(self, x: Tensor, tail: Tail) -> Tensor:
        if (norm := self._norm) is None:
            return tail(x)
        if self._takes_tail:
            return norm.forward(x, tail=tail)
        if type(norm) is nn.GroupNorm:
            return group_normalize(x, norm, tail)
        on_batch_alone = self._is_batch_norm and norm.running_mean is None and norm.affine
        if on_batch_alone and x.ndim == 4 and x.numel() > x.shape[1]:
            return batch_normalize(x, norm.weight, norm.bias, norm.eps, tail)
        return tail(norm.forward(x))


class PackedLinear:
    """On AMD processors oneDNN multiplies matrices twice as fast as PyTorch's default, MKL."""

    FEWEST_PRODUCTS = 2**22

    def __init__(self, linear: Any) -> None:
        self._linear = linear
        self._forth: Derived[Step] = Derived()
        self._back: Derived[Step] = Derived()

    def __call__(self, x: Tensor) -> Tensor:
        weight, bias = self._linear.weight, self._linear.bias
        small = x.numel() * len(weight) < self.FEWEST_PRODUCTS
        if small or not is_ordinary(x) or learns(weight, bias):
            return F.linear(x, weight, bias)
        forth = self._forth.get(partial(_multiplier, weight, bias), weight, bias)
        if not learns(x):
            return forth(x)
        back = self._back.get(lambda: _multiplier(weight.T, None), weight)
        return _FixedLinearMap.apply(x, forth, back, lambda gradient: gradient @ weight.detach())


def _multiplier(weight: Tensor, bias: Tensor | None) -> Step:
    packed = onednn._reorder_linear_weight(
        weight.detach().clone(memory_format=torch.contiguous_format), 256
    )
    bias = None if bias is None else bias.detach().clone()
    return lambda x: onednn._linear_pointwise.default(x, packed, bias, "none", [], "")
