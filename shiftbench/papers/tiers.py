"""A tier: the datasets, budgets and settings with which the experiments run."""

import tomllib
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from shiftbench.errors import InputError, unknown_name
from shiftbench.files import StrPath
from shiftbench.papers.photo_network import Backbone
from shiftbench.settings import Settings

Values = dict[str, Any]
Task = tuple[str, str]
SHIPPED = ("cpu", "paper")


class Tuning(Settings):
    """A grid that every method gets, scored on source-side data with one seed."""

    grid: tuple[Values, ...] = ()
    task: Task | None = None
    rule: str = "Each method runs with its best."
    chosen: dict[str, Values] = Field(default_factory=dict)
    """By method, or for LEAD by `agent/split`, the entry that won."""


class Part(Settings):
    differences: str = ""
    """How it departs from the paper. Every table that uses it says so."""
    tuning: Tuning = Tuning()


class FewShotPart(Part):
    training: Values
    validated: bool = True
    episodes: int = Field(default=1000, ge=2)
    diagnostic_episodes: int = Field(default=1000, ge=2)


class TransferPart(Part):
    tasks: tuple[Task, ...] = Field(min_length=1)
    ablation_tasks: tuple[Task, ...] | None = None
    """By default, all."""
    table_seeds: int | None = Field(default=None, ge=1)
    """The most seeds for tables of all tasks."""
    source_training: Values
    adaptation: Values
    most_images: dict[Literal["source", "generator", "target"], int] = Field(default_factory=dict)
    other_baselines: dict[str, Values] = Field(default_factory=dict)
    """More rows of SHOT with BN, by their settings."""
    generator_epochs: int = Field(default=10, ge=1)
    backbone: Backbone = Backbone()
    whole_backbone: Backbone | None = None
    """For estimation shift against depth, if `backbone` has frozen blocks."""
    unknown_classes: tuple[int, ...] = ()


class Tier(Settings):
    name: str
    seeds: int = Field(ge=1)
    few_shot: dict[Literal["omniglot", "mini-imagenet", "tiered-imagenet"], FewShotPart]
    shot: dict[Literal["digits", "office31"], TransferPart]
    lead: dict[Literal["office-home", "office31", "visda"], TransferPart]
    timed: dict[Literal["conv4", "lenet", "resnet20", "resnet50"], tuple[int, int]]
    """The image side and batch size at which each network's cost is measured."""

    def untuned(self) -> "Tier":
        """With nothing chosen, so that no entry of a grid inherits from the winner."""
        values = self.model_dump()
        for part in (part for key in ("few_shot", "shot", "lead") for part in values[key].values()):
            part["tuning"]["chosen"] = {method: {} for method in part["tuning"]["chosen"]}
        return Tier.model_validate(values)


def read_tier(tier: StrPath, precision: str) -> Tier:
    """A shipped tier, or a `.toml` file like theirs. ResNets compute in `precision`."""
    path = Path(__file__).with_name(f"{tier}.toml") if tier in SHIPPED else Path(tier).expanduser()
    if path.suffix != ".toml":
        raise unknown_name("tier", str(tier), SHIPPED)
    Backbone.parse({"precision": precision}, "Option")
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the tier {path}: {error}") from None
    values = Tier.parse(values, str(path)).model_dump()
    for part in [*values["shot"].values(), *values["lead"].values()]:
        for backbone in filter(None, (part["backbone"], part["whole_backbone"])):
            backbone["precision"] = precision
    return Tier.parse(values, str(path))
