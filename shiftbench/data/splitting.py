"""Dividing domains into source, tuning and scored images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, PositiveFloat

from shiftbench.data.bit_depth import Peak, WhiteLevel, infer_white_levels
from shiftbench.data.cache import Part, Pile, cached_parts, stamp
from shiftbench.data.dataset import SPLITS, Dataset, ImageSet, Split, canonical_order
from shiftbench.data.decoding import decode_in_order
from shiftbench.data.image_files import measure_file_peak
from shiftbench.data.images import Framing
from shiftbench.data.limits import MAX_SIDE
from shiftbench.data.names import LabelType, clean_name, index_classes
from shiftbench.errors import InputError, unknown_name
from shiftbench.fingerprint import fingerprint
from shiftbench.progress import notify

SOURCE, TUNING, SCORED = range(3)
# Increment with any change to how a `Collection` is decoded or split, to invalidate its cache.
REVISION = 2


def _as_names(value: Any) -> Any:
    values = [value] if isinstance(value, str | int) else value
    return [clean_name(str(name)) for name in values] if isinstance(values, list | tuple) else value


Names = Annotated[tuple[str, ...], BeforeValidator(_as_names)]


class SplitOptions(Framing):
    source: Names = ()
    """The domains that have a source split."""
    tuning_share: float = Field(default=0.1, ge=0, lt=1)
    """Of each class in each domain, rounded down."""
    source_share: float = Field(default=0.8, gt=0, le=1)
    """Of what tuning leaves of a source domain's class."""
    white_level: PositiveFloat | dict[str, PositiveFloat] | None = None
    """The sample value of white in images of more than 8 bits, for all domains or by domain.
    By default it is 1 for floats, and is inferred for integers."""


class LabelOptions(SplitOptions):
    classes: Names = ()
    """The classes in order."""
    label_type: LabelType | None = None
    """What integer labels are. By default names if all are in `classes`, otherwise indices."""


class FileOptions(SplitOptions):
    size: int | None = Field(default=224, ge=1, le=MAX_SIDE)
    channels: Literal[1, 3] | None = 3


@dataclass(frozen=True)
class Collection:
    """Images that have no splits of their own. `domains` and `labels` have a name per image."""

    title: str
    place: str
    """Where the images come from: what tells this collection from others in the cache."""
    domains: Sequence[str]
    labels: Sequence[str]
    read: Callable[[int, WhiteLevel], np.ndarray]
    """From a row and its white level to uint8 [C,H,W]."""
    measure_peak: Callable[[int], Peak | None]
    """From a row to its largest sample, if its white level has to be inferred."""
    version: Callable[[], Any]
    """JSON that changes when an image does."""
    classes: Sequence[str] | None = None
    """In the order of their labels; by default in the order of `sort_classes`."""
    times: np.ndarray | None = None
    """For images that came in an order, values that sort them into it."""
    parallel: bool = False
    notice: str | None = None
    """Shown when the images are decoded."""


def file_collection(title: str, files: Sequence[str], framing: Framing, **rest: Any) -> Collection:
    return Collection(
        title,
        read=lambda row, white_level: framing.read(files[row], white_level),
        measure_peak=lambda row: measure_file_peak(files[row]),
        version=lambda: stamp(files),
        parallel=True,
        **rest,
    )


def split_collection(root: Path, images: Collection, options: SplitOptions) -> Dataset:
    return _Splitter(root, images, options).dataset()


