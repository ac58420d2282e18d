"""From a user's path to the table that a suite file would give for it."""

from pathlib import Path
from typing import Any

from shiftbench.errors import InputError, check_utf8, unknown_name
from shiftbench.files import StrPath

KIND_OF_SUFFIX = {".npz": "arrays", ".npy": "arrays"} | dict.fromkeys(
    (".csv", ".tsv", ".txt", ".lst", ".list"), "manifest"
)


def describe_path(path: StrPath) -> dict[str, Any]:
    """The `name` and absolute `path` of a folder, manifest, arrays or `file.py:factory`."""
    given = Path(path).expanduser().absolute()
    check_utf8(str(given), "path")
    before, _, _ = str(given).rpartition(":")
    file = Path(before) if before.endswith(".py") else given
    if not file.exists():
        raise unknown_name("path", str(file), map(str, file.parent.glob("[!.]*")))
    if given.is_dir():
        kind = "folder"
    elif file != given:
        kind = "python"
    elif given.suffix.lower() in KIND_OF_SUFFIX:
        kind = KIND_OF_SUFFIX[given.suffix.lower()]
    else:
        raise InputError(
            f"{given} is not a folder, a manifest (.csv, .tsv, .txt), arrays (.npz, .npy) "
            "or file.py:factory. Unpack an archive, and save a spreadsheet as CSV."
        )
    return {"name": kind, "path": str(given)}
