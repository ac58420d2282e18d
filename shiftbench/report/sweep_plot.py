"""Score against a swept factor."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from shiftbench.errors import InputError
from shiftbench.report.panels import Legend
from shiftbench.report.style import (
    SOURCE_STYLE,
    add_legend,
    canvas,
    draw_others,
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

SIZE = (4.8, 3.2)
LOGARITHMIC = ("batch_size", "concentration")


def plot_sweep(
    results: "Results", stream: str | None, factor: str | None, agents: "Names", ax: Axes | None
) -> Figure:
    stream, factor = _chosen(results, stream, factor)
    swept = results.sweeps[stream, factor]
    values, streams = np.array(list(swept.values())), list(swept)
    means, margins = (
        100 * results.stream_scores[column].unstack("stream")[streams]
        for column in ("mean", "margin")
    )
    means = means.dropna(how="all")
    by_seed = results.compared_scores.groupby(["stream", "seed"])["source_score"].mean()
    source = 100 * by_seed.groupby("stream").mean()[streams]
    named, names = highlighted(results, agents), marked_names(results)
    with canvas(ax, SIZE) as own:
        own.set_xscale("log" if factor in LOGARITHMIC and values.min() > 0 else "linear")
        legend: Legend = [(own.plot(values, source, **SOURCE_STYLE)[0], "source model")]
        for index, name in enumerate(named):
            if name in means.index:
                style = line_style(index, name in results.yours)
                (line,) = own.plot(values, means.loc[name], **style)
                low, high = (means.loc[name] + sign * margins.loc[name] for sign in (-1, 1))
                own.vlines(values, low.clip(0), high.clip(upper=100), style["color"], lw=0.8)
                legend.append((line, legend_label(names[name])))
        if len(rest := means.drop(index=named, errors="ignore")):
            lines = [np.column_stack([values, scores]) for scores in rest.to_numpy()]
            legend.append((draw_others(own, lines), others_label(len(rest))))
        own.set_xticks(values, [f"{value:g}" for value in values])
        own.minorticks_off()
        own.grid(axis="y", color="0.92", linewidth=0.6)
        bars = " (bars: 95% intervals over seeds)" if margins.notna().any(axis=None) else ""
        own.set(xlabel=factor.replace("_", " ").capitalize() + bars, ylabel="Score (%)")
        add_legend(own, legend, ax is None)
        set_title(own, stream)
        return figure_of(own)


def _chosen(results: "Results", stream: str | None, factor: str | None) -> tuple[str, str]:
    if not results.sweeps:
        raise InputError("These results hold no sweep.")
    found = [key for key in results.sweeps if stream in (None, key[0]) and factor in (None, key[1])]
    if len(found) != 1:
        choices = ", ".join(map(repr, results.sweeps))
        raise InputError(f"Name the stream and factor of one sweep: {choices}.")
    return found[0]
