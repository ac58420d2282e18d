"""Where a stored table differs from the one that its traces give."""

import csv
import io
import math
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

from shiftbench.report.board import board_texts
from shiftbench.report.markup import csv_text
from shiftbench.report.results import Results
from shiftbench.store import holds_packs
from shiftbench.traces import Trace
from shiftbench.verdict import Finding, Status

KEYS = ("agent", "stream", "seed")
Row = dict[str, str]


def check_tables(traces: Sequence[Trace], folder: Path, shipped: bool) -> Iterator[Finding]:
    """Of a run's own folder only scores.csv, as its pages also show the baselines of their day."""
    results = Results(traces, folder, shipped=False)
    if shipped or holds_packs(folder):
        texts = board_texts(results, folder)
    else:
        texts = {"scores.csv": csv_text(results.scores)}
    for name, expected in texts.items():
        compare = _csv_difference if name.endswith(".csv") else _text_difference
        if not (path := folder / name).is_file():
            # An installed package has a board's data, without its pages.
            status: Status = "note" if shipped and name.endswith(".md") else "not checked"
            yield Finding(str(folder), status, name, "the file is not here.")
        elif difference := compare(path.read_text("utf-8", "replace"), expected):
            yield Finding(str(folder), "failed", name, difference)
        else:
            yield Finding(str(folder), "ok", name, "follows from the traces.")


def _text_difference(stored: str, expected: str) -> str | None:
    pairs = zip_longest(stored.splitlines(), expected.splitlines(), fillvalue="")
    for number, (found, wanted) in enumerate(pairs, 1):
        if found != wanted:
            found, wanted = " ".join(found.split()), " ".join(wanted.split())
            return f"line {number} reads {found!r:.300}, and the traces give {wanted!r:.300}."
    return None


def _csv_difference(stored: str, expected: str) -> str | None:
    """Columns that later versions added may be missing, and rows may be in any order."""
    try:
        found, wanted = _rows(stored), _rows(expected)
    except csv.Error as error:
        return f"it is not a table: {error}."
    if len(found) != len(wanted):
        return f"it has {len(found):,} rows, and the traces give {len(wanted):,}."
    for row, truth in zip(found, wanted, strict=True):
        for column in dict.fromkeys([*(key for key in KEYS if key in truth), *row]):
            if not _same(row.get(column), truth.get(column)):
                where = ", ".join(f"{key} {truth[key]}" for key in KEYS if key in truth)
                return (
                    f"{column} is {row.get(column)!r} for {where}, and the traces give "
                    f"{truth.get(column)!r}."
                )
    return None


def _rows(text: str) -> list[Row]:
    rows = csv.DictReader(io.StringIO(text))
    return sorted(rows, key=lambda row: [row.get(key) or "" for key in KEYS])


def _same(found: str | None, wanted: str | None) -> bool:
    try:
        return found == wanted or math.isclose(
            float(found or ""), float(wanted or ""), abs_tol=1e-9, rel_tol=1e-8
        )
    except (TypeError, ValueError):
        return False
