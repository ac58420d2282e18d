"""Fingerprints of Python code, so that no result or checkpoint outlives an edit unnoticed."""

import inspect
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from weakref import WeakKeyDictionary

from shiftbench.fingerprint import fingerprint
from shiftbench.import_graph import import_graph, is_installed, is_library

_pinned: WeakKeyDictionary[type, tuple[Path, str]] = WeakKeyDictionary()


def file_fingerprint(file: Path) -> str:
    """Covers the file and all of the user's that it imports, comments and layout aside."""
    return fingerprint(sorted(source.text for source in import_graph(file).sources.values()))


def class_fingerprint(*classes: type) -> str:
    """Covers the files that define these classes and their parents, other than the library's."""
    parts: dict[Path | int, str | int] = {}
    for parent in (parent for cls in classes for parent in inspect.getmro(cls)):
        package, _, inner = parent.__module__.partition(".")
        if package in ("abc", "builtins", "pydantic", "typing"):
            continue
        if package == "shiftbench" and not inner.startswith("baselines"):
            continue
        if parent in _pinned:
            parts.setdefault(*_pinned[parent])
        elif not (file := find_class_file(parent)):
            # A class from a notebook has no file, so each definition of it counts as new.
            parts[id(parent)] = id(parent)
        elif file not in parts:
            parts[file] = file_fingerprint(file)
    return fingerprint(list(parts.values()))


def pin_class_fingerprints(classes: Iterable[type]) -> None:
    """Keep the present fingerprints of `classes`, whose modules are about to be unloaded."""
    compute_fingerprint = cache(file_fingerprint)
    for cls in classes:
        if file := find_class_file(cls):
            _pinned[cls] = file, compute_fingerprint(file)


def find_class_file(cls: type) -> Path | None:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return Path(file) if file and Path(file).is_file() else None


def list_user_classes(classes: Iterable[type]) -> list[type]:
    """Return those of `classes` and their parents that neither shiftbench nor a library defines."""
    parents = dict.fromkeys(parent for cls in classes for parent in inspect.getmro(cls))
    return [
        parent
        for parent in parents
        if (top := parent.__module__.partition(".")[0]) == "__main__" or not is_library(top)
    ]


def fingerprint_packages(packages: Mapping[str, Iterable[Path]]) -> str:
    """Covers the packages' files, and the versions of the distributions that they require."""
    roots = [root for name in sorted(packages) for root in packages[name]]
    paths = (path for root in roots for path in [root, *sorted(root.rglob("*"))])
    contents = [
        fingerprint(path.read_bytes() if path.suffix == ".py" else path.stat().st_size)
        for path in paths
        if path.suffix in (".py", ".so", ".pyd") and path.is_file()
    ]
    installed = [name for name in packages if any(map(is_installed, packages[name]))]
    waiting = [name for top in installed for name in _map_distributions().get(top, ())]
    versions: dict[str, str] = {}
    while waiting:
        with suppress(metadata.PackageNotFoundError):
            if (name := waiting.pop()) not in versions:
                versions[name] = metadata.version(name)
                required = (
                    text for text in metadata.requires(name) or () if "extra ==" not in text
                )
                waiting += [re.split(r"[^\w.-]", text)[0] for text in required]
    return fingerprint(contents, versions)


_map_distributions = cache(metadata.packages_distributions)
