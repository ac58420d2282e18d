"""The entry point: check the arguments, then corrupt the images a chunk at a time."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from shiftbench.corruptions.arguments import checked_images, checked_keys, checked_severity
from shiftbench.corruptions.batch import Batch
from shiftbench.corruptions.catalogue import CORRUPTIONS, check_corruption
from shiftbench.corruptions.constants import constants_for
from shiftbench.corruptions.draws import Draws
from shiftbench.corruptions.pixels import luma, to_bytes

# Chunks bound the memory. A CPU is fastest within its cache, a GPU with few, large kernels.
CPU_CHUNK_PIXELS = 2**16
GPU_CHUNK_PIXELS = 2**22


def corrupt[Images: (Tensor, np.ndarray[Any, Any])](
    images: Images,
    name: str,
    severity: ArrayLike | Tensor,
    *,
    keys: ArrayLike | Tensor | None = None,
    seed: int = 0,
) -> Images:
    """Return a corrupted copy of `images`, of the same kind and on the same device.

    Args:
        images: uint8 [B,C,H,W] with 1 or 3 channels, as a tensor or NumPy array.
        name: one of `NAMES`.
        severity: a number in [0, 5], or one per image. 0 leaves an image as it is.
        keys: one non-negative int64 per image, which alone decides its random draws.
        seed: without `keys`, they are derived from this and each image's position.
    """
    result = checked_images(images)
    count, channels, height, width = result.shape
    check_corruption(name, channels)
    severities = checked_severity(severity, count)
    noise_keys = checked_keys(keys, seed, count)
    constants = constants_for(name, min(height, width))

    # Sorted, a chunk spans few levels, and some corruptions make a pass for each level.
    order = np.argsort(severities, kind="stable")
    order = order[severities[order] > 0]
    chunk_size = _chunk_size(result)
    for start in range(0, len(order), chunk_size):
        rows = order[start : start + chunk_size]
        index = torch.as_tensor(rows, device=result.device)
        draws = Draws(noise_keys[rows], name, result.device)
        batch = Batch(result.index_select(0, index).float(), severities[rows], draws, constants)
        pixels = CORRUPTIONS[name](batch)
        if pixels.shape[1] > channels:
            pixels = luma(pixels.clamp(0, 255))
        result.index_copy_(0, index, to_bytes(pixels))
    return result if isinstance(images, Tensor) else result.numpy()


def _chunk_size(images: Tensor) -> int:
    budget = CPU_CHUNK_PIXELS if images.device.type == "cpu" else GPU_CHUNK_PIXELS
    # Filter matrices and fog are square, whatever the shape of the image.
    return max(1, budget // max(images.shape[2:]) ** 2)
