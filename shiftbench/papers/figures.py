"""The papers' figures. Each is drawn from whichever of its runs exist."""

from collections.abc import Callable
from itertools import groupby

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from shiftbench.papers.items import Rows
from shiftbench.papers.runs import Runs


def curves(label: str, logarithmic: bool = False) -> Callable[[Rows, Runs], Figure]:
    """A line for each row, over columns that are numbers."""

    def draw(rows: Rows, runs: Runs) -> Figure:
        figure = Figure((6, 3.6), layout="constrained")
        axes = figure.subplots()
        for name, row in rows.items():
            points = {int(x): v for x, cell in row.items() if len(v := cell.values(runs))}
            spread = [values.std(ddof=len(values) > 1) for values in points.values()]
            means = [values.mean() for values in points.values()]
            axes.errorbar(list(points), means, spread, marker="o", capsize=3, label=name)
        if logarithmic:
            axes.set_xscale("log", base=2)
        ticks = sorted({int(x) for row in rows.values() for x in row})
        axes.set_xticks(ticks, map(str, ticks))
        axes.set(xlabel=label, ylabel="H-score, % (± sd over seeds)")
        axes.legend()
        return figure

    return draw


def confusion(rows: Rows, runs: Runs) -> Figure:
    figure = Figure((9, 6.4), layout="constrained")
    shading = ScalarMappable(Normalize(0, 100), "Blues")
    grid = figure.subplots(len(rows), 2, squeeze=False, width_ratios=[11, 21])
    for panels, (method, row) in zip(grid, rows.items(), strict=True):
        for axes, (split, cell) in zip(panels, row.items(), strict=True):
            axes.set(title=f"{method}, {split}", xlabel="Predicted class", ylabel="True class")
            if measures := [run for run in cell.measures(runs) if "confusion" in run]:
                counts = np.sum([run["confusion"] for run in measures], axis=0)
                names, present = [*map(str, range(len(counts) - 1)), "?"], counts.any(1)
                shares = counts[present] / counts[present].sum(1, keepdims=True)
                axes.imshow(100 * shares, norm=shading.norm, cmap=shading.cmap)
                axes.set_xticks(range(len(names)), names, size=7)
                axes.set_yticks(range(len(shares)), np.array(names)[present], size=7)
    figure.colorbar(shading, ax=grid, shrink=0.6, label="% of the true class (? is unknown)")
    return figure


def estimation_shift(rows: Rows, runs: Runs) -> Figure:
    figure = Figure((10, 3.8), layout="constrained")
    panels = figure.subplots(1, 2)
    depths: dict[str, int] = {}
    for method, row in rows.items():
        if not (shifts := [run["shift"] for cell in row.values() for run in cell.measures(runs)]):
            continue
        # The head is left out: its input is on another scale.
        layers = [name for name, *_ in shifts[0]][:-1]
        depths = depths or {name: depth for depth, name in enumerate(layers, 1)}
        values = np.array([[layer[1:] for layer in shift[:-1]] for shift in shifts])
        x = [depths[name] for name in layers]
        for column, axes in enumerate(panels, 1):
            per_channel = values[:, :, column] / np.sqrt(values[:, :, 0])
            axes.plot(x, per_channel.mean(0), marker=".", label=method)
            axes.fill_between(x, per_channel.min(0), per_channel.max(0), alpha=0.2)
    for axes, moment in zip(panels, ("mean", "standard deviation"), strict=True):
        axes.set(
            xlabel="BatchNorm layer", ylabel=f"Shift of the {moment}, per channel", yscale="log"
        )
    panels[0].legend(title="Mean and range over runs")
    return figure


def affines(rows: Rows, runs: Runs) -> Figure:
    (run,) = (run for row in rows.values() for cell in row.values() for run in cell.measures(runs))
    figure = Figure((10, 6), layout="constrained")
    top, *panels = figure.subplots(3, 1, sharex=True, height_ratios=[1, 3, 3])
    seen, sites = run["seen"], len(run["probes"]) // 2
    top.fill_between(seen, run["severity"], color="0.8")
    top.set(ylabel="Severity", ylim=(0, 7))
    for domain, group in groupby(zip(run["domain"], seen, strict=True), key=lambda pair: pair[0]):
        top.text(np.mean([x for _, x in group]).item(), 5.4, domain, ha="center", size=8)
    for axes, (probe, symbol) in zip(panels, {"gamma": "γ", "beta": "β"}.items(), strict=True):
        for site in sorted({1, 2, (sites + 1) // 2, sites}):
            values = np.array(run["probes"][f"{probe}_{site}"])
            axes.plot(seen, values - values[0], label=f"site {site} of {sites}")
        axes.set_ylabel(f"Change in mean {symbol}")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    panels[-1].set_xlabel("Samples seen")
    return figure
