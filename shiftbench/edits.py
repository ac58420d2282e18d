"""Noticing that a module in memory is no longer what its file says."""

import importlib
import sys
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path
from time import time_ns

from shiftbench.import_graph import ImportGraph, is_installed

_STARTED = time_ns()
_LOADED_EARLIER = set(sys.modules)
_texts: dict[Path, str] = {}
"""Each file's code when it was last compared."""
_imports: dict[Path, set[Path]] = {}
"""What each file imported when it was last compared."""
_outdated: set[Path] = set()
"""The files whose modules in this process may come from earlier code, their own or imported."""


def edited_files(graph: ImportGraph) -> set[Path]:
    """The files that may have changed, or import one that has, since this process read them."""
    loaded = _loaded(set(graph.sources))
    touched = {file for file in graph.sources if _touched(file, loaded.get(file, []))}
    _outdated.update((graph.find_importers(touched) & loaded.keys()) - _texts.keys())
    for file, source in graph.sources.items():
        if _texts.setdefault(file, source.text) != source.text:
            _texts[file] = source.text
            _outdated.update(_find_known_importers(file))
        _imports[file] = graph.edges[file]
        if _has_older_bytecode(file):
            # Python would trust it after an edit within one second that keeps the size.
            with suppress(OSError):
                Path(cache_from_source(str(file))).unlink()
    return graph.find_importers(_outdated & loaded.keys())


def forget_edited(graph: ImportGraph, running: Path) -> bool:
    """Make the next imports read edited files again. True if that drops any module."""
    edited = edited_files(graph) | {running}
    _outdated.difference_update(graph.sources)
    names = [name for names in _loaded(edited - {running}).values() for name in names]
    for name in set(names) - {"__main__"}:
        package, _, child = name.rpartition(".")
        getattr(sys.modules.get(package), "__dict__", {}).pop(child, None)
        del sys.modules[name]
    importlib.invalidate_caches()
    return bool(names)


def _find_known_importers(file: Path) -> set[Path]:
    return ImportGraph(edges=_imports).find_importers([file])


def _loaded(files: set[Path]) -> dict[Path, list[str]]:
    by_target = {file.resolve(): file for file in files}
    endings = tuple({path.name for path in [*files, *by_target]})
    found: dict[Path, list[str]] = {}
    for name, module in list(sys.modules.items()):
        origin = getattr(module, "__dict__", {}).get("__file__")
        named_alike = isinstance(origin, str) and origin.endswith(endings)
        if named_alike and (file := by_target.get(Path(str(origin)).resolve())):
            found.setdefault(file, []).append(name)
    return found


def _touched(file: Path, modules: list[str]) -> bool:
    stat = file.stat()
    if max(stat.st_mtime_ns, stat.st_ctime_ns) >= _STARTED:
        return True
    return not _LOADED_EARLIER.isdisjoint(modules) and _has_older_bytecode(file)


def _has_older_bytecode(file: Path) -> bool:
    try:
        compiled = Path(cache_from_source(str(file))).stat().st_mtime_ns
    except OSError:
        return False
    return compiled < file.stat().st_mtime_ns and not is_installed(file)
