"""Names of classes and domains, which match however a file system or editor encoded them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import combinations
from typing import Literal
from unicodedata import normalize

import numpy as np

from shiftbench.errors import InputError, check_utf8, unknown_name

LabelType = Literal["name", "index"]
"""Whether an integer label is the name of a class or an index into the list of classes."""

# Spreadsheets and pandas write 3 as 3.0, and `np.savetxt` writes it as 3.000e+00.
_NUMBER = re.compile(r"[+-]?\d{1,100}(\.0+|\.\d+[eE][+-]\d\d)?")


def clean_name(name: str) -> str:
    """Return the name of a class or domain in NFC form, without surrounding whitespace."""
    check_utf8(name, "name")
    return normalize("NFC", name).strip()


def squashed(name: str) -> str:
    """Lower-case letters and digits alone: `Real World` and `real_world` give the same."""
    return "".join(filter(str.isalnum, name.casefold()))


def get_class_key(name: str) -> int | str:
    """Return what identifies a class: the value of an integer such as `01`, or else `name`."""
    if _NUMBER.fullmatch(name) and (value := Decimal(name)) == int(value):
        return int(value)
    return name


def sort_classes(labels: Iterable[str]) -> list[str]:
    """Return the distinct classes: integers by value, then other names as text.

    Integers keep their spelling, such as zero padding, unless one of them has two spellings.
    """
    names = set(labels)
    keys = set(map(get_class_key, names))
    if len(keys) < len(names):
        names = set(map(str, keys))
    return sorted(names, key=lambda name: (isinstance(key := get_class_key(name), str), key))


def index_classes(
    labels: Sequence[str], domains: Sequence[str], classes: Sequence[str] | None
) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the classes (by default the labels, sorted) and each label's index among them."""
    _refuse_respellings(labels, domains)
    classes = tuple(classes or sort_classes(labels))
    if len(set(classes)) < len(classes):
        twice = next(name for index, name in enumerate(classes) if name in classes[:index])
        raise InputError(f"The class {twice!r} is listed twice.")
    index = _match_by_name(set(labels), classes)
    for name in sorted(set(labels) - index.keys()):
        raise unknown_name("class", name, classes)
    return classes, np.array([index[name] for name in labels], dtype=np.int64)


def name_labels(
    labels: Sequence[str],
    classes: Sequence[str],
    label_type: LabelType | None = None,
    *,
    fallback: LabelType | None = None,
) -> Sequence[str]:
    """Return the class name of each label. Labels that are not all integers are names already.

    Args:
        labels: The label of each image, as text.
        classes: The class names in order, if any are listed.
        label_type: What integer labels are. By default they are names if each of them is in
            `classes`, and otherwise indices.
        fallback: The default if `classes` is a reordering of 0, 1, 2, ..., where every label is
            valid as both a name and an index.

    Raises:
        InputError: The labels are ambiguous, or an index is out of range.
    """
    keys = {label: get_class_key(label) for label in set(labels)}
    numbers = {label: key for label, key in keys.items() if isinstance(key, int)}
    if len(numbers) < len(keys):
        return labels
    if not classes:
        return [str(numbers[label]) for label in labels]
    index = _match_by_name(numbers, classes)
    if label_type is None and len(index) == len(numbers):
        is_permutation = set(map(get_class_key, classes)) == set(range(len(classes)))
        label_type = fallback if is_permutation and index != numbers else "name"
        if label_type is None:
            label = min(label for label in numbers if index[label] != numbers[label])
            raise InputError(
                f"The label {label} is ambiguous: it names the class {classes[index[label]]!r}, "
                f"and it is the index of the class {classes[numbers[label]]!r}. "
                'Set the dataset\'s label_type to "name" or "index".'
            )
    if label_type == "name":
        return [classes[index[label]] if label in index else label for label in labels]
    for number in sorted(numbers.values(), reverse=True):
        if not 0 <= number < len(classes):
            raise InputError(
                f"There is a label {number}, but only {len(classes)} class names. Integer labels "
                f"must all be in `classes`, or all be indices from 0 to {len(classes) - 1}."
            )
    return [classes[numbers[label]] for label in labels]


def _match_by_name(labels: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    """Return the class index of each label that names a class, preferring an exact spelling."""
    by_name = {name: index for index, name in enumerate(classes)}
    by_key = {get_class_key(name): index for name, index in by_name.items()}
    matches = {label: by_name.get(label, by_key.get(get_class_key(label))) for label in labels}
    return {label: index for label, index in matches.items() if index is not None}


def _refuse_respellings(labels: Sequence[str], domains: Sequence[str]) -> None:
    """`Dog` in one domain and `dog` in another would otherwise become two classes unnoticed."""
    spellings: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for label, domain in sorted(set(zip(labels, domains, strict=True))):
        spellings[label.casefold().replace("_", " ")][label].add(domain)
    for homes in spellings.values():
        for one, other in combinations(homes, 2):
            if not homes[one] & homes[other]:
                raise InputError(
                    f"The class {one!r} in {min(homes[one])!r} is spelled {other!r} in "
                    f"{min(homes[other])!r}. Classes are matched by name: rename one of them."
                )
