"""An experiment: one measurement, described well enough to be stored and repeated."""

from abc import abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from uuid import uuid4

import numpy as np
import torch
from torch import nn

from shiftbench.agents.agent import Agent
from shiftbench.agents.factory import deploy, own_checkpoint
from shiftbench.agents.spec import AgentSpec, parse_agents
from shiftbench.data import ImageSet
from shiftbench.fingerprint import fingerprint
from shiftbench.settings import Settings

Precision = Literal["float32", "bfloat16"]
Measures = dict[str, Any]


@dataclass(frozen=True)
class Lab:
    """Where experiments find data, and what they compute on."""

    root: Path
    device: torch.device
    visit: str = field(default_factory=lambda: uuid4().hex)
    """Datasets stay open for one visit, so that a later call sees files that have changed."""

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    def deploy(self, spec: AgentSpec, model: nn.Module, source: ImageSet, seed: int) -> Agent:
        weights = None
        if spec.recipe:
            checkpoint = own_checkpoint(spec.recipe, model, source)
            weights = checkpoint.find_or_train(self.checkpoints, self.device)
        return deploy(spec, model, self.device, seed, source, weights)


class Experiment(Settings):
    agent: str
    settings: dict[str, Any] = {}  # noqa: RUF012

    def spec(self, **more: Any) -> AgentSpec:
        """The agent, with those of `more` that are settings of it."""
        known = parse_agents(self.agent)[0].values
        more = {key: value for key, value in more.items() if key in known}
        return parse_agents(self.agent, None, **(self.settings | more))[0]

    @property
    def description(self) -> dict[str, Any]:
        return {"kind": type(self).__name__, **self.model_dump(mode="json")}

    @property
    def key(self) -> str:
        # Without defaults, so that stored runs still match once a field has been added.
        return fingerprint(type(self).__name__, self.model_dump(mode="json", exclude_defaults=True))

    @property
    def training(self) -> str:
        """Experiments that agree in this may wait for each other's checkpoints."""
        return self.key

    @abstractmethod
    def data(self, lab: Lab) -> str:
        """The fingerprint of the images that it reads."""

    @abstractmethod
    def run(self, lab: Lab, seed: int) -> Measures:
        """Named results, as JSON."""


def joined(first: ImageSet, second: ImageSet) -> ImageSet:
    return ImageSet(
        np.concatenate([first.images, second.images]),
        np.concatenate([first.labels, second.labels]),
        fingerprint(first.fingerprint, second.fingerprint),
    )
