"""Means over seeds, with Student's t intervals. NaN means undefined.

A bootstrap of three seeds never leaves their range, which misses the true mean one time in four.
"""

from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95
DIGITS = 12
"""Differences beyond this many decimals come from the order of a sum."""


class Estimate(NamedTuple):
    mean: float
    margin: float
    """Half the width of the 95% interval."""
    seeds: int
    """The fewest that any stream has."""
    p: float
    """The two-sided p-value for a true mean of 0."""


def estimate(scores: np.ndarray) -> Estimate:
    """The mean over streams (rows) of the mean over seeds (columns). NaN marks a missing run.

    A seed is one observation, so an interval needs the same two or more seeds on every stream.
    """
    from scipy.special import stdtr, stdtrit

    present = ~np.isnan(scores)
    counts = present.sum(axis=1)
    if not (seeds := int(counts.min())):
        return Estimate(np.nan, np.nan, 0, np.nan)
    mean = round(float((np.nansum(scores, axis=1) / counts).mean()), DIGITS)
    if seeds < 2 or (present != present[0]).any():
        return Estimate(mean, np.nan, seeds, np.nan)
    by_seed = scores[:, present[0]].mean(axis=0)
    error = round(float(by_seed.std(ddof=1)), DIGITS) / seeds**0.5
    p = 2 * stdtr(seeds - 1, -abs(mean) / error) if error else mean == 0
    return Estimate(mean, float(stdtrit(seeds - 1, (1 + CONFIDENCE) / 2) * error), seeds, float(p))


def is_ahead(scores: np.ndarray, others: np.ndarray) -> bool:
    """Whether the paired difference's interval lies above 0. Without one, any lead counts."""
    lead = estimate(scores - others)
    return lead.mean > (0 if np.isnan(lead.margin) else lead.margin)


def tied_ranks(best_first: list[np.ndarray]) -> list[int]:
    """Each entry shares the rank above it, unless the first holder of that rank is ahead of it."""
    ranks: list[int] = []
    for place, scores in enumerate(best_first, 1):
        ties = ranks and not is_ahead(best_first[ranks[-1] - 1], scores)
        ranks.append(ranks[-1] if ties else place)
    return ranks
