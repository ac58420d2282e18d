"""Gaussian, defocus, motion and zoom blur."""

from collections import defaultdict
from functools import lru_cache

import numpy as np
import torch
from scipy import fft, ndimage
from torch import Tensor

from shiftbench.corruptions.batch import Batch, neighbouring_levels
from shiftbench.corruptions.filters import gaussian_filter, pad, streak, zoom


def gaussian_blur(batch: Batch) -> Tensor:
    return gaussian_filter(batch.pixels, batch.parameter("sigma"))


def motion_blur(batch: Batch) -> Tensor:
    degrees = 90 * batch.draws.host_uniform("angle") - 45
    return streak(batch.pixels, batch.parameter("radius"), batch.parameter("sigma"), degrees)


def defocus_blur(batch: Batch) -> Tensor:
    radii, sigmas = batch.constants["radius"], batch.constants["sigma"]
    margin = len(_disc_kernel(radii[-1], sigmas[-1])) // 2  # The last level's is the widest.
    padded = pad(batch.pixels, (margin, margin), (margin, margin), "mirror").double()
    shape = tuple(fft.next_fast_len(side, real=True) for side in padded.shape[2:])
    response = sum(
        batch.tensor(share, torch.float64).view(-1, 1, 1, 1)
        * batch.tensor(_disc_response(radii[level], sigmas[level], shape), torch.float64)
        for level, share in neighbouring_levels(batch.severity)
    )
    blurred = torch.fft.irfft2(torch.fft.rfft2(padded, s=shape).mul_(response), s=shape)
    height, width = batch.size
    return blurred[:, :, margin : margin + height, margin : margin + width].float()


@lru_cache(maxsize=32)
def _disc_kernel(radius: float, sigma: float) -> np.ndarray:
    """A smoothed disc, without zero margins. As published, it is not normalised again."""
    extent = max(8, int(radius))
    rows, columns = np.ogrid[-extent : extent + 1, -extent : extent + 1]
    disc = rows**2 + columns**2 <= radius**2
    smoothing = 2 if radius > 8 else 1
    kernel = ndimage.gaussian_filter(disc / disc.sum(), sigma, radius=smoothing, mode="mirror")
    used = kernel.any(axis=0)
    return kernel[used][:, used]


@lru_cache(maxsize=6)
def _disc_response(radius: float, sigma: float, shape: tuple[int, int]) -> np.ndarray:
    kernel = _disc_kernel(radius, sigma)
    canvas = np.zeros(shape)
    canvas[: len(kernel), : len(kernel)] = kernel
    centred = np.roll(canvas, -(len(kernel) // 2), axis=(0, 1))
    return fft.rfft2(centred).real.copy()  # A symmetric kernel has no imaginary part.


def zoom_blur(batch: Batch) -> Tensor:
    # Levels share many zoom factors, so a fade mixes weights and makes each zoom once.
    weights: defaultdict[int, np.ndarray] = defaultdict(lambda: np.zeros(len(batch.severity)))
    for level, share in neighbouring_levels(batch.severity):
        copies, step = (int(batch.constants[name][level]) for name in ("copies", "step_percent"))
        for percent in [0, *(step * copy for copy in range(copies))]:
            weights[percent] += share / (copies + 1)

    # With every plane as a channel, and channels last, the resize is vectorised across planes.
    # In float32, a plane's place in the vector would then show in its rounding.
    planes = batch.pixels.flatten(0, 1)[None].to(torch.float64, memory_format=torch.channels_last)
    total = torch.zeros_like(planes)
    for percent, weight in sorted(weights.items()):
        per_plane = planes.new_tensor(weight.repeat(batch.pixels.shape[1])).view(1, -1, 1, 1)
        # The published factors lie a rounding error above these, which decides ties in size.
        total.addcmul_(zoom(planes, 1 + percent / 100 + 1e-9), per_plane)
    return total.float().contiguous().view(batch.pixels.shape)
