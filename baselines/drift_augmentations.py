"""Drifting source streams to train on.

None of these families is one of the 19 corruptions, and none is noise, blur, weather, a global
change of brightness or contrast, or compression. Strength runs from 0 to 1, per image.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.random import RandomState
from torch import Tensor
from torch.nn import functional as F

import shiftbench as sb

SEGMENT_LENGTHS = (64, 512)
CLEAN_SHARE = 0.25


def _warp(x: Tensor, xx: Tensor, xy: Tensor, yx: Tensor, yy: Tensor) -> Tensor:
    zero = torch.zeros_like(xx)
    theta = torch.stack([xx, xy, zero, yx, yy, zero], 1).view(-1, 2, 3)
    grid = F.affine_grid(theta, list(x.shape), align_corners=False)
    return F.grid_sample(x, grid, padding_mode="border", align_corners=False)


def _ramps(x: Tensor, angle: float) -> Tensor:
    """Each pixel's position along one direction, about -1 to 1."""
    rows, columns = (torch.linspace(-1, 1, side, device=x.device) for side in x.shape[2:])
    return math.sin(angle) * rows[:, None] + math.cos(angle) * columns


def _like(x: Tensor, values: np.ndarray) -> Tensor:
    return torch.as_tensor(values, dtype=x.dtype, device=x.device)


def rotate(x: Tensor, strength: Tensor, rng: RandomState) -> Tensor:
    angle = strength * rng.choice([-1, 1]) * math.radians(30)
    return _warp(x, angle.cos(), -angle.sin(), angle.sin(), angle.cos())


def shear(x: Tensor, strength: Tensor, rng: RandomState) -> Tensor:
    one = torch.ones_like(strength)
    return _warp(x, one, strength * rng.choice([-0.5, 0.5]), 0 * one, one)


def stretch(x: Tensor, strength: Tensor, rng: RandomState) -> Tensor:
    width, height = (torch.exp(strength * rng.uniform(-0.35, 0.35)) for _ in range(2))
    return _warp(x, width, 0 * width, 0 * width, height)


def solarize(x: Tensor, strength: Tensor, rng: RandomState) -> Tensor:
    return torch.where(x > 1 - 0.6 * strength, 1 - x, x)


def posterize(x: Tensor, strength: Tensor, rng: RandomState) -> Tensor:
    steps = (2 ** (5 * (1 - strength))).round()
    return (x * steps).round() / steps


def stripes(x: Tensor, strength: Tensor, rng: RandomState) -> Tensor:
    phase = _like(x, rng.uniform(0, 2 * math.pi, (len(x), 1, 1, 1)))
    wave = torch.sin(rng.uniform(3, 25) * _ramps(x, rng.uniform(0, math.pi)) + phase)
    return x.lerp(_like(x, rng.uniform(0, 1, (1, x.shape[1], 1, 1))), 0.3 * strength * (1 + wave))


def shade(x: Tensor, strength: Tensor, rng: RandomState) -> Tensor:
    shadow = (0.5 + _ramps(x, rng.uniform(0, 2 * math.pi))).clamp(0, 1)
    return x * (1 - 0.85 * strength * shadow)


def invert_channel(x: Tensor, strength: Tensor, rng: RandomState) -> Tensor:
    chosen = _like(x, np.eye(x.shape[1])[rng.randint(x.shape[1])]).view(1, -1, 1, 1)
    # A grey image has no other channel to carry it when this one passes through flat grey.
    reach = 1.0 if x.shape[1] > 1 else 0.3
    return x.lerp(1 - x, reach * strength * chosen)


def thicken(x: Tensor, strength: Tensor, rng: RandomState) -> Tensor:
    sign = int(rng.choice([-1, 1]))
    spread = sign * F.max_pool2d(sign * x, 3, stride=1, padding=1)
    return x.lerp(spread, strength if sign > 0 else 0.6 * strength)


FAMILIES: tuple[Callable[[Tensor, Tensor, RandomState], Tensor], ...] = (
    *(rotate, shear, stretch, solarize, posterize),
    *(stripes, shade, invert_channel, thicken),
)


def drifting_chunks(
    source: sb.ImageSet, size: int, drift: bool, rng: RandomState, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """An endless stream of (images, labels). A family holds while its strength ramps."""
    images, labels = sb.as_input(source.images[:0], device), source.labels[:0]
    while True:
        length = rng.randint(SEGMENT_LENGTHS[0], SEGMENT_LENGTHS[1] + 1)
        rows = rng.randint(len(source), size=length)
        segment = sb.as_input(source.images[rows], device)
        if drift and rng.random_sample() >= CLEAN_SHARE:
            strength = _like(segment, np.linspace(rng.rand(), rng.rand(), length)).view(-1, 1, 1, 1)
            segment = FAMILIES[rng.randint(len(FAMILIES))](segment, strength, rng)
        images, labels = torch.cat([images, segment]), np.append(labels, source.labels[rows])
        while len(labels) >= size:
            yield images[:size], torch.from_numpy(labels[:size]).to(device)
            images, labels = images[size:], labels[size:]
