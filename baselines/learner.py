"""What the methods that take gradient steps have in common."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

import shiftbench as sb

from .adabn import BatchStatistics, Restated, fallbacks

TOP_LAYERS = ("layer4", "blocks.9", "blocks.10", "blocks.11", "norm.")


class Optimization(sb.Settings):
    lr: Annotated[float, sb.Search(1e-5, 1e-2, log=True)] = Field(default=1e-3, ge=0)
    optimizer: Literal["adam", "sgd"] = "adam"
    nesterov: bool = True
    """For SGD, whose momentum is 0.9."""

    def optimizer_of(self, parameters: list[Tensor]) -> torch.optim.Optimizer:
        if self.optimizer == "adam":
            return torch.optim.Adam(parameters, self.lr, fused=True)
        optimizer = torch.optim.SGD(parameters, self.lr, 0.9, nesterov=self.nesterov, fused=True)
        for parameter in parameters:  # a masked first step would leave these uninitialized
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer


class Steps(Optimization):
    steps: int = Field(default=1, ge=1)
    """Updates per batch. The answer is the one from just before the last."""


def swap_batch_norms(model: nn.Module, layer: Callable[[sb.BatchNorm], nn.Module]) -> list[Any]:
    """`sb.replace_batch_norms`, for methods that also serve a model with none."""
    if any(isinstance(module, sb.BatchNorm) for module in model.modules()):
        return sb.replace_batch_norms(model, layer)
    return []


def train_only_affines(
    model: nn.Module, layer: Callable[[sb.BatchNorm], Restated], skip_top: bool = False
) -> tuple[list[Any], list[Tensor]]:
    """Swap the BatchNorms and freeze all but the norms' γ and β. Returns new layers and those."""
    kinds = (sb.BatchNorm, Restated, nn.GroupNorm, nn.LayerNorm)
    # Named before the swap, which can move a layer one level down.
    names = [name for name, module in model.named_modules() if isinstance(module, kinds)]
    layers = swap_batch_norms(model, layer)
    affines: list[Tensor] = []
    for name in names:
        if not (skip_top and (name == "norm" or any(top in name for top in TOP_LAYERS))):
            norm = next(m for m in model.get_submodule(name).modules() if isinstance(m, kinds))
            affines += norm.parameters(recurse=False)
    if not affines:
        where = " below the top layers, which skip_top leaves out" if skip_top and names else ""
        raise sb.NotApplicable(
            f"This agent needs BatchNorm, GroupNorm or LayerNorm with γ and β{where}."
        )
    model.requires_grad_(False)
    return layers, [affine.requires_grad_(True) for affine in affines]


@sb.captured
def compute_features_and_logits(agent: sb.Agent, images: Tensor) -> tuple[Tensor, Tensor]:
    """`sb.features_and_logits` of the agent's model, as one graph on a GPU."""
    return sb.features_and_logits(agent.model, images)


def move_towards(moved: Iterable[Tensor], goals: Iterable[Tensor], keeping: float) -> None:
    """One step of a moving average, in place."""
    get_ema_multi_avg_fn(keeping)(list(moved), list(goals), 0)


@torch.no_grad()
def overwrite(parameters: Iterable[Tensor], values: Iterable[Tensor]) -> None:
    torch._foreach_copy_(list(parameters), list(values))


@contextmanager
def in_mode(layers: list[Any], training: bool) -> Iterator[None]:
    """Switches these layers alone, so that dropout stays off, and then switches them back."""
    for layer in layers:
        layer.train(training)
    try:
        yield
    finally:
        for layer in layers:
            layer.train(not training)


class Learner(sb.Frozen):
    """Write `learn`. `self.model` is the network that answers, and a forward pass leaves it be."""

    learns_in_episodes: ClassVar[bool] = False
    """A few-shot episode is one batch, so an update after the answer would come too late."""
    optimizer: torch.optim.Optimizer

    @abstractmethod
    def learn(self, obs: sb.Observation) -> Tensor:
        """Adapt to a batch, and return its probabilities."""

    @torch.inference_mode(False)
    @torch.enable_grad()
    def act(self, obs: sb.Observation) -> Tensor:
        if "support_images" in obs and not self.learns_in_episodes:
            return self.predict(obs)
        return self.learn(obs).detach()

    @torch.no_grad()
    def predict(self, obs: sb.Observation) -> Tensor:
        return self.logits(obs).softmax(1)

    def descend(self, loss: Tensor, condition: Tensor | None = None) -> None:
        """Take one optimizer step, unless the scalar `condition` is false."""
        loss.backward()
        if condition is not None:
            # As under `GradScaler`, a fused optimizer then leaves weights and state unchanged.
            vars(self.optimizer)["found_inf"] = (~condition).float()
        self.optimizer.step()
        vars(self.optimizer).pop("found_inf", None)
        self.optimizer.zero_grad()


class BatchLearner(Learner):
    """A learner that normalises with each batch's statistics. Write `step`."""

    layers: list[Any]

    @abstractmethod
    def step(self, obs: sb.Observation) -> Tensor:
        """Make at most one update, and return the logits from before it."""

    def learn(self, obs: sb.Observation) -> Tensor:
        for _ in range(self.settings.steps):
            logits = self.step(obs)
        return logits.detach().softmax(1)

    def predict(self, obs: sb.Observation) -> Tensor:
        fell_back = [layer.fell_back for layer in self.layers]
        probabilities = super().predict(obs)
        for layer, before in zip(self.layers, fell_back, strict=True):
            layer.fell_back = before
        return probabilities

    def probes(self) -> Mapping[str, float]:
        return fallbacks(self.layers)


class AffineLearner(BatchLearner):
    """Trains the γ and β of every norm layer, and nothing else."""

    def setup(self) -> None:
        skip_top = getattr(self.settings, "skip_top", False)
        self.layers, self.affines = train_only_affines(self.model, BatchStatistics, skip_top)
        self.source_affines = [affine.detach().clone() for affine in self.affines]
        self.optimizer = self.settings.optimizer_of(self.affines)
        self.predicts_per_image = not self.layers

    def forget(self) -> None:
        """Go back to the source weights, without the cost of a new copy of the model."""
        overwrite(self.affines, self.source_affines)
        # Zeros equal a new optimizer's state, and keep the addresses that a CUDA graph holds.
        if state := [t for tensors in self.optimizer.state.values() for t in tensors.values()]:
            torch._foreach_zero_(state)
