"""Where files live, and how they are written without ever being seen half done."""

import errno
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.resources import files
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path, user_state_path

from shiftbench.errors import InputError, StorageError, check_utf8, find_symlink_loop
from shiftbench.fingerprint import fingerprint

StrPath = str | os.PathLike[str]

_DISK_FULL = "the disk is full. Make room and run the same command again."
_FILE_SYSTEM_PROBLEMS = {
    errno.ENOSPC: _DISK_FULL,
    errno.EDQUOT: _DISK_FULL,
    errno.EFBIG: "the file exceeds the size limit.",
    errno.EROFS: "the file system is read-only. Choose a writable directory.",
    errno.EACCES: "permission denied. Change the permissions, or choose another directory.",
    errno.EPERM: "the operation is not permitted.",
    errno.ELOOP: "the path contains a symbolic link loop.",
    errno.ENAMETOOLONG: "the name is too long.",
    errno.ENOTDIR: "a component of the path is not a directory.",
    errno.EISDIR: "it is a directory.",
}
_PROBE_BYTES = 2**16


def data_root(chosen: StrPath | None = None) -> Path:
    """The folder for datasets and caches: `chosen`, `$SHIFTBENCH_DATA` or the user's cache."""
    root = chosen or os.environ.get("SHIFTBENCH_DATA") or user_cache_path("shiftbench")
    path = Path(root).expanduser().absolute()
    check_utf8(str(path), "data directory")
    return path


def state_folder() -> Path:
    """For what is this user's alone. Unlike the data folder, it is never shared."""
    return user_state_path("shiftbench")


def shipped_boards() -> dict[str, Path]:
    """The folder of each shipped suite, by name."""
    root = Path(str(files("shiftbench.leaderboards")))
    return {path.parent.name: path.parent for path in sorted(root.glob("*/suite.toml"))}


def file_stem(text: str) -> str:
    """A file name for any text. Plain names stay as they are; distinct ones stay distinct."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,79}", text):
        return text
    readable = re.sub(r"[^A-Za-z0-9]+", "_", text)[:60]
    return f"{readable}-{fingerprint(text)[:8]}"


def describe_file_error(error: BaseException) -> str | None:
    """Return the file system condition that caused `error`, or None if it has another cause."""
    return _FILE_SYSTEM_PROBLEMS.get(error.errno or 0) if isinstance(error, OSError) else None


def make_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        # For a loop in the last component, mkdir reports only that the path exists.
        loop_problem = find_symlink_loop(folder) and _FILE_SYSTEM_PROBLEMS[errno.ELOOP]
        problem = loop_problem or describe_file_error(error) or f"{error.strerror}."
        raise StorageError(f"Cannot use {folder} as a folder: {problem}") from None
    return folder


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `path`, which is created with its directory if need be.

    Raises:
        StorageError: The directory is not writable.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(make_folder(path.parent) / path.name))
        except OSError as error:
            problem = describe_file_error(error) or f"{error.strerror}."
            raise StorageError(f"Cannot write in {path.parent}: {problem}") from None
        yield


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block succeeds."""
    scratch = make_folder(path.parent) / f".{uuid.uuid4().hex}{path.suffix}"
    try:
        yield scratch
        scratch.replace(path)
    except InputError:
        raise
    except Exception as error:
        if problem := describe_file_error(error) or _diagnose_write_error(error, scratch):
            raise StorageError(f"Cannot write {path}: {problem}") from None
        raise
    finally:
        with suppress(OSError):
            scratch.unlink()


def _diagnose_write_error(error: Exception, scratch: Path) -> str | None:
    """Return the file system condition behind an error that has no `errno`.

    safetensors gives only the text of the error code. PyTorch gives neither, so the write is tried.
    """
    for code, problem in _FILE_SYSTEM_PROBLEMS.items():
        if os.strerror(code) in str(error):
            return problem
    try:
        with scratch.open("ab") as stream:
            stream.write(bytes(_PROBE_BYTES))
    except OSError as probe_error:
        return describe_file_error(probe_error)
    return None


def remove_scratch_files(folder: Path) -> None:
    """Those that `replacing` left when its process was killed. Nobody may be writing there."""
    for path in folder.glob(f".{'[0-9a-f]' * 32}*"):
        with suppress(OSError):
            path.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="\n")
