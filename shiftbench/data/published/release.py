"""Finding a dataset's files in the data folder, and getting those that are not there."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from os import DirEntry
from pathlib import Path

from shiftbench.data.archives import unpack
from shiftbench.data.download import checksum_problem, fetch_file
from shiftbench.data.names import squashed
from shiftbench.data.trees import is_directory, visible_entries
from shiftbench.errors import InputError
from shiftbench.files import lock_file

MAX_DEPTH = 4
MAX_SUBFOLDERS = 30
"""A folder with more holds classes, and is not searched further."""
ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".zip")


@dataclass(frozen=True)
class Asset:
    """One published file."""

    name: str
    provides: tuple[str, ...]
    """The files and folders (ending in /) that are read from it. `a|b` means either."""
    origin: str
    """Its URL, or else words that say where it is."""
    checksum: str | None = None
    large: bool = False

    @property
    def downloadable(self) -> bool:
        return self.checksum is not None and self.origin.endswith(f"/{self.name}")


@dataclass(frozen=True)
class Release:
    name: str
    """The dataset, and the folder that its downloads go to."""
    homes: str
    """A pattern for the folders that may hold it, as `squashed` spells them."""
    assets: tuple[Asset, ...]
    loose: bool = True
    """Whether its names are distinctive enough to be recognised directly in the data folder."""

    def locate(self, root: Path, wanted: str) -> Path | None:
        """The shallowest file, or folder if `wanted` ends in /, that has this name."""
        names, is_folder = {squashed(name) for name in wanted.split("|")}, wanted.endswith("/")
        for entry in self._candidates(root):
            if squashed(entry.name) in names and is_directory(entry) == is_folder:
                return Path(entry.path)
        return None

    def _candidates(self, root: Path) -> Iterator[DirEntry[str]]:
        top = visible_entries(root) if root.is_dir() else []
        folders = [e for e in top if re.fullmatch(self.homes, squashed(e.name)) and is_directory(e)]
        for _ in range(MAX_DEPTH):
            listings, folders = map(visible_entries, folders), []
            for entries in listings:
                yield from entries
                inner = [entry for entry in entries if is_directory(entry)]
                folders += inner if len(inner) <= MAX_SUBFOLDERS else []
        yield from (e for e in top if self.loose or e.name.endswith(ARCHIVE_SUFFIXES))

    def find(self, root: Path, wanted: str, *, allow_large: bool = False) -> Path:
        """Locate one of the things that an asset provides, getting the asset if need be."""
        if found := self.locate(root, wanted):
            return found
        asset = next(asset for asset in self.assets if wanted in asset.provides)
        with lock_file(root / self.name / ".lock"):
            # Another process may have got it while this one waited.
            if not self.locate(root, wanted):
                self._obtain(root, asset, wanted, allow_large)
        if found := self.locate(root, wanted):
            return found
        raise InputError(f"{asset.name} does not hold {wanted.partition('|')[0]}.")

    def missing(self, root: Path) -> list[Asset]:
        return [a for a in self.assets if not all(self.locate(root, p) for p in a.provides)]

    def _obtain(self, root: Path, asset: Asset, wanted: str, allow_large: bool) -> None:
        home, lack = root / self.name, f"{self.name}: {wanted.partition('|')[0]} is not in {root}."
        unpacked = home / f"{asset.name}-unpacked"
        if unpacked.exists():
            raise InputError(f"{lack} Delete {unpacked}, which should hold it, and try again.")
        if file := self.locate(root, asset.name):
            if asset.checksum and (problem := checksum_problem(file, asset.checksum)):
                raise InputError(
                    f"{file} {problem}. Delete it and try again; if it is a mirror that you "
                    f"trust, unpack it in {home} yourself."
                )
        elif asset.checksum and asset.downloadable and (allow_large or not asset.large):
            file = fetch_file(asset.origin, asset.checksum, home / asset.name)
        else:
            get = f"Fetch {asset.name} from {asset.origin} and put it, packed or not, in {home}."
            if asset.downloadable:
                get += f" Or run `shiftbench data fetch {self.name}`, which downloads gigabytes."
            raise InputError(f"{lack} {get}")
        if asset.name.endswith(ARCHIVE_SUFFIXES):
            unpack(file, unpacked)
