"""Folders of images, as people really keep them."""

import os
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import count, pairwise
from pathlib import Path

from shiftbench.data.dataset import Dataset
from shiftbench.data.images import SUFFIXES
from shiftbench.data.limits import check_image_count
from shiftbench.data.names import clean_name, get_class_key, squashed
from shiftbench.data.splitting import FileOptions, file_collection, split_collection
from shiftbench.errors import InputError, check_utf8, find_symlink_loop
from shiftbench.files import StrPath

CLUTTER = frozenset({"__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir", "__pycache__"})
MAX_NAMED_STRAYS = 5
WRAPPER_NAMES = frozenset(
    {"images", "image", "imgs", "img", "data", "train", "val", "validation", "test"}
)
"""Conventional names of a directory between a domain and its class directories."""


def visible_entries(folder: StrPath) -> list[os.DirEntry[str]]:
    """Sorted by name, without hidden files and what operating systems leave behind."""
    try:
        with os.scandir(folder) as entries:
            kept = [e for e in entries if not e.name.startswith(".") and e.name not in CLUTTER]
    except OSError as error:
        raise InputError(f"Cannot list the folder {folder}: {error.strerror}.") from None
    return sorted(kept, key=lambda entry: entry.name)


def is_directory(entry: os.DirEntry[str]) -> bool:
    """Return whether `entry` is a directory or a symbolic link to one.

    Raises:
        InputError: `entry` is a symbolic link that cannot be followed.
    """
    try:
        return entry.is_dir()
    except OSError as error:
        message = f"Cannot read {entry.path}: {error.strerror}."
        raise find_symlink_loop(entry.path) or InputError(message) from None


@dataclass(frozen=True)
class Tree:
    path: Path
    images: list[str]
    """Those that lie directly in it."""
    branches: list["Tree"]
    """The subfolders that hold an image at some depth."""
    others: list[str]
    """Files that are not images, at any depth."""

    @cached_property
    def name(self) -> str:
        check_utf8(self.path.name, f"subdirectory of {self.path.parent} named")
        return clean_name(self.path.name)

    @cached_property
    def all_images(self) -> list[str]:
        return [*self.images, *(image for tree in self.branches for image in tree.all_images)]

    @property
    def holds_class_images(self) -> bool:
        """Whether its own images are a class: more than a stray file beside class directories."""
        if not self.branches:
            return True
        mean_branch_size = (len(self.all_images) - len(self.images)) / len(self.branches)
        return len(self.images) >= max(2, mean_branch_size)

    @property
    def branch_keys(self) -> set[int | str]:
        """The class that each subdirectory would be."""
        return {get_class_key(branch.name) for branch in self.branches}

    def list_levels(self) -> list["Tree"]:
        """Return this directory, then each sole subdirectory that may only wrap the classes."""
        if len(self.branches) != 1:
            return [self]
        (child,) = self.branches
        may_wrap = child.branches and (_is_wrapper(self, child) or not child.holds_class_images)
        return [self, *child.list_levels()] if may_wrap else [self]

    def unwrapped(self) -> "Tree":
        """Return the first directory, such as `images/`, that is not just a wrapper of another."""
        return self.list_levels()[-1]


def _is_wrapper(parent: Tree, child: Tree) -> bool:
    """Return whether the name of `child` is conventional for a wrapper, or repeats its parent's."""
    return squashed(child.path.name) in {*WRAPPER_NAMES, squashed(parent.path.name)}


def scan(top: Path) -> Tree:
    seen = count(1)

    def visit(folder: Path, above: frozenset[Path]) -> Tree:
        if (real := folder.resolve()) in above:
            raise InputError(f"{folder} is a link to a folder that contains it.")
        tree = Tree(folder, [], [], [])
        for entry in visible_entries(folder):
            if is_directory(entry):
                branch = visit(Path(entry.path), above | {real})
                tree.others.extend(branch.others)
                if branch.images or branch.branches:
                    tree.branches.append(branch)
            elif entry.name[entry.name.rfind(".") :].lower() in SUFFIXES:
                tree.images.append(entry.path)
                check_image_count(next(seen), top)
            else:
                tree.others.append(entry.path)
        return tree

    return visit(top, frozenset())


def find_class_parents(trees: Mapping[str, Tree]) -> dict[str, Tree]:
    """Return, for each domain, the directory whose subdirectories are its classes.

    A domain's sole subdirectory is a wrapper in `night/images/{cat,dog}`, but a class in
    `night/cat/{camera1,camera2}`. The class names of the other domains tell which.

    Raises:
        InputError: No domain tells.
    """
    levels = {domain: tree.list_levels() for domain, tree in trees.items()}
    conventional = {
        domain: next((a for a, b in pairwise(chain) if not _is_wrapper(a, b)), chain[-1])
        for domain, chain in levels.items()
    }
    certain = [tree for domain, tree in conventional.items() if tree is levels[domain][-1]]
    if certain:
        classes = {key for tree in certain for key in tree.branch_keys}
        return {
            domain: next((t for t in chain if t.branch_keys & classes), conventional[domain])
            for domain, chain in levels.items()
        }
    first, *others = (tree.branches[0] for tree in conventional.values())
    for other in others:
        if other.name != first.name:
            raise InputError(
                f"Cannot tell whether {first.path} and {other.path} are classes or hold classes. "
                "Move their images into them if they are classes, or else rename each `images`."
            )
    return {domain: chain[-1] for domain, chain in levels.items()}


def labelled_files(
    tree: Tree, known_classes: Set[int | str] = frozenset()
) -> tuple[list[str], list[str]]:
    """Return the images in the class directories of `tree`, and the class of each.

    `known_classes` has the keys of the directories that hold images in any domain.
    """
    classes = tree.branches
    if not classes:
        raise InputError(f"{tree.path} has no images in class folders: expected <class>/<image>.")
    is_nested = not any(c.images for c in classes) and any(len(c.branches) > 1 for c in classes)
    if is_nested and not tree.branch_keys & known_classes:
        raise InputError(
            f"{classes[0].path} should be a class, but it holds folders and no images. "
            f"If {tree.path} is a folder of domains, give that as the path."
        )
    files = [file for branch in classes for file in branch.all_images]
    return files, [branch.name for branch in classes for _ in branch.all_images]


def open_trees(
    root: Path,
    title: str,
    tops: Sequence[Tree],
    trees: Mapping[str, Tree],
    options: FileOptions,
    selected: Sequence[str] = (),
) -> Dataset:
    """Return a dataset with a domain for each of `trees`, or only for those in `selected`.

    Files under `tops` that belong to no class are named in a notice.
    """
    files, labels, domains = [], [], []
    parents = find_class_parents(trees)
    known_classes = {
        get_class_key(branch.name)
        for parent in parents.values()
        for branch in parent.branches
        if branch.images
    }
    for domain in sorted(set(selected or trees)):
        found, classes = labelled_files(parents[domain], known_classes)
        files += found
        labels += classes
        domains += [domain] * len(found)
    strays = sorted({f for top in tops for f in (*top.all_images, *top.others)} - set(files))
    notice = (
        f"Left out, as not images or not in a class folder ({len(strays):,}): "
        f"{', '.join(strays[:MAX_NAMED_STRAYS])}{', ...' if len(strays) > MAX_NAMED_STRAYS else ''}"
    )
    collection = file_collection(
        title,
        files,
        options,
        place=" ".join(str(top.path) for top in tops),
        domains=domains,
        labels=labels,
        notice=notice if strays else None,
    )
    return split_collection(root, collection, options)
