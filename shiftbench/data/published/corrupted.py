"""CIFAR-10-C, CIFAR-100-C and ImageNet-C (Hendrycks and Dietterich), in their published order."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from shiftbench.data.cache import Pile, cached_json, cached_pile, stamp
from shiftbench.data.dataset import Dataset, ImageSet, Split
from shiftbench.data.images import Framing
from shiftbench.data.names import index_classes
from shiftbench.data.published.cifar import CIFAR10, CIFAR100, Cifar, checked_batch
from shiftbench.data.published.release import Asset, Release
from shiftbench.data.reading import reading
from shiftbench.data.trees import labelled_files, scan
from shiftbench.errors import InputError
from shiftbench.fingerprint import fingerprint
from shiftbench.progress import notify
from shiftbench.settings import Settings

SEVERITIES = range(1, 6)
CIFAR_IMAGES, IMAGENET_IMAGES = 10_000, 5_000
"""Per corruption and severity, in published experiments."""
PUBLISHED_LIST = "imagenet_test_image_ids.txt"
PUBLISHED_LIST_FINGERPRINT = "042b78d62d34c83b"
"""Of the lines of the file in RobustBench 1.1.1."""
ZENODO = "https://zenodo.org"
IMAGENET_C_ARCHIVES = {
    "noise.tar": ("e80562d7f6c3f8834afb1ecf27252745", "gaussian_noise shot_noise impulse_noise"),
    "blur.tar": (
        "2d8e81fdd8e07fef67b9334fa635e45c",
        "defocus_blur glass_blur motion_blur zoom_blur",
    ),
    "weather.tar": ("33ffea4db4d93fe4a428c40a6ce0c25d", "snow frost fog brightness"),
    "digital.tar": (
        "89157860d7b10d5797849337ca2e5c03",
        "contrast elastic_transform pixelate jpeg_compression",
    ),
    "extra.tar": (
        "d492dfba5fc162d8ec2c3cd8ee672984",
        "speckle_noise gaussian_blur spatter saturate",
    ),
}
SPLIT_OF_CORRUPTION: dict[str, Split] = {
    corruption: "tuning" if archive == "extra.tar" else "scored"
    for archive, (_, corruptions) in IMAGENET_C_ARCHIVES.items()
    for corruption in corruptions.split()
}


def _cifar_release(count: int, record: int, md5: str) -> Release:
    name, files = f"CIFAR-{count}-C.tar", [f"{n}.npy" for n in ("labels", *SPLIT_OF_CORRUPTION)]
    url = f"{ZENODO}/records/{record}/files/{name}"
    asset = Asset(name, tuple(files), url, f"md5:{md5}", large=True)
    return Release(f"cifar{count}-c", f"cifar{count}c", (asset,), loose=False)


CIFAR10_C = _cifar_release(10, 2535967, "56bf5dcef84df0e2308c6dcbcbbd8499")
CIFAR100_C = _cifar_release(100, 3555552, "11f0ed0f1191edbf9fa23466ae6021d3")
IMAGENET_C = Release(
    "imagenet-c",
    "imagenetc",
    tuple(
        Asset(
            name,
            tuple(f"{corruption}/" for corruption in corruptions.split()),
            f"{ZENODO}/record/2235448/files/{name}",
            f"md5:{md5}",
            large=True,
        )
        for name, (md5, corruptions) in IMAGENET_C_ARCHIVES.items()
    ),
)
IMAGENET = Release("imagenet", "imagenet(1k|2012)?|ilsvrc(2012)?", (), loose=False)


class ImageNetCOptions(Settings):
    image_ids: Path | None = None
    """A list of the images to use, in order, as lines of `<wnid>/<file>`; by default all."""
    find_image_ids: bool = False
    """Without `image_ids`, use RobustBench's list if it is in the data folder."""
    source_per_class: int = Field(default=50, ge=1)
    """How many of each class's clean training images to use."""

    def listing(self, root: Path) -> Path | None:
        if self.image_ids is None and self.find_image_ids:
            return IMAGENET_C.locate(root, PUBLISHED_LIST)
        return self.image_ids


def cifar10_c(root: Path) -> Dataset:
    """CIFAR-10-C: 19 corruptions at 5 severities, as published."""
    return _cifar_c(root, CIFAR10_C, CIFAR10)


def cifar100_c(root: Path) -> Dataset:
    """CIFAR-100-C: 19 corruptions at 5 severities, as published."""
    return _cifar_c(root, CIFAR100_C, CIFAR100)


def imagenet_c(root: Path, options: ImageNetCOptions) -> Dataset:
    """ImageNet-C: 19 corruptions at 5 severities, as published."""
    reader = _ImageNetC(root, options.model_copy(update={"image_ids": options.listing(root)}))
    return _dataset(reader.classes, reader.clean, reader.corrupted)


