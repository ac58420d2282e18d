"""Architectures by name: built in, installed, from a hub or from a user's file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from shiftbench.errors import InputError, unknown_name
from shiftbench.models.architecture import Architecture, Factory, Preprocessing
from shiftbench.models.conv4 import conv4
from shiftbench.models.digit_nets import dtn, lenet
from shiftbench.models.hubs import HUBS
from shiftbench.models.labels import match_classes
from shiftbench.models.resnets import resnet10, resnet20, resnet50
from shiftbench.models.resnext import resnext29
from shiftbench.models.wide_resnet import wrn_28_10
from shiftbench.registry import Registry
from shiftbench.source_code import file_fingerprint
from shiftbench.user_code import load_object

MODELS: Registry[Callable[..., nn.Module]] = Registry("model")
"""Functions from `classes` and `channels` to a module that maps [0,1] NCHW images to logits."""
MODELS.add("conv4", conv4)
MODELS.add("dtn", dtn)
MODELS.add("lenet", lenet)
MODELS.add("resnet10", resnet10)
MODELS.add("resnet20", resnet20)
MODELS.add("resnet50", resnet50)
MODELS.add("resnext29", resnext29)
MODELS.add("wrn-28-10", wrn_28_10)


def user_file(architecture: str) -> Path | None:
    """The file of `file.py:factory`, as it is written."""
    file = architecture if architecture.endswith(".py") else architecture.rpartition(":")[0]
    return Path(file).expanduser() if file.endswith(".py") else None


def find_architecture(name: str, base_folder: Path) -> Architecture:
    if file := user_file(name):
        factory = load_object(name, base_folder)
        return Factory(name, factory, code=file_fingerprint(base_folder / file))
    hub, colon, model = name.partition(":")
    if not colon:
        try:
            return Factory(name, MODELS.get(name))
        except InputError as error:
            raise InputError(
                f"{error} Or write timm:NAME, torchvision:NAME or file.py:factory."
            ) from None
    if hub not in HUBS:
        raise unknown_name("model hub", hub, HUBS)
    return HUBS[hub](model)


@dataclass(frozen=True)
class ModelDescription:
    preprocessing: Preprocessing | None
    """None if the architecture does not say: built-in ones, and users' files."""
    pretrained: bool
    covers_classes: bool
    """Whether its own head has one logit for each of the classes, by name."""
    mismatch: str | None
    """Why it does not, in a sentence."""


def describe_model(
    architecture: str, dataset_classes: Sequence[str], base_folder: Path
) -> ModelDescription:
    """What a suite has to know about an architecture. Nothing is downloaded.

    If `covers_classes`, a `[models.X]` table needs only `architecture` and `domain`. If it is
    `pretrained` but does not cover them, add `fine_tune` and `training`. Otherwise add `training`
    to train it from scratch, or `weights`.
    """
    found = find_architecture(architecture, base_folder)
    mismatch = None
    if found.labels is None:
        mismatch = "It has no trained head with named classes."
    else:
        try:
            match_classes(dataset_classes, found.labels)
        except InputError as error:
            mismatch = str(error)
    return ModelDescription(found.preprocessing, found.pretrained, mismatch is None, mismatch)
