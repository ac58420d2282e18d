"""How far an agent's confidence can be trusted. NaN means undefined."""

import numpy as np

CALIBRATION_BINS = 15


def auroc(is_unknown: np.ndarray, unknown_score: np.ndarray) -> float:
    """The chance that an unknown sample scores above a known one. A tie counts half."""
    if is_unknown.all() or not is_unknown.any():
        return np.nan
    _, level = np.unique(unknown_score, return_inverse=True)
    unknown, known = np.bincount(level, is_unknown), np.bincount(level, ~is_unknown)
    return float(unknown @ (np.cumsum(known) - known / 2) / (unknown.sum() * known.sum()))


def calibration_error(correct: np.ndarray, confidence: np.ndarray) -> float:
    """The gap between confidence and accuracy in equal bins, weighted by their samples."""
    if not len(correct):
        return np.nan
    confidence = confidence.astype(np.float64)
    bins = np.ceil(confidence * CALIBRATION_BINS).astype(np.int64)
    return float(np.abs(np.bincount(bins, confidence - correct)).sum() / len(correct))
