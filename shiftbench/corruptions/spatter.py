"""Spatter: drops of water up to severity 3, splashes of mud from 4."""

import numpy as np
import torch
from torch import Tensor

from shiftbench.corruptions.batch import Batch, mix
from shiftbench.corruptions.edges import canny, distance_to, neighbours
from shiftbench.corruptions.filters import gaussian_filter
from shiftbench.corruptions.pixels import round_half_up, truncate

_WATER_RGB = np.array([[175, 238, 238]])
_MUD_RGB = np.array([[63, 42, 20]])
_MAX_DISTANCE = 20
_EMBOSS = (-2, -1, 0, -1, 1, 1, 0, 1, 2)


def spatter(batch: Batch) -> Tensor:
    water_share = batch.interpolate(np.array([0, 1, 1, 1, 0, 0]))
    mud_share = batch.interpolate(np.array([0, 0, 0, 0, 1, 1]))
    return mix(batch, (water_share, _water), (mud_share, _mud))


def _liquid(batch: Batch) -> Tensor:
    field = batch.draws.normal("field", 1, *batch.size)
    field = field.mul_(batch.factor("spread")).add_(batch.factor("mean"))
    field = gaussian_filter(field, batch.parameter("sigma"))
    return field.mul_(field >= batch.factor("threshold"))


def _mud(batch: Batch) -> Tensor:
    batch = batch.clip_severity(4, 5)
    # For mud, the finish is the softness of a splash's outline.
    cover = gaussian_filter(_liquid(batch).sign_(), batch.parameter("finish"))
    cover *= cover >= 0.8
    return (batch.per_image(_MUD_RGB) - batch.pixels).mul_(cover).add_(batch.pixels)


def _water(batch: Batch) -> Tensor:
    batch = batch.clip_severity(1, 3)
    liquid = truncate(255 * _liquid(batch))
    distance = distance_to(canny(liquid, low=50, high=150), _MAX_DISTANCE)
    relief = _equalise(truncate(_box_mean(distance)).long())
    embossed = torch.zeros_like(relief)
    for weight, neighbour in zip(_EMBOSS, neighbours(relief, "mirror"), strict=True):
        embossed.add_(neighbour, alpha=weight)
    shine = liquid * round_half_up(_box_mean(embossed.clamp_(0, 255)))
    # For water, the finish is the strength of the brightest highlight.
    shine *= batch.factor("finish") / shine.amax(dim=(2, 3), keepdim=True).clamp_(min=1)
    return (shine * batch.per_image(_WATER_RGB)).add_(batch.pixels)


def _box_mean(field: Tensor) -> Tensor:
    return sum(neighbours(field, "mirror"), start=torch.zeros_like(field)).div_(9)


def _equalise(distances: Tensor) -> Tensor:
    """Spread each image's whole-number distances over 0…255 by their cumulative counts."""
    flat = distances.flatten(1)
    counts = flat.new_zeros(len(flat), _MAX_DISTANCE + 1)
    cumulative = counts.scatter_add_(1, flat, flat.new_ones(1).expand_as(flat)).cumsum(dim=1)
    above_lowest = (cumulative - cumulative.gather(1, flat.amin(dim=1, keepdim=True))).double()
    table = round_half_up(255 * above_lowest / above_lowest[:, -1:].clamp(min=1))
    return table.float().gather(1, flat).view(distances.shape)
