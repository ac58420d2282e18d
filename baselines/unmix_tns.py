"""Tomar et al., "Un-Mixing Test-Time Normalization Statistics: Combatting Label Temporal
Correlation" (ICLR 2024)."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

import shiftbench as sb

from .adabn import Moments, Restated
from .learner import in_mode
from .moment_layers import moments_per_image

SPREAD = 0.5
"""α: the share of the source variance that starts out between the components."""
TEMPERATURE = 0.07


class UnMixNorm(Restated):
    """Keeps several [J,C] sets of moments, and moves only those that an image is like."""

    def __init__(
        self,
        bn: sb.BatchNorm,
        components: int,
        reference_batch: int,
        generator: torch.Generator,
        centred: bool = False,
    ) -> None:
        super().__init__(bn)
        mean, variance = self.source
        self.means, self.variances = mean.repeat(components, 1), variance.repeat(components, 1)
        if components > 1:
            noise = torch.randn(self.means.shape, generator=generator).to(mean.device)
            if centred:
                noise -= noise.mean(0)
            self.means += (
                math.sqrt(SPREAD * components / (components - 1)) * variance.sqrt() * noise
            )
            self.variances *= 1 - SPREAD
        self.momentum = 0.1 if bn.momentum is None else bn.momentum
        self.reference_batch, self.largest_batch = reference_batch, 0

    @property
    def rate(self) -> float:
        return 1 - (1 - self.momentum) ** (self.largest_batch / self.reference_batch)

    def forward(self, x: Tensor, tail: sb.Tail = sb.NO_TAIL) -> Tensor:
        own = moments_per_image(x)
        likeness = F.normalize(own.mean.detach()) @ F.normalize(self.means).T
        shares = (likeness / TEMPERATURE).softmax(1)[:, :, None]
        mean_moves = shares * (own.mean[:, None] - self.means)
        variance_moves = shares * (own.variance[:, None] - self.variances)
        means = self.means + mean_moves
        mean = means.mean(1)
        variance = (self.variances + variance_moves + (means - mean[:, None]).square()).mean(1)
        if self.training:
            self.largest_batch = max(self.largest_batch, len(x))
            self.means.add_(mean_moves.detach().mean(0), alpha=self.rate)
            self.variances.add_(variance_moves.detach().mean(0), alpha=self.rate)
        return self.normalise(x, Moments(mean, variance), tail)


@sb.register("unmix-tns")
class UnMixTNS(sb.Frozen):
    """Normalises each image as if its batch were diverse, from a mixture of running moments."""

    predicts_per_image = True

    class Settings(sb.Settings):
        components: int = Field(default=16, ge=1)
        reference_batch: Annotated[int, sb.Search(4, 128, log=True)] = Field(default=64, ge=1)
        """B₀: the batch size at which the components move at the BatchNorm's own momentum."""
        centred: bool = False
        """Start with the source's mean exactly. The authors' draw misses it by about 0.18 σ."""

    def setup(self) -> None:
        def on_maps(module: nn.Module) -> bool:
            return isinstance(module, sb.BatchNorm) and not isinstance(module, nn.BatchNorm1d)

        def make_layer(bn: sb.BatchNorm) -> nn.Module:
            return UnMixNorm(
                bn, settings.components, settings.reference_batch, self.generator, settings.centred
            )

        settings = self.settings
        if not any(map(on_maps, self.model.modules())):
            raise sb.NotApplicable("UnMix-TNS replaces BatchNorm2d layers, and the model has none.")
        self.layers = sb.replace_batch_norms(self.model, make_layer, on_maps)

    def predict(self, obs: sb.Observation) -> Tensor:
        with in_mode(self.layers, training=False):
            return self.act(obs)
