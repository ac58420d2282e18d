"""One panel over a stream's time axis: scores, gains over the source, or a probe."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from shiftbench.errors import unknown_name
from shiftbench.report.curves import Curves
from shiftbench.report.style import (
    SOURCE_STYLE,
    draw_others,
    legend_label,
    line_style,
    others_label,
    wrapped,
)
from shiftbench.report.table import with_mode

MARKERS_PER_LINE, PROBE_POINTS = 12, 400

Legend = list[tuple[Artist, str]]


class Panel:
    """Draws the `named` agents in their own styles, and the `pale` ones behind them."""

    def __init__(
        self, curves: Curves, named: Sequence[str], pale: Sequence[str], bold: Collection[str]
    ) -> None:
        self._curves, self._pale = curves, pale
        self._named = {
            name: (index, line_style(index, name in bold))
            for index, name in enumerate(named)
            if name in curves.runs
        }

    def score_labels(self) -> list[str]:
        curves = self._curves
        # An agent that answers exactly as the source model shares its line.
        source = f"source ({', '.join(curves.as_source)})" if curves.as_source else "source model"
        labels = [wrapped(source)]
        for name in self._apart_from_source():
            collapsed, seeds = len(curves.onsets[name]), len(curves.runs[name])
            share = f" ({collapsed}/{seeds})" if seeds > 1 else ""
            labels.append(self._label(name) + (f"\n✖ collapses{share}" if collapsed else ""))
        if self._pale:
            collapsed = sum(bool(curves.onsets[name]) for name in self._pale)
            labels.append(others_label(len(self._pale)))
            labels[-1] += f"\n✖ {collapsed} with a collapse" if collapsed else ""
        return labels

    def draw_scores(self, ax: Axes) -> Legend:
        curves = self._curves
        artists: list[Artist] = [self._band(ax, curves.source, SOURCE_STYLE)]
        for name in self._apart_from_source():
            index, style = self._named[name]
            artists.append(_spaced(self._band(ax, curves.scores[name], style), index))
            self._mark_collapse(ax, name, color=style["color"], markersize=11, zorder=4)
        if self._pale:
            artists.append(draw_others(ax, [self._mean(curves.scores[n]) for n in self._pale]))
        for name in self._pale:
            self._mark_collapse(ax, name, color="0.55", markersize=7, zorder=1.8)
        ax.set(ylim=(-2, 103), yticks=range(0, 101, 25), ylabel=f"{curves.measure} (%)")
        ax.grid(axis="y", color="0.92", linewidth=0.6)
        return list(zip(artists, self.score_labels(), strict=True))

    def draw_gains(self, ax: Axes) -> Legend:
        source = ax.axhline(0, **SOURCE_STYLE)
        lines = {name: self._mean(gains) for name, gains in self._curves.gains.items()}
        return [(source, "source model"), *self._draw_lines(ax, lines)]

    def draw_probe(self, ax: Axes, probe: str) -> Legend:
        if probe not in self._curves.probe_names:
            raise unknown_name("probe", probe, self._curves.probe_names)
        ax.set_ylabel(wrapped(probe), parse_math=False)
        return self._draw_lines(ax, self._curves.probe(probe, PROBE_POINTS))

    def _draw_lines(self, ax: Axes, lines: dict[str, np.ndarray]) -> Legend:
        legend: Legend = [
            (_spaced(ax.plot(*lines[name].T, **style)[0], index), self._label(name))
            for name, (index, style) in self._named.items()
            if name in lines
        ]
        if pale := [lines[name] for name in self._pale if name in lines]:
            legend.append((draw_others(ax, pale), others_label(len(pale))))
        return legend

    def _apart_from_source(self) -> list[str]:
        return [name for name in self._named if name not in self._curves.as_source]

    def _label(self, name: str) -> str:
        own = self._curves.runs[name]
        label = legend_label(with_mode(name, own[0].record.agent.mode))
        seeds = len(self._curves.per_seed)
        return label if len(own) == seeds else f"{label}\n({len(own)} of {seeds} seeds)"

    def _mean(self, by_seed: np.ndarray) -> np.ndarray:
        return np.column_stack([self._curves.centres, by_seed.mean(0)])

    def _band(self, ax: Axes, by_seed: np.ndarray, style: dict[str, Any]) -> Line2D:
        """The mean over seeds, in a band from the lowest seed to the highest."""
        centres = self._curves.centres
        if len(by_seed) > 1:
            low, high = by_seed.min(0), by_seed.max(0)
            ax.fill_between(centres, low, high, color=style["color"], alpha=0.15, linewidth=0)
        return ax.plot(centres, by_seed.mean(0), **style)[0]

    def _mark_collapse(self, ax: Axes, name: str, **style: Any) -> None:
        if onsets := self._curves.onsets[name]:
            onset, (x, y) = float(np.median(onsets)), self._mean(self._curves.scores[name]).T
            ax.plot(max(onset, x[0]), np.interp(onset, x, y), "X", markeredgecolor="white", **style)


def _spaced(line: Line2D, index: int) -> Line2D:
    """Thins the markers out, starting each line's at another point."""
    if points := np.size(line.get_xdata()):
        step = -(-points // MARKERS_PER_LINE)
        line.set_markevery(list(range(index % step, points, step)))
    return line
