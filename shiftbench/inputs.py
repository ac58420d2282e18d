"""Recording the files and environment variables that users' code reads."""

import os
import stat
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

from shiftbench.fingerprint import fingerprint
from shiftbench.import_graph import LIBRARIES, is_in_large_package, is_installed, is_user_module

Inputs = dict[str, str]
"""Fingerprints by `kind:name`. The kinds are the keys of `READERS`."""

MAX_HASHED_BYTES = 2**28
"""A larger file is identified by its size and modification time."""
MAX_PATH_LENGTH = 1024
SYSTEM_DIRECTORIES = ("/proc/", "/sys/", "/dev/")
WORKER_VARIABLES = ("CUDA_VISIBLE_DEVICES", "LOKY_", "MALLOC_", "OMP_", "MKL_", "OPENBLAS_")
"""Prefixes of the variables that executors set for each worker."""
IGNORED_CALLERS = (
    *("importlib._", "importlib.metadata", "_frozen_importlib", "linecache"),
    *("shiftbench.fast.", "shiftbench.progress", "shiftbench.resume"),
    *("torch._dynamo", "torch._inductor"),
)
"""Prefixes of the modules that read only code, caches and terminal settings."""


@dataclass
class Recording:
    packages: Collection[str]
    """Installed packages that count as users' code."""
    outer_frames: set[FrameType]
    read: Inputs = field(default_factory=dict)
    written: set[str] = field(default_factory=set)
    has_global_changes: Callable[[], bool] = lambda: False
    """Whether state outside of the agent has changed, which a resume would not restore."""

    @property
    def inputs(self) -> Inputs:
        """What was read and not written, each as it was at the first read."""
        keys = (key for key in sorted(self.read) if key.partition(":")[2] not in self.written)
        return {key: self.read[key] for key in keys}

    def add_input(self, kind: str, name: str) -> None:
        if (key := f"{kind}:{name}") not in self.read:
            self.read[key] = READERS[kind](name)

    def add_named_files(self, texts: Iterable[str], directories: Iterable[Path]) -> None:
        """Record the files that `texts` name, as native code opens files without audit events."""
        names = {text for text in texts if 0 < len(text) < MAX_PATH_LENGTH}
        for path in {directory / name for directory in set(directories) for name in names}:
            with suppress(OSError, ValueError):
                if path.suffix != ".py" and _is_user_path(str(path)) and path.is_file():
                    self.add_input("file", os.path.normpath(path))


_recordings: list[Recording] = []
_thread_state = threading.local()


@contextmanager
def record_inputs(packages: Collection[str] = ()) -> Iterator[Recording]:
    """Record what users' code reads in this block. An enclosing recording receives it too."""
    _install_audit_hook()
    outer = get_recording()
    recording = Recording(packages, set(_walk_stack(sys._getframe(2))))
    if outer:
        recording.packages = {*packages, *outer.packages}
        recording.read, recording.written = outer.read, outer.written
        recording.has_global_changes = outer.has_global_changes
    environ_class = type(os.environ)
    _recordings.append(recording)
    try:
        # Neither os.environ nor os.stat raises an audit event.
        with (
            patch.object(environ_class, "__getitem__", _observe(environ_class.__getitem__, "env")),
            patch.object(os, "stat", _observe(os.stat, "exists")),
        ):
            yield recording
    finally:
        _recordings.pop()
        recording.outer_frames.clear()


def get_recording() -> Recording | None:
    return _recordings[-1] if _recordings else None


def are_unchanged(inputs: Mapping[str, str]) -> bool:
    """Whether every file and environment variable in `inputs` still has its fingerprint."""
    entries = ((*key.split(":", 1), value) for key, value in inputs.items())
    return all(READERS[kind](name) == value for kind, name, value in entries if kind in READERS)


