"""Figures over time, in panels small enough to read in greyscale."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.cluster.hierarchy import DisjointSet

from shiftbench.errors import InputError
from shiftbench.report.curves import Curves
from shiftbench.report.panels import Legend, Panel
from shiftbench.report.style import (
    LEGEND_WIDTH,
    LINES_PER_PANEL,
    MOST_NAMED,
    add_legend,
    canvas,
    figure_of,
    highlighted,
    paper_style,
    set_title,
)
from shiftbench.report.timeline import PLOT_WIDTH, WIDTH, mark_shifts, timeline_figure

if TYPE_CHECKING:
    from shiftbench.report.results import Names, Results

PANEL_HEIGHT, SOLE_PANEL_HEIGHT, LEGEND_LINE_HEIGHT = 1.4, 2.6, 0.155
GAIN_COLUMNS, GAIN_ROW_HEIGHT = 3, 1.75
GAIN_LABEL = "Gain (points)"


def plot_drift(
    results: "Results", stream: str, agents: "Names", probes: Sequence[str], ax: Axes | None
) -> Figure:
    """An agent with a failed run is named in the caption, not drawn."""
    curves = results.curves(stream)
    if ax is not None and probes:
        raise InputError("Probes need axes of their own: draw each with plot_probe(..., ax=).")
    if ax is not None or not curves.runs:
        with canvas(ax, (PLOT_WIDTH, PANEL_HEIGHT)) as own:
            if curves.runs:
                add_legend(own, _sole_panel(results, curves, agents).draw_scores(own), False)
            return _framed(own, curves)
    panels = _panels(results, curves, agents)
    least = SOLE_PANEL_HEIGHT if len(panels) == 1 else PANEL_HEIGHT
    lines = [len("\n".join(panel.score_labels()).splitlines()) for panel in panels]
    heights = [max(least, LEGEND_LINE_HEIGHT * count) for count in lines]
    heights += [PANEL_HEIGHT] * len(probes)
    with paper_style():
        samples = curves.per_seed[0].samples
        figure, axes = timeline_figure(curves.stream, samples, heights, _caption(curves))
        for panel, own in zip(panels, axes, strict=False):
            add_legend(own, panel.draw_scores(own), outside=True)
        for probe, own in zip(probes, axes[len(panels) :], strict=True):
            panel = _probe_panel(results, curves, probe, agents)
            add_legend(own, panel.draw_probe(own, probe), outside=True)
    return figure


def plot_gain(results: "Results", stream: str | None, agents: "Names", ax: Axes | None) -> Figure:
    streams = results.streams if stream is None else [stream]
    if len(streams) > 1:
        if ax is not None:
            raise InputError(f"Name the stream to draw in these axes: {', '.join(streams)}.")
        return _gains_side_by_side(results, agents)
    curves = results.curves(streams[0])
    with canvas(ax, (PLOT_WIDTH, SOLE_PANEL_HEIGHT)) as own:
        if curves.runs:
            add_legend(own, _sole_panel(results, curves, agents).draw_gains(own), ax is None)
        own.set_ylabel(GAIN_LABEL)
        return _framed(own, curves)


def plot_probe(
    results: "Results", stream: str, probe: str, agents: "Names", ax: Axes | None
) -> Figure:
    curves = results.curves(stream)
    with canvas(ax, (PLOT_WIDTH, SOLE_PANEL_HEIGHT), (1.15, 0.55, LEGEND_WIDTH, 0.4)) as own:
        panel = _probe_panel(results, curves, probe, agents)
        add_legend(own, panel.draw_probe(own, probe), ax is None)
        return _framed(own, curves)


def _gains_side_by_side(results: "Results", agents: "Names") -> Figure:
    columns = min(GAIN_COLUMNS, len(results.streams))
    rows = -(-len(results.streams) // columns)
    height = rows * GAIN_ROW_HEIGHT + 0.8
    with paper_style():
        figure = Figure(figsize=(WIDTH + 1, height))
        edges = {"left": 0.07, "right": 0.82, "bottom": 0.55 / height, "top": 1 - 0.6 / height}
        grid = figure.add_gridspec(rows, columns, hspace=0.5, wspace=0.22, **edges)
        legends: list[Legend] = []
        for index, stream in enumerate(results.streams):
            ax, curves = figure.add_subplot(grid[index]), results.curves(stream)
            legends.append(_sole_panel(results, curves, agents).draw_gains(ax))
            _framed(ax, curves)
            ax.xaxis.set_major_locator(MaxNLocator(3))
            ax.yaxis.set_major_locator(MaxNLocator(4))
            ax.set_ylabel("" if index % columns else GAIN_LABEL)
            ax.xaxis.label.set_visible(index + columns >= len(results.streams))
        sns.despine(figure)
        whole = figure.add_axes((0, 0, 0.84, 1))
        whole.set_axis_off()
        add_legend(whole, max(legends, key=len), outside=True)
        heading = "Score minus the source model's, on the same samples"
        figure.suptitle(heading, x=0.07, y=1 - 0.12 / height, ha="left", weight="bold", size=9.5)
    return figure


def _framed(ax: Axes, curves: Curves) -> Figure:
    name = textwrap.shorten(curves.stream.name, 60)
    set_title(ax, name if curves.runs else f"{name}: no agent finished this stream")
    if curves.runs:
        mark_shifts(ax, curves.stream)
        ax.set(xlim=(0, curves.length), xlabel="Samples seen")
        ax.xaxis.set_major_formatter("{x:,.0f}")
    return figure_of(ax)


def _sole_panel(results: "Results", curves: Curves, agents: "Names") -> Panel:
    named = highlighted(results, agents)
    return Panel(curves, named, _rest(curves, named), results.yours)


def _probe_panel(results: "Results", curves: Curves, probe: str, agents: "Names") -> Panel:
    """Names the best agents that log the probe, if none of the usual ones does."""
    named = highlighted(results, agents)
    logging = [name for name, own in curves.runs.items() if any(probe in t.probes for t in own)]
    if agents is None and not set(named) & set(logging):
        named += [n for n in results.leaderboard["agent"] if n in logging][:LINES_PER_PANEL]
    return Panel(curves, named, [name for name in logging if name not in named], results.yours)


def _rest(curves: Curves, named: Sequence[str]) -> list[str]:
    return [name for name in curves.runs if name not in named and name not in curves.as_source]


def _panels(results: "Results", curves: Curves, agents: "Names") -> list[Panel]:
    """A small field with nobody to single out is named in full."""
    named = highlighted(results, agents)
    if agents is None and not results.yours and len(curves.runs) <= MOST_NAMED:
        named += _rest(curves, named)
    groups = [named] if len(named) <= LINES_PER_PANEL else _families(curves, named) or [[]]
    return [Panel(curves, group, _rest(curves, named), results.yours) for group in groups]


def _families(curves: Curves, named: Sequence[str]) -> list[list[str]]:
    """Agents on the source model together, then each checkpoint with its controls."""
    drawn = [name for name in curves.runs if name in named and name not in curves.as_source]
    agents = {name: curves.runs[name][0].record.agent for name in drawn}
    on_source = [name for name, agent in agents.items() if not agent.own_checkpoint]
    families = DisjointSet([name for name in agents if name not in on_source])
    for name in list(families):
        for other in (agents[name].frozen_form, *agents[name].controls):
            if other in families:
                families.merge(name, other)
    panels = []
    for family in filter(None, [on_source, *sorted(map(sorted, families.subsets()))]):
        count = -(-len(family) // LINES_PER_PANEL)
        panels += [part.tolist() for part in np.array_split(family, count)]
    return panels


def _caption(curves: Curves) -> str:
    first, seeds = curves.per_seed[0].record, len(curves.per_seed)
    parts = [f"Samples seen. Windows of {curves.window:,}"]
    if first.stream.unknown_from:
        parts.append("accuracy until unknowns arrive")
    if seeds > 1:
        same = len({trace.record.stream.shifts for trace in curves.per_seed}) == 1
        parts.append(f"mean and range of {seeds} seeds")
        parts.append(f"{'strips' if same else 'names and strips'} show seed {first.seed}")
    if curves.failed:
        parts.append(f"failed: {', '.join(curves.failed)}")
    return "; ".join(parts)
