"""An image's power spectrum: what `kin` reads its style from, and the first thing it corrects."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

BANDS = 7
"""Along each axis. They narrow towards the low frequencies, where images have their power."""
RINGS = 8
WARP = 0.6
FLOOR = 1e-5
"""About the power of rounding to 8 bits. Anything weaker says nothing."""
LARGEST_GAIN = 4.0
SLACK = 0.3
"""In log power: the excess that is left alone, as the mix of classes alone could cause it."""


class Basis(NamedTuple):
    colours: Tensor
    rows: Tensor
    columns: Tensor
    row_bands: Tensor
    column_bands: Tensor
    band_sizes: Tensor
    rings: Tensor


def _cosines(size: int) -> Tensor:
    """The orthonormal DCT-II. Over colours, it gives brightness and two opponent channels."""
    index = torch.arange(size, dtype=torch.float64)
    matrix = torch.cos(math.pi / size * (index + 0.5) * index[:, None]) * math.sqrt(2 / size)
    matrix[0] /= math.sqrt(2)
    return matrix.float()


def _triangles(frequencies: Tensor, count: int) -> Tensor:
    """[count,...] overlapping bands, which sum to one at every frequency in [0,1]."""
    centres = torch.arange(count).view(-1, *[1] * frequencies.ndim)
    return (1 - (frequencies**WARP * (count - 1) - centres).abs()).relu()


@lru_cache(maxsize=8)
@torch.inference_mode(False)
def _basis(channels: int, height: int, width: int, device: torch.device) -> Basis:
    down, across = torch.linspace(0, 1, height), torch.linspace(0, 1, width)
    row_bands, column_bands = _triangles(down, BANDS), _triangles(across, BANDS)
    varying = torch.ones(height, width)
    varying[0, 0] = 0
    down = down[:, None]
    edges = torch.stack([(down > 0.4) & (across < 0.15), (down < 0.15) & (across > 0.4)])
    rings = torch.cat([_triangles(down.hypot(across) / math.sqrt(2), RINGS), edges]) * varying
    rings = rings.flatten(1) / rings.sum((1, 2))[:, None].clamp(min=1e-6)
    sizes = (row_bands @ varying @ column_bands.T).clamp(min=1e-6)
    cosines = map(_cosines, (channels, height, width))
    return Basis(*(part.to(device) for part in (*cosines, row_bands, column_bands, sizes, rings.T)))


class Spectrum:
    """Of a batch of float images."""

    def __init__(self, images: Tensor) -> None:
        _, channels, height, width = images.shape
        self._basis = basis = _basis(channels, height, width, images.device)
        opponent = (basis.colours @ images.flatten(2)).view(images.shape)
        self.coefficients = basis.rows @ (opponent @ basis.columns.T)
        self._means = self.coefficients[:, :, 0, 0] / math.sqrt(height * width)
        self._power = self.coefficients.square()
        self._power[:, :, 0, 0] = 0

    def levels(self) -> Tensor:
        """Per channel, the log power in each band, and then the mean."""
        basis = self._basis
        power = basis.row_bands @ (self._power @ basis.column_bands.T) / basis.band_sizes
        return torch.cat([(power + FLOOR).log().flatten(1), self._means], 1)

    def style(self) -> Tensor:
        """Contrast, sharpness, grain, colour and brightness, each of about unit spread."""
        power = self._power.flatten(2) @ self._basis.rings
        grey = (power[:, 0] + FLOOR).log()
        rings, edges = grey[:, :RINGS], grey[:, RINGS:]
        slopes = rings[:, 1:].diff()  # the innermost ring holds too few frequencies
        parts = [rings[:, 2:3] / 0.7, slopes / 0.4, (edges - rings[:, 5:6]) / 0.6]
        if power.shape[1] > 1:
            colour = (power[:, 1:, 1:RINGS:3].mean(1) + FLOOR).log()
            parts += [(colour[:, :1] - rings[:, 1:2]) / 1.8, colour.diff()]
        return torch.cat([*parts, self._means[:, :1] / 0.2], 1)


def remove_excess(coefficients: Tensor, excess: Tensor) -> Tensor:
    """Return the images of a `Spectrum`'s coefficients, filtered to lower `levels` by `excess`."""
    _, channels, height, width = shape = coefficients.shape
    basis, root_area = _basis(channels, height, width, excess.device), math.sqrt(height * width)
    bands, means = excess.split([channels * BANDS**2, channels], 1)
    gains = (F.softshrink(bands, SLACK) / -2).clamp(max=math.log(LARGEST_GAIN))
    gains = gains.view(*shape[:2], BANDS, BANDS)
    filtered = (basis.row_bands.T @ gains @ basis.column_bands).exp_().mul_(coefficients)
    filtered[:, :, 0, 0] = (coefficients[:, :, 0, 0] / root_area - means) * root_area
    opponent = basis.rows.T @ (filtered @ basis.columns)
    return (basis.colours.T @ opponent.flatten(2)).view(shape).clamp_(0, 1)
