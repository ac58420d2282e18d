"""Linear filters that several corruptions share, with settings that differ between images.

None is a convolution or a float32 matrix product: global settings (TF32, autocast) may run
those in low precision, and pixels must not depend on them.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from shiftbench.corruptions.pixels import truncate

# replicate: aa|abc, mirror: cb|abc, symmetric: ba|abc
Border = Literal["replicate", "mirror", "symmetric"]


def fold(positions: np.ndarray, size: int, border: Border) -> np.ndarray:
    """The index in 0…size−1 that each position reads, however far outside it lies."""
    if border == "replicate" or size == 1:
        return positions.clip(0, size - 1)
    turn = 2 * size - 2 if border == "mirror" else 2 * size - 1
    phase = positions % (turn if border == "mirror" else turn + 1)
    return np.minimum(phase, turn - phase)


def pad(images: Tensor, rows: tuple[int, int], columns: tuple[int, int], border: Border) -> Tensor:
    """Add (before, after) rows and columns. Unlike torch's, it may be wider than the image."""
    height, width = images.shape[2:]
    fits = max(rows) < height and max(columns) < width
    if border == "replicate" or (border == "mirror" and fits):
        mode = "replicate" if border == "replicate" else "reflect"
        return torch.nn.functional.pad(images, (*columns, *rows), mode=mode)
    for dim, size, (before, after) in ((3, width, columns), (2, height, rows)):
        index = fold(np.arange(-before, size + after), size, border)
        images = images.index_select(dim, torch.as_tensor(index, device=images.device))
    return images


def gaussian_taps(offsets: np.ndarray, sigma: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """[B, offsets]: Gaussian weights that sum to 1 and are 0 beyond each image's reach."""
    # The floor turns σ = 0 into a single tap.
    taps = np.exp(-0.5 * (offsets / np.maximum(sigma, 0.01)[:, None]) ** 2)
    taps *= np.abs(offsets) <= reach[:, None]
    return taps / taps.sum(axis=1, keepdims=True)


def gaussian_filter(
    images: Tensor, sigma: np.ndarray, *, cutoff: float = 4, border: Border = "replicate"
) -> Tensor:
    """Blur each image by its own σ, with taps out to `cutoff` σ."""
    if (sigma == sigma[0]).all():
        sigma = sigma[:1]
    radius = np.floor(cutoff * sigma + 0.5).astype(int)
    offsets = np.arange(-radius.max(), radius.max() + 1)
    taps = torch.as_tensor(gaussian_taps(offsets, sigma, radius), device=images.device)
    height, width = images.shape[2:]
    matrices = {size: _filter_matrix(taps, offsets, size, border) for size in {height, width}}
    across = images.double().flatten(1, 2) @ matrices[width].mT
    return (matrices[height][:, None] @ across.view(images.shape)).float()


def _filter_matrix(taps: Tensor, offsets: np.ndarray, size: int, border: Border) -> Tensor:
    sources = fold(np.arange(size)[:, None] + offsets, size, border)
    index = torch.as_tensor(sources, device=taps.device).expand(len(taps), -1, -1)
    return taps.new_zeros(len(taps), size, size).scatter_add_(
        2, index, taps[:, None].expand(-1, size, -1)
    )


def streak(images: Tensor, radius: np.ndarray, sigma: np.ndarray, degrees: np.ndarray) -> Tensor:
    """ImageMagick's motion blur: one-sided, in whole-pixel steps, truncated to 8 bits."""
    reach = 2 * np.ceil(radius)
    steps = np.arange(reach.max() + 1)
    weights = gaussian_taps(steps, sigma, reach)
    # Far taps cannot change a float32 sum, and the smallest would be slow denormals.
    weights[weights < 1e-9] = 0
    used = weights.any(axis=0)
    steps, weights = steps[used], weights[:, used]
    angle = np.radians(degrees)
    direction = np.stack([np.sin(angle), np.cos(angle)])
    offsets = np.ceil(direction[:, None] * steps[:, None] - 0.5).astype(int)  # [2, taps, B]
    (top, left), (bottom, right) = -offsets.min(axis=(1, 2)), offsets.max(axis=(1, 2))
    padded = pad(images, (top, bottom), (left, right), "replicate")

    # A view of every shifted copy, so that a tap is one look-up per image.
    shifted = padded.unfold(2, images.shape[2], 1).unfold(3, images.shape[3], 1)
    rows, columns = torch.as_tensor(offsets + np.array([[[top]], [[left]]]), device=images.device)
    each = torch.arange(len(images), device=images.device)
    total = torch.zeros_like(images)
    for weight, row, column in zip(images.new_tensor(weights.T), rows, columns, strict=True):
        total.addcmul_(shifted[each, :, row, column], weight.view(-1, 1, 1, 1))
    return truncate(total)


def zoom(images: Tensor, factor: float) -> Tensor:
    """Enlarge the centre of the images bilinearly, keeping their size."""
    size = images.shape[2:]
    crop, enlarged = zoom_sizes(size, factor)
    resized = torch.nn.functional.interpolate(
        _centre(images, crop), size=enlarged, mode="bilinear", align_corners=True
    )
    return _centre(resized, size)


def zoom_sizes(size: Sequence[int], factor: float) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The size of a zoom's crop, and what it is enlarged to."""
    crop = tuple(math.ceil(side / factor) for side in size)
    return crop, tuple(round(side * factor) for side in crop)


def zoom_each(images: Tensor, factors: np.ndarray) -> Tensor:
    """Zoom each image by its own factor. Many factors come to the same sizes, and share a call."""
    groups = defaultdict(list)
    for row, factor in enumerate(factors.tolist()):
        groups[zoom_sizes(images.shape[2:], factor)].append(row)
    zoomed = torch.empty_like(images)
    for rows in groups.values():
        zoomed[rows] = zoom(images[rows], float(factors[rows[0]]))
    return zoomed


def _centre(images: Tensor, size: Sequence[int]) -> Tensor:
    for dim, side in enumerate(size, start=2):
        images = images.narrow(dim, (images.shape[dim] - side) // 2, side)
    return images
