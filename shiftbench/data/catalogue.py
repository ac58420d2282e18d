"""The datasets that are known by name."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, get_type_hints

from shiftbench.data.dataset import Dataset
from shiftbench.errors import InputError
from shiftbench.registry import Registry
from shiftbench.settings import Settings


def _add_builtins() -> None:
    from shiftbench.data.own import arrays, factory, folder, manifest
    from shiftbench.data.published import adaptation, cifar, corrupted, digits, few_shot, omniglot
    from shiftbench.data.starter import starter_digits

    builtins: dict[str, Callable[..., Dataset]] = {
        "starter-digits": starter_digits,
        "cifar10": cifar.cifar10,
        "digits": digits.digits,
        "office31": adaptation.office31,
        "office-home": adaptation.office_home,
        "visda": adaptation.visda,
        "pacs": adaptation.pacs,
        "domainnet126": adaptation.domainnet126,
        "cifar10-c": corrupted.cifar10_c,
        "cifar100-c": corrupted.cifar100_c,
        "imagenet-c": corrupted.imagenet_c,
        "omniglot": omniglot.omniglot,
        "mini-imagenet": few_shot.mini_imagenet,
        "tiered-imagenet": few_shot.tiered_imagenet,
        "folder": folder.folder,
        "manifest": manifest.manifest,
        "arrays": arrays.arrays,
        "python": factory.python,
    }
    for name, opener in builtins.items():
        DATASETS.add(name, opener)


DATASETS: Registry[Callable[..., Dataset]] = Registry("dataset", _add_builtins)
"""Functions from the data folder to a `Dataset`. One that has options takes them as a second
parameter, `options`, annotated with a subclass of `Settings`."""


def open_dataset(spec: str | Mapping[str, Any], root: Path, suite_folder: Path) -> Dataset:
    """The dataset that a suite names, by a name or by a table of `name` and options.

    `root` is the data folder. Relative paths in options start from `suite_folder`.
    """
    values = {"name": spec} if isinstance(spec, str) else dict(spec)
    name = values.pop("name", None)
    if not isinstance(name, str):
        raise InputError('The dataset table needs a name, such as name = "folder".')
    factory = DATASETS.get(name)
    kind = get_type_hints(factory).get("options")
    options = (kind or Settings).parse(values, f"Dataset {name!r}")
    paths = {
        key: _absolute(suite_folder / value.expanduser())
        for key, value in options
        if isinstance(value, Path)
    }
    return factory(root, options.model_copy(update=paths)) if kind else factory(root)


def _absolute(path: Path) -> Path:
    # A link to a file is not followed: its neighbours are beside the link.
    # Before Python 3.13, `Path.resolve` raises RuntimeError for a symbolic link loop.
    return path.resolve() if path.is_dir() else Path(os.path.realpath(path.parent), path.name)
