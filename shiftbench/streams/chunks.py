"""The Dirichlet-correlated order of NOTE (Gong et al., 2022) and RoTTA (Yuan et al., 2023)."""

import numpy as np
from numpy.random import RandomState

from shiftbench.errors import InputError
from shiftbench.streams.draws import groups

SMALLEST_CHUNK = 10
MOST_ATTEMPTS = 1000


def dirichlet_order(
    labels: np.ndarray, delta: float, chunks: int | None, even: bool, rng: RandomState
) -> np.ndarray:
    """Positions in `labels`, chunk by chunk. Within a chunk, each class is one run.

    Each class is split over the chunks by a Dirichlet draw. If `even`, a chunk closes once it
    holds its share, and the split is drawn again until no chunk is nearly empty.
    """
    classes = [positions for _, positions in groups(labels)]
    chunks = chunks or len(classes)
    share = len(labels) / chunks
    # The published minimum is out of reach on a stretch far shorter than the published ones.
    smallest = min(SMALLEST_CHUNK, int(share / 5)) if even else 0
    for _ in range(MOST_ATTEMPTS):
        split = _split(classes, delta, chunks, share if even else np.inf, rng)
        if split and np.diff([cuts for _, cuts in split]).sum(0).min() >= smallest:
            pieces = (
                positions[cuts[chunk] : cuts[chunk + 1]]
                for chunk in range(chunks)
                for positions, cuts in (split[index] for index in rng.permutation(len(split)))
            )
            return np.concatenate([piece for piece in pieces if len(piece)])
    raise InputError(
        f"With delta = {delta}, {MOST_ATTEMPTS:,} attempts to split {len(labels):,} samples left "
        f"one of {chunks:,} chunks nearly empty. Raise delta, or lower chunks."
    )


def _split(
    classes: list[np.ndarray], delta: float, chunks: int, capacity: float, rng: RandomState
) -> list[tuple[np.ndarray, np.ndarray]] | None:
    """Each class's shuffled positions, and where to cut them. None if a draw underflows."""
    split, sizes = [], np.zeros(chunks, np.int64)
    for members in classes:
        positions = rng.permutation(members)
        shares = rng.dirichlet(np.full(chunks, delta)) * (sizes < capacity)
        if not shares.sum() > 0:
            return None
        inner = (np.cumsum(shares / shares.sum()) * len(positions)).astype(np.int64)[:-1]
        cuts = np.concatenate([[0], inner, [len(positions)]])
        sizes += np.diff(cuts)
        split.append((positions, cuts))
    return split
