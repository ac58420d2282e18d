"""A user's folder of images."""

from pathlib import Path

from shiftbench.data.dataset import Dataset
from shiftbench.data.names import clean_name
from shiftbench.data.splitting import FileOptions, Names
from shiftbench.data.trees import Tree, open_trees, scan
from shiftbench.errors import InputError, unknown_name


class FolderOptions(FileOptions):
    path: Path
    domains: Names = ()
    """Those to read; by default all."""


def folder(root: Path, options: FolderOptions) -> Dataset:
    """Your images, as PATH/<domain>/[images/]<class>/* or PATH/<class>/*."""
    top = scan(options.path)
    trees = _domains(top.unwrapped())
    for name in options.domains:
        if name not in trees:
            raise unknown_name("domain", name, trees)
    tops = [trees[name] for name in sorted(set(options.domains))] or [top]
    dataset = open_trees(root, top.name, tops, trees, options, options.domains)
    if len(dataset.classes) < 2:
        raise InputError(
            f"{top.path} has only the class {dataset.classes[0]!r}. "
            "Expected <domain>/<class>/<image> or <class>/<image>."
        )
    return dataset


def _domains(top: Tree) -> dict[str, Tree]:
    flat = [tree for tree in top.branches if tree.holds_class_images]
    deep = [tree for tree in top.branches if not tree.images]
    if flat and deep:
        raise InputError(
            f"{flat[0].path} holds images, like a class, but {deep[0].path} holds only folders, "
            "like a domain. Use <domain>/<class>/<image> or <class>/<image> throughout."
        )
    if flat or not top.branches:
        named = top.path.parent if top.name.lower() == "images" else top.path
        return {clean_name(named.name): top}
    trees = {tree.name: tree for tree in top.branches}
    if len(trees) < len(top.branches):
        raise InputError(f"Two folders in {top.path} differ only in spaces or accent encoding.")
    return trees
