"""What the figures share: which agents stand out, and how they are drawn and named."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

import matplotlib as mpl
import numpy as np
import seaborn as sns
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from shiftbench.report.table import counted, with_mode

if TYPE_CHECKING:
    from shiftbench.report.results import Names, Results

LINES_PER_PANEL, FEWEST_LEADERS, MOST_NAMED = 6, 3, 15
MARKERS = "osD^vP"
DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1, 1, 1)), (0, (2, 1)), "-")
SOURCE_STYLE: dict[str, Any] = {"color": "0.62", "linewidth": 3.5, "zorder": 1.5}
OTHERS_COLOUR = "#b9c6d4"
LEGEND_WIDTH = 1.8
LONGEST_NAME = 60


@contextmanager
def paper_style() -> Iterator[None]:
    style = sns.axes_style("ticks") | sns.plotting_context("paper", font_scale=0.95)
    with mpl.rc_context(style | {"text.parse_math": False}):
        yield


@contextmanager
def canvas(
    ax: Axes | None, size: tuple[float, float], margins: Sequence[float] = (0.7, 0.55, 1.8, 0.4)
) -> Iterator[Axes]:
    """The caller's axes in the caller's style, or new ones of `size` inches.

    The margins, from the left anticlockwise, are fixed: automatic layout doubles the drawing time.
    """
    if ax is not None:
        with mpl.rc_context({"text.parse_math": False}):
            yield ax
        return
    left, bottom, right, top = margins
    width, height = left + size[0] + right, bottom + size[1] + top
    with paper_style():
        figure = Figure(figsize=(width, height))
        new = figure.add_axes((left / width, bottom / height, size[0] / width, size[1] / height))
        sns.despine(ax=new)
        yield new


def figure_of(ax: Axes) -> Figure:
    return cast(Figure, ax.figure.figure)  # the second step leaves a subfigure


def set_title(ax: Axes, text: str, **style: Any) -> None:
    ax.set_title(text, loc="left", weight="bold", parse_math=False, **style)


def highlighted(results: "Results", agents: "Names") -> list[str]:
    """The chosen agents, or else the user's and then the leaders, with online ones first."""
    if agents is not None:
        return results.known_agents(agents)
    yours = results.yours[: MOST_NAMED - FEWEST_LEADERS]
    leaders = [name for name in results.leaderboard["agent"] if name not in yours]
    return yours + leaders[: max(FEWEST_LEADERS, LINES_PER_PANEL - len(yours))]


def line_style(index: int, bold: bool = False) -> dict[str, Any]:
    """Marker and dashes tell lines apart without their colour."""
    palette = sns.color_palette("colorblind")
    colours = [palette[3], palette[0], palette[2], palette[4], "0.1", palette[1]]
    lap, place = divmod(index, LINES_PER_PANEL)
    return {
        "color": colours[place],
        "linestyle": DASHES[(place + lap) % len(DASHES)],
        "linewidth": 2.2 if bold else 1.2,
        "marker": MARKERS[(place + lap) % len(MARKERS)],
        "markersize": 4,
        "markerfacecolor": "white" if index % 2 else colours[place],
        "zorder": 3 if bold else 2,
    }


def draw_others(ax: Axes, lines: Sequence[np.ndarray]) -> Artist:
    """Thin pale lines behind the rest, each from rows of (x, y)."""
    others = LineCollection(lines, colors=OTHERS_COLOUR, linewidths=0.6, zorder=1.2)
    ax.add_collection(others)
    ax.autoscale_view()
    return others


def others_label(count: int) -> str:
    return counted(count, "other")


def wrapped(label: str) -> str:
    return textwrap.fill(label, 20, max_lines=3)


def legend_label(name: str) -> str:
    return wrapped(re.sub("([:,])", r"\1 ", name))  # so that lines break between settings


def marked_names(results: "Results") -> dict[str, str]:
    """Each agent's name, with its mode unless online, and its seeds if it lacks some."""
    scores = results.stream_scores.query("status == 'ok' and not all_seeds")
    fewest = scores.groupby("agent")["count"].min()
    return {
        row.agent: with_mode(row.agent[:LONGEST_NAME], row.mode)
        + (f" ({counted(fewest[row.agent], 'seed')})" if row.agent in fewest else "")
        for row in results.leaderboard.itertuples()
    }


def add_legend(ax: Axes, entries: Sequence[tuple[Artist, str]], outside: bool) -> None:
    if not entries:
        return
    style: dict[str, Any] = {"fontsize": 8, "labelspacing": 0.25, "handlelength": 2.8}
    if outside:
        style |= {"loc": "center left", "bbox_to_anchor": (1, 0.5), "frameon": False}
    legend = ax.legend([artist for artist, _ in entries], [" "] * len(entries), **style)
    # Set afterwards, because matplotlib may drop a label that starts with an underscore.
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set_text(label)
