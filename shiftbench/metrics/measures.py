"""Accuracy, H-score and stability on arrays. NaN means undefined."""

from typing import NamedTuple

import numpy as np

WINDOW = 200
SIGNIFICANCE = 0.01
FEWEST_SOURCE_HITS = 20
BEHIND = 0.9


def class_mean_accuracy(classes: np.ndarray, correct: np.ndarray) -> float:
    """The mean of the accuracies of the classes that occur."""
    counts = np.bincount(classes)
    present = counts > 0
    return float(np.mean(np.bincount(classes, correct)[present] / counts[present]))


def open_accuracies(
    target: np.ndarray, prediction: np.ndarray, unknown: int
) -> tuple[float, float]:
    """Class-mean accuracy on known samples, and accuracy on unknown ones, if both kinds occur."""
    is_unknown, correct = target == unknown, target == prediction
    if is_unknown.all() or not is_unknown.any():
        return np.nan, np.nan
    on_known = class_mean_accuracy(target[~is_unknown], correct[~is_unknown])
    return on_known, float(correct[is_unknown].mean())


def h_score(target: np.ndarray, prediction: np.ndarray, unknown: int) -> float:
    """The harmonic mean of class-mean accuracy on known samples and accuracy on unknown ones."""
    on_known, on_unknown = open_accuracies(target, prediction, unknown)
    return 2 * on_known * on_unknown / (on_known + on_unknown) if on_known + on_unknown else 0.0


def harmed_windows(correct: np.ndarray, source_correct: np.ndarray) -> np.ndarray:
    """Per window: 1 if the agent is significantly worse than the source, else 0.

    NaN where the source gets too few right for harm to show. The test is McNemar's, exact and
    one-sided.
    """
    from scipy.special import bdtr

    def per_window(flags: np.ndarray) -> np.ndarray:
        return np.add.reduceat(flags, np.arange(0, len(flags), WINDOW), dtype=np.int64)

    won, lost = per_window(correct & ~source_correct), per_window(~correct & source_correct)
    harmed = bdtr(won, won + lost, 0.5) < SIGNIFICANCE
    return np.where(per_window(source_correct) >= FEWEST_SOURCE_HITS, harmed, np.nan)


def is_behind(correct: np.ndarray, source_correct: np.ndarray, tests: int = 1) -> bool:
    """Whether the agent gets under 90% as many right as the source, and significantly fewer.

    The significance level is shared among `tests` tests.
    """
    from scipy.special import bdtr

    won, lost = np.sum(correct & ~source_correct), np.sum(~correct & source_correct)
    significant = bdtr(won, won + lost, 0.5) < SIGNIFICANCE / tests
    return bool(significant and correct.sum() < BEHIND * source_correct.sum())


class Stability(NamedTuple):
    share: float
    """Of the windows that could show harm, those that show none."""
    windows_left_out: int


def stability(correct: np.ndarray, source_correct: np.ndarray) -> Stability:
    harmed = harmed_windows(correct, source_correct)
    counted = harmed[~np.isnan(harmed)]
    share = 1 - float(counted.mean()) if len(counted) else np.nan
    return Stability(share, len(harmed) - len(counted))
