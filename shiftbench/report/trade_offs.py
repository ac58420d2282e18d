"""Scatter plots with a point per agent: accuracy against cost, and known against unknown."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from matplotlib.transforms import Bbox

from shiftbench.errors import InputError
from shiftbench.report.panels import Legend
from shiftbench.report.style import (
    add_legend,
    canvas,
    figure_of,
    highlighted,
    legend_label,
    line_style,
    marked_names,
    others_label,
    set_title,
)

if TYPE_CHECKING:
    from shiftbench.report.results import Names, Results

SIZE = (5.2, 3.9)
# In points: a small label's height, the width of its characters, and its distance from its dot.
LABEL_HEIGHT, CHARACTER_WIDTH, LABEL_GAP = 7.0, 4.2, 4.0


def cost_points(results: "Results") -> pd.DataFrame:
    board = results.leaderboard.set_index("agent").query("relative_time > 0")
    return pd.DataFrame({"x": board["relative_time"], "y": 100 * board["accuracy"]})


def unknown_points(results: "Results", stream: str | None = None) -> pd.DataFrame:
    """Means over seeds, then over the open streams, for the agents that finished them all."""
    runs = results.compared_scores.dropna(subset="unknown_accuracy")
    if stream is not None:
        runs = runs[runs["stream"] == results.curves(stream).stream.name]
    elif not runs["swept"].all():
        runs = runs[~runs["swept"]]
    means = runs.groupby(["agent", "stream"])[["known_accuracy", "unknown_accuracy"]].mean()
    by_agent = means[results.stream_scores["status"].reindex(means.index) == "ok"].groupby("agent")
    points = by_agent.mean()[by_agent.size() == runs["stream"].nunique()]
    return 100 * points.set_axis(["x", "y"], axis=1)


def plot_cost(results: "Results", agents: "Names", ax: Axes | None) -> Figure:
    if (points := cost_points(results)).empty:
        raise InputError("No agent has both an overall score and a recorded time.")
    with canvas(ax, SIZE) as own:
        own.set(xscale="log", xlabel="Time (a multiple of the source model's)")
        own.set(xlim=(points["x"].min() / 1.5, points["x"].max() * 1.7), ylabel="Accuracy (%)")
        own.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        own.xaxis.set_major_formatter("{x:g}×")
        own.xaxis.set_minor_formatter(NullFormatter())
        by_cost = points.sort_values("x")
        (front,) = own.step(by_cost["x"], by_cost["y"].cummax(), where="post", color="0.8", lw=0.8)
        legend = _scatter(own, results, points, agents)
        add_legend(own, [*legend, (front, "best for the time")], ax is None)
        set_title(own, "Accuracy against cost")
        return figure_of(own)


def plot_unknowns(
    results: "Results", stream: str | None, agents: "Names", ax: Axes | None
) -> Figure:
    if (points := unknown_points(results, stream)).empty:
        where = "every open stream" if stream is None else f"{stream!r} with unknown samples"
        raise InputError(f"There is nothing to plot: no agent finished {where}.")
    with canvas(ax, SIZE) as own:
        own.set(xlabel="Class-mean accuracy on knowns (%)", ylabel="Accuracy on unknowns (%)")
        own.margins(0.12)
        add_legend(own, _scatter(own, results, points, agents), ax is None)
        known, unknown = np.meshgrid(
            *(np.linspace(*np.clip(span, 0.01, 100)) for span in (own.get_xlim(), own.get_ylim()))
        )
        h_score = 2 * known * unknown / (known + unknown)
        levels = own.contour(known, unknown, h_score, 6, colors="0.8", linewidths=0.6, zorder=0)
        own.clabel(levels, fmt="H = %g", fontsize=7, colors="0.6")
        set_title(own, f"Known against unknown: {stream or 'the mean over open streams'}")
        return figure_of(own)


def _scatter(ax: Axes, results: "Results", points: pd.DataFrame, agents: "Names") -> Legend:
    named, names = highlighted(results, agents), marked_names(results)
    legend: Legend = []
    for index, name in enumerate(named):
        if name in points.index:
            size = 10 if name in results.yours else 7
            style: dict[str, Any] = line_style(index) | {
                "linestyle": "",
                "markersize": size,
                "zorder": 3,
            }
            legend.append((ax.plot(*points.loc[name], **style)[0], legend_label(names[name])))
    rest = points.drop(index=named, errors="ignore")
    if len(rest):
        (dots,) = ax.plot(rest["x"], rest["y"], "o", color="0.6", markersize=3.5)
        legend.append((dots, others_label(len(rest))))
    ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())
    _name_dots(ax, points, {name: names[name] for name in rest.index})
    return legend


def _name_dots(ax: Axes, points: pd.DataFrame, labels: dict[str, str]) -> None:
    """Beside each dot, wherever the name covers nothing else."""
    scale = 72 / ax.figure.dpi
    places = dict(zip(points.index, ax.transData.transform(points.to_numpy()) * scale, strict=True))
    frame = Bbox(ax.bbox.get_points() * scale)
    taken = [Bbox([place - 3, place + 3]) for place in places.values()]
    style: dict[str, Any] = {"textcoords": "offset points", "size": 6.5, "color": "0.35"}
    for name, label in labels.items():
        width, half = CHARACTER_WIDTH * len(label), LABEL_HEIGHT / 2
        beside = [(LABEL_GAP, -half), (-LABEL_GAP - width, -half)]
        for offset in (*beside, (-width / 2, LABEL_GAP), (-width / 2, -LABEL_GAP - LABEL_HEIGHT)):
            x, y = places[name] + offset
            box = Bbox.from_bounds(x, y, width, LABEL_HEIGHT)
            if all(frame.contains(*c) for c in box.corners()) and not box.count_overlaps(taken):
                centre = (offset[0] + width / 2, offset[1] + half)
                ax.annotate(label, points.loc[name], centre, ha="center", va="center", **style)
                taken.append(box)
                break
