"""Tables of the scores that do not count in the rank."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import pandas as pd

from shiftbench.report.results import Results
from shiftbench.report.table import Table, agent_name, percent


class _Column(NamedTuple):
    score: str
    heading: str
    meaning: str
    text: Callable[[float], str] = percent


_OVER_TIME = (
    _Column("worst_window", "Worst window", "the lowest accuracy in 200 samples, in percent"),
    _Column("window_sd", "Spread", "the standard deviation between windows, in points"),
    _Column("recovery_samples", "Recovery", "samples to settle after a shift", "{:,.0f}".format),
    _Column("lap_decay", "Decay", "points lost from the first lap to the last"),
    _Column("forgetting", "Forgetting", "points of clean accuracy lost"),
)
_CONFIDENCE_AND_COST = (
    _Column("auroc", "AUROC", "how well unknowns are told from knowns, in percent"),
    _Column("calibration_error", "Calibration", "the gap from confidence to accuracy, in points"),
    _Column("relative_time", "Time", "a multiple of the source model's", "{:.1f}×".format),
    _Column("peak_memory", "Memory", "the highest peak", lambda size: f"{size / 1e6:,.0f} MB"),
)


def detail_tables(results: Results) -> list[Table]:
    found = [
        _means(results, "Over time", _OVER_TIME),
        _means(results, "Confidence and cost", _CONFIDENCE_AND_COST),
    ]
    return [table for table in found if table.rows]


def collapse_tables(results: Results) -> list[Table]:
    """One table of the agents and streams with a collapse, or none."""
    runs = results.compared_scores.groupby(["agent", "stream"])["collapse_onset"]
    cells = {
        key: f"{onsets.median():,.0f} ({onsets.count()}/{len(onsets)})"
        for key, onsets in runs
        if onsets.count()
    }
    agents = {agent for agent, _ in cells}
    streams = [name for name in results.streams if any((a, name) in cells for a in agents)]
    rows = [
        [agent_name(row), *(cells.get((row.agent, stream), "") for stream in streams)]
        for row in results.leaderboard.itertuples()
        if row.agent in agents
    ]
    caption = (
        "Samples seen when the agent fell well below the source model, where it also ends: the "
        "median over the seeds that collapsed, and how many did. Near 0, it never kept up."
    )
    return [Table("Collapses", ["Agent", *streams], rows, caption)] if rows else []


def _means(results: Results, title: str, columns: Sequence[_Column]) -> Table:
    board = results.leaderboard.dropna(subset="score")
    runs = results.compared_scores.merge(board["agent"]).query("counts")
    scores = runs.set_index(["agent", "stream"])[[c.score for c in columns]].astype(float)
    means = scores.groupby(["agent", "stream"]).mean().groupby("agent").mean()
    if "peak_memory" in scores:
        means["peak_memory"] = scores["peak_memory"].groupby("agent").max()
    shown = [column for column in columns if means[column.score].notna().any()]
    rows = [
        [agent_name(row), *(_text(column, means.at[row.agent, column.score]) for column in shown)]
        for row in board.itertuples()
        if shown
    ]
    meanings = " ".join(f"{column.heading}: {column.meaning}." for column in shown)
    caption = f"Means over the ranked streams where each is defined. {meanings}"
    return Table(title, ["Agent", *(column.heading for column in shown)], rows, caption)


def _text(column: _Column, value: float) -> str:
    return "" if pd.isna(value) else column.text(value)
