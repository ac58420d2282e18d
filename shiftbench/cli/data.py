"""The `data` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from shiftbench.cli.options import Data
from shiftbench.errors import InputError, StorageError, unknown_name

ACTIONS = ("list", "fetch", "check")
# Decoding all of ImageNet-C would take 700 GB.
CHECKED_BY_DEFAULT = {"imagenet-c": ["gaussian_noise-5"]}


def data(
    action: Annotated[str, Argument(metavar="[list|fetch|check]")] = "list",
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="A dataset; for check, also your own path.")
    ] = None,
    domains: Annotated[
        list[str] | None,
        Option("--domain", metavar="D", help="Check only this domain. Repeatable."),
    ] = None,
    data: Data = None,
) -> None:
    """List datasets, download one, or check that one can be read."""
    from shiftbench.files import data_root

    root = data_root(data)
    if action not in ACTIONS:
        raise unknown_name("action", action, ACTIONS)
    if action == "list":
        _list(root)
    elif name is None:
        raise InputError(f"Name a dataset, as in: shiftbench data {action} cifar10")
    elif action == "fetch":
        _fetch(name, root)
    else:
        raise Exit(0 if _check(name, domains or CHECKED_BY_DEFAULT.get(name), root) else 1)


def _list(root: Path) -> None:
    from shiftbench.data.published.fetching import RELEASES, missing_assets

    print(f"Datasets in {root}:")
    for name in sorted(RELEASES):
        missing = missing_assets(name, root)
        how = "fetch downloads" if all(a.downloadable for a in missing) else "fetch by hand:"
        status = f"{how} {', '.join(asset.name for asset in missing)}" if missing else "present"
        print(f"  {name:15}  {status}")


def _fetch(name: str, root: Path) -> None:
    from shiftbench.data import DATASETS
    from shiftbench.data.published.fetching import RELEASES, fetch_dataset

    DATASETS.get(name)
    if name in RELEASES:
        fetch_dataset(name, root)
    print(f"{name} is in {root}." if name in RELEASES else f"{name} has nothing to fetch.")


def _check(name: str, domains: list[str] | None, root: Path) -> bool:
    """Read every part, as a run would but without downloading, and print what it holds."""
    from shiftbench.data import DATASETS, describe_path, open_dataset
    from shiftbench.data.download import offline

    is_path = name not in DATASETS.names() and (Path(name).exists() or bool({*"./\\"} & {*name}))
    problems: list[str] = []
    with offline():
        dataset = open_dataset(describe_path(name) if is_path else name, root, Path())
        for domain in domains or ():
            if domain not in dataset.domains:
                raise unknown_name("domain", domain, dataset.domains)
        print(f"{len(dataset.classes):,} classes")
        width = max(map(len, dataset.domains))
        for domain, split in dataset.loaders:
            if domains and domain not in domains:
                continue
            try:
                part = dataset.part(domain, split)
            except StorageError:
                raise
            except InputError as error:
                # Parts that are read together fail together, and trying again can take long.
                if str(error) in problems:
                    break
                problems.append(str(error))
                status = "cannot be read"
            else:
                shape = "x".join(map(str, part.images.shape[1:]))
                status = f"{len(part):9,} images  {shape}  {part.fingerprint}"
            print(f"  {domain:{width}}  {split}  {status}")
    for problem in problems:
        print(problem)
    return not problems