def adopt_inputs(inputs: Mapping[str, str]) -> bool:
    """Add an interrupted attempt's `inputs` to the recording. False if any has changed since."""
    if not are_unchanged(inputs):
        return False
    if recording := get_recording():
        recording.read.update(inputs)
    return True


def _read_variable(name: str) -> str:
    return fingerprint(os.environ.get(name))


def _read_file(name: str) -> str:
    try:
        status = Path(name).stat()
        if not stat.S_ISREG(status.st_mode):
            return "not a regular file"
        return _hash_file(name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except OSError:
        return "missing"


@lru_cache(maxsize=1024)
def _hash_file(name: str, size: int, modified_ns: int, changed_ns: int) -> str:
    return fingerprint([size, modified_ns] if size > MAX_HASHED_BYTES else Path(name).read_bytes())


def _read_existence(name: str) -> str:
    # Directories are left out: path resolution tests each one, and agents create them for logs.
    return str(os.path.isfile(name))  # noqa: PTH113


def _read_directory(name: str) -> str:
    try:
        return fingerprint(sorted({path.name for path in Path(name).iterdir()} - {"__pycache__"}))
    except OSError:
        return "missing"


READERS: dict[str, Callable[[str], str]] = {
    "env": _read_variable,
    "file": _read_file,
    "exists": _read_existence,
    "directory": _read_directory,
}


@cache
def _install_audit_hook() -> None:
    sys.addaudithook(_handle_audit_event)


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _recordings:
        return
    if event == "open":
        _record_access("write" if arguments[2] & os.O_WRONLY else "file", arguments[0])
        if arguments[2] & os.O_RDWR and arguments[2] & os.O_CREAT:
            _record_access("write", arguments[0])
    elif event == "sqlite3.connect":
        _record_access("file", arguments[0])
    elif event in ("os.listdir", "os.scandir"):
        _record_access("directory", arguments[0] or ".")
    elif event in ("os.remove", "os.rename"):
        _record_access("write", arguments[event == "os.rename"])


def _observe(function: Callable[..., Any], kind: str) -> Callable[..., Any]:
    def call_observed(*arguments: Any, **options: Any) -> Any:
        if arguments and _recordings:
            _record_access(kind, arguments[kind == "env"])
        return function(*arguments, **options)

    return call_observed


def _record_access(kind: str, target: Any) -> None:
    if getattr(_thread_state, "is_busy", False) or not isinstance(
        target, str | bytes | os.PathLike
    ):
        return
    recording, _thread_state.is_busy = _recordings[-1], True
    try:
        name = os.fsdecode(target)
        if kind != "env":
            name = os.path.abspath(name)  # noqa: PTH100
        is_relevant = (
            not name.startswith(WORKER_VARIABLES) if kind == "env" else _is_user_path(name)
        )
        is_new = kind == "write" or f"{kind}:{name}" not in recording.read
        if is_new and is_relevant and _is_called_by_user(recording, kind):
            if kind == "write":
                recording.written.add(name)
            else:
                recording.add_input(kind, name)
                if kind == "env":
                    recording.add_named_files([os.environ.get(name, "")], [Path.cwd()])
    except (OSError, ValueError):  # the caller's own access reports an invalid path
        pass
    finally:
        _thread_state.is_busy = False


def _is_user_path(name: str) -> bool:
    is_text = name.encode(errors="replace").decode() == name  # records are JSON
    if not is_text or name.startswith(SYSTEM_DIRECTORIES) or is_installed(path := Path(name)):
        return False
    return not (path.suffix in ("", ".py") and is_in_large_package(path))  # hashed as a package


def _is_called_by_user(recording: Recording, kind: str) -> bool:
    for frame in _walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if frame in recording.outer_frames or module.startswith(IGNORED_CALLERS):
            return False
        if kind == "env" and module.partition(".")[0] in LIBRARIES:
            return False
        if "__name__" in frame.f_globals and is_user_module(
            module, frame.f_code.co_filename, recording.packages
        ):
            return True
    return False


def _walk_stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back
