"""Norm layers' passes over channels-last maps, which come as `pixels` gives them.

An image is read in rows of several whole pixels, so that the inner loop is long even with few
channels. Each image has its own sums, so the number of threads changes no result. Tails and masks
that are not wanted are empty.
"""

import math

import numpy as np
from numba import prange
from numpy import float32, ndarray

from shiftbench.fast.compiling import Loop, scratch, step, zeros

LANES = 512


@step
def _lanes(x: ndarray) -> int:
    _, height, width, channels = x.shape
    pixels = 1
    while 2 * pixels * channels <= LANES:
        pixels *= 2
    return channels * math.gcd(height * width, pixels)


@step
def _rows(x: ndarray, image: int, lanes: int) -> ndarray:
    values = x[image : image + 1]
    return values.reshape(values.size // lanes, lanes)


@step
def _tiled(values: ndarray, lanes: int) -> ndarray:
    """[N,C] values, repeated along N rows."""
    count, channels = values.shape
    rows = scratch(count, lanes)
    for index in range(count):
        for start in range(0, lanes, channels):
            pixel = rows[index, start:]
            for channel in range(channels):
                pixel[channel] = values[index, channel]
    return rows


@step
def _fold(row: ndarray, factor: float, out: ndarray) -> None:
    """The sum of a row's pixels, times `factor`."""
    for channel in range(len(out)):
        out[channel] = 0
    for start in range(0, len(row), len(out)):
        pixel = row[start:]
        for channel in range(len(out)):
            out[channel] += pixel[channel]
    for channel in range(len(out)):
        out[channel] *= factor


@step
def _moments(x: ndarray, out: ndarray) -> None:
    """Of one image: `out` takes [mean; biased variance]."""
    (rows, lanes), channels = x.shape, out.shape[1]
    sums, share = zeros(2, lanes), channels / x.size
    # Summed about the first pixel, so that a blank image has its mean exactly.
    first = _tiled(x[0, :channels].reshape(1, channels), lanes)
    for row in range(rows):
        for lane in range(lanes):
            sums[0, lane] += x[row, lane] - first[0, lane]
    _fold(sums[0], share, out[0])
    for channel in range(channels):
        out[0, channel] += x[0, channel]
    centre = _tiled(out[:1], lanes)
    for row in range(rows):
        for lane in range(lanes):
            distance = x[row, lane] - centre[0, lane]
            sums[1, lane] += distance * distance
    _fold(sums[1], share, out[1])


@step
def _affine(
    x: ndarray, terms: ndarray, residual: ndarray, relu: bool, y: ndarray, mask: ndarray, image: int
) -> None:
    """y = relu(slope·x + offset + residual), for tiled `terms`. `mask` notes what passed."""
    lanes, floor = terms.shape[1], float32(0 if relu else -np.inf)
    given, added = _rows(x, image, lanes), _rows(residual, image, lanes)
    written, through = _rows(y, image, lanes), _rows(mask, image, lanes)
    for row in range(len(given)):
        for lane in range(lanes):
            value = given[row, lane] * terms[0, lane] + terms[1, lane]
            if len(added):
                value += added[row, lane]
            written[row, lane] = floor if value < floor else value
        if len(through):
            for lane in range(lanes):
                through[row, lane] = not written[row, lane] <= 0


@step
def _sums(
    gradient: ndarray, mask: ndarray, x: ndarray, mean: ndarray, out: ndarray, image: int
) -> None:
    """`out` takes [Σ g; Σ g·(x − mean)], where g is what `mask` lets through of `gradient`."""
    lanes = len(mean)
    incoming, through = _rows(gradient, image, lanes), _rows(mask, image, lanes)
    given, sums = _rows(x, image, lanes), zeros(2, lanes)
    for row in range(len(given)):
        for lane in range(lanes):
            g = incoming[row, lane]
            if len(through):
                g = g if through[row, lane] else float32(0)
            sums[0, lane] += g
            sums[1, lane] += g * (given[row, lane] - mean[lane])
    _fold(sums[0], 1.0, out[image, 0])
    _fold(sums[1], 1.0, out[image, 1])


@step
def _pass_back(
    gradient: ndarray,
    mask: ndarray,
    x: ndarray,
    terms: ndarray,
    of_x: ndarray,
    of_residual: ndarray,
    image: int,
) -> None:
    """of_x = a·g + b·x + c, for tiled `terms`, and of_residual = g."""
    lanes = terms.shape[1]
    incoming, through = _rows(gradient, image, lanes), _rows(mask, image, lanes)
    given, written = _rows(x, image, lanes), _rows(of_x, image, lanes)
    passed, spare = _rows(of_residual, image, lanes), scratch(1, lanes)[0]
    for row in range(len(given)):
        g = incoming[row]
        if len(through):
            g = passed[row] if len(passed) else spare
            for lane in range(lanes):
                value = incoming[row, lane]
                g[lane] = value if through[row, lane] else float32(0)
        for lane in range(lanes):
            rest = terms[1, lane] * given[row, lane] + terms[2, lane]
            written[row, lane] = terms[0, lane] * g[lane] + rest


@Loop
def moments(x: ndarray, out: ndarray) -> None:
    """`out` is [image, 2, C]."""
    lanes = _lanes(x)
    for image in prange(len(x)):
        _moments(_rows(x, np.intp(image), lanes), out[image])


@Loop
def affine(
    x: ndarray, terms: ndarray, residual: ndarray, relu: bool, y: ndarray, mask: ndarray
) -> None:
    """`terms` holds [slope; offset] for each image, or once for all."""
    lanes = _lanes(x)
    shared = _tiled(terms[0], lanes)
    for image in prange(len(x)):
        own = _tiled(terms[image], lanes) if len(terms) > 1 else shared
        _affine(x, own, residual, relu, y, mask, np.intp(image))


@Loop
def affine_backward(
    gradient: ndarray,
    mask: ndarray,
    x: ndarray,
    terms: ndarray,
    of_x: ndarray,
    of_residual: ndarray,
) -> ndarray:
    """Returns each image's gradients of [offset; slope]."""
    lanes, channels = _lanes(x), x.shape[3]
    sums, origin = np.empty((len(x), 2, channels), float32), zeros(1, lanes)[0]
    for image in prange(len(x)):
        _sums(gradient, mask, x, origin, sums, np.intp(image))
        own = np.zeros((3, channels), float32)
        slope = terms[image, 0] if len(terms) > 1 else terms[0, 0]
        for channel in range(channels):
            own[0, channel] = slope[channel]
        _pass_back(gradient, mask, x, _tiled(own, lanes), of_x, of_residual, np.intp(image))
    return sums


@step
def _batch_terms(moments: ndarray, affines: ndarray, eps: float) -> ndarray:
    images, _, channels = moments.shape
    terms, totals = np.empty((4, channels), float32), np.zeros((2, channels))
    for image in range(images):
        for channel in range(channels):
            totals[0, channel] += moments[image, 0, channel]
    for image in range(images):
        for channel in range(channels):
            distance = moments[image, 0, channel] - totals[0, channel] / images
            totals[1, channel] += moments[image, 1, channel] + distance * distance
    for channel in range(channels):
        mean, scale = totals[0, channel] / images, 1 / np.sqrt(totals[1, channel] / images + eps)
        slope = scale * affines[0, channel]
        terms[0, channel], terms[1, channel] = slope, affines[1, channel] - slope * mean
        terms[2, channel], terms[3, channel] = mean, scale
    return terms


@Loop
def batch_norm(
    x: ndarray,
    affines: ndarray,
    eps: float,
    residual: ndarray,
    relu: bool,
    y: ndarray,
    mask: ndarray,
) -> ndarray:
    """Given [γ; β], returns [slope; offset; mean; 1/σ]."""
    lanes, found = _lanes(x), np.empty((len(x), 2, x.shape[3]), float32)
    for image in prange(len(x)):
        _moments(_rows(x, np.intp(image), lanes), found[image])
    terms = _batch_terms(found, affines, eps)
    tiled = _tiled(terms[:2], lanes)
    for image in prange(len(x)):
        _affine(x, tiled, residual, relu, y, mask, np.intp(image))
    return terms


@step
def _batch_gradient_terms(sums: ndarray, terms: ndarray, count: int) -> ndarray:
    """The three terms for `_pass_back`, and then the gradients of γ and β."""
    images, _, channels = sums.shape
    totals, found = np.zeros((2, channels)), np.empty((5, channels), float32)
    for image in range(images):
        for channel in range(channels):
            totals[0, channel] += sums[image, 0, channel]
            totals[1, channel] += sums[image, 1, channel]
    for channel in range(channels):
        slope, mean, scale = terms[0, channel], terms[2, channel], terms[3, channel]
        of_bias, of_weight = totals[0, channel], totals[1, channel] * scale
        tilt = -of_weight * slope * scale / count
        found[0, channel], found[1, channel] = slope, tilt
        found[2, channel] = -of_bias * slope / count - tilt * mean
        found[3, channel], found[4, channel] = of_weight, of_bias
    return found


@Loop
def batch_norm_backward(
    gradient: ndarray,
    mask: ndarray,
    x: ndarray,
    terms: ndarray,
    of_x: ndarray,
    of_residual: ndarray,
) -> ndarray:
    """Returns the gradients of [γ; β]."""
    lanes, channels = _lanes(x), x.shape[3]
    sums, mean = np.empty((len(x), 2, channels), float32), _tiled(terms[2:3], lanes)[0]
    for image in prange(len(x)):
        _sums(gradient, mask, x, mean, sums, np.intp(image))
    found = _batch_gradient_terms(sums, terms, x.size // channels)
    tiled = _tiled(found[:3], lanes)
    for image in prange(len(x)):
        _pass_back(gradient, mask, x, tiled, of_x, of_residual, np.intp(image))
    return found[3:]
