"""Downloads that are either whole and checked, or absent."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from shiftbench.errors import InputError, StorageError
from shiftbench.files import describe_file_error, lock_file
from shiftbench.fingerprint import fingerprint
from shiftbench.progress import notify

_offline = ContextVar("offline", default=False)


@contextmanager
def offline() -> Iterator[None]:
    """Within the block, a file that would be downloaded is reported as missing."""
    token = _offline.set(True)
    try:
        yield
    finally:
        _offline.reset(token)


def fetch_file(url: str, checksum: str, destination: Path) -> Path:
    """Download `url`, unless `destination` already has its checksum: `sha256:...` or `md5:...`.

    An interrupted download resumes where it stopped, in this call or in a later process.
    """
    # A complete file needs no lock, so its directory may be read-only.
    if _is_complete(destination, checksum):
        return destination
    if _offline.get():
        raise InputError(f"{destination} is missing. `shiftbench data fetch` downloads it.")
    with lock_file(destination.with_name(f".{destination.name}.lock")):
        if not _is_complete(destination, checksum):
            notify(f"Downloading {url}")
            _download_file(url, checksum, destination)
    return destination


def _is_complete(file: Path, checksum: str) -> bool:
    return file.is_file() and not checksum_problem(file, checksum)


def _download_file(url: str, checksum: str, destination: Path) -> None:
    from shiftbench.data.transfer import TRANSFER_ERRORS, Transfer

    partial = destination.with_name(f".{destination.name}.{fingerprint(checksum)}.partial")
    transfer = Transfer(url, partial)
    advice = f"Try again, or fetch it yourself and save it as {destination}."
    is_from_earlier_call = transfer.get_size() > 0
    try:
        transfer.complete()
    except TRANSFER_ERRORS as error:
        if transfer.is_range_ignored or not transfer.get_size():
            partial.unlink(missing_ok=True)
        else:
            advice += f" The next attempt resumes after {transfer.get_size():,} bytes."
        if problem := describe_file_error(error):
            raise StorageError(f"Cannot write {destination}: {problem}") from None
        raise InputError(f"The download of {url} failed: {error}. {advice}") from None
    if problem := checksum_problem(partial, checksum):
        partial.unlink()
        if not is_from_earlier_call:
            raise InputError(f"The download of {url} {problem}. {advice}")
        notify("The resumed download has the wrong checksum. Restarting from the first byte.")
        _download_file(url, checksum, destination)
    else:
        partial.replace(destination)


def checksum_problem(file: Path, checksum: str) -> str | None:
    """What is wrong with the file, as the end of a sentence; None if it has the checksum."""
    algorithm, _, expected = checksum.lower().partition(":")
    if algorithm not in ("sha256", "md5"):
        raise InputError(f"A checksum starts with sha256: or md5:, unlike {checksum!r}.")
    with file.open("rb") as stream:
        found = hashlib.file_digest(stream, algorithm).hexdigest()
    if found == expected:
        return None
    if is_web_page(file):
        return "is a web page, perhaps a login or an error, and not the file"
    return f"is cut off or changed: its {algorithm} is {found}, not {expected}"


def is_web_page(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(512).lstrip().lower().startswith((b"<!doctype html", b"<html"))
