"""Niu et al., "Towards Stable Test-Time Adaptation in Dynamic Wild World" (ICLR 2023)."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.utils import parameters_to_vector

import shiftbench as sb

from .learner import AffineLearner, overwrite
from .objectives import entropy, largest_entropy, mean_where


def load_vector(parameters: list[Tensor], vector: Tensor) -> None:
    """Copy the flat `vector` into `parameters`, in place."""
    parts = vector.split([parameter.numel() for parameter in parameters])
    overwrite(parameters, map(Tensor.view_as, parts, parameters))


@contextmanager
def uphill(parameters: list[Tensor], loss: Tensor, radius: float) -> Iterator[None]:
    """Move the parameters by `radius` along the gradient of `loss`, then put them back."""
    gradient = parameters_to_vector(torch.autograd.grad(loss, parameters, materialize_grads=True))
    here = parameters_to_vector(parameters).detach()
    load_vector(parameters, here + gradient * (radius / (gradient.norm() + 1e-12)))
    yield
    load_vector(parameters, here)


@sb.register("sar")
class SAR(AffineLearner):
    """Sharpness-aware steps on confident images, and a way back when entropy collapses."""

    class Settings(sb.Settings):
        lr: Annotated[float, sb.Search(1e-4, 1e-1, log=True)] = Field(default=1e-3, ge=0)
        steps: int = Field(default=1, ge=1)
        entropy_margin: float = Field(default=0.4, gt=0, le=1)
        """E₀, as a share of ln K."""
        radius: float = Field(default=0.05, ge=0)
        """ρ."""
        recover_below: float = Field(default=0.2, ge=0)
        """The moving average of the loss, in nats, at which the source weights come back."""
        keep_average: bool = False
        """Whether that average outlasts a recovery, as in the authors' code."""
        skip_top: bool = True

        def optimizer_of(self, parameters: list[Tensor]) -> torch.optim.Optimizer:
            return torch.optim.SGD(parameters, self.lr, momentum=0.9, foreach=True)

    def setup(self) -> None:
        super().setup()
        self.average = torch.full((), torch.nan, dtype=torch.float64, device=self.device)
        """NaN until there is a loss to average."""
        self.recoveries = torch.zeros((), dtype=torch.int64, device=self.device)
        # Gradients are zeroed and never dropped: momentum acts even if no image is reliable.
        for affine in self.affines:
            affine.grad = torch.zeros_like(affine)

    def probes(self) -> Mapping[str, Any]:
        return {**super().probes(), "recoveries": self.recoveries.clone()}

    @sb.captured
    def step(self, obs: sb.Observation) -> Tensor:
        logits = self.logits(obs)
        entropies = entropy(logits)
        margin = self.settings.entropy_margin * largest_entropy(logits)
        if sb.is_possibly_true(reliable := entropies < margin):
            with uphill(self.affines, mean_where(reliable, entropies), self.settings.radius):
                entropies = entropy(self.logits(obs))
                if sb.is_possibly_true(still_reliable := reliable & (entropies < margin)):
                    loss = mean_where(still_reliable, entropies)
                    loss.backward()
                    self._update_average(loss.detach().double(), still_reliable.any())
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)
        if sb.is_possibly_true(has_collapsed := self.average < self.settings.recover_below):
            self._recover(has_collapsed)
        return logits.detach()

    def _update_average(self, loss: Tensor, condition: Tensor) -> None:
        average = loss.where(self.average.isnan(), 0.9 * self.average + 0.1 * loss)
        self.average.copy_(average.where(condition, self.average))

    @torch.no_grad()
    def _recover(self, condition: Tensor) -> None:
        """Restore the source weights if `condition`. Momentum stays, as in the published code."""
        source, current = map(parameters_to_vector, (self.source_affines, self.affines))
        load_vector(self.affines, source.where(condition, current))
        self.recoveries += condition
        if not self.settings.keep_average:
            self.average.masked_fill_(condition, torch.nan)
