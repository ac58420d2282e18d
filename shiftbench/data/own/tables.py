"""The rows of a manifest, however it was saved."""

import csv
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from shiftbench.data.images import SUFFIXES
from shiftbench.data.limits import check_image_count
from shiftbench.data.names import squashed
from shiftbench.errors import InputError

Role = Literal["path", "label", "domain", "time"]
ROLES: tuple[Role, ...] = get_args(Role)
HEADINGS: dict[Role, tuple[str, ...]] = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image"),
    "label": ("label", "class", "classname", "category", "target"),
    "domain": ("domain",),
    "time": ("time", "timestamp", "datetime", "date"),
}
WHITESPACE = " "
SEPARATORS = ("\t", ",", ";", "|", WHITESPACE)
MAX_TITLE_LINES = 50
_IMAGE_PATH = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, SUFFIXES))}))(\s.*)?", re.IGNORECASE)
_ADD_HEADER = "Start with a header line: path, label and, if you have them, domain and time."


@dataclass(frozen=True)
class Table:
    columns: dict[Role, list[str]]
    lines: list[int]
    """The line of the file that each row is on."""
    ignored: list[str]
    """The headings of the other columns."""


def read_table(file: Path, headings: Mapping[Role, str]) -> Table:
    """`headings` names the columns that do not have one of the usual headings."""
    lines = _read_lines(file)
    start, separator, header = _find_start(file, lines, headings)
    rows = list(_rows(file, lines, start + bool(header), separator))
    if not rows:
        raise InputError(f"{file} lists no images.")
    check_image_count(len(rows), file)
    if header:
        positions = _positions(file, header, headings)
    else:
        positions = _unheaded_positions(file, rows[0][1])
    width = len(header) or len(positions)
    for line, cells in rows:
        if len(cells) > width:
            raise InputError(
                f"{file}, line {line}: {len(cells)} cells for {width} columns. "
                "Quote any value that holds the separator."
            )
        for role, position in positions.items():
            if position >= len(cells) or not cells[position]:
                raise InputError(f"{file}, line {line}: the {role} is missing.")
    return Table(
        {role: [cells[position] for _, cells in rows] for role, position in positions.items()},
        [line for line, _ in rows],
        [name for at, name in enumerate(header) if name and at not in positions.values()],
    )


def _read_lines(file: Path) -> list[str]:
    try:
        return file.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None


def _find_start(
    file: Path, lines: list[str], headings: Mapping[Role, str]
) -> tuple[int, str, list[str]]:
    """The first line that is a header or names an image, its separator, and the header if any."""
    path_headings = _names_for("path", headings)
    for index, line in enumerate(lines[:MAX_TITLE_LINES]):
        for separator in SEPARATORS:
            cells = next((cells for _, cells in _rows(file, [line], 0, separator)), [])
            found = {squashed(cell) for cell in cells}
            if found & {*path_headings} and found & {*_names_for("label", headings)}:
                return index, separator, cells
            if len(cells) > 1 and Path(cells[0]).suffix.lower() in SUFFIXES:
                # A line above with as many cells is a header that was not understood, or a row.
                above = [row for _, row in _rows(file, lines[:index], 0, separator)]
                if above and len(above[-1]) == len(cells):
                    raise InputError(
                        f"{file}: cannot tell the path and label among {above[-1]}. Rename the "
                        'columns, or name them: columns = { path = "...", label = "..." }.'
                    )
                return index, separator, []
    raise InputError(f"{file} does not list images with their labels. {_ADD_HEADER}")


def _rows(
    file: Path, lines: list[str], start: int, separator: str
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with its line number, without trailing empty cells."""
    for number, line in enumerate(lines[start:], start + 1):
        if separator == WHITESPACE:
            # A path may hold spaces: it ends at its extension.
            match = _IMAGE_PATH.fullmatch(line.strip())
            cells = [match[1], *(match[2] or "").split()] if match else line.split()
        else:
            try:
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            except csv.Error as error:
                raise InputError(f"{file}, line {number}: {error}.") from None
        if cells and line.count('"') % 2 and f'"{cells[-1]}' in line:
            raise InputError(
                f"{file}, line {number}: a quote is not closed. Keep a row on one line."
            )
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield number, cells


def _names_for(role: Role, headings: Mapping[Role, str]) -> tuple[str, ...]:
    return (squashed(headings[role]),) if role in headings else HEADINGS[role]


def _positions(file: Path, header: list[str], headings: Mapping[Role, str]) -> dict[Role, int]:
    positions = {}
    for role in ROLES:
        found = [
            at for at, name in enumerate(header) if squashed(name) in _names_for(role, headings)
        ]
        if len(found) > 1:
            raise InputError(
                f"{file}: both {header[found[0]]!r} and {header[found[1]]!r} could be the {role}. "
                f'Remove one, or choose: columns = {{ {role} = "{header[found[0]]}" }}.'
            )
        if found:
            positions[role] = found[0]
        elif role in headings:
            raise InputError(f"{file} has no column {headings[role]!r}, only {header}.")
    return positions


def _unheaded_positions(file: Path, first_row: list[str]) -> dict[Role, int]:
    could_be_time = len(first_row) > 2 and first_row[2][:1].isdigit()
    if could_be_time or len(first_row) > len(ROLES):
        raise InputError(f"{file}: cannot tell what the columns of {first_row} are. {_ADD_HEADER}")
    return {role: position for position, role in enumerate(ROLES[: len(first_row)])}
