"""Random draws for plans.

They use `RandomState`, whose output NumPy keeps the same across releases; `Generator`'s may change.
"""

from collections.abc import Iterator
from zlib import crc32

import numpy as np
from numpy.random import RandomState


def draws_for(seed: int, purpose: str) -> RandomState:
    """A generator for one purpose, so that changing one choice leaves the others' draws alone."""
    return RandomState([seed % 2**32, seed >> 32, crc32(purpose.encode())])


class Deck:
    """Deals its cards in random order, and reshuffles only when all have been dealt."""

    def __init__(self, cards: np.ndarray, rng: RandomState) -> None:
        self._cards, self._rng = cards, rng
        self._left = cards[:0]

    def deal(self, count: int) -> np.ndarray:
        passes = -((len(self._left) - count) // len(self._cards))
        if passes > 0:
            shuffles = [self._rng.permutation(self._cards) for _ in range(passes)]
            self._left = np.concatenate([self._left, *shuffles])
        dealt, self._left = self._left[:count], self._left[count:]
        return dealt


def groups(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct value with the positions that hold it, both ascending."""
    order = np.argsort(values, kind="stable")
    distinct, starts = np.unique(values[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)
