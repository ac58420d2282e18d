"""Which corruptions exist, and the function behind each name."""

from collections.abc import Callable

from torch import Tensor

from shiftbench.corruptions import blur, colour, noise, weather
from shiftbench.corruptions.batch import Batch
from shiftbench.corruptions.elastic import elastic_transform
from shiftbench.corruptions.glass import glass_blur
from shiftbench.corruptions.jpeg import jpeg_compression
from shiftbench.corruptions.pixelate import pixelate
from shiftbench.corruptions.spatter import spatter
from shiftbench.errors import InputError, unknown_name

# Returns new, unclipped pixels on the 0…255 scale. A grey batch may come back in colour.
Corruption = Callable[[Batch], Tensor]

_STANDARD: dict[str, Corruption] = {
    "gaussian_noise": noise.gaussian_noise,
    "shot_noise": noise.shot_noise,
    "impulse_noise": noise.impulse_noise,
    "defocus_blur": blur.defocus_blur,
    "glass_blur": glass_blur,
    "motion_blur": blur.motion_blur,
    "zoom_blur": blur.zoom_blur,
    "snow": weather.snow,
    "frost": weather.frost,
    "fog": weather.fog,
    "brightness": colour.brightness,
    "contrast": colour.contrast,
    "elastic_transform": elastic_transform,
    "pixelate": pixelate,
    "jpeg_compression": jpeg_compression,
}
_HELD_OUT: dict[str, Corruption] = {
    "speckle_noise": noise.speckle_noise,
    "gaussian_blur": blur.gaussian_blur,
    "spatter": spatter,
    "saturate": colour.saturate,
}
CORRUPTIONS = _STANDARD | _HELD_OUT

STANDARD = tuple(_STANDARD)
HELD_OUT = tuple(_HELD_OUT)
NAMES = tuple(CORRUPTIONS)


def check_corruption(name: str, channels: int) -> None:
    """Raise InputError unless `name` is a corruption for images with this many channels."""
    if name not in NAMES:
        raise unknown_name("corruption", str(name), NAMES)
    if channels not in (1, 3):
        raise InputError(f"Corruptions need images with 1 or 3 channels, not {channels}.")
    if name == "saturate" and channels == 1:
        raise InputError("The corruption 'saturate' needs colour images, and these are grey.")
