"""Pixelation, equal to Pillow's box resize down and up again."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from shiftbench.corruptions.batch import Batch, mix, neighbouring_levels
from shiftbench.corruptions.pixels import round_half_up


def pixelate(batch: Batch) -> Tensor:
    sides = neighbouring_levels(batch.parameter("side"))
    return mix(batch, *((share, partial(_pixelate_to, side=side)) for side, share in sides))


def _pixelate_to(batch: Batch, side: int) -> Tensor:
    full_side = int(batch.constants["side"][0])
    pixels = batch.pixels
    for size in reversed(batch.size):
        # Rows are contiguous and so fast to move: turn the image to treat each axis as rows.
        pixels = _coarsen_rows(batch, pixels.mT.contiguous(), max(1, size * side // full_side))
    return pixels


def _coarsen_rows(batch: Batch, pixels: Tensor, boxes: int) -> Tensor:
    count, channels, rows, columns = pixels.shape
    centres = (2 * np.arange(rows) + 1) * boxes
    # A centre on the border of two boxes is averaged into the first, but painted from the second.
    averaged_into, painted_from = (centres - 1) // (2 * rows), centres // (2 * rows)
    first_box = boxes * np.arange(count * channels)[:, None]
    members = np.bincount(averaged_into)
    starts = rows * np.arange(count * channels)[:, None] + members.cumsum() - members
    sums = torch.nn.functional.embedding_bag(
        torch.arange(count * channels * rows, device=pixels.device),
        pixels.view(-1, columns),
        batch.tensor(starts.ravel(), torch.int64),
        mode="sum",
    )
    means = round_half_up(sums.view(-1, boxes, columns) / batch.tensor(members)[:, None])
    painted = batch.tensor((first_box + painted_from).ravel(), torch.int64)
    return means.view(-1, columns).index_select(0, painted).view(pixels.shape)
