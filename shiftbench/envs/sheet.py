"""A batch as one picture."""

import math

import numpy as np
import torch
from torch import Tensor

MAX_TILES = 256
BACKGROUND = 128


def contact_sheet(images: Tensor, slots: int) -> np.ndarray:
    """uint8 [H,W,3]. Its size depends on `slots` alone, so that a stream's sheets make a video."""
    from torchvision.utils import make_grid

    slots = min(slots, MAX_TILES)
    tiles = torch.full((slots, 3, *images.shape[2:]), BACKGROUND, dtype=torch.uint8)
    tiles[: len(images)] = images[:slots].cpu()
    columns = math.ceil(math.sqrt(slots))
    return make_grid(tiles, nrow=columns, pad_value=BACKGROUND).permute(1, 2, 0).numpy().copy()
