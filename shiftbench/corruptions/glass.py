"""Glass blur: blur, displace pixels locally, blur again."""

import numpy as np
import torch
from torch import Tensor

from shiftbench.corruptions.batch import Batch, neighbouring_levels
from shiftbench.corruptions.filters import gaussian_filter
from shiftbench.corruptions.pixels import truncate


def glass_blur(batch: Batch) -> Tensor:
    sigma = batch.parameter("sigma")
    blurred = truncate(gaussian_filter(batch.pixels, sigma)).flatten(2)
    displaced = blurred.gather(2, _sources(batch)[:, None].expand_as(blurred))
    return gaussian_filter(displaced.view(batch.pixels.shape), sigma)


def _sources(batch: Batch) -> Tensor:
    """[B, H·W]: the flat index that each pixel ends up showing."""
    lower = np.floor(batch.severity)
    if (batch.severity == lower[0]).all():
        return _sources_at_level(batch, int(lower[0]))
    draw = batch.draws.uniform("level", batch.size[0] * batch.size[1])
    chosen = batch.tensor(lower)[:, None] + (draw < batch.tensor(batch.severity - lower)[:, None])
    sources = torch.zeros_like(chosen, dtype=torch.int64)
    for level, share in neighbouring_levels(batch.severity):
        rows = np.flatnonzero(share)
        if len(rows):
            index = batch.tensor(rows, torch.int64)
            wanted = chosen.index_select(0, index) == level
            sources.index_add_(0, index, _sources_at_level(batch[rows], level) * wanted)
    return sources


def _sources_at_level(batch: Batch, level: int) -> Tensor:
    height, width = batch.size
    reach = int(batch.constants["reach"][level])
    sources = torch.arange(height * width, device=batch.pixels.device).expand(len(batch.pixels), -1)
    for turn in range(int(batch.constants["passes"][level])):
        draw = batch.draws.uniform(f"pass {turn}", 2, height, width)
        offsets = draw.mul_(2 * reach).floor_().sub_(reach)
        sources = sources.gather(1, sources_of_one_pass(offsets, reach))
    return sources


def sources_of_one_pass(offsets: Tensor, reach: int) -> Tensor:
    """The effect of the published loop, given (row, column) offsets [B,2,H,W] in [−reach, reach).

    That loop goes backwards over the inner pixels, overwriting each by the current value at its
    offset. So a later source has itself been overwritten, and the chain must be followed.
    """
    count, _, height, width = offsets.shape
    inner = (..., slice(reach + 1, height - reach + 1), slice(reach + 1, width - reach + 1))
    step = offsets.new_zeros(count, height, width)
    step[inner] = (offsets[:, 0] * width + offsets[:, 1])[inner]
    step = step.flatten(1).long()
    position = torch.arange(height * width, device=offsets.device)
    chain_end = position + step.clamp(min=0)
    while not torch.equal(further := chain_end.gather(1, chain_end), chain_end):
        chain_end = further
    return (position + step).gather(1, chain_end)
