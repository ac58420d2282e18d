"""Omniglot (Lake, Salakhutdinov and Tenenbaum), split and rotated as by Vinyals et al."""

from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from shiftbench.data.cache import stamp
from shiftbench.data.dataset import SPLITS, Dataset, Split
from shiftbench.data.images import Framing
from shiftbench.data.published.few_shot import ClassSplit, split_by_class
from shiftbench.data.published.release import Asset, Release
from shiftbench.data.trees import is_directory, scan, visible_entries

FRAMING = Framing(size=28, channels=1)
ORIGIN = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python"
QUARTER_TURNS = range(4)
TUNING_ALPHABETS = {"Armenian", "Bengali", "Early_Aramaic", "Hebrew", "Mkhedruli_(Georgian)"}
SCORED_ALPHABETS = {
    *("Kannada", "Keble", "Malayalam", "Manipuri", "Mongolian", "Old_Church_Slavonic_(Cyrillic)"),
    *("Oriya", "Syriac_(Serto)", "Sylheti", "Tengwar", "Tibetan", "ULOG"),
}
SCORED_CHARACTERS = {f"Gurmukhi/character{number}" for number in range(42, 46)}

OMNIGLOT = Release(
    "omniglot",
    "omniglot(py|master)?",
    tuple(
        Asset(f"{name}.zip", (f"{name}/",), f"{ORIGIN}/{name}.zip", f"md5:{md5}")
        for name, md5 in {
            "images_background": "68d2efa1b9178cc56df9314c21c6e718",
            "images_evaluation": "6b91aef0f799c5bb55b94e3f2daec811",
        }.items()
    ),
)


def omniglot(root: Path) -> Dataset:
    """Omniglot: 1,623 characters in 4 rotations, as 28×28 grey images."""
    characters: dict[Split, dict[str, Path]] = {split: {} for split in SPLITS}
    for asset in OMNIGLOT.assets:
        folder = OMNIGLOT.find(root, asset.provides[0])
        folder = folder / folder.name if (folder / folder.name).is_dir() else folder
        for alphabet in filter(is_directory, visible_entries(folder)):
            for character in filter(is_directory, visible_entries(alphabet)):
                name = f"{alphabet.name}/{character.name}"
                characters[_split_of(name)][name] = Path(character.path)
    splits = {split: _rotated(folders) for split, folders in characters.items()}
    return split_by_class(root, OMNIGLOT.name, splits)


def _split_of(character: str) -> Split:
    alphabet = character.partition("/")[0]
    if alphabet in SCORED_ALPHABETS or character in SCORED_CHARACTERS:
        return "scored"
    return "tuning" if alphabet in TUNING_ALPHABETS else "source"


def _rotated(folders: Mapping[str, Path]) -> ClassSplit:
    def rotations(character: str) -> list[str]:
        return [f"{character}/rot{90 * turns:03d}" for turns in QUARTER_TURNS]

    @cache
    def drawings() -> list[tuple[str, str]]:
        return [(name, file) for name, path in folders.items() for file in scan(path).images]

    # A drawing's rotations are neighbours, so it is decoded once for all of them.
    @lru_cache(maxsize=64)
    def ink(drawing: int) -> np.ndarray:
        return 255 - FRAMING.read(drawings()[drawing][1])

    def read(row: int) -> np.ndarray:
        drawing, turns = divmod(row, len(QUARTER_TURNS))
        return np.rot90(ink(drawing), turns, axes=(1, 2))

    def gather() -> tuple[list[str], Callable[[int], np.ndarray]]:
        return [label for name, _ in drawings() for label in rotations(name)], read

    classes = [label for name in sorted(folders) for label in rotations(name)]
    return ClassSplit(classes, lambda: stamp(file for _, file in drawings()), gather)