class _Splitter:
    """Decodes all domains together, because a duplicate may lie in another domain."""

    def __init__(self, root: Path, images: Collection, options: SplitOptions) -> None:
        self.root, self.images, self.options = root, images, options
        self.classes, self.labels = index_classes(images.labels, images.domains, images.classes)
        self.number = {name: index for index, name in enumerate(sorted(set(images.domains)))}
        self.domains = np.array([self.number[name] for name in images.domains])
        self.cells = self.domains * len(self.classes) + self.labels
        self.keys = list(product(self.number, SPLITS))
        for name in options.source:
            if name not in self.number:
                raise unknown_name("source domain", name, self.number)
        for name in options.white_level if isinstance(options.white_level, dict) else ():
            if name not in self.number:
                raise unknown_name("white_level domain", name, self.number)

    def dataset(self) -> Dataset:
        # Which splits get any images does not depend on their content, duplicates aside.
        filled = np.unique(self._key_indices(self._splits(np.arange(len(self.labels)))))
        loaders = {self.keys[index]: partial(self._load, *self.keys[index]) for index in filled}
        return Dataset(self.classes, loaders, None if self.images.times is None else self._recorded)

    def _splits(self, content: np.ndarray) -> np.ndarray:
        is_source = np.array([name in self.options.source for name in self.number])
        source_share = self.options.source_share * is_source[self.domains]
        return split_by_rank(self.cells, self.options.tuning_share, source_share, content)

    def _key_indices(self, splits: np.ndarray) -> np.ndarray:
        return self.domains * len(SPLITS) + splits

    def _gather(self) -> Pile:
        if self.images.notice:
            notify(self.images.notice)
        images, white_levels = self.images, self._get_white_levels()

        def read(row: int) -> np.ndarray:
            return images.read(row, white_levels[images.domains[row]])

        return Pile(self.labels, read, images.title, images.parallel)

    def _get_white_levels(self) -> dict[str, WhiteLevel]:
        """Return each domain's white level, inferring those that the options do not set."""
        images, option = self.images, self.options.white_level
        if option is not None and not isinstance(option, dict):
            return dict.fromkeys(self.number, option)
        configured = option or {}
        rows = [row for row, domain in enumerate(images.domains) if domain not in configured]
        peaks = decode_in_order(lambda i: images.measure_peak(rows[i]), len(rows), images.parallel)
        inferred = infer_white_levels((images.domains[row] for row in rows), peaks)
        for dtype, level in inferred.items():
            if level != np.iinfo(dtype).max:
                notify(
                    f"Reading the {dtype} images of {images.title} as {level.bit_length()}-bit, "
                    f"with white at {level}. The dataset's `white_level` overrides this."
                )
        return {domain: configured.get(domain, inferred) for domain in self.number}

    def _arrange(self, labels: np.ndarray, digests: np.ndarray) -> dict[str, np.ndarray]:
        indices = self._key_indices(keep_duplicates_together(self._splits(digests), digests))
        order = canonical_order(indices * len(self.classes) + labels, digests)
        filled, starts = np.unique(indices[order], return_index=True)
        return dict(zip(map(str, filled), np.split(order, starts[1:]), strict=True))

    @cached_property
    def _parts(self) -> dict[tuple[str, Split], Part]:
        settings = self.options.model_dump(mode="json", include=set(SplitOptions.model_fields))
        white_level = settings.pop("white_level")
        name = f"{self.images.title}-{fingerprint(self.images.place, settings)}"
        structure = fingerprint(self.cells, self.classes, list(self.number))
        inputs = [REVISION, self.images.version(), structure, white_level]
        stored = cached_parts(self.root, name, inputs, self._gather, self._arrange)
        return {self.keys[int(index)]: part for index, part in stored.items()}

    def _load(self, domain: str, split: Split) -> ImageSet:
        if (domain, split) not in self._parts:
            raise InputError(
                f"The domain {domain!r} has no {split} images: all have exact copies in a later "
                "split, and copies are kept together. Remove the duplicates."
            )
        return self._parts[domain, split].images

    def _recorded(self, split: Split) -> tuple[np.ndarray, np.ndarray]:
        assert self.images.times is not None
        parts = {self.number[name]: part for (name, of), part in self._parts.items() if of == split}
        if not parts:
            raise InputError(f"The dataset has no {split} images.")
        rows = np.concatenate([part.rows for part in parts.values()])
        lengths = [len(part.rows) for part in parts.values()]
        positions = np.concatenate([np.arange(length) for length in lengths])
        order = np.lexsort((rows, self.images.times[rows]))
        return np.repeat(list(parts), lengths)[order], positions[order]


def split_by_rank(
    cells: np.ndarray, tuning_share: float, source_share: np.ndarray | float, content: np.ndarray
) -> np.ndarray:
    """Each image's split, from its rank by `content` among the images of its cell (class)."""
    order = canonical_order(cells, content)
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order))
    first, stop = (np.searchsorted(cells[order], cells, side) for side in ("left", "right"))
    tuning = _share_of(stop - first, tuning_share)
    source = np.maximum(_share_of(stop - first - tuning, source_share), source_share > 0)
    return np.select(
        [rank < first + source, rank < first + source + tuning], [SOURCE, TUNING], SCORED
    )


def keep_duplicates_together(splits: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """Move all copies of an image to the latest split that holds one: scored loses none."""
    distinct, group = np.unique(digests, return_inverse=True)
    latest = np.zeros(len(distinct), dtype=np.int64)
    np.maximum.at(latest, group, splits)
    return latest[group]


def hold_out(share: float, labels: np.ndarray, digests: np.ndarray) -> dict[str, np.ndarray]:
    """The rows of a test set's tuning and scored images, in canonical order."""
    splits = keep_duplicates_together(split_by_rank(labels, share, 0, digests), digests)
    order = canonical_order(labels, digests)
    return {SPLITS[split]: order[splits[order] == split] for split in (TUNING, SCORED)}


def _share_of(count: np.ndarray, share: np.ndarray | float) -> np.ndarray:
    # In floating point, 0.29 × 100 falls just short of 29.
    return np.floor(count * share + 1e-9).astype(np.int64)
