"""Matching a dataset's classes to the logits of a trained head, by name."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache

from shiftbench.errors import InputError, unknown_name

Labels = tuple[tuple[str, ...], ...]
"""For each logit, its own name and then any synonyms."""


def plain_labels(names: Iterable[str]) -> Labels:
    return tuple((name,) for name in names)


@cache
def imagenet_labels(subset: str = "imagenet-1k") -> Labels:
    """Each class's WordNet id, its whole description, and each word for it."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo(subset)
    described = {wnid: info.label_name_to_description(wnid) for wnid in info.label_names()}
    return tuple((wnid, text, *text.split(", ")) for wnid, text in described.items())


def match_classes(classes: Sequence[str], labels: Labels) -> list[int]:
    """The logit of each class. Case, underscores and hyphens matter only to break a tie."""
    logits_of: dict[str, set[int]] = defaultdict(set)
    for logit, names in enumerate(labels):
        for name in names:
            logits_of[_folded(name)].add(logit)
    class_of: dict[int, str] = {}
    for name in classes:
        found = sorted(logits_of.get(_folded(name), ()))
        found = [logit for logit in found if labels[logit][0] == name] or found
        if not found:
            raise unknown_name("class", name, (known for names in labels for known in names))
        if len(found) > 1:
            meanings = " or ".join(" ".join(labels[logit][:2]) for logit in found)
            raise InputError(f"The class {name!r} is ambiguous: it could be {meanings}.")
        if found[0] in class_of:
            raise InputError(
                f"The classes {class_of[found[0]]!r} and {name!r} are both {labels[found[0]][0]}."
            )
        class_of[found[0]] = name
    return list(class_of)


def _folded(name: str) -> str:
    words = re.sub(r"[\s_-]+", " ", name.casefold()).strip()
    # Folders are often named like n02099601-golden_retriever.
    return words[:9] if re.match(r"n\d{8} ", words) else words
