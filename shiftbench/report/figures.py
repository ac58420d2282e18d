"""The figures of a report, by file name, and how they are saved."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

from shiftbench.files import file_stem, replacing
from shiftbench.report.results import Results
from shiftbench.report.trade_offs import cost_points, unknown_points

DPI = 150
UNDATED: dict[str, dict[str, Any]] = {".pdf": {"CreationDate": None}, ".svg": {"Date": None}}

Figures = dict[str, tuple[str, Callable[[], Figure]]]
"""By path without a suffix: a description, and the function that draws the figure."""


def stream_figures(results: Results) -> Figures:
    """Drift on each stream, and each sweep."""
    found: Figures = {
        f"plots/{file_stem(stream)}": (stream, partial(results.plot_drift, stream))
        for stream in results.streams
    }
    for base, factor in results.sweeps:
        draw = partial(results.plot_sweep, base, factor)
        found[f"plots/{file_stem(f'sweep-{base}-{factor}')}"] = (f"{base} by {factor}", draw)
    return found


def summary_figures(results: Results) -> Figures:
    """Those for which these results have something to show."""
    found: Figures = {}
    if results.stream_scores["mean"].notna().any():
        found["figures/streams"] = ("Score by stream", results.plot_streams)
        found["figures/domains"] = ("Accuracy by domain", results.plot_domains)
        found["figures/gain"] = ("Gain over the source model", results.plot_gain)
    if not cost_points(results).empty:
        found["figures/cost"] = ("Accuracy against cost", results.plot_cost)
    if not unknown_points(results).empty:
        found["figures/unknowns"] = ("Known against unknown accuracy", results.plot_unknowns)
    return found


def save_figure(figure: Figure, path: Path) -> None:
    # Many publishers refuse the Type 3 fonts that matplotlib embeds by default.
    settings: Any = {"pdf.fonttype": 42, "svg.hashsalt": "shiftbench"}
    undated: Any = {"metadata": UNDATED[path.suffix]} if path.suffix in UNDATED else {}
    with mpl.rc_context(settings), replacing(path) as scratch:
        figure.savefig(scratch, dpi=DPI, **undated)
