"""Arithmetic on pixels of the 0…255 scale."""

import torch
from torch import Tensor

LUMA_WEIGHTS = (0.299, 0.587, 0.114)
# Larger than any float32 error, which would otherwise cost an untouched pixel a level.
_TRUNCATION_SLACK = 0.001
# Larger than any float64 error, so that exact ties go the same way on every device.
_TIE_SLACK = 1e-7


def to_bytes(pixels: Tensor) -> Tensor:
    """Clip and truncate to uint8, as the published generators do."""
    return pixels.add(_TRUNCATION_SLACK).clamp_(0, 255).to(torch.uint8)


def truncate(pixels: Tensor) -> Tensor:
    """As `to_bytes`, but staying in float32."""
    return to_bytes(pixels).float()


def round_half_up(values: Tensor) -> Tensor:
    return values.add(0.5 + _TIE_SLACK).floor_()


def luma(pixels: Tensor) -> Tensor:
    """[B,C,H,W] → [B,1,H,W]."""
    if pixels.shape[1] == 1:
        return pixels
    red, green, blue = pixels.split(1, dim=1)
    return red * LUMA_WEIGHTS[0] + green * LUMA_WEIGHTS[1] + blue * LUMA_WEIGHTS[2]
