"""Heat maps with a row per agent: numbers are scores, colours the gain over the source model."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from shiftbench.errors import InputError
from shiftbench.metrics.scores import domain_errors
from shiftbench.report.style import LONGEST_NAME, canvas, figure_of, marked_names, set_title
from shiftbench.traces import Trace

if TYPE_CHECKING:
    from shiftbench.report.results import Names, Results

# Inches.
CELL_WIDTH, CELL_HEIGHT, CHARACTER_WIDTH = 0.45, 0.2, 0.068
WIDEST, LOWEST = 14.0, 1.2
MOST_NUMBERED_COLUMNS = 30


def plot_streams(results: "Results", agents: "Names", ax: Axes | None) -> Figure:
    runs = results.compared_scores
    scores = results.stream_scores["mean"].unstack("stream")[results.streams]
    gains = (runs["score"] - runs["source_score"]).groupby([runs["agent"], runs["stream"]]).mean()
    return _heat_map(results, scores, gains.unstack("stream"), "Score by stream (%)", agents, ax)


def plot_domains(
    results: "Results", stream: str | None, agents: "Names", ax: Axes | None
) -> Figure:
    if stream is None:
        stream = max(results.streams, key=lambda name: _domain_count(results, name))
    runs = [trace for own in results.curves(stream).runs.values() for trace in own]
    if not runs:
        raise InputError(f"No agent finished the stream {stream!r}.")
    accuracy, source = _by_domain(runs), _by_domain(list(map(_as_source, runs)))
    order = [name for name in dict.fromkeys(runs[0].record.stream.domains) if name in accuracy]
    order += [name for name in accuracy if name not in order]
    title = f"Accuracy by domain on {stream[:LONGEST_NAME]} (%)"
    return _heat_map(results, accuracy[order], accuracy - source, title, agents, ax)


def _domain_count(results: "Results", stream: str) -> int:
    return sum(len(domain_errors(trace)) for trace in results.curves(stream).per_seed[:1])


def _as_source(trace: Trace) -> Trace:
    answers = {"prediction": trace.samples["source_prediction"]}
    return replace(trace, samples={**trace.samples, **answers})


def _by_domain(runs: list[Trace]) -> pd.DataFrame:
    errors = pd.DataFrame(map(domain_errors, runs), index=[run.label for run in runs])
    return 1 - errors.groupby(level=0).mean()


def _heat_map(
    results: "Results",
    scores: pd.DataFrame,
    gains: pd.DataFrame,
    title: str,
    agents: "Names",
    ax: Axes | None,
) -> Figure:
    board = results.leaderboard[results.leaderboard["agent"].isin(scores.index)]
    leaders = board.loc[board["rank"].eq(1).fillna(False), "agent"]
    bold = {*results.yours, *leaders} if agents is None else results.known_agents(agents)
    scores = 100 * scores.loc[board["agent"]]
    gain = (100 * gains.reindex_like(scores)).where(scores.notna()).to_numpy(float)
    rows = board["agent"].map(marked_names(results)).tolist()
    columns = [name[:LONGEST_NAME] for name in scores.columns]
    size = np.clip(CELL_WIDTH * len(columns), 3, WIDEST), max(CELL_HEIGHT * len(rows), LOWEST)
    below = 0.3 + 0.7 * CHARACTER_WIDTH * max(map(len, columns))
    left = max(0.35 + 1.1 * CHARACTER_WIDTH * max(map(len, rows)), below)
    reach = max(np.abs(np.nan_to_num(gain)).max(), 1)
    with canvas(ax, size, (left, below, 0.95, 0.4)) as ax:
        cells = ax.pcolormesh(gain, cmap="RdBu", vmin=-reach, vmax=reach)
        ax.set_ylim(len(rows), 0)
        slant: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
        ax.set_xticks(np.arange(len(columns)) + 0.5, columns, parse_math=False, **slant)
        ax.set_yticks(np.arange(len(rows)) + 0.5, rows, parse_math=False)
        ax.tick_params(length=0, labelsize=8)
        ax.spines[:].set_visible(False)
        for label, name in zip(ax.get_yticklabels(), scores.index, strict=True):
            label.set_fontweight("bold" if name in bold else "normal")
        if len(columns) <= MOST_NUMBERED_COLUMNS:
            _number_cells(ax, scores.to_numpy(float), np.abs(gain) > 0.6 * reach)
        bar = ax.inset_axes((1 + 0.15 / size[0], 0, 0.12 / size[0], 1))
        ax.figure.colorbar(cells, cax=bar, label="Gain over source (points)")
        set_title(ax, title)
        return figure_of(ax)


def _number_cells(ax: Axes, values: np.ndarray, dark: np.ndarray) -> None:
    centred: dict[str, Any] = {"ha": "center", "va": "center", "size": 7, "in_layout": False}
    for row, column in np.argwhere(~np.isnan(values)):
        colour = "white" if dark[row, column] else "0.1"
        ax.text(column + 0.5, row + 0.5, f"{values[row, column]:.1f}", color=colour, **centred)
