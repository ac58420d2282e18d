"""Getting every file of a published dataset."""

from pathlib import Path

from shiftbench.data.published import adaptation, cifar, corrupted, digits, few_shot, omniglot
from shiftbench.data.published.release import Asset, Release
from shiftbench.errors import InputError

RELEASES: dict[str, tuple[Release, ...]] = {
    "digits": tuple(digits.RELEASES.values()),
    "cifar10-c": (corrupted.CIFAR10_C, cifar.CIFAR10.release),
    "cifar100-c": (corrupted.CIFAR100_C, cifar.CIFAR100.release),
} | {
    release.name: (release,)
    for release in (
        cifar.CIFAR10.release,
        corrupted.IMAGENET_C,
        omniglot.OMNIGLOT,
        few_shot.MINI_IMAGENET,
        few_shot.TIERED_IMAGENET,
        adaptation.OFFICE31,
        adaptation.OFFICE_HOME,
        adaptation.VISDA,
        adaptation.PACS,
        adaptation.DOMAINNET126,
    )
}


def missing_assets(name: str, root: Path) -> list[Asset]:
    return [asset for release in RELEASES[name] for asset in release.missing(root)]


def fetch_dataset(name: str, root: Path) -> None:
    """Download and unpack all that can be had, then report all that could not."""
    problems = []
    for release in RELEASES[name]:
        for asset in release.missing(root):
            try:
                for wanted in asset.provides:
                    release.find(root, wanted, allow_large=True)
            except InputError as error:
                problems.append(str(error))
    if problems:
        raise InputError("\n".join(problems))
