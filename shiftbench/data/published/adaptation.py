"""The domain adaptation sets: Office-31, Office-Home, VisDA-2017, PACS and DomainNet-126."""

from pathlib import Path

from shiftbench.data.dataset import Dataset
from shiftbench.data.published.release import Asset, Release
from shiftbench.data.reading import reading
from shiftbench.data.splitting import FileOptions, Names, file_collection, split_collection
from shiftbench.data.trees import open_trees, scan
from shiftbench.errors import InputError, unknown_name

DRIVE = "Google Drive, file id"
VISDA_ORIGIN = "http://csr.bu.edu/ftp/visda17/clf"
DOMAINNET_ORIGIN = "http://csr.bu.edu/ftp/visda/2019/multi-source"
DOMAINNET_ARCHIVES = {
    "clipart": "groundtruth/clipart.zip",
    "painting": "groundtruth/painting.zip",
    "real": "real.zip",
    "sketch": "sketch.zip",
}

OFFICE31 = Release(
    "office31",
    "office(31.*)?|domainadaptationimages|originalimages",
    (
        Asset(
            "domain_adaptation_images.tar.gz",
            ("amazon/", "dslr/", "webcam/"),
            f"{DRIVE} 0B4IapRTv9pJ1WGZVd1VDMmhwdlE",
        ),
    ),
)
OFFICE_HOME = Release(
    "office-home",
    "officehome.*",
    (
        Asset(
            "OfficeHomeDataset_10072016.zip",
            ("art/", "clipart/", "product/", "real_world/"),
            "http://hemanthdv.org/OfficeHome-Dataset/",
        ),
    ),
    loose=False,
)
VISDA = Release(
    "visda",
    "visda(c|17|2017)?",
    tuple(
        Asset(f"{name}.tar", (f"{name}/",), f"{VISDA_ORIGIN}/{name}.tar")
        for name in ("train", "validation")
    ),
    loose=False,
)
PACS = Release(
    "pacs",
    "pacs.*|kfold",
    (
        Asset(
            "PACS.zip",
            ("art_painting/", "cartoon/", "photo/", "sketch/"),
            f"{DRIVE} 1JFr8f805nMUelQWWmfnJR3y4_SYoN5Pd",
        ),
    ),
    loose=False,
)
DOMAINNET126 = Release(
    "domainnet126",
    "domainnet.*",
    (
        *(
            Asset(f"{name}.zip", (f"{name}/",), f"{DOMAINNET_ORIGIN}/{path}")
            for name, path in DOMAINNET_ARCHIVES.items()
        ),
        *(
            Asset(name, (name,), "the published lists of the 126-class subset")
            for name in (f"{domain}_list.txt" for domain in DOMAINNET_ARCHIVES)
        ),
    ),
    loose=False,
)


class DomainOptions(FileOptions):
    domains: Names = ()
    """Those to read; by default all."""


def office31(root: Path, options: DomainOptions) -> Dataset:
    """Office-31: amazon, dslr and webcam."""
    return _class_folders(OFFICE31, root, options)


def office_home(root: Path, options: DomainOptions) -> Dataset:
    """Office-Home: art, clipart, product and real_world."""
    return _class_folders(OFFICE_HOME, root, options)


def visda(root: Path, options: DomainOptions) -> Dataset:
    """VisDA-2017: train (synthetic) and validation (real)."""
    return _class_folders(VISDA, root, options)


def pacs(root: Path, options: DomainOptions) -> Dataset:
    """PACS: art_painting, cartoon, photo and sketch."""
    return _class_folders(PACS, root, options)


def domainnet126(root: Path, options: DomainOptions) -> Dataset:
    """DomainNet-126: clipart, painting, real and sketch."""
    files, labels, domains = [], [], []
    numbered: set[tuple[int, str]] = set()
    folders = _domain_folders(DOMAINNET126, root, options)
    for domain, folder in folders.items():
        images = folder / domain if (folder / domain).is_dir() else folder
        listing = DOMAINNET126.find(root, f"{domain}_list.txt")
        with reading(listing):
            for line in filter(str.strip, listing.read_text(encoding="utf-8-sig").splitlines()):
                path, number = line.rsplit(maxsplit=1)
                _, label, name = path.split("/")
                files.append(f"{images}/{label}/{name}")
                labels.append(label)
                domains.append(domain)
                numbered.add((int(number), label))
    if [number for number, _ in sorted(numbered)] != list(range(len(set(labels)))):
        raise InputError(f"The lists beside {listing} do not give each class one number, from 0.")
    collection = file_collection(
        DOMAINNET126.name,
        files,
        options,
        place=" ".join(map(str, folders.values())),
        domains=domains,
        labels=labels,
        classes=[label for _, label in sorted(numbered)],
    )
    return split_collection(root, collection, options)


def _class_folders(release: Release, root: Path, options: DomainOptions) -> Dataset:
    trees = {name: scan(path) for name, path in _domain_folders(release, root, options).items()}
    return open_trees(root, release.name, list(trees.values()), trees, options)


def _domain_folders(release: Release, root: Path, options: DomainOptions) -> dict[str, Path]:
    names = [name[:-1] for asset in release.assets for name in asset.provides if name[-1] == "/"]
    for name in options.domains:
        if name not in names:
            raise unknown_name("domain", name, names)
    return {name: release.find(root, f"{name}/") for name in sorted(options.domains or names)}
