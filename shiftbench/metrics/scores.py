"""From a trace to its scores, overall and per window, lap or domain."""

import numpy as np

from shiftbench.metrics.collapse import SHORTEST_COLLAPSE, collapse_onset
from shiftbench.metrics.confidence import auroc, calibration_error
from shiftbench.metrics.measures import (
    FEWEST_SOURCE_HITS,
    WINDOW,
    class_mean_accuracy,
    h_score,
    harmed_windows,
    open_accuracies,
    stability,
)
from shiftbench.metrics.recovery import recovery_samples
from shiftbench.traces import Trace

SCORES = (
    *("accuracy", "h_score", "stability", "score", "source_score", "class_accuracy"),
    *("known_accuracy", "unknown_accuracy"),
    *("worst_window", "window_sd", "windows_left_out"),
    *("recovery_samples", "collapsed", "collapse_onset", "lap_decay", "forgetting"),
    *("auroc", "calibration_error", "relative_time", "peak_memory"),
)
COUNTS = ("windows_left_out", "collapsed", "collapse_onset", "peak_memory")
"""The scores that are whole numbers."""


def overall_scores(trace: Trace) -> dict[str, float]:
    """`score` is the H-score on an open stream and accuracy on any other."""
    scores = dict.fromkeys(SCORES, np.nan)
    if trace.record.status == "ok":
        for group in (_headline, _recovery, collapse_scores, _decay, _confidence, _cost):
            scores |= group(trace)
    return scores


