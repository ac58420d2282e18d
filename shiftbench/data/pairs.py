"""A user's dataset of (image, label) pairs, as arrays."""

from typing import Any

import numpy as np
from PIL import Image

from shiftbench.data.bit_depth import WhiteLevel, infer_white_levels, measure_peak, scale_to_uint8
from shiftbench.data.dataset import ImageSet
from shiftbench.data.image_files import is_high_depth
from shiftbench.data.images import Framing
from shiftbench.errors import InputError


def as_image_set(pairs: Any) -> ImageSet:
    """Read any sized, indexable collection of (image, label) pairs.

    An image is a PIL image, or a [C,H,W] tensor or array of integers or of floats in [0,1].
    """
    if isinstance(pairs, ImageSet):
        return pairs
    check_indexable(pairs)
    images, labels = [], []
    for index in range(len(pairs)):
        image, label = pairs[index]
        images.append(get_samples(image, index))
        labels.append(int(label))
        if images[-1].shape != images[0].shape:
            raise InputError(
                f"Image {index} has shape {images[-1].shape}, but image 0 has {images[0].shape}."
            )
    white_levels = infer_white_levels([""] * len(images), map(measure_peak, images))
    pixels = [as_pixels(image, index, white_levels) for index, image in enumerate(images)]
    return ImageSet(np.stack(pixels), np.array(labels, dtype=np.int64))


def check_indexable(pairs: Any) -> None:
    if not (hasattr(pairs, "__len__") and hasattr(pairs, "__getitem__")) or not len(pairs):
        raise InputError("Expected a non-empty dataset of (image, label) pairs, not a loader.")


def get_samples(image: Any, index: int) -> np.ndarray:
    """Return `image` as a [C,H,W] array at its own bit depth. `index` names it in errors."""
    if isinstance(image, Image.Image):
        return np.asarray(image)[None] if is_high_depth(image) else Framing().pixels(image)
    # Tensors are told by their methods, so that reading data does not import torch.
    array = image.detach().cpu().numpy() if hasattr(image, "detach") else np.asarray(image)
    if array.ndim != 3 or array.shape[0] not in (1, 3):
        raise InputError(f"Image {index} has shape {array.shape}, not [C,H,W] with C = 1 or 3.")
    return array


def as_pixels(image: Any, index: int, white_level: WhiteLevel) -> np.ndarray:
    """Return `image` as uint8 [C,H,W]. `index` names it in errors."""
    samples = get_samples(image, index)
    try:
        return scale_to_uint8(samples, white_level)
    except InputError as error:
        raise InputError(f"Image {index}: {error}.") from None
