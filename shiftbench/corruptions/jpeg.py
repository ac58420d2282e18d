"""A baseline 4:2:0 JPEG round trip, without the lossless entropy coding."""

import numpy as np
import torch
from scipy.fft import dct
from torch import Tensor

from shiftbench.corruptions.batch import Batch, fade_in
from shiftbench.corruptions.filters import pad
from shiftbench.corruptions.pixels import LUMA_WEIGHTS, luma, round_half_up

# The quantisation tables of ITU-T T.81, Annex K.
_LUMA_STEPS = np.array(
    [
        [16, 11, 10, 16, 24, 40, 51, 61],
        [12, 12, 14, 19, 26, 58, 60, 55],
        [14, 13, 16, 24, 40, 57, 69, 56],
        [14, 17, 22, 29, 51, 87, 80, 62],
        [18, 22, 37, 56, 68, 109, 103, 77],
        [24, 35, 55, 64, 81, 104, 113, 92],
        [49, 64, 78, 87, 103, 121, 120, 101],
        [72, 92, 95, 98, 112, 100, 103, 99],
    ]
)
_CHROMA_STEPS = np.pad(
    [[17, 18, 24, 47], [18, 21, 26, 66], [24, 26, 56, 99], [47, 66, 99, 99]],
    (0, 4),
    constant_values=99,
)
_DCT = dct(np.eye(8), axis=0, norm="ortho")
_BLOCK_DCT = np.kron(_DCT, _DCT)
_BLUE_SCALE, _RED_SCALE = 1.772, 1.402


def jpeg_compression(batch: Batch) -> Tensor:
    return fade_in(batch, _round_trip)


def _round_trip(batch: Batch) -> Tensor:
    height, width = batch.size
    quality = np.floor(batch.parameter("quality") + 0.5)
    # In float32, rounding error would decide which step a coefficient near a tie takes.
    pixels = pad(batch.pixels, (0, -height % 16), (0, -width % 16), "replicate").double()
    grey = luma(pixels)
    decoded = _quantise_blocks(_round_to_byte(grey), _LUMA_STEPS, quality)
    if pixels.shape[1] == 3:
        red, _, blue = pixels.split(1, dim=1)
        chroma = torch.cat([(blue - grey) / _BLUE_SCALE, (red - grey) / _RED_SCALE], dim=1)
        chroma = _quantise_blocks(_halve(_round_to_byte(chroma + 128)), _CHROMA_STEPS, quality)
        chroma = torch.nn.functional.interpolate(chroma, scale_factor=2, mode="bilinear")
        decoded = _round_to_byte(_to_rgb(decoded, round_half_up(chroma).sub_(128)))
    return decoded[:, :, :height, :width].float()


def _round_to_byte(values: Tensor) -> Tensor:
    return round_half_up(values).clamp_(0, 255)


def _halve(chroma: Tensor) -> Tensor:
    pairs = chroma[:, :, 0::2] + chroma[:, :, 1::2]
    sums = pairs[..., 0::2] + pairs[..., 1::2]
    bias = 1 + torch.arange(sums.shape[3], device=sums.device) % 2  # libjpeg's dither.
    return sums.add_(bias).div_(4).floor_()


def _quantise_blocks(planes: Tensor, base_steps: np.ndarray, quality: np.ndarray) -> Tensor:
    percent = np.where(quality < 50, 5000 // quality, 200 - 2 * quality)[:, None, None]
    steps = planes.new_tensor(((base_steps.ravel() * percent + 50) // 100).clip(1, 255))
    transform = planes.new_tensor(_BLOCK_DCT)
    blocks = planes.unflatten(3, (-1, 8)).unflatten(2, (-1, 8)).transpose(3, 4)
    coefficients = (blocks.reshape(len(planes), -1, 64) - 128) @ transform.T
    quantised = round_half_up(coefficients.abs().div_(steps)).mul_(steps).copysign_(coefficients)
    decoded = _round_to_byte((quantised @ transform).add_(128))
    return decoded.view(blocks.shape).transpose(3, 4).reshape(planes.shape)


def _to_rgb(grey: Tensor, chroma: Tensor) -> Tensor:
    blue, red = chroma[:, :1] * _BLUE_SCALE, chroma[:, 1:] * _RED_SCALE
    green = (red * LUMA_WEIGHTS[0] + blue * LUMA_WEIGHTS[2]) / -LUMA_WEIGHTS[1]
    return torch.cat([red, green, blue], dim=1).add_(grey)
