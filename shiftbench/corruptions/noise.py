"""Noise that strikes each channel value independently."""

import numpy as np
import torch
from torch import Tensor

from shiftbench.corruptions.batch import Batch
from shiftbench.corruptions.draws import normal_quantile

_SMALL_RATE = 5.0
_LARGEST_SMALL_COUNT = 21  # At rate 5, a larger count is rarer than the rarest uniform draw.
_SUMMING_ERROR = 2e-7  # The masses may add up to this much under 1 in float32.


def gaussian_noise(batch: Batch) -> Tensor:
    return _scaled_noise(batch).mul_(255).add_(batch.pixels)


def speckle_noise(batch: Batch) -> Tensor:
    return _scaled_noise(batch).add_(1).mul_(batch.pixels)


def _scaled_noise(batch: Batch) -> Tensor:
    return batch.draws.normal("noise", *batch.pixels.shape[1:]).mul_(batch.factor("sigma"))


def impulse_noise(batch: Batch) -> Tensor:
    # The two ends of one draw choose pepper and salt, so dots stay as the severity rises.
    draw = batch.draws.uniform("noise", *batch.pixels.shape[1:])
    half = batch.factor("share") / 2
    pepper, salt = draw.clone().lt_(half), draw.gt_(1 - half)
    return salt.sub_(pepper).mul_(255).add_(batch.pixels)  # Clipping does the rest.


def shot_noise(batch: Batch) -> Tensor:
    # The floor keeps rates finite as the severity approaches 0.
    per_photon = np.maximum(batch.interpolate(255 / batch.constants["photons"]), 1e-12)
    levels_per_photon = batch.per_image(per_photon)
    draw = batch.draws.uniform("noise", *batch.pixels.shape[1:])
    return poisson_quantile(draw, batch.pixels / levels_per_photon).mul_(levels_per_photon)


def poisson_quantile(uniform: Tensor, rate: Tensor) -> Tensor:
    """Poisson counts from one draw each, which therefore move smoothly with the rate."""
    if rate.max() < _SMALL_RATE:
        return _count_by_summing(uniform, rate)
    counts = _count_by_expansion(uniform, rate.clamp(min=_SMALL_RATE))
    small = (rate < _SMALL_RATE).flatten().nonzero()[:, 0]
    counts.view(-1)[small] = _count_by_summing(uniform.take(small), rate.take(small))
    return counts


def _count_by_summing(uniform: Tensor, rate: Tensor) -> Tensor:
    # The floor avoids slow denormals, and gives a count of 0 for every draw.
    rate = rate.clamp(min=1e-9)
    mass = rate.neg().exp_()
    remaining = uniform - mass
    counts, beyond = torch.zeros_like(rate), torch.empty_like(rate)
    for count in range(1, _LARGEST_SMALL_COUNT + 1):
        counts += torch.gt(remaining, _SUMMING_ERROR, out=beyond)
        remaining -= mass.mul_(rate).mul_(1 / count).clamp_(min=1e-20)
    return counts


def _count_by_expansion(uniform: Tensor, rate: Tensor) -> Tensor:
    """The normal quantile with three corrections in powers of 1/√rate."""
    normal, root = normal_quantile(uniform), rate.sqrt()
    square = normal * normal
    counts = (square / 270).add_(7 / 810).mul_(square).sub_(8 / 405).div_(root)
    counts.sub_((square / 72).add_(1 / 36).mul_(normal)).div_(root)
    counts.add_(square.div_(6)).add_(1 / 3)
    return counts.add_(normal.mul_(root)).add_(rate).floor_().clamp_(min=0)
