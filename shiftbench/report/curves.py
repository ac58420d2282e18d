"""One stream's scores and probes over time, as the figures and the HTML page draw them."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from shiftbench.metrics.scores import collapse_scores, sliding_scores
from shiftbench.traces import StreamFacts, Trace

SMALLEST_WINDOW, WINDOWS = 100, 40
MOST_NAMED_SHIFTS, MANY_LAPS = 24, 4


class Curves:
    """Each curve has a row per seed and a column per window, in percent."""

    def __init__(self, traces: Sequence[Trace]) -> None:
        runs = defaultdict(list)
        for trace in sorted(traces, key=lambda trace: (trace.label, trace.record.seed)):
            runs[trace.label].append(trace)
        self.failed = [n for n in runs if any(t.record.status == "failed" for t in runs[n])]
        self.runs = {name: own for name, own in runs.items() if all(t.samples for t in own)}
        """Of the agents that finished every seed."""
        by_seed = {trace.record.seed: trace for own in self.runs.values() for trace in own}
        self.per_seed = [by_seed[seed] for seed in sorted(by_seed)]
        self.stream = (self.per_seed or traces)[0].record.stream

    @property
    def length(self) -> int:
        return len(self.per_seed[0].samples["target"])

    @property
    def measure(self) -> str:
        return "Accuracy" if self.stream.unknown_from is None else "H-score"

    @cached_property
    def window(self) -> int:
        """Whole laps hold every domain alike, so what is left in the curve is the agent's drift."""
        window = min(max(SMALLEST_WINDOW, self.length // WINDOWS), self.length)
        if not reads_by_lap(self.stream):
            return window
        lap = self.length / len(self.stream.lap_starts)
        return round(lap * np.ceil(window / lap))

    @cached_property
    def centres(self) -> np.ndarray:
        return sliding_scores(self.per_seed[0], self.window)["centre"]

    @cached_property
    def source(self) -> np.ndarray:
        return self._curve(self.per_seed, "source_prediction")

    @cached_property
    def scores(self) -> dict[str, np.ndarray]:
        return {name: self._curve(own, "prediction") for name, own in self.runs.items()}

    @cached_property
    def gains(self) -> dict[str, np.ndarray]:
        """The lead over the source model, on each agent's own seeds."""
        row = {trace.record.seed: row for row, trace in enumerate(self.per_seed)}
        return {
            name: self.scores[name] - self.source[[row[trace.record.seed] for trace in own]]
            for name, own in self.runs.items()
        }

    @cached_property
    def onsets(self) -> dict[str, list[float]]:
        """When each agent collapsed, in the seeds where it did."""
        return {
            name: [s["collapse_onset"] for s in map(collapse_scores, own) if s.get("collapsed")]
            for name, own in self.runs.items()
        }

    @cached_property
    def as_source(self) -> list[str]:
        """The agents that answer exactly as the source model."""
        return [name for name, own in self.runs.items() if all(map(_answers_as_source, own))]

    @property
    def probe_names(self) -> list[str]:
        return sorted({name for own in self.runs.values() for t in own for name in t.probes})

    def probe(self, name: str, most_points: int) -> dict[str, np.ndarray]:
        """Per agent that logs it, rows of (samples seen, value): means over seeds and stretches."""
        found = {}
        for agent, own in self.runs.items():
            if logged := [trace.probes[name] for trace in own if name in trace.probes]:
                rows = np.concatenate(logged).astype(float)
                seen, values = rows[np.isfinite(rows[:, 1])].T
                stretch = np.ceil(seen * most_points / self.length).astype(np.int64)
                counts = np.bincount(stretch)
                sums = np.column_stack([np.bincount(stretch, seen), np.bincount(stretch, values)])
                found[agent] = sums[counts > 0] / counts[counts > 0, None]
        return found

    def _curve(self, traces: Sequence[Trace], column: str) -> np.ndarray:
        return 100 * np.stack([sliding_scores(t, self.window, column)["score"] for t in traces])


def reads_by_lap(stream: StreamFacts) -> bool:
    """Whether the stream has so many laps and shifts that only the laps can be told apart."""
    return len(stream.lap_starts) >= MANY_LAPS and len(stream.shifts) > MOST_NAMED_SHIFTS


def stretches_of(stream: StreamFacts) -> Sequence[tuple[int, str]]:
    """The start and name of each visit, or of each lap if there are too many visits."""
    if not reads_by_lap(stream):
        return stream.shifts
    return [
        (start, "lap 1" if lap == 1 else str(lap)) for lap, start in enumerate(stream.lap_starts, 1)
    ]


def _answers_as_source(trace: Trace) -> bool:
    return np.array_equal(trace.samples["prediction"], trace.samples["source_prediction"])
