"""The checkpoints behind published tables and shipped boards."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from shiftbench.data import fetch_file
from shiftbench.errors import InputError
from shiftbench.files import shipped_boards
from shiftbench.models.architecture import Preprocessing
from shiftbench.models.hubs import TorchvisionModel
from shiftbench.models.labels import Labels, imagenet_labels, plain_labels
from shiftbench.models.weights import TensorTree, read_weights

RESNET20_FILE = "resnet20-12fca82f.th"
RESNET20_URL = (
    "https://github.com/akamaster/pytorch_resnet_cifar10/raw/master/pretrained_models/"
    + RESNET20_FILE
)
RESNET20_CHECKSUM = "sha256:12fca82f0bebc4135bf1f32f6e3710e61d5108578464b84fd6d7f5c1b04036c8"
CIFAR10_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"
CIFAR_IMAGES = Preprocessing(size=32, resize=32, interpolation="bilinear", fixed_size=True)


@dataclass(frozen=True)
class StandardCheckpoint:
    architecture: str
    preprocessing: Preprocessing
    labels: Callable[[], Labels | None]
    read: Callable[[Path], TensorTree]
    """Takes the `models` folder of the data root."""


def _resnet20(folder: Path) -> TensorTree:
    return read_weights(fetch_file(RESNET20_URL, RESNET20_CHECKSUM, folder / RESNET20_FILE))


def _resnet20_of_six_classes(_: Path) -> TensorTree:
    """Shipped, and found by name: it does not depend on which training images a user has."""
    return read_weights(
        shipped_boards()["cifar10"] / "checkpoints/resnet20-six-classes.safetensors"
    )


def _robustbench(dataset: str, name: str, drive_id: str, folder: Path) -> TensorTree:
    path = folder / dataset / "corruptions" / f"{name}.pt"
    if not path.exists():
        raise InputError(
            f"RobustBench's checkpoint {name} has no direct link. Download "
            f"https://drive.google.com/file/d/{drive_id}/view in a browser and save it as {path}."
        )
    return read_weights(path)


def _cifar10_labels() -> Labels:
    return plain_labels(CIFAR10_CLASSES.split())


STANDARD_CHECKPOINTS = {
    "cifar10-resnet20": StandardCheckpoint("resnet20", CIFAR_IMAGES, _cifar10_labels, _resnet20),
    "cifar10-resnet20-six-classes": StandardCheckpoint(
        "resnet20",
        CIFAR_IMAGES,
        lambda: _cifar10_labels()[:6],
        _resnet20_of_six_classes,
    ),
    "cifar10-wrn-28-10": StandardCheckpoint(
        "wrn-28-10",
        CIFAR_IMAGES,
        _cifar10_labels,
        partial(_robustbench, "cifar10", "Standard", "1t98aEuzeTL8P7Kpd5DIrCoCL21BNZUhC"),
    ),
    "cifar100-resnext29": StandardCheckpoint(
        "resnext29",
        CIFAR_IMAGES,
        lambda: None,
        partial(
            _robustbench,
            "cifar100",
            "Hendrycks2020AugMix_ResNeXt",
            "1ocnHbvDdOBLvgNr6K7vEYL08hUdkD1Rv",
        ),
    ),
    "imagenet-resnet50": StandardCheckpoint(
        "resnet50",
        Preprocessing(size=224, resize=256, interpolation="bilinear", fixed_size=False),
        imagenet_labels,
        lambda _: TorchvisionModel("resnet50@IMAGENET1K_V1").state_dict(),
    ),
}
