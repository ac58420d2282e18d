"""A suite's `[models.X]` table."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    Field,
    PositiveFloat,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from shiftbench.errors import InputError, unknown_name
from shiftbench.models.catalogue import user_file
from shiftbench.models.hubs import HUBS
from shiftbench.models.standard import STANDARD_CHECKPOINTS, StandardCheckpoint
from shiftbench.models.training import Training
from shiftbench.settings import Settings


class SourceModel(Settings):
    """Checkpoints store these settings, so a new one's default must keep what they meant."""

    architecture: str
    """A known name, `timm:NAME`, `torchvision:NAME[@WEIGHTS]` or `file.py:factory`."""
    domain: str
    """The domain that it is trained on, and that corruptions apply to unless they name another."""
    classes: tuple[str, ...] | None = Field(default=None, min_length=2)
    """In the order of its logits; by default all of the dataset's."""
    weights: str | None = Field(default=None, min_length=1)
    """A file, or the name of a standard checkpoint."""
    pretrained: bool | None = None
    """Whether the architecture brings its own weights. By default, only a hub's does."""
    head_classes: Literal["imagenet"] | tuple[str, ...] | None = None
    """The classes that the given weights were trained on, in the order of their logits."""
    fine_tune: str | None = None
    """Train a new head with "all" layers, the "head" alone, the "batch-norms", or a named module
    and later ones."""
    training: Training = Training()
    seed: int = Field(default=0, ge=0)
    mean: tuple[float, ...] | None = Field(default=None, min_length=1)
    """Subtracted from the [0,1] images: one value, or one per channel."""
    std: tuple[PositiveFloat, ...] | None = Field(default=None, min_length=1)
    """Divides the images after `mean` is subtracted."""

    @property
    def is_from_hub(self) -> bool:
        return self.architecture.partition(":")[0] in HUBS

    @property
    def brings_weights(self) -> bool:
        if self.pretrained is not None:
            return self.pretrained
        return self.weights is None and self.is_from_hub

    @property
    def from_scratch(self) -> bool:
        return self.weights is None and not self.brings_weights

    @property
    def needs_training(self) -> bool:
        return self.from_scratch or self.fine_tune is not None

    @property
    def standard(self) -> StandardCheckpoint | None:
        return STANDARD_CHECKPOINTS.get(self.weights or "")

    @property
    def weights_file(self) -> Path | None:
        return Path(self.weights).expanduser() if self.weights and not self.standard else None

    @property
    def files(self) -> list[Path]:
        """The files that it names. Relative ones start from the suite's folder."""
        return [file for file in (user_file(self.architecture), self.weights_file) if file]

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _wrap_scalar(cls, value: Any) -> Any:
        return (value,) if isinstance(value, int | float) else value

    @model_serializer(mode="wrap")
    def _omit_unset_normalization(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Omit `mean` and `std` if unset, because the serialized table names checkpoints."""
        values = serialize(self)
        return {k: v for k, v in values.items() if v is not None or k not in ("mean", "std")}

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if (self.mean is None) != (self.std is None):
            raise InputError("mean and std must be given together.")
        if self.mean and self.std and min(self.mean) > 1:
            raise InputError(
                f"mean and std apply to images in [0,1], got mean = {list(self.mean)}. "
                "Divide both by 255."
            )
        if self.weights_file and not self.weights_file.suffix and "/" not in str(self.weights):
            raise unknown_name("standard checkpoint", str(self.weights), STANDARD_CHECKPOINTS)
        if self.standard and self.standard.architecture != self.architecture:
            raise InputError(f'{self.weights} needs architecture = "{self.standard.architecture}".')
        if self.pretrained and self.weights:
            raise InputError("Give either weights or pretrained = true, not both.")
        if self.pretrained and ":" not in self.architecture:
            raise InputError(f"{self.architecture} brings no weights of its own. Give weights.")
        if self.from_scratch and self.fine_tune is not None:
            raise InputError("fine_tune needs weights to start from. Give some, or remove it.")
        if self.needs_training and self.head_classes is not None:
            raise InputError("head_classes describes a given head, but this model trains its own.")
        if not self.needs_training and (self.training != Training() or self.seed):
            raise InputError(
                "This model's weights are used as they are, so training and seed have no effect. "
                "Remove them, or set fine_tune."
            )
        return self
