"""miniImageNet (Vinyals et al.; Ravi and Larochelle) and tieredImageNet (Ren et al.)."""

import csv
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from shiftbench.data.cache import Pile, cached_json, cached_pile, stamp
from shiftbench.data.dataset import Dataset, ImageSet, Split
from shiftbench.data.images import Framing
from shiftbench.data.published.adaptation import DRIVE
from shiftbench.data.published.release import Asset, Release
from shiftbench.data.reading import load_plain_pickle, reading
from shiftbench.errors import InputError

FRAMING = Framing(size=84, stretch=True, channels=3)
PUBLISHED_NAMES: dict[Split, str] = {"source": "train", "tuning": "val", "scored": "test"}

MINI_IMAGENET = Release(
    "mini-imagenet",
    "miniimagenet.*",
    (
        Asset(
            "mini-imagenet.tar.gz",
            tuple(f"mini-imagenet-cache-{n}.pkl|{n}.csv" for n in PUBLISHED_NAMES.values()),
            f"{DRIVE} 16V_ZlkW4SsnNDtnGmaBRq2OoPmUOc5mY",
            "md5:b38f1eb4251fb9459ecc8e7febf9b2eb",
        ),
    ),
)
TIERED_IMAGENET = Release(
    "tiered-imagenet",
    "tieredimagenet.*",
    (
        Asset(
            "tiered-imagenet.tar",
            tuple(
                f"{n}_{kind}.pkl"
                for n in PUBLISHED_NAMES.values()
                for kind in ("labels", "images_png")
            ),
            f"{DRIVE} 1g1aIDy2Ar_MViF2gDXFYDBTR-HYecV07",
            "md5:e07e811b9f29362d159a9edd0d838c62",
        ),
    ),
)


@dataclass(frozen=True)
class ClassSplit:
    """A split that has classes of its own."""

    classes: Sequence[str]
    version: Callable[[], Any]
    gather: Callable[[], tuple[Sequence[str], Callable[[int], np.ndarray]]]
    """Each image's class, and a function from a row to its pixels."""


def split_by_class(root: Path, name: str, splits: Mapping[Split, ClassSplit]) -> Dataset:
    """One domain. Its classes are those of source, then tuning, then scored."""
    classes = tuple(label for split in splits.values() for label in split.classes)
    index = {label: number for number, label in enumerate(classes)}
    if len(index) < len(classes):
        raise InputError(f"The splits of {name} share classes, so they are not the published ones.")

    def load(split: Split) -> ImageSet:
        def gather() -> Pile:
            labels, read = splits[split].gather()
            numbers = np.array([index[label] for label in labels])
            return Pile(numbers, read, f"{name} {split}", parallel=True)

        return cached_pile(root, f"{name}-{split}", [splits[split].version(), classes], gather)

    return Dataset(classes, {(name, split): partial(load, split) for split in splits})


def mini_imagenet(root: Path) -> Dataset:
    """miniImageNet: 64, 16 and 20 classes of 84×84 images."""
    splits = {}
    for split, wanted in zip(PUBLISHED_NAMES, MINI_IMAGENET.assets[0].provides, strict=True):
        file = MINI_IMAGENET.find(root, wanted)
        splits[split] = _mini_listed(file) if file.suffix == ".csv" else _mini_pickled(root, file)
    return split_by_class(root, MINI_IMAGENET.name, splits)


def tiered_imagenet(root: Path) -> Dataset:
    """tieredImageNet: 351, 97 and 160 classes of 84×84 images."""
    splits = {split: _tiered(root, name) for split, name in PUBLISHED_NAMES.items()}
    return split_by_class(root, TIERED_IMAGENET.name, splits)


def _mini_listed(listing: Path) -> ClassSplit:
    with reading(listing), listing.open(encoding="utf-8-sig", newline="") as stream:
        rows = list(csv.DictReader(stream))
        files = [f"{listing.parent}/images/{row['filename']}" for row in rows]
        labels = [row["label"] for row in rows]
    return ClassSplit(
        sorted(set(labels)),
        lambda: stamp([listing, *files]),
        lambda: (labels, lambda row: FRAMING.read(files[row])),
    )


def _mini_pickled(root: Path, file: Path) -> ClassSplit:
    def gather() -> tuple[list[str], Callable[[int], np.ndarray]]:
        with reading(file):
            content = load_plain_pickle(file)
            members = [(name, row) for name, rows in content["class_dict"].items() for row in rows]
            images = np.asarray(content["image_data"]).transpose(0, 3, 1, 2)
        return [name for name, _ in members], lambda row: FRAMING.reframe(images[members[row][1]])

    return _pickled(root, file, lambda: sorted(set(gather()[0])), [file], gather)


def _tiered(root: Path, name: str) -> ClassSplit:
    listing = TIERED_IMAGENET.find(root, f"{name}_labels.pkl")
    pixels = TIERED_IMAGENET.find(root, f"{name}_images_png.pkl")

    def labels() -> list[str]:
        with reading(listing):
            return [f"{name}-{n:03d}" for n in load_plain_pickle(listing)["label_specific"]]

    def gather() -> tuple[list[str], Callable[[int], np.ndarray]]:
        names, encoded = labels(), load_plain_pickle(pixels)
        if len(names) != len(encoded):
            raise InputError(f"{pixels} has {len(encoded):,} images for {len(names):,} labels.")
        return names, lambda row: FRAMING.read(BytesIO(bytes(encoded[row])))

    return _pickled(root, listing, lambda: sorted(set(labels())), [listing, pixels], gather)


def _pickled(
    root: Path, listing: Path, classes: Callable[[], list[str]], files: list[Path], gather: Any
) -> ClassSplit:
    # The names are cached because a pickle can only be read whole.
    names = cached_json(root, f"classes-{listing.stem}", stamp([listing]), classes)
    return ClassSplit(names, partial(stamp, files), gather)
