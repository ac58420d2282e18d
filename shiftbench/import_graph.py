"""Which files a Python file imports, found by reading them and without running any."""

import ast
import os
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

USER_FOLDERS: set[Path] = set()
"""Those that this process has put on `sys.path`, which its workers inherit."""
LIBRARIES = {
    **{name: name for name in ("numba", "numpy", "pydantic", "scipy", "timm", "torch")},
    "torchvision": "torchvision",
    "PIL": "pillow",
    "sklearn": "scikit-learn",
}
"""The distribution of each package whose version stands for its code."""
MAX_PARSED_FILES = 200
"""An imported package with more Python files is hashed whole, like an installed one."""
IMPORTERS = {"import_module", "__import__"}


class Source(NamedTuple):
    text: str
    """Without comments and layout."""
    imports: tuple[tuple[int, str], ...]
    """The number of leading dots, and the name."""
    content: bytes


@dataclass
class ImportGraph:
    sources: dict[Path, Source] = field(default_factory=dict)
    edges: dict[Path, set[Path]] = field(default_factory=dict)
    packages: dict[str, list[Path]] = field(default_factory=dict)
    """The locations of the installed or large packages that the files import, by name."""

    def find_importers(self, files: Iterable[Path]) -> set[Path]:
        """Return `files` and every file that imports one of them, directly or not."""
        importers: dict[Path, list[Path]] = defaultdict(list)
        for importer, imported in self.edges.items():
            for file in imported:
                importers[file].append(importer)
        found, waiting = set(), list(files)
        while waiting:
            if (path := waiting.pop()) not in found:
                found.add(path)
                waiting += importers[path]
        return found


def import_graph(file: Path) -> ImportGraph:
    """The file and what it imports, from its own package or from any folder of the user's."""
    graph, waiting = ImportGraph(), [file.absolute()]
    homes: dict[str, list[Path]] = {}
    while waiting:
        if (path := waiting.pop()) in graph.sources or not path.is_file():
            continue
        source = graph.sources[path] = _read(path.read_bytes())
        meant: set[Path] = set()
        for level, name in source.imports:
            top = name.partition(".")[0]
            if not level and top not in homes:
                homes[top] = _folders_with(top, file.absolute(), graph.packages)
            for start in path.parents[level - 1 : level] if level else homes[top]:
                meant.update(_files_meant(start, name))
        graph.edges[path] = {other for other in meant if other.is_file()}
        waiting += graph.edges[path]
    return graph


def is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def is_library(top: str) -> bool:
    return top in sys.stdlib_module_names or top in LIBRARIES or top in ("shiftbench", "__main__")


def is_user_module(name: str, file: str | None, packages: Collection[str] = ()) -> bool:
    """Whether the module is neither a library nor installed, or else is in one of `packages`."""
    top = name.partition(".")[0]
    if top == "__main__" or top in packages:
        return True
    if file is None or file.startswith("<"):  # generated code, such as a named tuple's
        return False
    return not is_library(top) and not is_installed(Path(file))


def locations(top: str) -> list[Path]:
    """The file or folders that a fresh `import top` would read."""
    found = (finder.find_spec(top, None) for finder in sys.meta_path)
    spec = next(filter(None, found), None) or getattr(sys.modules.get(top), "__spec__", None)
    if spec is None:
        return []
    places = spec.submodule_search_locations or ([spec.origin] if spec.has_location else [])
    return [Path(place).absolute() for place in places if place]


def _folders_with(top: str, root: Path, packages: dict[str, list[Path]]) -> list[Path]:
    folders, sibling = [root.parent], root.parent / top
    if top and (sibling / "__init__.py").exists() and _is_large(sibling):
        packages[top] = [sibling]
        return []
    beside = (root.parent / f"{top}.py").exists() or sibling.exists()
    for place in [] if not top or is_library(top) else locations(top):
        if not root.is_relative_to(place) and (is_installed(place) or _is_large(place)):
            packages.setdefault(top, []).append(place)
        elif not (beside and place.parent.resolve() in {*USER_FOLDERS, root.parent.resolve()}):
            folders.append(place.parent)
    return folders


@lru_cache(maxsize=16384)
def is_in_large_package(path: Path) -> bool:
    """Whether `path` is, or lies in, a package of more than `MAX_PARSED_FILES` files."""
    if path.parent == path:
        return False
    is_package = os.access(path / "__init__.py", os.F_OK)
    return is_in_large_package(path.parent) or (is_package and _is_large(path))


def _is_large(package: Path) -> bool:
    return any(islice(package.rglob("*.py"), MAX_PARSED_FILES, None))


def _files_meant(start: Path, name: str) -> Iterator[Path]:
    """Every file that an import could mean. Most do not exist."""
    path = start
    for step in filter(None, name.split(".")):
        path /= step
        yield from (path.with_suffix(".py"), path / "__init__.py")


@lru_cache(maxsize=16384)
def _read(content: bytes) -> Source:
    try:
        tree = ast.parse(content)
    except SyntaxError:
        return Source("", (), content)  # if it is ever imported, that will say what is wrong
    imports: list[tuple[int, str]] = []
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                imports += [(0, alias.name) for alias in node.names]
            case ast.ImportFrom():
                imports += [(node.level, f"{node.module or ''}.{a.name}") for a in node.names]
            case ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called)):
                first = getattr(node.args[0], "value", None) if node.args else None
                if called in IMPORTERS and isinstance(first, str) and first[:1].isidentifier():
                    imports.append((0, first))
    return Source(ast.unparse(tree), tuple(imports), content)
