"""Digits drawn in the fonts that matplotlib bundles.

Outlines are filled here, not by FreeType, whose pixels change from release to release and would
change the dataset's fingerprint with them.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from fontTools.pens.basePen import BasePen
from fontTools.ttLib import TTFont

from shiftbench.data.dataset import ImageSet

MASK_SIDE = 128
GLYPH_HEIGHT = 80
SAMPLES_PER_PIXEL = 3
FIXED_POINT_BITS = 8

Point = tuple[float, float]

# The Computer Modern files have odd timestamps, which fontTools reports at every read.
logging.getLogger("fontTools.ttLib.tables._h_e_a_d").setLevel(logging.ERROR)


class _PolygonPen(BasePen):
    """Collects an outline as straight edges."""

    def __init__(self, glyphs: Any) -> None:
        super().__init__(glyphs)
        self.edges: list[tuple[Point, Point]] = []

    def _moveTo(self, point: Point) -> None:
        self.first = self.last = point

    def _lineTo(self, point: Point) -> None:
        self.edges.append((self.last, point))
        self.last = point

    def _qCurveToOne(self, control: Point, end: Point) -> None:
        start = self.last
        for step in range(1, 5):
            a, b, c = (4 - step) ** 2, 2 * step * (4 - step), step**2
            x, y = ((a * start[i] + b * control[i] + c * end[i]) / 16 for i in (0, 1))
            self._lineTo((x, y))

    def _closePath(self) -> None:
        self._lineTo(self.first)


def draw_digits(fonts: Sequence[str], copies: int, side: int, seed: int) -> ImageSet:
    """`copies` of each digit in each font, white on black, each under its own affine jitter."""
    rng = np.random.RandomState(seed)
    images, labels = [], []
    for name in fonts:
        with TTFont(Path(matplotlib.get_data_path(), "fonts", "ttf", f"{name}.ttf")) as font:
            glyphs, characters = font.getGlyphSet(), font.getBestCmap()
            for digit in range(10):
                pen = _PolygonPen(glyphs)
                glyphs[characters[ord(str(digit))]].draw(pen)
                images.append(_jitter(_fill(np.array(pen.edges)), copies, side, rng))
                labels += [digit] * copies
    return ImageSet(np.concatenate(images), np.array(labels, dtype=np.int64))


def _fill(edges: np.ndarray) -> np.ndarray:
    """A centred mask of the outline [edge, end, xy], by the non-zero winding rule."""
    low, high = edges.min((0, 1)), edges.max((0, 1))
    scale = GLYPH_HEIGHT / (high[1] - low[1])
    (x0, y0), (x1, y1) = ((edges - (low + high) / 2) * scale + MASK_SIDE / 2).transpose(1, 2, 0)
    heights = np.arange(MASK_SIDE)[:, None] + 0.5
    row, edge = np.nonzero((y0 <= heights) != (y1 <= heights))
    rise = (y1 - y0)[edge]
    crossing = x0[edge] + (heights[row, 0] - y0[edge]) / rise * (x1 - x0)[edge]
    winding = np.zeros((MASK_SIDE, MASK_SIDE))
    np.add.at(winding, (row, np.rint(crossing).astype(int)), np.sign(rise))
    return winding.cumsum(1)[::-1] != 0


def _jitter(mask: np.ndarray, copies: int, side: int, rng: np.random.RandomState) -> np.ndarray:
    """Resample the mask in integer arithmetic, with random scale, slant and offset."""
    fine = side * SAMPLES_PER_PIXEL
    unit = (MASK_SIDE << FIXED_POINT_BITS) // fine
    grid = np.arange(fine, dtype=np.int32) - fine // 2

    def draw(low: int, high: int) -> np.ndarray:
        return rng.randint(low, high + 1, size=(copies, 1, 1), dtype=np.int32)

    def coordinate(along: np.ndarray, across: np.ndarray) -> np.ndarray:
        stretch, slant = draw(unit * 4 // 5, unit * 5 // 4), draw(-unit // 4, unit // 4)
        position = ((stretch * along + slant * across) >> FIXED_POINT_BITS) + draw(-10, 10)
        return (position + MASK_SIDE // 2).clip(0, MASK_SIDE - 1)

    ink = mask[coordinate(grid[:, None], grid), coordinate(grid, grid[:, None])]
    blocks = ink.reshape(copies, side, SAMPLES_PER_PIXEL, side, SAMPLES_PER_PIXEL)
    return (blocks.sum((2, 4)) * 255 // SAMPLES_PER_PIXEL**2).astype(np.uint8)[:, None]