def holds_published_images(
    table: Mapping[str, Any], parts: Sequence[ImageSet], root: Path, suite_folder: Path
) -> bool:
    """Whether these parts are the ones that papers use. `table` is a suite's `dataset`."""
    sizes = {len(part) for part in parts}
    if table["name"] != IMAGENET_C.name:
        return sizes == {CIFAR_IMAGES}
    listing = ImageNetCOptions(**{k: v for k, v in table.items() if k != "name"}).listing(root)
    if listing is None or sizes != {IMAGENET_IMAGES}:
        return False
    return (
        fingerprint(_read_list(suite_folder / listing.expanduser())) == PUBLISHED_LIST_FINGERPRINT
    )


def _read_list(listing: Path) -> list[str]:
    with reading(listing):
        return listing.read_text(encoding="utf-8-sig").replace("\\", "/").split()


def _dataset(
    classes: tuple[str, ...],
    clean: Callable[..., ImageSet],
    corrupted: Callable[[str, int], ImageSet],
) -> Dataset:
    loaders: dict[tuple[str, Split], Callable[[], ImageSet]] = {
        ("clean", "source"): partial(clean, train=True),
        ("clean", "scored"): partial(clean, train=False),
    }
    for corruption, split in SPLIT_OF_CORRUPTION.items():
        for severity in SEVERITIES:
            loaders[f"{corruption}-{severity}", split] = partial(corrupted, corruption, severity)
    return Dataset(classes, loaders)


def _cifar_c(root: Path, release: Release, clean: Cifar) -> Dataset:
    def corrupted(corruption: str, severity: int) -> ImageSet:
        pixels, labels = (release.find(root, f"{name}.npy") for name in (corruption, "labels"))

        def gather() -> Pile:
            with reading(labels):
                targets = np.split(np.load(labels), len(SEVERITIES))[severity - 1]
            with reading(pixels):
                images = np.split(np.load(pixels, mmap_mode="r"), len(SEVERITIES))[severity - 1]
                batch = checked_batch(images.transpose(0, 3, 1, 2), targets, len(clean.classes))
            return Pile(batch.labels, batch.images.__getitem__)

        name = f"{release.name}-{corruption}-{severity}"
        return cached_pile(root, name, stamp([pixels, labels]), gather, canonical=False)

    return _dataset(clean.classes, partial(clean.whole, root), corrupted)


class _ImageNetC:
    def __init__(self, root: Path, options: ImageNetCOptions) -> None:
        self.root, self.options = root, options
        self._lacks_list = options.find_image_ids and options.image_ids is None
        # Not the folders' ranks, which a partial copy would shift.
        self.classes = tuple(cached_json(root, "imagenet-classes", None, _wnids))

    def corrupted(self, corruption: str, severity: int) -> ImageSet:
        folder = IMAGENET_C.find(self.root, f"{corruption}/") / str(severity)
        if self._lacks_list:
            self._lacks_list = False  # said once
            notify(
                f"{PUBLISHED_LIST} is not in {self.root / IMAGENET_C.name}, so all images are "
                "read, and scores are not comparable with published figures."
            )
        # The images were cropped before they were corrupted, so this only makes them RGB.
        framing = Framing(size=224, channels=3)
        return self._load(f"{corruption}-{severity}", *self._listed(folder), framing)

    def clean(self, *, train: bool) -> ImageSet:
        name = "train" if train else "val"
        folder = IMAGENET.locate(self.root, f"{name}/")
        if folder is None:
            raise InputError(
                f"Clean ImageNet cannot be downloaded here. Put the ILSVRC2012 {name} images in "
                f"{self.root / IMAGENET.name / name}, as <wnid>/<image>."
            )
        files, wnids = self._first_of_each_class(folder) if train else self._listed(folder)
        return self._load(name, files, wnids, Framing(size=224, resize=256, channels=3))

    def _first_of_each_class(self, folder: Path) -> tuple[list[str], list[str]]:
        files, wnids = [], []
        for branch in scan(folder).unwrapped().branches:
            chosen = branch.all_images[: self.options.source_per_class]
            files += chosen
            wnids += [branch.name] * len(chosen)
        return files, wnids

    def _listed(self, folder: Path) -> tuple[list[str], list[str]]:
        if (listing := self.options.image_ids) is None:
            return labelled_files(scan(folder).unwrapped())
        ids = _read_list(listing)
        return [f"{folder}/{line}" for line in ids], [line.partition("/")[0] for line in ids]

    def _load(self, name: str, files: list[str], wnids: list[str], framing: Framing) -> ImageSet:
        def gather() -> Pile:
            _, labels = index_classes(wnids, [name] * len(wnids), self.classes)
            return Pile(labels, lambda row: framing.read(files[row]), name, parallel=True)

        subset = self.options.source_per_class if name == "train" else str(self.options.image_ids)
        entry = f"imagenet-c-{name}-{fingerprint(subset)}"
        return cached_pile(self.root, entry, [stamp(files), wnids], gather, canonical=False)


def _wnids() -> list[str]:
    from timm.data import ImageNetInfo

    return sorted(ImageNetInfo().label_names())
