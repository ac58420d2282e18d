"""Writing a paper's items as a Markdown page, a CSV file and figures."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from shiftbench.files import replacing, write_text
from shiftbench.papers.items import Cell, Item
from shiftbench.papers.runs import Runs

COLUMNS = ["item", "row", "column", "mean", "sd", "seeds", "published"]
LEGEND = (
    "Figures are the mean ± standard deviation over seeds, each of which trains afresh, with the "
    "published value in brackets. A dash is a dataset that this tier leaves out."
)


def table_of(items: Sequence[Item], runs: Runs) -> pd.DataFrame:
    """A row for each cell that has a measured or a published value."""
    records = []
    for item in filter(lambda item: item.tabulated, items):
        for row, cells in item.rows.items():
            for column, cell in cells.items():
                values = pd.Series(cell.values(runs))
                if len(values) or cell.published:
                    spread = values.mean(), values.std(), len(values)
                    records.append((item.name, row, column, *spread, cell.published))
    return pd.DataFrame(records, columns=COLUMNS).round(3)


def section(item: Item, runs: Runs) -> str:
    number, _, _ = item.name.partition("-")
    heading = (
        f"Table {number}: {item.title}" if number.isdigit() else f"{item.title} (`{item.name}`)"
    )
    parts = [f"## {heading}"]
    if _is_drawable(item, runs):
        parts.append(f"![{item.title}]({item.name}.png)")
    elif not item.tabulated:
        parts.append("Not run.")
    measured = {
        name: {column: _entry(cell, runs) for column, cell in row.items()}
        for name, row in item.rows.items()
    }
    if item.tabulated and (text := item.text or measured):
        frame = pd.DataFrame.from_dict(text, orient="index").fillna("")
        parts.append(frame.to_markdown(disable_numparse=True))
    counts = sorted(
        {len(c.values(runs)) for r in item.rows.values() for c in r.values() if item.tabulated}
        - {0}
    )
    seeds = f"Seeds: {' or '.join(map(str, counts))}." if counts else ""
    parts.append(" ".join(filter(None, [seeds, *item.notes])))
    return "\n\n".join(filter(None, parts)) + "\n"


def write_page(heading: str, items: Sequence[Item], runs: Runs, folder: Path) -> None:
    sections = [section(item, runs) for item in items]
    write_text(folder / "README.md", "\n".join([f"{heading} {LEGEND}\n", *sections]))
    write_text(
        folder / "tables.csv", table_of(items, runs).to_csv(index=False, lineterminator="\n")
    )
    for item in items:
        if item.draw and _is_drawable(item, runs):
            with replacing(folder / f"{item.name}.png") as scratch:
                item.draw(item.rows, runs).savefig(scratch, dpi=110)


def _is_drawable(item: Item, runs: Runs) -> bool:
    return item.draw is not None and any((e.key, seed) in runs for e, seed in item.wanted())


def _entry(cell: Cell, runs: Runs) -> str:
    values = cell.values(runs)
    if not len(values):
        ours = "not run" if _is_planned(cell) else "–"
    else:
        ours = f"{values.mean():.2f}"
        ours += f" ± {np.std(values, ddof=1):.2f}" if len(values) > 1 else ""
    if cell.measure == "score" and any(run.get("diverged") for run in cell.measures(runs)):
        ours += " (diverged)"
    return f"{ours} [{cell.published}]" if cell.published else ours


def _is_planned(cell: Cell) -> bool:
    return bool(cell.parts) and all(_is_planned(p) for p in cell.parts if isinstance(p, Cell))
