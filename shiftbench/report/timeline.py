"""A figure whose panels share a stream's time axis, with its shifts named and its strips below."""

import textwrap
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from shiftbench.report.curves import MOST_NAMED_SHIFTS, stretches_of
from shiftbench.report.strips import Strips
from shiftbench.report.style import paper_style
from shiftbench.traces import StreamFacts

__all__ = ["PLOT_WIDTH", "WIDTH", "mark_shifts", "paper_style", "timeline_figure"]

# Inches. The margins are fixed because automatic layout doubles the drawing time.
WIDTH, LEFT, RIGHT, TOP, BOTTOM, GAP = 9.2, 1.15, 1.8, 0.55, 0.5, 0.14
PLOT_WIDTH = WIDTH - LEFT - RIGHT
CHARACTER_WIDTH = 0.066
MOST_MARKED_SHIFTS = 100


class _ShiftNames(NamedTuple):
    centres: list[float]
    labels: list[str]
    slanted: bool


def timeline_figure(
    stream: StreamFacts, samples: Mapping[str, np.ndarray], panels: Sequence[float], caption: str
) -> tuple[Figure, list[Axes]]:
    """The figure, and its empty panels, whose heights in inches are `panels`."""
    length = len(samples["target"])
    names, strips = _shift_names(stretches_of(stream), length), Strips(stream, samples).wanted()
    top = TOP + (max(map(len, names.labels)) * CHARACTER_WIDTH / 2 if names.slanted else 0.05)
    heights = [*panels, *(height for height, _ in strips)]
    total = top + sum(heights) + GAP * (len(heights) - 1) + BOTTOM
    figure = Figure(figsize=(WIDTH, total))
    layout = {
        "left": LEFT / WIDTH,
        "right": 1 - RIGHT / WIDTH,
        "top": 1 - top / total,
        "bottom": BOTTOM / total,
        "hspace": GAP / np.mean(heights),
    }
    axes = list(
        figure.subplots(len(heights), sharex=True, height_ratios=heights, gridspec_kw=layout)
    )
    sns.despine(figure)
    for ax, (_, paint) in zip(axes[len(panels) :], strips, strict=True):
        paint(ax)
    for ax in axes:
        mark_shifts(ax, stream)
    _name_arrival(axes[-1], stream, length)
    _name_shifts(axes[0], names)
    axes[-1].set(xlim=(0, length), xlabel=textwrap.shorten(caption, 135))
    axes[-1].xaxis.set_major_formatter("{x:,.0f}")
    heading = textwrap.shorten(": ".join(filter(None, [stream.name, stream.description])), 100)
    figure.suptitle(heading, x=LEFT / WIDTH, y=1 - 0.12 / total, ha="left", weight="bold", size=9.5)
    return figure, axes[: len(panels)]


def _shift_names(stretches: Sequence[tuple[int, str]], length: int) -> _ShiftNames:
    """Level if each name fits over its stretch; otherwise slanted, and thinned out."""
    spans = list(pairwise([*(start for start, _ in stretches), length]))
    labels = [name[:24] for _, name in stretches]
    slanted = any(
        len(label) * CHARACTER_WIDTH > (stop - start) / length * PLOT_WIDTH
        for label, (start, stop) in zip(labels, spans, strict=True)
    )
    names = _ShiftNames([], [], slanted)
    for label, (start, stop) in zip(labels, spans, strict=True):
        centre = (start + stop) / 2
        crowded = names.centres and centre - names.centres[-1] < length / MOST_NAMED_SHIFTS
        if not (slanted and crowded):
            names.centres.append(centre)
            names.labels.append(label)
    return names


def _name_shifts(ax: Axes, names: _ShiftNames) -> None:
    slant: dict[str, Any] = {"rotation": 30, "ha": "left", "rotation_mode": "anchor"}
    top = ax.secondary_xaxis("top")
    top.set_xticks(names.centres, names.labels, fontsize=8, **(slant if names.slanted else {}))
    top.tick_params(length=0)
    top.spines["top"].set_visible(False)


def mark_shifts(ax: Axes, stream: StreamFacts) -> None:
    starts = [start for start, _ in stretches_of(stream)[1:]]
    grey = "0.55" if len(starts) < MOST_NAMED_SHIFTS else "0.85"
    across: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "zorder": 1}
    if 0 < len(starts) <= MOST_MARKED_SHIFTS:
        ax.vlines(starts, 0, 1, color=grey, linewidth=0.6, **across)
    if stream.unknown_from:
        ax.vlines([stream.unknown_from], 0, 1, color="0.1", linewidth=0.9, ls="--", **across)


def _name_arrival(ax: Axes, stream: StreamFacts, length: int) -> None:
    if stream.unknown_from:
        early = stream.unknown_from < length / 5
        ax.annotate(
            "unknowns arrive",
            (stream.unknown_from, 80),
            (3 if early else -3, 0),
            textcoords="offset points",
            ha="left" if early else "right",
            va="center",
            fontsize=8,
        )
