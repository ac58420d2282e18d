"""The published class splits of universal domain adaptation, as in LEAD's code."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from shiftbench.errors import InputError

SplitName = Literal["closed", "partial", "open", "open-partial"]

OFFICE31_ORDER = (
    *("back_pack", "bike", "calculator", "headphones", "keyboard", "laptop_computer", "monitor"),
    *("mouse", "mug", "projector", "bike_helmet", "bookcase", "bottle", "desk_chair", "desk_lamp"),
    *("desktop_computer", "file_cabinet", "letter_tray", "mobile_phone", "paper_notebook", "pen"),
    *("phone", "printer", "punchers", "ring_binder", "ruler", "scissors", "speaker", "stapler"),
    *("tape_dispenser", "trash_can"),
)


class LabelSplit(NamedTuple):
    """Positions in the published order. The shared classes come first, then the source's own."""

    shared: int
    known: int
    unknown: range = range(0)


SPLITS: dict[str, dict[SplitName, LabelSplit]] = {
    "office31": {
        "closed": LabelSplit(31, 31),
        "partial": LabelSplit(10, 31),
        "open": LabelSplit(10, 10, range(20, 31)),
        "open-partial": LabelSplit(10, 20, range(20, 31)),
    },
    "office-home": {
        "closed": LabelSplit(65, 65),
        "partial": LabelSplit(25, 65),
        "open": LabelSplit(25, 25, range(25, 65)),
        "open-partial": LabelSplit(10, 15, range(15, 65)),
    },
    "visda": {
        "closed": LabelSplit(12, 12),
        "partial": LabelSplit(6, 12),
        "open": LabelSplit(6, 6, range(6, 12)),
        "open-partial": LabelSplit(6, 9, range(9, 12)),
    },
}


def published_order(dataset: str, classes: Sequence[str]) -> tuple[str, ...]:
    """Office-31 has its own order. The others sort by bytes, so TV comes before Table."""
    if len(classes) != (expected := SPLITS[dataset]["closed"].known):
        raise InputError(f"{dataset} has {expected} classes, but its folders hold {len(classes)}.")
    return OFFICE31_ORDER if dataset == "office31" else tuple(sorted(classes))
