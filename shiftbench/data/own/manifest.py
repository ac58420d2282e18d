"""A user's list of image files, which can be replayed in its order."""

import re
from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize

import numpy as np
from pydantic import Field

from shiftbench.data.dataset import Dataset
from shiftbench.data.names import clean_name, get_class_key, name_labels
from shiftbench.data.own.tables import Role, Table, read_table
from shiftbench.data.own.times import rank_times
from shiftbench.data.splitting import FileOptions, LabelOptions, file_collection, split_collection
from shiftbench.errors import InputError

# How pandas, R, databases and spreadsheets write a missing or failed value.
_MISSING_VALUE = re.compile(r"nan|<?n/?a>?|null|-?inf|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)


class ManifestOptions(FileOptions, LabelOptions):
    path: Path
    images: Path | None = None
    """The folder that the listed paths start from; by default the manifest's."""
    tuning_share: float = Field(default=0, ge=0, lt=1)
    columns: dict[Role, str] = Field(default_factory=dict)
    time_format: str | None = None
    """For `datetime.strptime`."""


def manifest(root: Path, options: ManifestOptions) -> Dataset:
    """Your CSV or list of path, label, and optionally domain and time."""
    file = options.path
    table = read_table(file, options.columns)
    labels = _names(table, "label", file, options.classes)
    _check_missing_labels(labels, table, file, options.classes)
    labels = name_labels(labels, options.classes, options.label_type)
    if "domain" in table.columns:
        domains = _names(table, "domain", file, ())
    else:
        domains = [clean_name(file.stem)] * len(labels)
    if "time" in table.columns:
        times = rank_times(table.columns["time"], options.time_format, file, table.lines)
    else:
        times = np.arange(len(labels))
    folder = options.images or file.parent
    collection = file_collection(
        file.name,
        [_locate(folder, path) for path in table.columns["path"]],
        options,
        place=str(file),
        domains=domains,
        labels=labels,
        classes=options.classes,
        times=times,
        notice=f"Not using these columns of {file}: {table.ignored}" if table.ignored else None,
    )
    return split_collection(root, collection, options)


def _names(table: Table, role: Role, file: Path, declared: Sequence[str]) -> Sequence[str]:
    names = [clean_name(cell) for cell in table.columns[role]]
    spelling: dict[str, str] = {}
    for name, line in zip(names, table.lines, strict=True):
        first = spelling.setdefault(normalize("NFKC", name).casefold().rstrip("."), name)
        if first != name and name not in declared:
            raise InputError(
                f"{file}, line {line}: the {role} {name!r} is spelled {first!r} above. "
                "Use one spelling, or list both in `classes` if they are two classes."
            )
    return names


def _check_missing_labels(
    labels: Sequence[str], table: Table, file: Path, classes: Sequence[str]
) -> None:
    """Refuse a marker such as NaN among integer labels, which would otherwise become a class."""
    texts = {label for label in set(labels) if isinstance(get_class_key(label), str)}
    if texts == set(labels) or not all(map(_MISSING_VALUE.fullmatch, texts)):
        return
    for label, line in zip(labels, table.lines, strict=True):
        if label in texts and label not in classes:
            raise InputError(
                f"{file}, line {line}: the label {label!r} marks a missing value. "
                "Remove the row, or list it in `classes` if it is a class."
            )


def _locate(folder: Path, listed: str) -> str:
    listed = listed.replace("\\", "/")
    if not listed.isascii():
        # macOS stores an accent apart from its letter, and editors do not.
        forms = (listed, normalize("NFC", listed), normalize("NFD", listed))
        listed = next((form for form in forms if (folder / form).exists()), listed)
    return str(folder / listed)
