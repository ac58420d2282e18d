"""The AdaBN family: BatchNorm with statistics from the stream. No gradients, no source images.

Li et al., "Revisiting Batch Normalization for Practical Domain Adaptation" (2016); Schneider et
al., "Improving robustness against common corruptions by covariate shift adaptation" (2020).
Variances are biased throughout, and a batch updates the estimate before it is normalised.
"""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

import shiftbench as sb


class Moments(NamedTuple):
    mean: Tensor
    variance: Tensor


def moments_of(x: Tensor) -> Moments:
    """Per channel, over the batch and all positions."""
    means, variances = sb.per_image_moments(x.float())
    mean = means.mean(0)
    return Moments(mean, (variances + (means - mean).square()).mean(0))


def mix(a: Moments, b: Moments, weight: Tensor | float) -> Moments:
    """The moments of a mixture that gives `weight` to `b`."""
    between = weight * (1 - weight) * (a.mean - b.mean).square()
    return Moments(a.mean.lerp(b.mean, weight), a.variance.lerp(b.variance, weight) + between)


class Restated(nn.Module):
    """A BatchNorm's γ and β, applied with the moments that `estimate` returns."""

    any_layout = True

    def __init__(self, bn: sb.BatchNorm) -> None:
        super().__init__()
        if bn.running_mean is None or bn.running_var is None:
            raise sb.NotApplicable("This agent needs BatchNorm layers that store statistics.")
        self.weight, self.bias = map(nn.Parameter, sb.affine_of(bn))
        self.source = Moments(bn.running_mean, bn.running_var)
        self.eps = bn.eps
        self.fell_back = self.is_frozen = False

    def estimate(self, x: Tensor) -> Moments | None:
        """None if the estimate would rest on fewer than two values per channel."""
        raise NotImplementedError

    def forward(self, x: Tensor, tail: sb.Tail = sb.NO_TAIL) -> Tensor:
        estimate = self.estimate(x)
        self.note_fallback(estimate is None)
        return self.normalise(x, estimate or self.source, tail)

    def normalise(self, x: Tensor, moments: Moments, tail: sb.Tail) -> Tensor:
        """Apply [C] or [B,C] moments, and then γ and β."""
        slope = self.weight * (moments.variance + self.eps).rsqrt()
        offset = torch.addcmul(self.bias, slope, moments.mean, value=-1)
        return sb.scale_and_shift(x, slope, offset, tail)

    def note_fallback(self, fell_back: bool) -> None:
        if fell_back != self.fell_back:  # setting a module's attribute is slow
            self.fell_back = fell_back


def values_per_channel(x: Tensor) -> int:
    return x.numel() // x.shape[1]


class BatchStatistics(Restated):
    """Uses this batch alone. Gradients flow through its moments."""

    def forward(self, x: Tensor, tail: sb.Tail = sb.NO_TAIL) -> Tensor:
        self.note_fallback(values_per_channel(x) < 2)
        if self.fell_back:
            return self.normalise(x, self.source, tail)
        return sb.batch_normalize(x, self.weight, self.bias, self.eps, tail)


class RunningMoments(Restated):
    """Keeps moments across batches. They change in place, unless `is_frozen`."""

    def __init__(self, bn: sb.BatchNorm) -> None:
        super().__init__(bn)
        self.state = Moments(*(moment.clone() for moment in self.source))

    def update_state(self, x: Tensor, weight: Tensor | float) -> Moments:
        """Return the state mixed with the moments of `x`, which get `weight`."""
        # Autograd keeps its inputs, which the update would overwrite.
        state = Moments(*map(Tensor.clone, self.state)) if x.requires_grad else self.state
        moments = mix(state, moments_of(x), weight)
        for stored, moment in zip(self.state, moments, strict=True) if not self.is_frozen else ():
            stored.copy_(moment.detach())
        return moments


class Cumulative(RunningMoments):
    def __init__(self, bn: sb.BatchNorm) -> None:
        super().__init__(bn)
        self.image_count = self.state.mean.new_zeros((), dtype=torch.int64)
        self.is_empty = True

    def estimate(self, x: Tensor) -> Moments | None:
        is_single_value = self.is_empty and values_per_channel(x) < 2
        if not self.is_frozen:
            image_count = self.image_count.add_(len(x))
            if self.is_empty:
                self.is_empty = False
        else:
            image_count = self.image_count + len(x)
        moments = self.update_state(x, torch.div(len(x), image_count))
        return None if is_single_value else moments


class MovingAverage(RunningMoments):
    def __init__(self, bn: sb.BatchNorm, momentum: float) -> None:
        super().__init__(bn)
        self.momentum = momentum

    def estimate(self, x: Tensor) -> Moments | None:
        return self.update_state(x, 1 - (1 - self.momentum) ** (len(x) / 64))


class WithPrior(Restated):
    def __init__(self, bn: sb.BatchNorm, prior: float) -> None:
        super().__init__(bn)
        self.prior = prior

    def estimate(self, x: Tensor) -> Moments | None:
        if self.prior == 0 and values_per_channel(x) < 2:
            return None
        weight, batch = len(x) / (self.prior + len(x)), moments_of(x)
        return Moments(*(s.lerp(b, weight) for s, b in zip(self.source, batch, strict=True)))


def fallbacks(layers: Iterable[Any]) -> dict[str, float]:
    return {"layers_on_source_statistics": sum(layer.fell_back for layer in layers)}


class StatisticsAgent(sb.NormAgent):
    def predict(self, obs: sb.Observation) -> Any:
        if type(self).__module__ != __name__:  # a subclass may keep state of its own
            return super().predict(obs)
        fell_back = [layer.fell_back for layer in self.layers]
        for layer in self.layers:
            vars(layer).update(is_frozen=True)
        try:
            return self.act(obs)
        finally:
            for layer, previous in zip(self.layers, fell_back, strict=True):
                vars(layer).update(is_frozen=False, fell_back=previous)

    def probes(self) -> Mapping[str, float]:
        return fallbacks(self.layers)


@sb.register("adabn")
class AdaBN(StatisticsAgent):
    """Statistics of every image seen so far. It never forgets."""

    def make_layer(self, bn: sb.BatchNorm) -> nn.Module:
        return Cumulative(bn)


@sb.register("adabn-ema")
class AdaBNMovingAverage(StatisticsAgent):
    """A moving average of batch statistics, starting from the source's."""

    class Settings(sb.Settings):
        momentum: Annotated[float, sb.Search(0.02, 0.9, log=True)] = Field(default=0.1, gt=0, lt=1)
        """The weight of the latest 64 images, whatever the batch size."""

    def make_layer(self, bn: sb.BatchNorm) -> nn.Module:
        return MovingAverage(bn, self.settings.momentum)


@sb.register("adabn-prior")
class AdaBNPrior(StatisticsAgent):
    """This batch's statistics, shrunk towards the source's."""

    class Settings(sb.Settings):
        prior: Annotated[float, sb.Search(2, 512, log=True)] = Field(default=16, ge=0)
        """How many images the source statistics count as."""

    def make_layer(self, bn: sb.BatchNorm) -> nn.Module:
        return WithPrior(bn, self.settings.prior)


@sb.register("ptbn")
class PredictionTimeBN(StatisticsAgent):
    """This batch's statistics alone: the "BN" or "Norm" row of published tables."""

    def make_layer(self, bn: sb.BatchNorm) -> nn.Module:
        return BatchStatistics(bn)
