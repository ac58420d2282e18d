"""The rows of N-way K-shot episodes."""

from collections.abc import Sequence

import numpy as np
from numpy.random import RandomState

from shiftbench.errors import InputError
from shiftbench.streams.draws import groups
from shiftbench.streams.labels import LabelProcess, draw_classes
from shiftbench.streams.stream import FewShot


class EpisodeSampler:
    """Gives each episode its own classes, a support set and queries that share no image."""

    def __init__(
        self,
        shape: FewShot,
        process: LabelProcess,
        classes: np.ndarray,
        pools: Sequence[np.ndarray],
        base_of_domain: np.ndarray,
        rng: RandomState,
    ) -> None:
        self._shape, self._process, self._rng = shape, process, rng
        self._base_of_domain = base_of_domain
        self._images = [dict(groups(pool)) for pool in pools]
        self._classes = np.array([c for c in classes if all(c in pool for pool in self._images)])
        if len(self._classes) < shape.ways:
            raise InputError(
                f"few_shot.ways = {shape.ways}, but the stream's domains share only "
                f"{len(self._classes)} of its classes."
            )
        most_queries = shape.queries * (1 if process.mix == "natural" else shape.ways)
        needed = most_queries + (shape.max_shots or shape.shots)
        smallest = min(len(pool[c]) for pool in self._images for c in self._classes)
        if smallest < needed:
            raise InputError(
                f"An episode may need {needed} images of one class, but a class has only "
                f"{smallest}. Lower few_shot.shots or few_shot.queries."
            )

    def fill(self, queries: np.ndarray) -> np.ndarray:
        """One episode's support and query rows, from query rows that hold only the schedule."""
        shape, rng = self._shape, self._rng
        ways = np.arange(shape.ways)
        # Both sets are shuffled: a recurrent agent could read labels from their positions.
        shots = rng.randint(
            shape.shots, (shape.max_shots or shape.shots) + 1, shape.ways, dtype=np.int32
        )
        support = queries[rng.randint(len(queries), size=shots.sum(), dtype=np.int32)]
        support["support"] = True
        support["target"] = rng.permutation(ways.repeat(shots))
        if self._process.mix == "natural":
            targets = rng.permutation(ways.repeat(shape.queries))
        else:
            weights = self._process.log_weights(shape.ways, rng)
            targets = draw_classes(ways, weights, len(queries), rng)
        rows = np.concatenate([support, queries])
        rows["target"][len(support) :] = self._process.arrange(targets, rng)
        classes = rng.permutation(self._classes)[: shape.ways]
        rows["label"] = classes[rows["target"]]
        base = self._base_of_domain[rows["domain"]]
        for cell, positions in groups(base * shape.ways + rows["target"]):
            domain, way = divmod(cell, shape.ways)
            candidates = self._images[domain][classes[way]]
            rows["image"][positions] = rng.permutation(candidates)[: len(positions)]
        return rows
