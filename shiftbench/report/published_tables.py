"""A run's errors beside the published ones."""

from collections import defaultdict

import pandas as pd

from shiftbench.metrics.scores import domain_errors
from shiftbench.report.published import Figures, Published, read_published
from shiftbench.report.results import Results
from shiftbench.report.table import Table, percent
from shiftbench.traces import Trace


def published_tables(results: Results) -> list[Table]:
    if (published := read_published(results.suite)) is None:
        return []
    found = []
    for stream, runs in _finished_runs(results).items():
        if figures := published.comparable_with(runs[0]):
            errors = _errors(runs)
            found.append(_means(stream, errors, figures))
            found.append(_by_corruption(stream, errors, figures, published))
    return [table for table in found if table.rows]


def published_notes(results: Results) -> list[str]:
    """Why published errors are missing beside some streams."""
    if (published := read_published(results.suite)) is None:
        return []
    streams = defaultdict(list)
    for stream, runs in _finished_runs(results).items():
        if why := published.why_left_out(runs[0]):
            streams[why].append(stream)
    return [
        f"Published errors are left out for {', '.join(names)}: {why}."
        for why, names in streams.items()
    ]


def _finished_runs(results: Results) -> dict[str, list[Trace]]:
    """By stream. As in the other tables, one failed seed leaves an agent without a mean."""
    runs, status = defaultdict(list), results.stream_scores["status"]
    for trace in results.compared:
        if status[trace.label, trace.cell[0]] == "ok":
            runs[trace.cell[0]].append(trace)
    return runs


def _errors(runs: list[Trace]) -> pd.DataFrame:
    """The mean over seeds, with a row per agent and a column per corruption."""
    errors = pd.DataFrame(map(domain_errors, runs), index=[run.label for run in runs])
    return errors.groupby(level=0).mean().rename(columns=lambda name: name.removesuffix("-5"))


def _means(stream: str, errors: pd.DataFrame, figures: list[Figures]) -> Table:
    own = errors.mean(axis=1).sort_values(kind="stable")
    quoted = defaultdict(list)
    for number, source in enumerate(figures, 1):
        for agent, error in source.mean.items():
            quoted[agent].append(f"{error:.1f} [{number}]")
    rows = [
        [agent, percent(own.get(agent)), ", ".join(quoted.get(agent, []))]
        for agent in dict.fromkeys([*own.index, *quoted])
    ]
    credits = " ".join(f"[{number}] {source.credit}." for number, source in enumerate(figures, 1))
    caption = (
        "Error in percent, so lower is better: the unweighted mean over corruptions, then over "
        f"seeds. Published figures are quoted, not rerun, and count in no rank. {credits}"
    )
    title = f"Error on {stream}, beside published figures"
    return Table(title, ["Agent", "This run", "Published"], rows, caption)


def _by_corruption(
    stream: str, errors: pd.DataFrame, figures: list[Figures], published: Published
) -> Table:
    errors = errors.reindex(columns=published.corruptions)
    header, columns = [], []
    for number, source in enumerate(figures, 1):
        for agent, quoted in source.by_corruption.items():
            if agent in errors.index:
                header += [agent, f"published [{number}]"]
                columns += [list(map(percent, errors.loc[agent])), [f"{e:.1f}" for e in quoted]]
    rows = zip(published.corruptions, *columns, strict=True) if columns else ()
    caption = "Error in percent: each agent in this run, then its published figure."
    title = f"Error on {stream} by corruption"
    return Table(title, ["Corruption", *header], list(map(list, rows)), caption)
