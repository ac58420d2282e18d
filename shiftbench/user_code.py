"""Running a user's Python file, for the agents, datasets and models that it defines."""

import importlib.util
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from shiftbench.edits import forget_edited
from shiftbench.errors import InputError, unknown_name
from shiftbench.files import StrPath
from shiftbench.import_graph import USER_FOLDERS, import_graph, is_user_module
from shiftbench.inputs import Inputs, are_unchanged, record_inputs

_run_directly: set[str] = set()
_factory_imports: dict[str, Inputs] = {}
"""For each module that `load_object` has imported, what was read during that import."""


def load_object(reference: str, base_folder: Path) -> Any:
    """What `file.py:name` defines. A relative file is looked for in `base_folder`."""
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise InputError(f"{reference!r} must name a file and something in it: file.py:name.")
    stale = [module for module, inputs in _factory_imports.items() if not are_unchanged(inputs)]
    for module_name in stale:
        del _factory_imports[module_name]
    unload_modules(stale)
    before = dict(sys.modules)
    with record_inputs() as recording:
        defined = vars(run_file(base_folder / Path(file).expanduser()))
    _factory_imports.update(dict.fromkeys(find_new_user_modules(before), recording.inputs))
    if name not in defined:
        public = (key for key in defined if not key.startswith("_"))
        raise InputError(f"{file}: {unknown_name('name', name, public)}")
    return defined[name]


def run_file(file: StrPath, name: str | None = None) -> ModuleType:
    """Run a file and what it imports, as they are now. It can import its neighbours."""
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        beside = (str(other) for other in Path(file).parent.glob("*.py"))
        raise unknown_name("Python file", str(file), beside)
    name = name or _module_name(path)
    _run_directly.add(name)
    import_from(path.parent)
    before = import_graph(path)
    forget_edited(before, path)
    module = _execute(path, name, path.read_bytes())
    # If it extended `sys.path`, only now is it known what it imports from there.
    after = import_graph(path)
    if after.sources.keys() != before.sources.keys() and forget_edited(after, path):
        module = _execute(path, name, path.read_bytes())
    return module


@contextmanager
def run_sources(path: Path, name: str, sources: Mapping[Path, bytes]) -> Iterator[ModuleType]:
    """Run a file as `sources` has it. In this block, imports too ignore later edits on disk."""
    finder: Any = _SourceFinder(sources)
    _run_directly.add(name)
    import_from(path.parent)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
    try:
        yield _execute(path, name, sources[path])
    finally:
        sys.meta_path.remove(finder)


class _SourceFinder:
    def __init__(self, sources: Mapping[Path, bytes]) -> None:
        self._sources = sources

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin and (file := Path(spec.origin).absolute()) in self._sources:
            spec.loader = _SourceLoader(name, spec.origin, self._sources[file])
        return spec


class _SourceLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, content: bytes) -> None:
        super().__init__(name, path)
        self._content = content

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._content, self.path, "exec", dont_inherit=True)


@contextmanager
def contain_side_effects() -> Iterator[None]:
    """Undo this block's library patches, environment changes and imports of users' modules."""
    from shiftbench.patches import LibrarySnapshot  # it imports PyTorch

    libraries, modules, environment = LibrarySnapshot(), dict(sys.modules), dict(os.environ)
    search_path, user_directories = list(sys.path), set(USER_FOLDERS)
    try:
        yield
    finally:
        libraries.restore()
        unload_modules(find_new_user_modules(modules))
        sys.path[:] = search_path
        USER_FOLDERS.intersection_update(user_directories)
        for variable in os.environ.keys() - environment.keys():
            del os.environ[variable]
        os.environ.update(environment)


def find_new_user_modules(
    before: Mapping[str, ModuleType], packages: Collection[str] = ()
) -> dict[str, ModuleType]:
    """Return users' modules imported since `before`, except in packages with native code."""
    new = {
        name: module
        for name, module in sys.modules.copy().items()
        if before.get(name) is not module
    }
    files = {name: _find_module_file(module) for name, module in new.items()}
    suffixes = tuple(EXTENSION_SUFFIXES)
    native = {name.partition(".")[0] for name in new if (files[name] or "").endswith(suffixes)}
    return {
        name: module
        for name, module in new.items()
        if name.partition(".")[0] not in {*native, "__main__"}
        and is_user_module(name, files[name], packages)
    }


def unload_modules(names: Iterable[str]) -> None:
    for name in names:
        package, _, child = name.rpartition(".")
        getattr(sys.modules.get(package), "__dict__", {}).pop(child, None)
        sys.modules.pop(name, None)


def _find_module_file(module: Any) -> str | None:
    """Return its file or, for a namespace package, its first directory."""
    namespace = getattr(module, "__dict__", {})
    if file := namespace.get("__file__"):
        return str(file)
    return next(
        iter(getattr(namespace.get("__spec__"), "submodule_search_locations", None) or ()), None
    )


def _execute(path: Path, name: str, content: bytes) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    # Not imported: cached bytecode can hide an edit made within the same second.
    exec(compile(content, path, "exec", dont_inherit=True), vars(module))
    return module


def import_from(folder: Path) -> None:
    """Make `import x` mean this folder's x, not that of another user's file, such as a copy."""
    others = USER_FOLDERS - {folder}
    USER_FOLDERS.add(folder)
    is_local = cache(lambda top: (folder / f"{top}.py").exists() or (folder / top).exists())
    for name, module in list(sys.modules.items()) if others else ():
        if is_local(top := name.partition(".")[0]) and name not in _run_directly:
            file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
            if any(file == f / f"{top}.py" or file.is_relative_to(f / top) for f in others):
                del sys.modules[name]
    # After installed libraries, which a stray file must not hide, but before the other folders.
    first = next((i for i, at in enumerate(sys.path) if Path(at) in USER_FOLDERS), len(sys.path))
    sys.path[first:] = [str(folder), *(at for at in sys.path[first:] if Path(at) != folder)]


def _module_name(path: Path) -> str:
    """The name that `import` would give the file, unless that belongs to something else."""
    name = path.stem.replace(".", "_")
    while True:
        module = sys.modules.get(name)
        found = None if module else importlib.util.find_spec(name)
        origin = getattr(module, "__file__", None) or getattr(found, "origin", None)
        if not (module or found) or (origin and Path(origin).resolve() == path):
            return name
        name += "_"