def _headline(trace: Trace) -> dict[str, float]:
    stream, samples = trace.record.stream, trace.samples
    correct, source_correct = _correct(trace)
    classes = samples["target"].astype(np.int64)
    if stream.few_shot:
        classes += samples["episode"].astype(np.int64) * stream.choices
    whole = _scores_between(trace, np.array([0]), np.array([len(correct)]), "prediction")
    source = _scores_between(trace, np.array([0]), np.array([len(correct)]), "source_prediction")
    # A short last window is noisier than the rest, and would often be the worst by chance.
    full = max(len(correct) // WINDOW, 1)
    by_window = correct[: full * WINDOW].reshape(full, -1).mean(1)
    stable = stability(correct, source_correct)
    on_known, on_unknown = open_accuracies(samples["target"], samples["prediction"], stream.choices)
    return {
        "accuracy": whole["accuracy"][0],
        "h_score": whole["h_score"][0],
        "stability": stable.share,
        "score": whole["score"][0],
        "source_score": source["score"][0],
        "class_accuracy": class_mean_accuracy(classes, correct),
        "known_accuracy": on_known,
        "unknown_accuracy": on_unknown,
        "worst_window": by_window.min(),
        "window_sd": by_window.std(),
        "windows_left_out": stable.windows_left_out,
    }


def _recovery(trace: Trace) -> dict[str, float]:
    stream = trace.record.stream
    if stream.few_shot:
        return {}
    shifts = [start for start, _ in stream.shifts[1:]]
    return {"recovery_samples": recovery_samples(trace.samples, shifts)}


def collapse_scores(trace: Trace) -> dict[str, float]:
    """`collapsed` if the stream could show a collapse, and `collapse_onset` if it does."""
    stream = trace.record.stream
    correct, source_correct = _correct(trace)
    too_few = len(correct) < SHORTEST_COLLAPSE or source_correct.sum() < FEWEST_SOURCE_HITS
    if stream.few_shot or too_few:
        return {}
    last_shift = max((start for start, _ in stream.shifts), default=0)
    onset = collapse_onset(correct, source_correct, last_shift)
    return {"collapsed": 0} if onset is None else {"collapsed": 1, "collapse_onset": onset}


def _decay(trace: Trace) -> dict[str, float]:
    scores = {}
    if len(trace.record.stream.lap_starts) > 1:
        laps = lap_scores(trace)
        lead = laps["accuracy"] - laps["source_accuracy"]
        scores["lap_decay"] = lead[0] - lead[-1]
    if len(clean := trace.probes.get("clean_accuracy", np.empty(0))) > 1:
        scores["forgetting"] = clean[0, 1] - clean[-1, 1]
    return scores


def _confidence(trace: Trace) -> dict[str, float]:
    samples, unknown, scores = trace.samples, trace.record.stream.choices, {}
    if "unknown_score" in samples:
        scores["auroc"] = auroc(samples["target"] == unknown, samples["unknown_score"])
    if "confidence" in samples:
        # The confidence of a rejected sample belongs to a class that the agent did not answer.
        named = samples["prediction"] != unknown
        correct = _correct(trace)[0][named]
        scores["calibration_error"] = calibration_error(correct, samples["confidence"][named])
    return scores


def _cost(trace: Trace) -> dict[str, float]:
    record, scores = trace.record, {}
    if record.seconds is not None and record.source_seconds:
        scores["relative_time"] = record.seconds / record.source_seconds
    if record.peak_memory is not None:
        scores["peak_memory"] = record.peak_memory
    return scores


def lap_scores(trace: Trace) -> dict[str, np.ndarray]:
    """Columns with a row for each lap, counted from 1."""
    bounds = np.array([*trace.record.stream.lap_starts, len(trace.samples["target"])])
    starts, stops = bounds[:-1], bounds[1:]
    scores = _scores_between(trace, starts, stops, "prediction")
    source = _scores_between(trace, starts, stops, "source_prediction")
    place = {"lap": np.arange(len(starts)) + 1, "start": starts, "stop": stops}
    return place | scores | {"source_accuracy": source["accuracy"]}


def domain_errors(trace: Trace) -> dict[str, float]:
    """The share of wrong answers in each domain that occurs, by its name."""
    # The severities of one corruption may share its name.
    names, name_of = np.unique(trace.record.stream.domains, return_inverse=True)
    domain = name_of[trace.samples["domain"]]
    counts, wrong = np.bincount(domain), np.bincount(domain, ~_correct(trace)[0])
    return {str(names[index]): wrong[index] / counts[index] for index in np.flatnonzero(counts)}


def window_scores(trace: Trace) -> dict[str, np.ndarray]:
    """Columns with a row for each of the windows that stability counts."""
    correct, source_correct = _correct(trace)
    starts = np.arange(0, len(correct), WINDOW)
    stops = np.minimum(starts + WINDOW, len(correct))
    scores = _scores_between(trace, starts, stops, "prediction")
    harmed = harmed_windows(correct, source_correct)
    return {"start": starts, "stop": stops, **scores, "harmed": harmed}


def sliding_scores(trace: Trace, size: int, column: str = "prediction") -> dict[str, np.ndarray]:
    """Scores of half-overlapping windows, with their `centre`."""
    length = len(trace.samples["target"])
    size = min(size, length)
    starts = np.unique([*range(0, length - size, max(size // 2, 1)), length - size])
    return {"centre": starts + size / 2, **_scores_between(trace, starts, starts + size, column)}


def _correct(trace: Trace) -> tuple[np.ndarray, np.ndarray]:
    target = trace.samples["target"]
    return trace.samples["prediction"] == target, trace.samples["source_prediction"] == target


def _scores_between(
    trace: Trace, starts: np.ndarray, stops: np.ndarray, column: str
) -> dict[str, np.ndarray]:
    stream, target, prediction = trace.record.stream, trace.samples["target"], trace.samples[column]
    hits = np.append(0, np.cumsum(target == prediction))
    accuracy = (hits[stops] - hits[starts]) / (stops - starts)
    h = np.full(len(starts), np.nan)
    if stream.unknown_from is not None:
        spans = map(slice, starts, stops)
        h[:] = [h_score(target[span], prediction[span], stream.choices) for span in spans]
    return {"accuracy": accuracy, "h_score": h, "score": np.where(np.isnan(h), accuracy, h)}
