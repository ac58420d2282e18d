"""How long an agent takes to settle after a shift."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from shiftbench.metrics.measures import SIGNIFICANCE, is_behind

SHORTEST_VISIT = 100
STEP = 25
FEWEST_ANSWERS_LOST = 10


def recovery_samples(samples: Mapping[str, np.ndarray], shifts: Sequence[int]) -> float:
    """The mean over the visits that begin at `shifts`. NaN if none of them can be judged."""
    bounds = pairwise([*shifts, len(samples["target"])])
    visits = [slice(start, stop) for start, stop in bounds if stop - start >= SHORTEST_VISIT]
    times = [
        _recovery({name: column[visit] for name, column in samples.items()}, len(visits))
        for visit in visits
    ]
    judged = [time for time in times if time is not None]
    return float(np.mean(judged)) if judged else np.nan


def _recovery(visit: Mapping[str, np.ndarray], visits: int) -> int | None:
    # A cross-fade mixes in the neighbouring domains, which may be easier or harder.
    own = np.flatnonzero(visit["domain"] == np.bincount(visit["domain"]).argmax())
    severities = [visit[name][own] for name in ("severity", "second_severity") if name in visit]
    if len(own) <= len(visit["domain"]) / 2 or np.ptp(severities, axis=1).any():
        return None
    target = visit["target"][own]
    correct = visit["prediction"][own] == target
    source_correct = visit["source_prediction"][own] == target
    lead = correct.astype(np.float64) - source_correct
    settled = 0
    while rise := _clearest_rise(lead[settled:], target[settled:], visits):
        settled += rise
    if is_behind(correct[settled:], source_correct[settled:], tests=visits):
        # It ran out of time if it was still rising. If it never rose, 0 would flatter it.
        return len(visit["target"]) if settled else None
    return int(own[settled]) if settled else 0


def _clearest_rise(lead: np.ndarray, classes: np.ndarray, visits: int) -> int:
    """The cut that best parts a lower lead from a higher one, or 0 if none is significant.

    The test is Cochran, Mantel and Haenszel's: it compares samples of the same class, so that a
    burst of a hard class is no rise.
    """
    from scipy.special import ndtri

    cuts = np.arange(STEP, len(lead) - STEP + 1, STEP)
    if not len(cuts):
        return 0
    size = np.bincount(classes)[classes]
    shortfall = np.bincount(classes, lead)[classes] / size - lead
    spread = np.bincount(classes, shortfall**2)[classes] / np.maximum(size - 1, 1)
    lost = np.cumsum(shortfall)[cuts - 1]
    # With m of a class's n samples before the cut, it adds spread · m(n − m)/n to the variance.
    variance = np.cumsum(spread * (size - 2 * _earlier_of_class(classes) - 1) / size)[cuts - 1]
    # The normal approximation fails for a handful of answers.
    enough = lost >= FEWEST_ANSWERS_LOST
    z = np.zeros(len(cuts))
    z[enough] = lost[enough] / np.sqrt(variance[enough])
    return int(cuts[z.argmax()]) if z.max() > -ndtri(SIGNIFICANCE / len(cuts) / visits) else 0


def _earlier_of_class(classes: np.ndarray) -> np.ndarray:
    """For each sample, how many of its class came before it."""
    place = np.empty(len(classes), np.int64)
    place[np.argsort(classes, kind="stable")] = np.arange(len(classes))
    counts = np.bincount(classes)
    return place - (np.cumsum(counts) - counts)[classes]
