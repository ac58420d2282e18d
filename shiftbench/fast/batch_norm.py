"""Normalising by a batch's own statistics, in two passes over the map each way."""

from typing import Any

import torch
from torch import Tensor

from shiftbench.fast import norm_loops as loops
from shiftbench.fast.conditions import learns
from shiftbench.fast.norm_passes import (
    before_relu,
    goes_back_in_loops,
    pass_back,
    pass_forward,
    suits_loops,
)
from shiftbench.fast.tail import NO_TAIL, Tail


def batch_normalize(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, tail: Tail = NO_TAIL
) -> Tensor:
    """`F.batch_norm` in training mode, with no running statistics, and then `tail`."""
    if not (suits_loops(x, weight, bias) and weight.shape == bias.shape == x.shape[1:2]):
        return tail(torch.batch_norm(x, weight, bias, None, None, True, 0.0, eps, True))
    fused, rest = tail.split(x.shape)
    if learns(x, weight, bias, fused.residual):
        return rest(_BatchNorm.apply(x, weight, bias, eps, *fused))
    return rest(_BatchNorm.forward(None, x, weight, bias, eps, *fused))


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float, residual: Any, relu: bool
    ) -> Tensor:
        # A copy, because a weight cannot be watched for changes once NumPy has seen it.
        given = torch.stack((weight, bias)).numpy(), float(eps)
        y, terms = pass_forward(loops.batch_norm, ctx, x, weight, given, Tail(residual, relu))
        if ctx:
            ctx.terms, ctx.eps = terms, eps
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, mask), to_residual = ctx.saved_tensors, ctx.needs_input_grad[4]
        if not goes_back_in_loops(gradient):
            g, statistics = before_relu(gradient, mask), map(torch.from_numpy, ctx.terms[2:])
            native = torch.ops.aten.native_batch_norm_backward
            gradients = native(g, x, weight, None, None, *statistics, True, ctx.eps, [True] * 3)
            return *gradients, None, g if to_residual else None, None
        loop = loops.batch_norm_backward
        of_x, of_residual, found = pass_back(loop, gradient, mask, x, ctx.terms, to_residual)
        return of_x, torch.from_numpy(found[0]), torch.from_numpy(found[1]), None, of_residual, None
