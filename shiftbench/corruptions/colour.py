"""Changes of brightness, contrast and saturation."""

import math

import torch
from torch import Tensor

from shiftbench.corruptions.batch import Batch


def brightness(batch: Batch) -> Tensor:
    value = batch.pixels.amax(dim=1, keepdim=True)
    raised = (value + 255 * batch.factor("shift")).clamp_(max=255)
    # Black has no hue to keep. Counted as the darkest grey, it becomes grey.
    black = (value == 0).float()
    return (batch.pixels + black).mul_(raised.div_(value + black))


def contrast(batch: Batch) -> Tensor:
    total = batch.pixels.sum(dim=(2, 3), keepdim=True, dtype=torch.float64)
    mean = (total / math.prod(batch.size)).float()
    return (batch.pixels - mean).mul_(batch.factor("gain")).add_(mean)


def saturate(batch: Batch) -> Tensor:
    value = batch.pixels.amax(dim=1, keepdim=True)
    chroma = value - batch.pixels.amin(dim=1, keepdim=True)
    saturation = chroma / value.clamp(min=1)
    saturation = saturation.mul_(batch.factor("gain")).add_(batch.factor("shift")).clamp_(0, 1)
    shortfall = (value - batch.pixels).div_(chroma.clamp(min=1))
    shortfall[:, 1:] += (chroma == 0).float()  # HSV gives neutral pixels the hue of red.
    return value - shortfall.mul_(saturation * value)
