"""A set of runs, with their tables and plots."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from shiftbench.errors import unknown_name
from shiftbench.files import StrPath
from shiftbench.metrics.scores import COUNTS, lap_scores, overall_scores, window_scores
from shiftbench.report.comparisons import PAIR_COLUMNS, ScoreGrid, all_pairs, score_by_stream
from shiftbench.report.curves import Curves
from shiftbench.report.leaderboard import counts_in_rank, rank_agents
from shiftbench.store import (
    comparable_traces,
    conditions_of,
    latest_runs,
    select_current,
    shipped_traces,
)
from shiftbench.traces import Numerics, StreamFacts, Trace

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Names = Sequence[str] | str | None


class Results:
    """Comparable runs. The leaderboard and plots add the shipped runs that match them.

    Each plot returns its figure, draws into `ax` if given one, and highlights `agents`: by
    default yours and the leaders.
    """

    def __init__(
        self, traces: Iterable[Trace], folder: Path | None = None, *, shipped: bool = True
    ) -> None:
        self.folder = folder
        self._with_shipped = shipped
        self._rows: dict[Trace, dict[str, Any]] = {}
        self._curves: dict[str, Curves] = {}
        self.traces = sorted(traces, key=lambda t: (t.record.stream.position, t.label, t.cell))
        by_age = sorted(self.traces, key=lambda trace: trace.record.created)
        self._latest = {_entry(trace): trace.record.agent for trace in by_age}
        # An agent that has been edited since must not be averaged with its former self.
        current = select_current(self.traces)
        self._current = [trace for trace in self.traces if trace in current]

    @property
    def suite(self) -> str:
        return self.traces[0].record.conditions.suite

    @cached_property
    def stream_facts(self) -> dict[str, StreamFacts]:
        return {trace.record.stream.name: trace.record.stream for trace in self._current}

    @property
    def streams(self) -> list[str]:
        return list(self.stream_facts)

    @property
    def sweeps(self) -> dict[tuple[str, str], dict[str, float]]:
        """Per base stream and factor, the factor's value on each swept stream, in rising order."""
        swept = [(facts.sweep, name) for name, facts in self.stream_facts.items() if facts.sweep]
        found: dict[tuple[str, str], dict[str, float]] = {}
        for sweep, name in sorted(swept, key=lambda pair: pair[0].value):
            found.setdefault((sweep.base, sweep.factor), {})[name] = sweep.value
        return found

    @property
    def failures(self) -> list[Trace]:
        return [trace for trace in self._current if trace.record.status == "failed"]

    @cached_property
    def _board(self) -> tuple[list[Trace], list[str]]:
        return shipped_traces(conditions_of(self._current)) if self._with_shipped else ([], [])

    @property
    def shipped_conflicts(self) -> list[str]:
        return self._board[1]

    @cached_property
    def shipped(self) -> list[Trace]:
        """The shipped runs on these streams and seeds that were not made again here."""
        made = {(trace.cell, _entry(trace)) for trace in self._current}
        return [
            trace
            for trace in self._board[0]
            if (trace.cell, _entry(trace)) not in made
            and self._latest.get(_entry(trace), trace.record.agent).settings
            == trace.record.agent.settings
        ]

    @cached_property
    def compared(self) -> list[Trace]:
        """The runs behind the leaderboard and plots. If precisions differ, labels name them."""
        runs = self._current + self.shipped
        mixed = len({trace.record.numerics.precision for trace in runs}) > 1
        return list(map(_named_by_precision, runs)) if mixed else runs

    @cached_property
    def scores(self) -> pd.DataFrame:
        """A row per run. Scores are fractions, and NaN where undefined."""
        current = set(self._current)
        rows = (
            self._row(trace) | ({} if trace in current else {"status": "superseded"})
            for trace in self.traces
        )
        whole_numbers = (*COUNTS, "tuning_trials", "tuning_samples")
        return pd.DataFrame(rows).astype(dict.fromkeys(whole_numbers, "Int64"))

    @cached_property
    def windows(self) -> pd.DataFrame:
        """A row per run and window of 200 samples."""
        return _stacked(self._current, window_scores)

    @cached_property
    def laps(self) -> pd.DataFrame:
        """A row per run and lap, for the streams that have laps."""
        return _stacked([t for t in self._current if t.record.stream.lap_starts], lap_scores)

    @cached_property
    def compared_scores(self) -> pd.DataFrame:
        """A row per compared run, which says whether it is `shipped` and `counts` in the rank."""
        runs = pd.DataFrame(
            self._row(trace)
            | {
                "few_shot": trace.record.stream.few_shot,
                "swept": trace.record.stream.sweep is not None,
                "frozen_form": trace.record.agent.frozen_form,
                "shipped": index >= len(self._current),
            }
            for index, trace in enumerate(self.compared)
        )
        return runs.assign(counts=counts_in_rank(runs))

    @cached_property
    def _grid(self) -> ScoreGrid:
        return ScoreGrid(self.compared_scores)

    @cached_property
    def leaderboard(self) -> pd.DataFrame:
        """A row per agent, best first. The 95% interval of `score` is ± `margin`."""
        return rank_agents(self.compared_scores, self._grid)

    @cached_property
    def stream_scores(self) -> pd.DataFrame:
        """Per agent and stream, the score's `mean`, `std` and 95% `margin` over `count` seeds."""
        return score_by_stream(self.compared_scores, self._grid)

    @cached_property
    def pairs(self) -> pd.DataFrame:
        """The paired overall difference between every two agents of one mode."""
        return all_pairs(self.leaderboard, self._grid)

    def compare(self, agent: str, against: str) -> pd.DataFrame:
        """The paired difference on each stream, then overall, from the seeds that both ran."""
        self.known_agents([agent, against])
        rows = [self._grid.difference(agent, against, [stream]) for stream in self.streams]
        rows.append(self._grid.difference(agent, against))
        index = pd.Index([*self.streams, "overall"], name="stream")
        return pd.DataFrame(rows, index, PAIR_COLUMNS)

    @cached_property
    def yours(self) -> list[str]:
        """Best first, the agents that the shipped board lacks, or else the few that were rerun."""
        board, on_board = self.leaderboard, {trace.label for trace in self._board[0]}
        new, rerun = board[~board["agent"].isin(on_board)], board[~board["shipped"]]
        if 0 < len(new) < len(board):
            return new["agent"].tolist()
        return rerun["agent"].tolist() if 2 * len(rerun) <= len(board) else []

    def known_agents(self, agents: Sequence[str] | str) -> list[str]:
        """The names, once each. One that has no row is refused."""
        names = [agents] if isinstance(agents, str) else list(dict.fromkeys(agents))
        known = self.leaderboard["agent"].tolist()
        for name in names:
            if name not in known:
                raise unknown_name("agent", name, known)
        return names

    def curves(self, stream: str) -> Curves:
        if stream not in self.stream_facts:
            raise unknown_name("stream", stream, self.streams)
        if stream not in self._curves:
            self._curves[stream] = Curves([t for t in self.compared if t.cell[0] == stream])
        return self._curves[stream]

    # The plots are imported on use, because matplotlib is slow to load.

    def plot_drift(
        self, stream: str, *, agents: Names = None, probes: Names = None, ax: "Axes | None" = None
    ) -> "Figure":
        """Windowed scores over time, with a panel below for each of `probes`."""
        from shiftbench.report.drift_plot import plot_drift

        names = [probes] if isinstance(probes, str) else list(probes or ())
        return plot_drift(self, stream, agents, names, ax)

    def plot_gain(
        self, stream: str | None = None, *, agents: Names = None, ax: "Axes | None" = None
    ) -> "Figure":
        """The lead over the source model over time. By default, a panel for every stream."""
        from shiftbench.report.drift_plot import plot_gain

        return plot_gain(self, stream, agents, ax)

    def plot_probe(
        self, stream: str, probe: str, *, agents: Names = None, ax: "Axes | None" = None
    ) -> "Figure":
        """A number that agents log with `probes()`, over time."""
        from shiftbench.report.drift_plot import plot_probe

        return plot_probe(self, stream, probe, agents, ax)

    def plot_streams(self, *, agents: Names = None, ax: "Axes | None" = None) -> "Figure":
        """A heat map of scores, agent × stream."""
        from shiftbench.report.heat_maps import plot_streams

        return plot_streams(self, agents, ax)

    def plot_domains(
        self, stream: str | None = None, *, agents: Names = None, ax: "Axes | None" = None
    ) -> "Figure":
        """A heat map of accuracy, agent × domain. By default, on the stream with most domains."""
        from shiftbench.report.heat_maps import plot_domains

        return plot_domains(self, stream, agents, ax)

    def plot_cost(self, *, agents: Names = None, ax: "Axes | None" = None) -> "Figure":
        """Overall accuracy against time."""
        from shiftbench.report.trade_offs import plot_cost

        return plot_cost(self, agents, ax)

    def plot_unknowns(
        self, stream: str | None = None, *, agents: Names = None, ax: "Axes | None" = None
    ) -> "Figure":
        """Accuracy on known against unknown samples. By default, the mean over open streams."""
        from shiftbench.report.trade_offs import plot_unknowns

        return plot_unknowns(self, stream, agents, ax)

    def plot_sweep(
        self,
        stream: str | None = None,
        factor: str | None = None,
        *,
        agents: Names = None,
        ax: "Axes | None" = None,
    ) -> "Figure":
        """Score against a swept factor. Name the base stream or factor if there are several."""
        from shiftbench.report.sweep_plot import plot_sweep

        return plot_sweep(self, stream, factor, agents, ax)

    def report(self, folder: StrPath, formats: Names = None) -> None:
        """Write what `shiftbench report` does: by default, every format but svg."""
        from shiftbench.report.files import DEFAULT_FORMATS, write_report

        write_report(self, folder, formats or DEFAULT_FORMATS)

    def _row(self, trace: Trace) -> dict[str, Any]:
        if trace not in self._rows:
            self._rows[trace] = _scored(trace)
        return self._rows[trace]


