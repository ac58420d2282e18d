"""The order in which mariodoebler/test-time-adaptation serves a dataset's images."""

import random
from collections.abc import Sequence

import numpy as np
from numpy.random import RandomState

from shiftbench.streams.labels import LabelProcess


class PublishedOrder:
    """Every visit restarts the generators from the run number, so all have one permutation."""

    def __init__(self, process: LabelProcess, classes: np.ndarray, seed: int) -> None:
        self._process, self._classes = process, classes
        self._run = seed + 1  # runs count from 1

    def visit(self, pools: Sequence[np.ndarray], count: int) -> tuple[np.ndarray, ...]:
        """Pool the images that have these labels, and serve `count`: their pool, image, label."""
        labels = np.concatenate(pools)
        order = list(range(len(labels)))
        random.Random(self._run).shuffle(order)
        served = np.array(order)
        served = np.resize(served[np.isin(labels[served], self._classes)], count)
        served = served[self._process.ordering(labels[served], RandomState(self._run % 2**32))]
        starts = np.cumsum([0, *map(len, pools)])
        pool = np.searchsorted(starts, served, side="right") - 1
        return pool, served - starts[pool], labels[served]
