"""The agent contract."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from inspect import isfunction
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from shiftbench import settings as base
from shiftbench.agents.copying import independent_copy
from shiftbench.agents.norms import BatchNorm, replace_batch_norms
from shiftbench.agents.prototypes import prototype_logits
from shiftbench.compute import seeded
from shiftbench.data import ImageSet
from shiftbench.errors import NotApplicable
from shiftbench.fast.accelerate import accelerate
from shiftbench.fast.capture import captured, release_graphs
from shiftbench.models.anatomy import as_input, device_of, features_and_logits
from shiftbench.models.copying import Copier, copy_model
from shiftbench.models.standardize import standardize_model

Observation = Mapping[str, Any]
GUARANTEES = ("adapts", "predicts_per_image", "uncaptured_state")
"""Class attributes that let the harness skip work. They hold only for the code that states them."""


class Recipe(base.Settings):
    """How an agent turns the source model into a checkpoint of its own.

    Its fields are settings of the agent too. Both methods run under `training_seed`.
    """

    accelerated: ClassVar[bool] = True
    """As for an agent, of the model that `train` receives."""
    training_seed: int = Field(default=0, ge=0)

    def build(self, model: nn.Module) -> nn.Module:
        """The architecture to train, made from a copy of the source model."""
        return model

    @abstractmethod
    def train(self, model: nn.Module, source: ImageSet) -> None:
        """Train in place what `build` returned."""

    def freeze(self, model: nn.Module) -> None:
        """Switch off whatever the trained model would adapt by itself in eval mode."""


class Agent(ABC):
    """Write `act`. Create any state in `setup`, and the inherited `reset` is complete.

    Attributes:
        model: This agent's own copy of the source model or of its checkpoint, in eval mode.
        settings: An instance of `Settings`.
        generator: A CPU generator that restarts from `seed` at every reset.
    """

    Settings: ClassVar[Any] = base.Settings
    """A subclass of `sb.Settings` that declares the agent's settings."""
    Recipe: ClassVar[Any] = None
    """A subclass of `sb.Recipe`, if the agent deploys a checkpoint of its own."""
    few_shot: ClassVar[bool] = False
    """Whether `act` uses the support set, as `logits` does. If not, it skips few-shot streams."""
    adapts: ClassVar[bool] = True
    """False if no answer depends on other images, so that the agent is its own frozen form."""
    controls: ClassVar[tuple[str, ...]] = ()
    """Agents that are shown beside this one because they lack only the idea under test."""
    accelerated: ClassVar[bool] = True
    """False keeps the model's own class and forward pass, and records no CUDA graph."""
    uncaptured_state: ClassVar[tuple[str, ...]] = ()
    """Attributes that no `sb.captured` method uses, and that may thus change between its calls."""
    predicts_per_image: bool = False
    """True if `predict` gives an image the same answer in any batch. A window then costs less."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Withdraw each guarantee that was declared before a method or recipe was added."""
        super().__init_subclass__(**options)
        for name in GUARANTEES:
            for ancestor in cls.__mro__:
                members = vars(ancestor)
                if name in members:
                    break
                if "Recipe" in members or any(map(isfunction, members.values())):
                    setattr(cls, name, getattr(Agent, name))
                    break

    def __init__(
        self,
        model: nn.Module,
        *,
        device: torch.device | None = None,
        seed: int = 0,
        settings: base.Settings | None = None,
        source: ImageSet | None = None,
    ) -> None:
        self.device = device or device_of(model)
        self.seed = seed
        self.settings: Any = self.Settings() if settings is None else settings
        self.model = standardize_model(copy_model(model).to(self.device))
        if self.accelerated:
            accelerate(self.model)
        self.generator = torch.Generator().manual_seed(seed)
        if source is not None:
            with seeded(seed, self.device):
                self.prepare(source)
        self._deployed = dict(vars(self))
        Agent.reset(self)

    @abstractmethod
    def act(self, obs: Observation) -> Any:
        """Class probabilities [B,K], or [B,K+1] with *unknown* last. Adapt here too."""

    @torch.inference_mode(False)
    def predict(self, obs: Observation) -> Any:
        """Answer as `act` does, but change nothing. By default a throw-away copy acts."""
        try:
            copy = independent_copy(self, sharing=[self._deployed])
        except TypeError as error:
            raise NotApplicable(
                f"This needs answers without adaptation, and the agent cannot be copied: {error}. "
                "Write predict(self, obs)."
            ) from None
        with seeded(self.seed, self.device):
            return copy.act(obs)

    def setup(self) -> None:  # noqa: B027
        """Change `self.model` and create state. Runs at deployment and after every reset."""

    @torch.inference_mode(False)  # copies made in inference mode could never be trained
    def reset(self) -> None:
        """Go back to the state at deployment: drop every attribute, then run `setup` afresh."""
        deployed = self._deployed
        release_graphs(self)
        vars(self).clear()
        vars(self).update(
            Copier(copies_captured_variables=False).copy(deployed), _deployed=deployed
        )
        with seeded(self.seed, self.device):
            self._set_up()

    def _set_up(self) -> None:
        self.setup()

    def images(self, obs: Observation) -> Tensor:
        """The observed images as the model takes them: float in [0,1], on its device."""
        return as_input(obs["images"], self.device)

    def logits(self, obs: Observation) -> Tensor:
        """The model's logits. In a few-shot episode, those of a prototype classifier.

        The support and then the queries pass through the model as one batch.
        """
        if "support_images" not in obs:
            return self.model(self.images(obs))
        support = as_input(obs["support_images"], self.device)
        labels = torch.as_tensor(obs["support_labels"], device=self.device)
        features, _ = features_and_logits(self.model, torch.cat([support, self.images(obs)]))
        return prototype_logits(features[: len(support)], labels, features[len(support) :])

    def probes(self) -> Mapping[str, float]:
        """Named numbers to store with the trace. The harness asks after every batch."""
        return {}

    # Overriding one of the hooks below declares the access that it gives.

    def prepare(self, source: ImageSet) -> None:  # noqa: B027
        """Source access: runs once, before `setup`. What it stores survives resets."""

    def fit(self, images: Tensor) -> None:  # noqa: B027
        """Offline access: receives all of the stream's uint8 images, shuffled, before `act`."""

    def on_shift(self) -> None:  # noqa: B027
        """Oracle access: runs before a batch in which a new domain begins."""


class Frozen(Agent):
    """Answers with one forward pass, and takes no gradient steps."""

    few_shot = True

    @torch.inference_mode(False)  # in which layers would create state that is read-only later
    @torch.no_grad()
    @captured
    def act(self, obs: Observation) -> Tensor:
        return self.logits(obs).softmax(1)

    def predict(self, obs: Observation) -> Any:
        # Layers that adapt do so in the forward pass, and an `act` of its own may keep state.
        if self.adapts or type(self).act is not Frozen.act:
            return super().predict(obs)
        with seeded(self.seed, self.device):
            return self.act(obs)


class NormAgent(Frozen):
    """An agent that is only a layer: write `make_layer`. By `setup`, they are `self.layers`."""

    @abstractmethod
    def make_layer(self, bn: BatchNorm) -> nn.Module:
        """The module that replaces this BatchNorm. It keeps the mode that it is returned in."""

    def _set_up(self) -> None:
        self.layers: list[Any] = replace_batch_norms(self.model, self.make_layer)
        self.setup()


def read_probes(agent: Agent) -> dict[str, float]:
    return {str(name): float(value) for name, value in agent.probes().items()}


def overrides(agent: type[Agent], method: str) -> bool:
    return getattr(agent, method) is not getattr(Agent, method)
