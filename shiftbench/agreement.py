"""Whether a rerun bears out a stored run, given that machines round differently.

Agents that learn from their own answers amplify rounding, so two honest runs may drift apart.
They still begin alike, and their differences fall on both sides. An edit favours one.
"""

from collections.abc import Iterator

import numpy as np

from shiftbench.metrics.scores import overall_scores
from shiftbench.traces import Trace

EARLY = 128
"""Samples, of which at most `EARLY_SHARE` may be answered differently."""
EARLY_SHARE = 0.04
SOURCE_SHARE = 0.005
"""Of the frozen source model's answers, which nothing amplifies."""
FLOOR, SLOPE, CEILING = 0.002, 1 / 3, 0.05
"""A score may differ by FLOOR + SLOPE × the share of answers that differ, up to CEILING."""
SCALES = {"accuracy": 1, "h_score": 2, "calibration_error": 2, "auroc": 2, "forgetting": 4}
"""Multiples of that. These rest on fewer samples, or on rounded confidences."""


def differing_share(stored: Trace, rerun: Trace) -> float:
    return float(np.mean(stored.samples["prediction"] != rerun.samples["prediction"]))


def disagreements(stored: Trace, rerun: Trace, retrained: bool = False) -> Iterator[str]:
    """Each begins with the field that differs."""
    numerics = stored.record.numerics
    imprecise = numerics.tf32 or numerics.precision != "float32"
    only_scores = retrained or imprecise
    old, new = stored.samples, rerun.samples
    samples = len(old["target"])
    changed = np.count_nonzero(old["source_prediction"] != new["source_prediction"])
    if changed > max(1, (CEILING if imprecise else SOURCE_SHARE) * samples):
        yield f"source_prediction: {changed:,} of {samples:,} differ."
    # An offline agent has done all its learning before its first answer.
    if not only_scores and rerun.record.agent.mode != "offline":
        first, second = old["prediction"][:EARLY], new["prediction"][:EARLY]
        # Rounding can move a fitted threshold by a whole step, and rejections with it.
        named = np.maximum(first, second) != rerun.record.stream.choices
        if (changed := np.count_nonzero(named & (first != second))) > EARLY_SHARE * EARLY:
            yield f"prediction: {changed} of the first {len(first)} differ."
    tolerance = min(max(FLOOR, 1.5 / samples) + SLOPE * differing_share(stored, rerun), CEILING)
    before, after = overall_scores(stored), overall_scores(rerun)
    for name, scale in SCALES.items():
        # Forgetting is one moment of an agent that may be collapsing, and not a mean over time.
        most = CEILING * (scale if name == "forgetting" else 1)
        allowed = most if only_scores else min(scale * tolerance, most)
        if not np.isclose(before[name], after[name], rtol=0, atol=allowed, equal_nan=True):
            yield (
                f"{name}: {before[name]:.4f} is stored and the rerun gives {after[name]:.4f}, "
                f"where {allowed:.4f} is allowed."
            )
