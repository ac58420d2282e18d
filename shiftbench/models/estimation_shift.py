"""What a layer's input really is over many images, and how far stored statistics are from it."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from shiftbench.errors import InputError, NotApplicable
from shiftbench.models.anatomy import as_input, device_of
from shiftbench.models.copying import copy_model

BATCH = 64


class _Measured(Exception):
    """Every layer has seen this batch, so the rest of the model need not run."""


@torch.no_grad()
def input_moments(
    model: nn.Module, layers: Sequence[nn.Module], images: Any
) -> dict[nn.Module, tuple[Tensor, Tensor]]:
    """Per channel, the mean and biased variance of each layer's input over all uint8 `images`.

    The layers are in the order in which they first run. Those that never run are left out.
    """
    if not len(images):
        raise InputError("Measuring a layer's input needs at least one image.")
    # Per layer: the count, the sum and the sum of squares. Doubles keep their difference exact.
    sums: dict[nn.Module, Tensor] = {}
    waiting: set[nn.Module] = set()

    def add(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].float()
        axes, count = [0, *range(2, x.ndim)], x.numel() // x.shape[1]
        mean = x.mean(axes, keepdim=True)
        variance, mean = (x - mean).square().mean(axes).double(), mean.flatten().double()
        batch = count * torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
        sums[layer] = sums.get(layer, 0) + batch
        waiting.discard(layer)
        if not waiting:
            raise _Measured

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(add))
        for start in range(0, len(images), BATCH):
            waiting.update(layers)
            with suppress(_Measured):
                model(as_input(images[start : start + BATCH], device_of(model)))
    return {
        layer: ((total / count).float(), (squares / count - (total / count) ** 2).relu().float())
        for layer, (count, total, squares) in sums.items()
    }


class LayerShift(NamedTuple):
    """Norms over channels. Divide by √channels to compare layers."""

    layer: str
    channels: int
    mean: float
    deviation: float


def estimation_shift(model: nn.Module, images: Any) -> list[LayerShift]:
    """For each BatchNorm in depth order, the gap between its statistics and those of `images`.

    Huang et al., "Delving into the Estimation Shift of Batch Normalization in a Network" (2022).
    It is measured in eval mode on a copy of the model.
    """
    model = copy_model(model).eval()
    names: dict[nn.Module, str] = {
        layer: name
        for name, layer in model.named_modules()
        if isinstance(layer, _BatchNorm) and layer.running_mean is not None
    }
    if not names:
        raise NotApplicable("Estimation shift needs BatchNorm layers that store statistics.")
    return [
        LayerShift(
            names[layer],
            len(mean),
            float(mean.dist(layer.get_buffer("running_mean"))),
            float(variance.sqrt().dist(layer.get_buffer("running_var").sqrt())),
        )
        for layer, (mean, variance) in input_moments(model, list(names), images).items()
    ]