def load_results(*folders: StrPath) -> Results:
    """The runs stored in one or more result folders."""
    by_precision = defaultdict(list)
    for trace in comparable_traces(Path(folder).expanduser() for folder in folders):
        by_precision[trace.record.numerics.precision].append(trace)
    return Results(trace for runs in by_precision.values() for trace in latest_runs(runs))


def _entry(trace: Trace) -> tuple[str, str]:
    """Runs are averaged only if this agrees."""
    return trace.label, trace.record.numerics.precision


def _named_by_precision(trace: Trace) -> Trace:
    agent, precision = trace.record.agent, trace.record.numerics.precision
    if precision == Numerics().precision:
        return trace
    mark = f" [{precision}]"
    names = {
        "label": agent.label + mark,
        "frozen_form": agent.frozen_form and agent.frozen_form + mark,
        "controls": tuple(control + mark for control in agent.controls),
    }
    record = trace.record.model_copy(update={"agent": agent.model_copy(update=names)})
    return replace(trace, record=record)


def _identity(trace: Trace) -> dict[str, Any]:
    stream, seed = trace.cell
    suite = trace.record.conditions.suite
    return {"suite": suite, "stream": stream, "agent": trace.label, "seed": seed}


def _stacked(
    traces: Iterable[Trace], columns: Callable[[Trace], dict[str, np.ndarray]]
) -> pd.DataFrame:
    if not (finished := [trace for trace in traces if trace.record.status == "ok"]):
        return pd.DataFrame()
    parts = list(map(columns, finished))
    runs = pd.DataFrame(map(_identity, finished))
    rows = runs.loc[runs.index.repeat([len(part["start"]) for part in parts])]
    values = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return rows.reset_index(drop=True).assign(**values)


def _scored(trace: Trace) -> dict[str, Any]:
    record, tuning = trace.record, trace.record.agent.tuning
    return {
        **_identity(trace),
        **overall_scores(trace),
        "status": record.status,
        "threshold": record.threshold,
        "mode": record.agent.mode,
        "source_data": record.agent.source_data,
        "own_checkpoint": record.agent.own_checkpoint,
        "tuning_trials": tuning.trials if tuning else None,
        "tuning_samples": tuning.samples if tuning else None,
        "precision": record.numerics.precision,
        "seconds": record.seconds,
        "error": record.error.splitlines()[-1] if record.error else None,
    }
