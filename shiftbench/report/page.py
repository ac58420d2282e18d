"""The report as one HTML page that needs no other file and no network."""

from importlib.resources import files
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader

from shiftbench.report.curves import Curves, stretches_of
from shiftbench.report.results import Results
from shiftbench.report.style import highlighted
from shiftbench.report.table import TEXT_COLUMNS, with_mode
from shiftbench.report.tables import notes, tables, title

PROBE_POINTS, MOST_STRETCHES = 60, 100


def html_page(results: Results) -> str:
    templates = Environment(
        loader=PackageLoader("shiftbench.report", "."), autoescape=True, trim_blocks=True
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    board, shown = results.leaderboard, highlighted(results, None)
    agents = [
        {"label": with_mode(name, mode), "yours": name in results.yours}
        for name, mode in zip(board["agent"], board["mode"], strict=True)
    ]
    place = {name: index for index, name in enumerate(board["agent"])}
    curves = [results.curves(stream) for stream in results.streams]
    chart = {
        "agents": agents,
        "shown": [place[name] for name in shown],
        "streams": [_stream(own, place) for own in curves if own.runs],
    }
    assets = files("shiftbench.report")
    return templates.get_template("page.html").render(
        title=title(results),
        tables=tables(results),
        rankings=board["mode"].nunique(),
        text_columns=TEXT_COLUMNS,
        notes=notes(results),
        chart=chart,
        style=assets.joinpath("page.css").read_text("utf-8"),
        scripts=[assets.joinpath(name).read_text("utf-8") for name in ("tables.js", "chart.js")],
    )


def _stream(curves: Curves, place: dict[str, int]) -> dict[str, Any]:
    """A line names its agent by place, and has its own `x` only if it is a probe's."""

    def means(by_agent: dict[str, np.ndarray]) -> list[dict[str, Any]]:
        return [
            {"agent": place[name], "y": _mean(rows), "seeds": len(rows)}
            for name, rows in by_agent.items()
        ]

    views = [
        {
            "name": f"{curves.measure} (%)",
            "source": _mean(curves.source),
            "lines": means(curves.scores),
        },
        {
            "name": "Gain over the source (points)",
            "source": [0] * len(curves.centres),
            "lines": means(curves.gains),
        },
    ]
    for probe in curves.probe_names:
        lines = [
            {
                "agent": place[name],
                "x": [round(seen) for seen in rows[:, 0].tolist()],
                "y": [float(f"{value:.4g}") for value in rows[:, 1].tolist()],
            }
            for name, rows in curves.probe(probe, PROBE_POINTS).items()
            if len(rows)
        ]
        views.append({"name": f"Probe: {probe}", "lines": lines})
    stretches = stretches_of(curves.stream)
    return {
        "name": curves.stream.name,
        "description": curves.stream.description,
        "length": curves.length,
        "window": curves.window,
        "seed": curves.per_seed[0].record.seed,
        "seeds": len(curves.per_seed),
        "x": curves.centres.round().astype(int).tolist(),
        "stretches": stretches if len(stretches) <= MOST_STRETCHES else [],
        "views": views,
    }


def _mean(by_seed: np.ndarray) -> list[float]:
    return by_seed.mean(0).round(1).tolist()
