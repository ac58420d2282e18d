"""CIFAR-10 and CIFAR-100 (Krizhevsky, Nair and Hinton)."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from shiftbench.data.cache import Pile, cached_parts, cached_pile, stamp
from shiftbench.data.dataset import Dataset, ImageSet, Split
from shiftbench.data.published.release import Asset, Release
from shiftbench.data.reading import load_plain_pickle, reading
from shiftbench.data.splitting import hold_out

TUNING_SHARE = 0.2
ORIGIN = "https://www.cs.toronto.edu/~kriz"
CIFAR10_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"
CIFAR100_CLASSES = """
apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly
camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup
dinosaur dolphin elephant flatfish forest fox girl hamster house kangaroo keyboard lamp lawn_mower
leopard lion lizard lobster man maple_tree motorcycle mountain mouse mushroom oak_tree orange orchid
otter palm_tree pear pickup_truck pine_tree plain plate poppy porcupine possum rabbit raccoon ray
road rocket rose sea seal shark shrew skunk skyscraper snail snake spider squirrel streetcar
sunflower sweet_pepper table tank telephone television tiger tractor train trout tulip turtle
wardrobe whale willow_tree wolf woman worm
"""


@dataclass(frozen=True)
class Cifar:
    release: Release
    classes: tuple[str, ...]

    def whole(self, root: Path, *, train: bool) -> ImageSet:
        files, name = (
            self._files(root, train),
            f"{self.release.name}-{'train' if train else 'test'}",
        )
        return cached_pile(root, name, stamp(files), partial(self._read, files))

    def held_out(self, root: Path, split: Split) -> ImageSet:
        files, name = self._files(root, train=False), f"{self.release.name}-held-out"
        gather, arrange = partial(self._read, files), partial(hold_out, TUNING_SHARE)
        return cached_parts(root, name, stamp(files), gather, arrange)[split].images

    def _files(self, root: Path, train: bool) -> list[Path]:
        training, test = self.release.assets[0].provides
        first = self.release.find(root, training if train else test)
        if first.stem == "data_batch_1":
            return [first.with_stem(f"data_batch_{number}") for number in range(1, 6)]
        return [first]

    def _read(self, files: list[Path]) -> Pile:
        batches = [self._read_batch(file) for file in files]
        images = np.concatenate([batch.images for batch in batches])
        return Pile(np.concatenate([batch.labels for batch in batches]), images.__getitem__)

    def _read_batch(self, file: Path) -> ImageSet:
        with reading(file):
            if file.suffix == ".npz":
                with np.load(file) as arrays:
                    images, labels = arrays["images"].transpose(0, 3, 1, 2), arrays["labels"]
            else:
                batch = load_plain_pickle(file)
                images = np.asarray(batch["data"]).reshape(-1, 3, 32, 32)
                labels = np.array(batch["fine_labels" if "fine_labels" in batch else "labels"])
            return checked_batch(images, labels, len(self.classes))


def checked_batch(images: np.ndarray, labels: np.ndarray, class_count: int) -> ImageSet:
    if images.dtype != np.uint8 or images.shape != (len(labels), 3, 32, 32):
        raise ValueError(f"expected {len(labels):,} uint8 RGB images of 32×32, one for each label")
    if not np.isin(labels, range(class_count)).all():
        raise ValueError(f"expected labels from 0 to {class_count - 1}")
    return ImageSet(images, labels.astype(np.int64))


def _release(count: int, train: str, test: str, md5: str) -> Release:
    name = f"cifar-{count}-python.tar.gz"
    asset = Asset(name, (train, test), f"{ORIGIN}/{name}", f"md5:{md5}")
    return Release(f"cifar{count}", f"cifar{count}(python|batchespy)?", (asset,), loose=False)


CIFAR10 = Cifar(
    _release(
        10,
        "data_batch_1|train.npz|train15k.npz",
        "test_batch|test.npz",
        "c58f30108f718f92721af3b95e74349a",
    ),
    tuple(CIFAR10_CLASSES.split()),
)
CIFAR100 = Cifar(
    _release(100, "train|train.npz", "test|test.npz", "eb9058c3a382ffc7106e4002c42a8d85"),
    tuple(CIFAR100_CLASSES.split()),
)


def cifar10(root: Path) -> Dataset:
    """CIFAR-10, with 2,000 test images set apart for tuning."""
    return Dataset(
        CIFAR10.classes,
        {
            ("cifar10", "source"): partial(CIFAR10.whole, root, train=True),
            ("cifar10", "tuning"): partial(CIFAR10.held_out, root, "tuning"),
            ("cifar10", "scored"): partial(CIFAR10.held_out, root, "scored"),
            ("cifar10-all", "scored"): partial(CIFAR10.whole, root, train=False),
        },
    )
