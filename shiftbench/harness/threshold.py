"""The one rule by which every agent's rejection threshold is fitted."""

import numpy as np

from shiftbench.metrics.measures import h_score

CANDIDATES = 99


def fit_threshold(
    target: np.ndarray, best_known: np.ndarray, entropy: np.ndarray, unknown: int
) -> float:
    """Of the percentiles of the agent's own entropies, the one with the best H-score.

    Percentiles give agents the same choice whatever the scale of their logits.
    """
    candidates = np.quantile(entropy, np.arange(1, CANDIDATES + 1) / (CANDIDATES + 1))
    scores = [
        h_score(target, np.where(entropy > t, unknown, best_known), unknown) for t in candidates
    ]
    return float(candidates[np.argmax(scores)])
