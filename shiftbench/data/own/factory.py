"""A user's function that returns a torch dataset."""

import inspect
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shiftbench.data.bit_depth import Peak, WhiteLevel, measure_peak
from shiftbench.data.dataset import Dataset
from shiftbench.data.limits import check_image_count
from shiftbench.data.names import LabelType, clean_name, name_labels
from shiftbench.data.pairs import as_pixels, check_indexable, get_samples
from shiftbench.data.splitting import Collection, LabelOptions, split_collection
from shiftbench.errors import InputError
from shiftbench.fingerprint import fingerprint
from shiftbench.user_code import load_object

PROBES = 16
"""Items that are read twice, to notice random transforms."""


class FactoryOptions(LabelOptions):
    path: Path
    """`file.py:name`, of a function that takes no arguments."""


class _Survey(NamedTuple):
    """The result of reading every item of one domain."""

    labels: list[str]
    peaks: list[Peak | None]
    fingerprint: str


def python(root: Path, options: FactoryOptions) -> Dataset:
    """Your file.py:factory, returning (image, label) pairs or a dict of them by domain."""
    reference = str(options.path)
    with _seeded():
        factory = load_object(reference, Path())
        made = _call(factory, reference) if callable(factory) else factory
    file = Path(reference.rpartition(":")[0])
    given = made if isinstance(made, Mapping) else {file.stem: made}
    by_domain = {clean_name(str(name)): pairs for name, pairs in given.items()}
    for pairs in by_domain.values() or [None]:
        check_indexable(pairs)
    check_image_count(sum(map(len, by_domain.values())), reference)
    surveys = {name: _survey(name, pairs) for name, pairs in by_domain.items()}
    version = {name: survey.fingerprint for name, survey in surveys.items()}
    peaks = [peak for survey in surveys.values() for peak in survey.peaks]
    labels = _name_labels(by_domain, surveys, options)
    own_classes = (name for pairs in by_domain.values() for name in _class_names(pairs))
    members = [(name, index) for name, pairs in by_domain.items() for index in range(len(pairs))]

    def read(row: int, white_level: WhiteLevel) -> np.ndarray:
        name, index = members[row]
        return options.reframe(as_pixels(_item(by_domain[name], index)[0], index, white_level))

    collection = Collection(
        file.name,
        place=reference,
        domains=[name for name, _ in members],
        labels=labels,
        read=read,
        measure_peak=peaks.__getitem__,
        version=lambda: version,
        classes=options.classes or tuple(dict.fromkeys(own_classes)),
    )
    return split_collection(root, collection, options)


def _name_labels(
    by_domain: Mapping[str, Any], surveys: Mapping[str, _Survey], options: FactoryOptions
) -> list[str]:
    """Return the class name of every item, domain by domain.

    Domains that share a list of classes are resolved together, so that a label means the same
    class in all of them.
    """
    groups: dict[tuple[tuple[str, ...], LabelType | None], list[str]] = defaultdict(list)
    for domain, pairs in by_domain.items():
        # torchvision's datasets define their labels as indices with `class_to_idx`.
        is_indexed = hasattr(_unwrap_subsets(pairs), "class_to_idx") and _class_names(pairs)
        label_type = options.label_type or ("index" if is_indexed else None)
        groups[_class_names(pairs), label_type].append(domain)
    names: dict[str, list[str]] = {}
    for (own_classes, label_type), domains in groups.items():
        labels = list({label for domain in domains for label in surveys[domain].labels})
        fallback: LabelType | None = "index" if own_classes else None
        named = name_labels(labels, own_classes or options.classes, label_type, fallback=fallback)
        name_of_label = dict(zip(labels, named, strict=True))
        for domain in domains:
            names[domain] = [name_of_label[label] for label in surveys[domain].labels]
    return [name for domain in by_domain for name in names[domain]]


def _call(factory: Any, reference: str) -> Any:
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise InputError(f"{reference} is called with no arguments: {error}.") from None
    return factory()


@contextmanager
def _seeded() -> Iterator[None]:
    """Every process calls the factory, and `random_split` must give each the same images."""
    import torch

    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _item(pairs: Any, index: int) -> tuple[np.ndarray, str]:
    item = pairs[index]
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise InputError(f"Item {index} is not an (image, label) pair.")
    image, label = item
    if not isinstance(label, str):
        label = np.ravel(label.tolist() if hasattr(label, "tolist") else label)
        if len(label) != 1 or label.dtype.kind not in "biuf" or label[0] % 1 != 0:
            raise InputError(f"The label of item {index} is neither a whole number nor text.")
        label = str(int(label[0]))
    return get_samples(image, index), clean_name(label)


def _survey(domain: str, pairs: Any) -> _Survey:
    """Every label, and a fingerprint of every item. Only reading tells what code will return."""
    labels, peaks, prints = [], [], []
    with _seeded():
        for index in range(len(pairs)):
            image, label = _item(pairs, index)
            labels.append(label)
            peaks.append(measure_peak(image))
            prints.append(fingerprint(image, label))
        for index in range(0, len(pairs), -(-len(pairs) // PROBES)):
            if fingerprint(*_item(pairs, index)) != prints[index]:
                raise InputError(
                    f"The images of {domain!r} change from one read to the next. "
                    "Remove random transforms."
                )
    return _Survey(labels, peaks, fingerprint(prints))


def _class_names(pairs: Any) -> tuple[str, ...]:
    """Return torchvision's `classes` attribute, or () if there is none."""
    return tuple(clean_name(str(name)) for name in getattr(_unwrap_subsets(pairs), "classes", ()))


def _unwrap_subsets(pairs: Any) -> Any:
    """Return the dataset that defines the classes. Only `Subset` is known to keep the labels."""
    from torch.utils.data import Subset

    while type(pairs) is Subset and not hasattr(pairs, "classes"):
        pairs = pairs.dataset
    return pairs
