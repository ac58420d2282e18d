"""Canny edges and the distance to them, which shape the drops of spatter."""

import math

import torch
from torch import Tensor

from shiftbench.corruptions.filters import Border, pad

_TAN_22_5 = math.tan(math.pi / 8)


def neighbours(field: Tensor, border: Border | None = None) -> list[Tensor]:
    """The 3×3 neighbourhood of every pixel, as nine images in reading order. No border means 0."""
    height, width = field.shape[2:]
    padded = (
        pad(field, (1, 1), (1, 1), border) if border else torch.nn.functional.pad(field, [1] * 4)
    )
    return [padded[:, :, i : i + height, j : j + width] for i in range(3) for j in range(3)]


def canny(field: Tensor, *, low: float, high: float) -> Tensor:
    """Thin ridges of the L1 Sobel gradient that exceed `low` and connect to one over `high`."""
    nw, north, ne, west, _, east, sw, south, se = neighbours(field, "replicate")
    across = (ne - nw) + 2 * (east - west) + (se - sw)
    down = (sw - nw) + 2 * (south - north) + (se - ne)
    magnitude = across.abs() + down.abs()

    nw, north, ne, west, _, east, sw, south, se = neighbours(magnitude)
    horizontal = down.abs() < _TAN_22_5 * across.abs()
    vertical = across.abs() < _TAN_22_5 * down.abs()
    diagonal = ~(horizontal | vertical)
    falling = across * down > 0
    ridge = (
        (horizontal & (magnitude > west) & (magnitude >= east))
        | (vertical & (magnitude > north) & (magnitude >= south))
        | (diagonal & falling & (magnitude > torch.maximum(nw, se)))
        | (diagonal & ~falling & (magnitude > torch.maximum(ne, sw)))
    )
    return _connected(ridge & (magnitude > high), within=ridge & (magnitude > low))


def _connected(seeds: Tensor, within: Tensor) -> Tensor:
    """The parts of `within` that are 8-connected to a seed."""
    reached, within = seeds.to(torch.uint8), within.to(torch.uint8)
    while True:
        grown = torch.zeros_like(reached)
        for neighbour in neighbours(reached):
            grown |= neighbour
        grown &= within
        if torch.equal(grown, reached):
            return reached.bool()
        reached = grown


def distance_to(marked: Tensor, limit: int) -> Tensor:
    """The Euclidean distance to the nearest marked pixel, or `limit` if that is less."""
    squared = (~marked).to(torch.int16) * limit**2
    for _ in range(2):
        # One pass per axis. Turning the image makes both run over whole rows.
        source = squared.mT.contiguous()
        squared = source.clone()
        for step in range(1, min(limit, source.shape[2])):
            further = source + step**2
            squared[:, :, step:].clamp_(max=further[:, :, :-step])
            squared[:, :, :-step].clamp_(max=further[:, :, step:])
    return squared.float().sqrt_()
