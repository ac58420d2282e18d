"""Checks that turn the arguments of `corrupt` into one form, or say what is wrong."""

from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from shiftbench.corruptions.constants import MAX_SEVERITY
from shiftbench.corruptions.draws import keys_from_seed
from shiftbench.errors import InputError

_MAX_KEY = 2**63 - 1


def checked_images(images: object) -> Tensor:
    """A contiguous copy of the images, as a tensor."""
    if not isinstance(images, Tensor | np.ndarray):
        raise InputError(f"Images must be a tensor or NumPy array, not {type(images).__name__}.")
    if images.dtype != (torch.uint8 if isinstance(images, Tensor) else np.uint8):
        raise InputError(f"Images must be uint8 (0 to 255), not {images.dtype}.")
    shape = list(images.shape)
    if len(shape) != 4:
        raise InputError(f"Images must have the 4 dimensions [B,C,H,W], not the shape {shape}.")
    if shape[1] not in (1, 3) and shape[3] in (1, 3):
        raise InputError(f"Images must be [B,C,H,W], but {shape} looks like NHWC (channels last).")
    if 0 in shape[2:]:
        raise InputError(f"Images must be at least 1 pixel high and wide, not {shape}.")
    if isinstance(images, Tensor):
        return images.clone(memory_format=torch.contiguous_format)
    return torch.from_numpy(np.array(images, order="C"))


def checked_severity(severity: object, count: int) -> np.ndarray:
    """One float64 severity per image."""
    values = _as_array(severity)
    if values.dtype.kind not in "iuf":
        raise InputError("Severity must be a number, or one number per image.")
    if values.shape not in ((), (count,)):
        raise InputError(
            f"Severity must be a number or one per image ({count}), "
            f"not of shape {list(values.shape)}."
        )
    outside = ~((values >= 0) & (values <= MAX_SEVERITY))
    if outside.any():
        raise InputError(f"Severity must be in [0, {MAX_SEVERITY}], not {values[outside][0]}.")
    return np.broadcast_to(values.astype(np.float64), count)


def checked_keys(keys: object, seed: object, count: int) -> np.ndarray:
    """One int64 noise key per image."""
    if keys is None:
        if not isinstance(seed, Integral) or not 0 <= int(seed) <= _MAX_KEY:
            raise InputError(f"The seed must be an integer in [0, 2**63), not {seed!r}.")
        return keys_from_seed(int(seed), count)
    values = _as_array(keys)
    if values.shape != (count,):
        raise InputError(
            f"Noise keys must be one per image ({count}), not of shape {list(values.shape)}."
        )
    if count and (values.dtype.kind not in "iu" or values.min() < 0 or values.max() > _MAX_KEY):
        raise InputError("Noise keys must be integers in [0, 2**63).")
    return values.astype(np.int64)


def _as_array(values: object) -> np.ndarray:
    try:
        return np.asarray(values.tolist() if isinstance(values, Tensor) else values)
    except (TypeError, ValueError, RuntimeError):
        # Ragged or foreign: as an array of objects it fails the caller's checks.
        return np.asarray(None)
