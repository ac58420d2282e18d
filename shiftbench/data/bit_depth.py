"""Conversion of 16-bit, 32-bit and floating-point samples to uint8.

A dtype does not give the white level, which is the sample value that maps to 255: cameras store
10-, 12- and 14-bit samples as uint16. It is inferred from the maximum over a whole dataset, because
scaling each image by its own maximum would remove differences in brightness.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from shiftbench.errors import InputError

BIT_DEPTHS = (8, 10, 12, 14, 16, 20, 24, 32)
MIN_INFERABLE_MAXIMUM = 17
"""Smaller positive integers are masks or counts, which would be black as 8-bit samples."""
MAX_DOMAIN_RATIO = 16
"""Of the white level to a domain's maximum. From this ratio, the domain may have fewer bits."""

WhiteLevel = float | Mapping[str, int] | None
"""One level, or the inferred level of each integer dtype, or None to infer it from one image."""


class Peak(NamedTuple):
    """The largest sample of one image."""

    dtype: str
    value: int


def measure_peak(samples: np.ndarray) -> Peak | None:
    """Return the maximum of integer samples, or None if the dtype implies the white level."""
    if samples.dtype == np.uint8 or samples.dtype.kind not in "iu":
        return None
    return Peak(samples.dtype.name, int(samples.max()))


def infer_white_level(peak: Peak) -> int:
    """Return the maximum of the smallest bit depth in `BIT_DEPTHS` that holds `peak`."""
    levels = (min(2**bits - 1, int(np.iinfo(peak.dtype).max)) for bits in BIT_DEPTHS)
    level = next((level for level in levels if level >= peak.value), None)
    if level is None or 0 < peak.value < MIN_INFERABLE_MAXIMUM:
        raise InputError(
            f"Cannot infer the bit depth of {peak.dtype} images whose maximum is {peak.value:,}. "
            "Convert them to uint8, or set the dataset's `white_level` to the value of white."
        )
    return level


def infer_white_levels(domains: Iterable[str], peaks: Iterable[Peak | None]) -> Mapping[str, int]:
    """Return the white level of each dtype, from the domain and the peak of each image."""
    maxima: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for domain, peak in zip(domains, peaks, strict=True):
        if peak:
            maxima[peak.dtype][domain] = max(maxima[peak.dtype][domain], peak.value)
    levels = {}
    for dtype, by_domain in maxima.items():
        darkest, brightest = (select(by_domain, key=by_domain.__getitem__) for select in (min, max))
        low, high = by_domain[darkest], by_domain[brightest]
        levels[dtype] = infer_white_level(Peak(dtype, high))
        if low > 0 and max(low, 255) * MAX_DOMAIN_RATIO <= levels[dtype]:
            raise InputError(
                f"The {dtype} images of domain {darkest!r} have a maximum of {low:,}, and those "
                f"of {brightest!r} of {high:,}, so their bit depths may differ. Set the dataset's "
                f"`white_level` to {levels[dtype]} if they do not, or else to a table by domain."
            )
    return levels


def get_white_level(samples: np.ndarray, white_level: WhiteLevel) -> float:
    """Return the level that applies to `samples`. For floats it is 1 unless a number is given."""
    if isinstance(white_level, int | float) and samples.dtype.kind != "b":
        return white_level
    if isinstance(white_level, Mapping) and samples.dtype.name in white_level:
        return white_level[samples.dtype.name]
    peak = measure_peak(samples)
    return infer_white_level(peak) if peak else 1


def scale_to_uint8(samples: np.ndarray, white_level: WhiteLevel = None) -> np.ndarray:
    """Map the range from 0 to `white_level` to uint8. Samples that are uint8 are unchanged.

    Raises:
        InputError: A sample is outside the range, or is not a number.
    """
    if samples.dtype == np.uint8:
        return samples
    if samples.dtype.kind not in "biuf":
        raise InputError(f"expected numeric samples, got dtype {samples.dtype}")
    white_level = get_white_level(samples, white_level)
    low, high = samples.min().item(), samples.max().item()
    if not 0 <= low <= high <= white_level:
        kind = "float" if samples.dtype.kind == "f" else samples.dtype.name
        advice = (
            "Set the dataset's `white_level` to the value of white"
            if low >= 0
            else "Store unnormalized images, and normalize inside the model"
        )
        raise InputError(
            f"expected {kind} in [0,{white_level:.10g}], got values from {low:g} to {high:g}. "
            f"{advice}"
        )
    return np.rint(samples * (255 / white_level)).astype(np.uint8)
