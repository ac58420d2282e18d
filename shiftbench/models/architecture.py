"""What a suite's `architecture` stands for."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from shiftbench.errors import InputError
from shiftbench.models.labels import Labels


@dataclass(frozen=True)
class Preprocessing:
    """The images that a model was trained on."""

    size: int
    """The side of the square crop."""
    resize: int
    """The shorter side, before the crop."""
    interpolation: str
    fixed_size: bool
    """Whether images of any other size are refused."""
    channels: int = 3


class Architecture(ABC):
    """Knowing these attributes takes no weights."""

    preprocessing: Preprocessing | None = None
    pretrained: bool = False
    """Whether it brings weights of its own, unless a suite says otherwise."""
    labels: Labels | None = None
    """The classes of those weights."""
    code: str | None = None
    """The fingerprint of a user's file."""

    @abstractmethod
    def build(self, classes: int, channels: int, pretrained: bool) -> nn.Module:
        """A map from [0,1] NCHW images to logits. A pretrained head may have other classes."""

    def simplify_head(self, model: nn.Module) -> None:  # noqa: B027
        """Once weights are in, make the model end in a single `nn.Linear` if it can."""


ALIASES = {"num_classes": "classes", "in_channels": "channels"}


@dataclass
class Factory(Architecture):
    """A function or class. It is passed `classes` and `channels` if it takes them."""

    name: str
    make: Callable[..., nn.Module]
    code: str | None = None

    def build(self, classes: int, channels: int, pretrained: bool) -> nn.Module:
        if isinstance(self.make, nn.Module) or not callable(self.make):
            raise InputError(f"{self.name} must be a function or class that makes the model.")
        signature = inspect.signature(self.make)
        takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        # A module without a constructor inherits one that has **kwargs and refuses them.
        takes_any &= not inspect.isclass(self.make)
        offered = {"classes": classes, "channels": channels}
        arguments = {k: v for k, v in offered.items() if takes_any or k in signature.parameters}
        arguments |= {k: offered[same] for k, same in ALIASES.items() if k in signature.parameters}
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise InputError(f"{self.name} is given only classes and channels: {error}.") from None
        model = self.make(**arguments)
        if not isinstance(model, nn.Module):
            raise InputError(f"{self.name} must return an nn.Module, not {type(model).__name__}.")
        return model
