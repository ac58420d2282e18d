"""Datasets as arrays."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Literal

import numpy as np

from shiftbench.errors import InputError, unknown_name
from shiftbench.fingerprint import fingerprint

Split = Literal["source", "tuning", "scored"]
SPLITS: tuple[Split, ...] = ("source", "tuning", "scored")


def content_digest(image: np.ndarray) -> str:
    return sha256(image.tobytes()).hexdigest()


def canonical_order(labels: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """Rows by label, then by a hash of the pixels, so that every mirror gives one order."""
    return np.lexsort((digests, labels))


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Labelled images of one size. Indexing gives an (image, label) pair."""

    images: np.ndarray
    """uint8 [N,C,H,W], possibly memory-mapped."""
    labels: np.ndarray
    """int64 [N]."""
    known_fingerprint: str | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return np.array(self.images[index]), int(self.labels[index])

    @cached_property
    def fingerprint(self) -> str:
        return self.known_fingerprint or fingerprint(self.images, self.labels)

    def select(self, rows: np.ndarray) -> "ImageSet":
        return ImageSet(self.images[rows], self.labels[rows])

    def in_canonical_order(self) -> "ImageSet":
        digests = np.array([content_digest(image) for image in self.images])
        return self.select(canonical_order(self.labels, digests))

    def rank_within_class(self) -> np.ndarray:
        """For each image, the number of earlier ones in its class. Needs sorted labels."""
        return np.arange(len(self)) - np.searchsorted(self.labels, self.labels)


@dataclass(eq=False)
class Dataset:
    """Domains that share a list of classes. Each (domain, split) is loaded on first use."""

    classes: tuple[str, ...]
    loaders: Mapping[tuple[str, Split], Callable[[], ImageSet]]
    recording: Callable[[Split], tuple[np.ndarray, np.ndarray]] | None = None
    """Answers `recorded`, for a dataset whose images came in an order."""
    _parts: dict[tuple[str, Split], ImageSet] = field(default_factory=dict, init=False, repr=False)

    @property
    def domains(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(domain for domain, _ in self.loaders))

    def part(self, domain: str, split: Split) -> ImageSet:
        if domain not in self.domains:
            raise unknown_name("domain", domain, self.domains)
        if (domain, split) not in self.loaders:
            raise InputError(f"The domain {domain!r} has no {split} images.")
        if (domain, split) not in self._parts:
            self._parts[domain, split] = self.loaders[domain, split]()
        return self._parts[domain, split]

    def recorded(self, split: Split) -> tuple[np.ndarray, np.ndarray]:
        """The split's images in recorded order, as indices into `domains` and into their parts."""
        if self.recording is None:
            raise InputError("This dataset has no recorded order: only manifests and arrays do.")
        return self.recording(split)

    def class_indices(self, names: tuple[str, ...] | None) -> np.ndarray:
        """The labels of the named classes, in the order given; all of them for None."""
        index = {name: label for label, name in enumerate(self.classes)}
        names = self.classes if names is None else names
        for name in names:
            if name not in index:
                raise unknown_name("class", name, self.classes)
        if len(set(names)) < len(names):
            raise InputError(f"A class is listed twice in {list(names)}.")
        return np.array([index[name] for name in names], dtype=np.int64)
