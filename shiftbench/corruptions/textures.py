"""The random textures behind fog and frost."""

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from shiftbench.corruptions.batch import Batch
from shiftbench.corruptions.constants import published_size

# Four looks, fitted to crops of the published photographs: teal, white, blue-grey and slate.
_SHARE = np.array([0.2, 0.4, 0.2, 0.2])
_MEAN_RGB = np.array([[77, 148, 164], [198, 202, 212], [145, 159, 172], [102, 113, 125]])
_RGB_GAIN = np.array([[1.35, 0.88, 0.71], [1, 1, 1], [1, 1, 1], [1, 1, 1]])
_SHIFT = np.array([10, 7, 8, 13])
_SKEW = np.array([0.4, -1, -0.2, 0.4])
_SPECTRAL_EXPONENT = {
    32: np.array([1.7, 1.3, 1.0, 1.3]),
    64: np.array([2.1, 1.8, 1.4, 1.7]),
    224: np.array([2.1, 2.1, 1.9, 2.0]),
}
_CONTRAST = {
    32: np.array([14, 18, 26, 34]),
    64: np.array([15, 18, 23, 33]),
    224: np.array([16, 20, 27, 36]),
}
_TINY = 1e-20  # Keeps a flat field, as on a one-pixel image, from becoming NaN.


def plasma(batch: Batch, decay: np.ndarray) -> Tensor:
    """[B,1,H,W] in [0,1]: a corner of a diamond-square fractal on a torus."""
    height, width = batch.size
    levels = (max(height, width) - 1).bit_length()
    noise = batch.draws.uniform("field", 1, 2**levels, 2**levels).mul_(2).sub_(1)
    field = noise.new_zeros(len(noise), 1, 1, 1)
    for level in range(levels):
        # Every point is set once, so it can take the draw at its own final position.
        spacing = 2 ** (levels - level - 1)
        finer = noise[:, :, ::spacing, ::spacing] * batch.per_image(decay ** (-2.0 * level))
        along, down = field + field.roll(-1, 3), field + field.roll(-1, 2)
        centres = (along + along.roll(-1, 2)).div_(4).add_(finer[:, :, 1::2, 1::2])
        finer[:, :, 0::2, 0::2] = field
        finer[:, :, 1::2, 1::2] = centres
        finer[:, :, 0::2, 1::2] += (along + centres + centres.roll(1, 2)) / 4
        finer[:, :, 1::2, 0::2] += (down + centres + centres.roll(1, 3)) / 4
        field = finer
    low, high = field.amin(dim=(2, 3), keepdim=True), field.amax(dim=(2, 3), keepdim=True)
    return (field[:, :, :height, :width] - low).div_((high - low).clamp_(min=_TINY))


def frost_texture(batch: Batch) -> Tensor:
    """[B,3,H,W] in 0…255: skewed, tinted noise that stands in for photographs of frost."""
    look = np.searchsorted(_SHARE.cumsum(), batch.draws.host_uniform("look"))
    height, width = batch.size
    setting = published_size(min(height, width))
    exponent, contrast = _SPECTRAL_EXPONENT[setting], _CONTRAST[setting]
    # Cycles per shorter side, so that the grain of an oblong image is not stretched.
    frequency = min(height, width) * np.hypot(
        np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)
    )
    log_frequency = batch.tensor(np.log(np.maximum(frequency, 1)), torch.float64)
    response = (log_frequency * batch.per_image(-exponent[look] / 2)).exp_()
    white = batch.draws.normal("field", 1, height, width).double()
    grain = _standardise(torch.fft.irfft2(torch.fft.rfft2(white).mul_(response), s=batch.size))
    skew = batch.per_image(_SKEW[look])
    grain = _standardise(grain.mul_(skew / 3).exp_().div_(skew)).float()
    shift = _SHIFT[look] * ndtri(batch.draws.host_uniform("shift"))
    variation = grain.mul_(batch.per_image(contrast[look])).add_(batch.per_image(shift))
    texture = variation * batch.per_image(_RGB_GAIN[look])
    return texture.add_(batch.per_image(_MEAN_RGB[look])).clamp_(0, 255)


def _standardise(field: Tensor) -> Tensor:
    centred = field - field.mean(dim=(2, 3), keepdim=True)
    spread = centred.square().mean(dim=(2, 3), keepdim=True).sqrt_()
    return centred.div_(spread.clamp_(min=_TINY))
