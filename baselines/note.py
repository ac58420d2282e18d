"""Gong et al., "NOTE: Robust Continual Test-time Adaptation Against Temporal Correlation"
(NeurIPS 2022)."""

import math
from collections import Counter, defaultdict
from functools import partial
from random import Random
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

import shiftbench as sb

from .adabn import Moments, Restated, moments_of, values_per_channel
from .learner import Learner, Optimization, in_mode, train_only_affines
from .moment_layers import blend, detached, moments_per_image


def unbiased(moments: Moments, count: int) -> Moments:
    return Moments(moments.mean, moments.variance * (count / (count - 1)))


def shrink(values: Tensor, by: Tensor) -> Tensor:
    return values - values.clamp(-by, by)


class InstanceAwareNorm(Restated):
    """Follows an image's own moments as far as they lie beyond κ standard errors."""

    def __init__(self, bn: sb.BatchNorm, kappa: float, momentum: float) -> None:
        super().__init__(bn)
        self.state, self.kappa, self.momentum = self.source, kappa, momentum
        self.eval()

    def forward(self, x: Tensor, tail: sb.Tail = sb.NO_TAIL) -> Tensor:
        moments = self.state
        if self.training and (count := values_per_channel(x)) > 1:
            moments = unbiased(moments_of(x), count)
            self.state = blend(self.state, detached(moments), self.momentum)
        if (positions := x[0, 0].numel()) > 1:
            own, spread = unbiased(moments_per_image(x), positions), moments.variance + self.eps
            mean_slack = self.kappa * (spread / positions).sqrt()
            variance_slack = self.kappa * spread * math.sqrt(2 / (positions - 1))
            moments = Moments(
                moments.mean + shrink(own.mean - moments.mean, mean_slack),
                (moments.variance + shrink(own.variance - moments.variance, variance_slack)).relu(),
            )
        return self.normalise(x, moments, tail)


class BalancedReservoir:
    """Balanced over the predicted classes, and uniform over time within each."""

    def __init__(self, capacity: int, seed: int) -> None:
        self.capacity, self.random = capacity, Random(seed)
        self.by_class: defaultdict[int, list[Tensor]] = defaultdict(list)
        self.offered: Counter[int] = Counter()

    def images(self) -> list[Tensor]:
        return [image for images in self.by_class.values() for image in images]

    def offer(self, image: Tensor, label: int) -> None:
        self.offered[label] += 1
        own = self.by_class[label]
        if sum(sizes := [len(images) for images in self.by_class.values()]) >= self.capacity:
            if len(own) < (most := max(sizes)):
                largest = [images for images in self.by_class.values() if len(images) == most]
                self.random.choice(largest).pop(self.random.randrange(most))
            elif self.random.random() < len(own) / self.offered[label]:
                own.pop(self.random.randrange(most))
            else:
                return
        own.append(image.clone())  # a view would keep its whole batch alive


@sb.register("note")
class NOTE(Learner):
    """Instance-aware normalization, and entropy steps on a class-balanced memory."""

    predicts_per_image = True

    class Settings(Optimization):
        lr: Annotated[float, sb.Search(1e-5, 1e-2, log=True)] = Field(default=1e-4, ge=0)
        memory: int = Field(default=64, ge=1)
        update_every: int = Field(default=64, ge=1)
        """In images."""
        kappa: float = Field(default=4.0, ge=0)
        norm_momentum: Annotated[float, sb.Search(0.005, 0.5, log=True)] = Field(
            default=0.01, ge=0, le=1
        )

    def setup(self) -> None:
        settings = self.settings
        layer = partial(InstanceAwareNorm, kappa=settings.kappa, momentum=settings.norm_momentum)
        if not any(isinstance(module, sb.BatchNorm) for module in self.model.modules()):
            raise sb.NotApplicable("NOTE replaces BatchNorm layers, and the model has none.")
        self.layers, affines = train_only_affines(self.model, layer)
        self.optimizer = settings.optimizer_of(affines)
        self.memory = BalancedReservoir(settings.memory, self.seed)
        self.seen = 0

    def learn(self, obs: sb.Observation) -> Tensor:
        images, period = self.images(obs), self.settings.update_every
        # Cutting at the update points makes the answers independent of the batch size.
        cuts = range(period - self.seen % period, len(images), period)
        return torch.cat([self._answer(part) for part in images.tensor_split(list(cuts))])

    def _answer(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            probabilities = self.model(images).softmax(1)
        for image, label in zip(images, probabilities.argmax(1).tolist(), strict=True):
            self.memory.offer(image, label)
        self.seen += len(images)
        if self.seen % self.settings.update_every == 0:
            with in_mode(self.layers, training=True):
                remembered = self.model(torch.stack(self.memory.images())).softmax(1)
            self.descend(-(remembered * (remembered + 1e-6).log()).mean())
        return probabilities
