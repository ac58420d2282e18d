"""Unpacking archives wholly, or not at all, and never outside their folder."""

import shutil
import tarfile
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from shiftbench.data.download import is_web_page
from shiftbench.data.limits import check_free_space
from shiftbench.errors import InputError, StorageError
from shiftbench.files import describe_file_error, make_folder
from shiftbench.progress import track


def unpack(archive: Path, destination: Path) -> None:
    """Unpack a zip or tar file as the new folder `destination`. The caller holds a lock on it."""
    scratch = destination.with_name(f".{destination.name}.partial")
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        (_unzip if archive.suffix.lower() == ".zip" else _untar)(archive, make_folder(scratch))
        scratch.replace(destination)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, OSError) as error:
        if problem := describe_file_error(error):
            raise StorageError(f"Cannot unpack {archive} into {destination}: {problem}") from None
        reason = "it is a web page" if is_web_page(archive) else str(error).splitlines()[0]
        raise InputError(f"Cannot unpack {archive}: {reason}. Fetch it again.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _unzip(archive: Path, folder: Path) -> None:
    with zipfile.ZipFile(archive) as bundle:
        members = bundle.infolist()
        _check(archive, folder, {member.filename: member.file_size for member in members})
        # zipfile writes a link as a plain file, so none can lead outside.
        for member in track(members, f"Unpacking {archive.name}"):
            bundle.extract(member, folder)


def _untar(archive: Path, folder: Path) -> None:
    with tarfile.open(archive) as bundle:
        members = bundle.getmembers()
        _check(archive, folder, {member.name: member.size for member in members})
        for member in members:
            if not (member.isfile() or member.isdir()):
                raise InputError(
                    f"{archive} was not unpacked: {member.name!r} is a link or device."
                )
        # The filter, new in Python 3.11.4, also drops the archive's owners and permissions.
        bundle.extraction_filter = getattr(tarfile, "data_filter", None)
        bundle.extractall(folder, track(members, f"Unpacking {archive.name}"))


def _check(archive: Path, folder: Path, sizes: dict[str, int]) -> None:
    for name in sizes:
        # Windows' rules know both separators, and drives.
        path = PureWindowsPath(name)
        if path.anchor or ".." in path.parts:
            raise InputError(f"{archive} was not unpacked: {name!r} leads outside its folder.")
    check_free_space(folder, sum(sizes.values()), f"Unpacking {archive.name}")
