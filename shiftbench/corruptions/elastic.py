"""Elastic transform: a random affine warp, then a smooth random displacement."""

import numpy as np
import torch
from torch import Tensor

from shiftbench.corruptions.batch import Batch
from shiftbench.corruptions.filters import gaussian_filter


def elastic_transform(batch: Batch) -> Tensor:
    height, width = batch.size
    columns = batch.tensor(np.arange(width))
    rows = batch.tensor(np.arange(height))[:, None]
    unit = batch.parameter("unit")

    inverse = _inverse_affine(batch, unit * batch.parameter("jitter"))
    per_column, per_row, origin = (batch.per_image(inverse[:, term]) for term in range(3))
    sources = per_column * columns + (per_row * rows + origin)
    warped = _sample(batch.pixels, sources, align_corners=True)

    field = batch.draws.uniform("field", 2, height, width).mul_(2).sub_(1)
    sources = gaussian_filter(field, unit * batch.parameter("sigma"), cutoff=3, border="symmetric")
    sources *= batch.per_image(unit * batch.parameter("strength"))
    sources[:, 0] += columns
    sources[:, 1] += rows
    return _sample(warped, sources, align_corners=False)


def _inverse_affine(batch: Batch, jitter: np.ndarray) -> np.ndarray:
    """[B,3,2]: maps (column, row, 1) of three jittered points back to where they were."""
    height, width = batch.size
    arm = max(1, min(height, width) // 3)
    points = np.array([width // 2, height // 2]) + arm * np.array([[1, 1], [1, -1], [-1, -1]])
    moved = points + jitter[:, None, None] * (2 * batch.draws.host_uniform("affine", 3, 2) - 1)
    return np.linalg.solve(np.concatenate([moved, np.ones((len(moved), 3, 1))], axis=2), points)


def _sample(images: Tensor, sources: Tensor, *, align_corners: bool) -> Tensor:
    """Bilinear look-up at (column, row) sources [B,2,H,W].

    The border is a mirror with `align_corners` and symmetric without.
    """
    sides = sources.new_tensor([images.shape[3], images.shape[2]]).view(2, 1, 1)
    span = (sides - 1).clamp(min=1) if align_corners else sides
    grid = (sources - (sides - 1) / 2).mul_(2 / span).permute(0, 2, 3, 1).contiguous()
    return torch.nn.functional.grid_sample(
        images, grid, padding_mode="reflection", align_corners=align_corners
    )
