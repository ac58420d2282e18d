"""A 3×3 convolution in a quarter of the multiplications: 36 matrix products over 4×4 tiles."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from shiftbench.fast import winograd_loops as loops
from shiftbench.fast.compiling import allocate_map, pixels
from shiftbench.fast.direct import Direct, Geometry
from shiftbench.fast.tail import NO_TAIL, Tail

SAME_SIZE = Geometry(padding=(1, 1))
PER_POSITION = Geometry(padding=(0, 0), groups=36)
MOST_WASTE = 1.5
"""The tiles' area as a multiple of the map's, whose sides need not divide by four."""
SMALL_CHANNELS, SMALL_VALUES = 64, 2**16
"""Up to both, a call to oneDNN takes longer than its products."""
MAX_SINGLE_LOOP_CHANNELS = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 64
"""oneDNN's products repay the transfer of tiles sooner with 512-bit vectors."""
VALUES_AT_ONCE = 2**18
"""Per thread. Tiles take 4.5 times a map's room, and should stay in the cache."""


def kind_for(shape: Sequence[int], weight_shape: Sequence[int], geometry: Geometry) -> type | None:
    """The kernel for an input of this shape. None if neither applies, or `Direct` is as quick."""
    outputs, inputs, *taps = weight_shape
    tiles = _tiles_per_image(shape)
    if (taps, geometry, shape[1]) != ([3, 3], SAME_SIZE, inputs):
        return None
    if inputs % loops.BLOCK or outputs % loops.BLOCK:
        return None
    wasteful = tiles < 4 or 16 * tiles > MOST_WASTE * shape[2] * shape[3]
    if wasteful or math.prod(shape[1:]) > VALUES_AT_ONCE:
        return None
    small = inputs <= SMALL_CHANNELS and math.prod(shape) <= SMALL_VALUES
    # With the fewest channels, carrying tiles to oneDNN and back never pays.
    if inputs == outputs and (small or inputs <= MAX_SINGLE_LOOP_CHANNELS):
        return InOneLoop
    # The weights are four times as many, and enough tiles must share the cost of reading them.
    wide = min(inputs, outputs) > loops.BLOCK
    return ThroughOneDNN if wide and not small and shape[0] * tiles >= inputs else None


def _tiles_per_image(shape: Sequence[int]) -> int:
    return ((shape[2] + 3) // 4) * ((shape[3] + 3) // 4)


def _transformed(weight: Tensor) -> Tensor:
    """G·g·Gᵀ of [A,B,3,3], as [position, A·B]."""
    points = [float(point) for point in loops.POINTS]
    rows = [[p**n / math.prod(p - q for q in points if q != p) for n in range(3)] for p in points]
    g = weight.new_tensor([*rows, [0, 0, 1]], dtype=torch.float64)
    return (torch.kron(g, g) @ weight.reshape(-1, 9).T.double()).float()


class _Winograd:
    """Made and called as `Direct` is."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._outputs, self._inputs = weight.shape[:2]
        self._bias = weight.new_zeros(self._outputs) if bias is None else bias.view(len(weight))
        self._latest_row = np.empty(0, np.float32)

    def _bias_row(self, width: int) -> np.ndarray:
        if len(row := self._latest_row) != width * self._outputs:
            row = self._latest_row = self._bias.repeat(width).numpy()
        return row


class InOneLoop(_Winograd):
    def __init__(self, weight: Tensor, bias: Tensor | None, *_: object) -> None:
        super().__init__(weight, bias)
        self._weights = _transformed(weight.transpose(0, 1)).numpy()
        self._loop = loops.convolve(self._inputs)

    def __call__(self, x: Tensor, tail: Tail = NO_TAIL) -> Tensor:
        y, given = allocate_map(x.shape), pixels(x)
        bias = self._bias_row(given.shape[2])
        self._loop(given, self._weights, bias, pixels(tail.residual), tail.relu, pixels(y))
        return y


class ThroughOneDNN(_Winograd):
    """The products are a 1×1 convolution, with a group for each position in a tile."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, _: object, shape: Sequence[int]
    ) -> None:
        super().__init__(weight, bias)
        matrices = _transformed(weight).view(-1, self._inputs, 1, 1)
        typical = (1, 36 * self._inputs, self._images_at_once(shape), _tiles_per_image(shape))
        self._multiply = Direct(matrices, None, PER_POSITION, typical)

    def __call__(self, x: Tensor, tail: Tail = NO_TAIL) -> Tensor:
        images, inputs, height, width = shape = x.shape
        y, bias = allocate_map((images, self._outputs, height, width)), self._bias_row(width)
        given, added, written = pixels(x), pixels(tail.residual), pixels(y)
        for start in range(0, images, at_once := self._images_at_once(shape)):
            part = slice(start, start + at_once)
            # One map with a row for each image, which oneDNN takes faster than a batch.
            tiles = allocate_map((1, 36 * inputs, len(given[part]), _tiles_per_image(shape)))
            loops.to_tiles(inputs)(given[part], pixels(tiles)[0])
            products = pixels(self._multiply(tiles))[0]
            loops.from_tiles(self._outputs)(products, bias, added[part], tail.relu, written[part])
        return y

    def _images_at_once(self, shape: Sequence[int]) -> int:
        cached = VALUES_AT_ONCE // math.prod(shape[1:])
        enough = math.ceil(self._inputs / _tiles_per_image(shape))
        most = max(cached, enough) * torch.get_num_threads()
        return math.ceil(shape[0] / math.ceil(shape[0] / most))
