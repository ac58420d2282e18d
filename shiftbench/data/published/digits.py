"""MNIST (LeCun, Cortes and Burges), USPS (Hull) and SVHN (Netzer et al.)."""

import gzip
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import Field

from shiftbench.data.cache import Pile, cached_parts, cached_pile, stamp
from shiftbench.data.dataset import SPLITS, Dataset, ImageSet, Split
from shiftbench.data.images import Framing
from shiftbench.data.limits import MAX_SIDE
from shiftbench.data.published.release import Asset, Release
from shiftbench.data.reading import reading
from shiftbench.data.splitting import hold_out
from shiftbench.settings import Settings


def _release(name: str, origin: str, md5s: dict[str, str]) -> Release:
    """The first half of the files is the training set."""
    assets = tuple(
        Asset(file, (f"{file}|{file.removesuffix('.gz')}",), f"{origin}/{file}", f"md5:{md5}")
        for file, md5 in md5s.items()
    )
    return Release(name, f"{name}|digits", assets)


RELEASES = {
    "mnist": _release(
        "mnist",
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
    "usps": _release(
        "usps",
        "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/multiclass",
        {
            "usps.bz2": "ec16c51db3855ca6c91edd34d0e9b197",
            "usps.t.bz2": "8ea070ee2aca1ac39742fdd1ef5ed118",
        },
    ),
    "svhn": _release(
        "svhn",
        "http://ufldl.stanford.edu/housenumbers",
        {
            "train_32x32.mat": "e26dedcc434d2e4c54c9b2d4a06d8373",
            "test_32x32.mat": "eb5a983be6a315427106f1b164d9cef3",
        },
    ),
}


class DigitsOptions(Settings):
    tuning_share: float = Field(default=0.1, ge=0, lt=1)
    """Of each class of each test set, rounded down."""
    size: int = Field(default=32, ge=1, le=MAX_SIDE)
    channels: Literal[1, 3] = 3


def digits(root: Path, options: DigitsOptions) -> Dataset:
    """MNIST, USPS and SVHN, by default as 32×32 RGB images."""
    loaders = {
        (domain, split): partial(_load, root, domain, split, options)
        for domain in RELEASES
        for split in SPLITS
        if split != "tuning" or options.tuning_share
    }
    return Dataset(tuple(str(digit) for digit in range(10)), loaders)


def _load(root: Path, domain: str, split: Split, options: DigitsOptions) -> ImageSet:
    release, tuning_share = RELEASES[domain], options.tuning_share
    framing = Framing(size=options.size, channels=options.channels)
    stem = f"{domain}-{options.channels}x{options.size}"
    half = len(release.assets) // 2
    assets = release.assets[:half] if split == "source" else release.assets[half:]
    files = [release.find(root, asset.provides[0]) for asset in assets]

    def gather() -> Pile:
        with reading(files[0]):
            images, labels = _READERS[domain](*files)
            if len(images) != len(labels) or not np.isin(labels, range(10)).all():
                raise ValueError("expected a label from 0 to 9 for each image")
        return Pile(labels.astype(np.int64), lambda row: framing.reframe(images[row]), domain)

    if split == "source":
        return cached_pile(root, f"{stem}-train", stamp(files), gather)
    name, arrange = f"{stem}-test-{tuning_share}", partial(hold_out, tuning_share)
    return cached_parts(root, name, stamp(files), gather, arrange)[split].images


def _read_idx(file: Path) -> np.ndarray:
    with reading(file):
        data = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        if data[:3] != b"\0\0\x08":
            raise ValueError("expected an IDX file of bytes")
        shape = struct.unpack_from(f">{data[3]}I", data, 4)
        return np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)


def _read_mnist(images: Path, labels: Path) -> tuple[np.ndarray, np.ndarray]:
    return _read_idx(images)[:, None], _read_idx(labels)


def _read_usps(file: Path) -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import load_svmlight_file

    values, labels = load_svmlight_file(file, n_features=256, dtype=np.float32, zero_based=False)
    # Truncated, not rounded, to give torchvision's pixels.
    images = ((values.toarray() + 1) / 2 * 255).astype(np.uint8)
    return images.reshape(-1, 1, 16, 16), labels - 1


def _read_svhn(file: Path) -> tuple[np.ndarray, np.ndarray]:
    from scipy.io import loadmat

    arrays = loadmat(file)
    # The digit 0 has the label 10.
    return arrays["X"].transpose(3, 2, 0, 1), arrays["y"].ravel() % 10


_READERS: dict[str, Callable[..., tuple[np.ndarray, np.ndarray]]] = {
    "mnist": _read_mnist,
    "usps": _read_usps,
    "svhn": _read_svhn,
}
