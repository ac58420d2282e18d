"""Winograd's F(4×4, 3×3), after Lavin and Gray (CVPR 2016), as loops.

Maps come as `pixels` gives them, and an image's tiles as [tile, position·channel]. Each loop is
compiled for its number of channels, which triples its speed.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import literally, prange
from numpy import float32, ndarray

from shiftbench.fast.compiling import Loop, scratch, step, zeros

A, B = float32(0.75), float32(1.5)
POINTS = (0, A, -A, B, -B)
"""With infinity, where the polynomials are evaluated. The usual 1 and 2 round worse."""
A2, B2, A3, B3 = A**2, B**2, A**3, B**3
BLOCK = 16
"""Channels come in multiples of this."""


@step
def _spread(d0: Any, d1: Any, d2: Any, d3: Any, d4: Any, d5: Any) -> tuple[Any, ...]:
    """Bᵀd."""
    even_a, odd_a, even_b, odd_b = d4 - B2 * d2, d3 - B2 * d1, d4 - A2 * d2, d3 - A2 * d1
    return (
        A2 * B2 * d0 - (A2 + B2) * d2 + d4,
        even_a + A * odd_a,
        even_a - A * odd_a,
        even_b + B * odd_b,
        even_b - B * odd_b,
        A2 * B2 * d1 - (A2 + B2) * d3 + d5,
    )


@step
def _gather(m0: Any, m1: Any, m2: Any, m3: Any, m4: Any, m5: Any) -> tuple[Any, ...]:
    """Aᵀm."""
    even_a, odd_a, even_b, odd_b = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    return (
        m0 + even_a + even_b,
        A * odd_a + B * odd_b,
        A2 * even_a + B2 * even_b,
        A3 * odd_a + B3 * odd_b + m5,
    )


@step
def _six_pixels(line: ndarray, k: int, c: int) -> tuple[Any, ...]:
    """Channel `k` of `c`."""
    return line[k], line[k + c], line[k + 2 * c], line[k + 3 * c], line[k + 4 * c], line[k + 5 * c]


@step
def _lines(x: ndarray, image: int) -> ndarray:
    """An image as [row, column·channel]. It has no rows if `x` is empty."""
    return x[image : image + 1].reshape(x.shape[1], x.shape[2] * x.shape[3])


@step
def _to_tiles(x: ndarray, tiles: ndarray, c: int) -> None:
    """Cuts a zero-padded image of `c` channels into overlapping 6×6 tiles, and transforms each."""
    literally(c)
    height, lanes = x.shape
    across = (lanes // c + 3) // 4
    # Six rows, transformed down their columns, with the padding at either end.
    band, blank = zeros(6, (4 * across + 2) * c), zeros(1, lanes)[0]
    b0, b1, b2 = band[0, c:], band[1, c:], band[2, c:]
    b3, b4, b5 = band[3, c:], band[4, c:], band[5, c:]
    for top in range(0, height, 4):
        r0, r1 = x[top - 1] if top else blank, x[top]
        r2 = x[top + 1] if top + 1 < height else blank
        r3 = x[top + 2] if top + 2 < height else blank
        r4 = x[top + 3] if top + 3 < height else blank
        r5 = x[top + 4] if top + 4 < height else blank
        for k in range(lanes):
            v = _spread(r0[k], r1[k], r2[k], r3[k], r4[k], r5[k])
            b0[k], b1[k], b2[k], b3[k], b4[k], b5[k] = v
        for j in range(across):
            for row in range(6):
                d, t = band[row, 4 * j * c :], tiles[top // 4 * across + j, 6 * row * c :]
                for k in range(c):
                    v = _spread(*_six_pixels(d, k, c))
                    t[k], t[k + c], t[k + 2 * c], t[k + 3 * c], t[k + 4 * c], t[k + 5 * c] = v


@step
def _from_tiles(
    tiles: ndarray, bias: ndarray, residual: ndarray, relu: bool, y: ndarray, c: int
) -> None:
    """Turns tiles back into 4×4 pixels, and writes relu(pixels + bias + residual) by rows."""
    literally(c)
    height, lanes = y.shape
    across, floor = (lanes // c + 3) // 4, float32(0 if relu else -np.inf)
    band, rows = scratch(6, 4 * across * c), scratch(4, lanes)
    for top in range(0, height, 4):
        for j in range(across):
            for row in range(6):
                t, d = tiles[top // 4 * across + j, 6 * row * c :], band[row, 4 * j * c :]
                for k in range(c):
                    d[k], d[k + c], d[k + 2 * c], d[k + 3 * c] = _gather(*_six_pixels(t, k, c))
        for k in range(lanes):
            v = _gather(band[0, k], band[1, k], band[2, k], band[3, k], band[4, k], band[5, k])
            rows[0, k], rows[1, k], rows[2, k], rows[3, k] = v
        for row in range(min(4, height - top)):
            for k in range(lanes):
                value = rows[row, k] + bias[k]
                if len(residual):
                    value += residual[top + row, k]
                y[top + row, k] = floor if value < floor else value


@cache
def to_tiles(channels: int) -> Loop:
    def to_tiles(x: ndarray, tiles: ndarray) -> None:
        for image in prange(len(x)):
            _to_tiles(_lines(x, np.intp(image)), tiles[image], channels)

    return Loop(to_tiles, str(channels))


@cache
def from_tiles(channels: int) -> Loop:
    def from_tiles(
        tiles: ndarray, bias: ndarray, residual: ndarray, relu: bool, y: ndarray
    ) -> None:
        for image in prange(len(y)):
            added, written = _lines(residual, np.intp(image)), _lines(y, np.intp(image))
            _from_tiles(tiles[image], bias, added, relu, written, channels)

    return Loop(from_tiles, str(channels))


@step
def _multiply(tiles: ndarray, weights: ndarray, products: ndarray, c: int) -> None:
    """Flat tiles, four at a time, so that each weight is read once for four sums."""
    literally(c)
    size = 36 * c
    for position in range(36):
        for start in range(position * c, len(tiles), 4 * size):
            for block in range(0, c, BLOCK):
                t, p, w = tiles[start + block :], products[start:], weights[position, block * c :]
                for k in range(c):
                    s0 = s1 = s2 = s3 = float32(0)
                    if block:
                        s0, s1, s2, s3 = p[k], p[k + size], p[k + 2 * size], p[k + 3 * size]
                    for i in range(BLOCK):
                        weight = w[i * c + k]
                        s0 += t[i] * weight
                        s1 += t[i + size] * weight
                        s2 += t[i + 2 * size] * weight
                        s3 += t[i + 3 * size] * weight
                    p[k], p[k + size], p[k + 2 * size], p[k + 3 * size] = s0, s1, s2, s3


@cache
def convolve(channels: int) -> Loop:
    """Both transforms and the products. `weights` is [position, input·output]."""

    def convolve(
        x: ndarray, weights: ndarray, bias: ndarray, residual: ndarray, relu: bool, y: ndarray
    ) -> None:
        count = ((x.shape[1] + 3) // 4) * ((x.shape[2] + 3) // 4)
        for image in prange(len(x)):
            rounded = (count + 3) // 4 * 4
            tiles, products = scratch(rounded, 36 * channels), scratch(rounded, 36 * channels)
            tiles[count:].fill(0)
            added, written = _lines(residual, np.intp(image)), _lines(y, np.intp(image))
            _to_tiles(_lines(x, np.intp(image)), tiles, channels)
            _multiply(tiles.reshape(-1), weights, products.reshape(-1), channels)
            _from_tiles(products, bias, added, relu, written, channels)

    return Loop(convolve, str(channels))
