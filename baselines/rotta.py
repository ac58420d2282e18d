"""Yuan et al., "Robust Test-Time Adaptation in Dynamic Scenarios" (CVPR 2023)."""

import math
from collections import defaultdict
from functools import partial
from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

import shiftbench as sb

from .adabn import Restated, moments_of
from .learner import Learner, Optimization, in_mode, move_towards, train_only_affines
from .moment_layers import blend, detached
from .objectives import cross_entropy, largest_entropy
from .strong_augmentation import augment


class RobustNorm(Restated):
    """Stored statistics, which move a little towards each batch in train mode."""

    def __init__(self, bn: sb.BatchNorm, momentum: float) -> None:
        super().__init__(bn)
        self.state, self.momentum = self.source, momentum
        self.eval()

    def forward(self, x: Tensor, tail: sb.Tail = sb.NO_TAIL) -> Tensor:
        if not self.training:
            return self.normalise(x, self.state, tail)
        moments = blend(self.state, moments_of(x), self.momentum)
        self.state = detached(moments)
        return self.normalise(x, moments, tail)


class Item(NamedTuple):
    image: Tensor
    uncertainty: float
    """Entropy, as a share of ln K."""
    arrival: int


class Memory:
    """Balanced over the predicted classes. Old and uncertain images leave first."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.offered = capacity, 0
        self.by_class: defaultdict[int, list[Item]] = defaultdict(list)

    def items(self) -> list[Item]:
        return [item for label in sorted(self.by_class) for item in self.by_class[label]]

    def age(self, item: Item) -> float:
        """In units of the capacity."""
        return (self.offered - item.arrival) / self.capacity

    def offer(self, image: Tensor, label: int, uncertainty: float, classes: int) -> None:
        newcomer = Item(image, uncertainty, self.offered)
        sizes = {key: len(items) for key, items in self.by_class.items()}
        if sizes.get(label, 0) >= self.capacity / classes:
            admitted = self._evict([label], newcomer)
        elif sum(sizes.values()) >= self.capacity:
            largest = max(sizes.values())
            admitted = self._evict([key for key in sizes if sizes[key] == largest], newcomer)
        else:
            admitted = True
        if admitted:
            # A view would keep its whole batch alive.
            self.by_class[label].append(newcomer._replace(image=image.clone()))
        self.offered += 1

    def _badness(self, item: Item) -> float:
        return 1 / (1 + math.exp(-self.age(item))) + item.uncertainty

    def _evict(self, labels: list[int], newcomer: Item) -> bool:
        """Drop the worst of these classes, the last on a tie, if it is worse than the newcomer."""
        badness, label, index = max(
            (self._badness(item), label, index)
            for label in labels
            for index, item in enumerate(self.by_class[label])
        )
        if badness <= self._badness(newcomer):
            return False
        del self.by_class[label][index]
        if not self.by_class[label]:
            del self.by_class[label]
        return True


@sb.register("rotta")
class RoTTA(Learner):
    """A mean teacher that learns, statistics included, only from a class-balanced memory."""

    predicts_per_image = True

    class Settings(Optimization):
        memory: int = Field(default=64, ge=1)
        update_every: int = Field(default=64, ge=1)
        """In images."""
        norm_momentum: Annotated[float, sb.Search(0.01, 0.5, log=True)] = Field(
            default=0.05, ge=0, le=1
        )
        """α."""
        teacher_momentum: float = Field(default=0.999, ge=0, le=1)

    def setup(self) -> None:
        """`self.model` is the teacher."""
        self.student = sb.copy_model(self.model)
        layer = partial(RobustNorm, momentum=self.settings.norm_momentum)
        teachers_layers, self.teachers_affines = train_only_affines(self.model, layer)
        students_layers, self.affines = train_only_affines(self.student, layer)
        self.layers = teachers_layers + students_layers
        self.model.requires_grad_(False)
        self.optimizer = self.settings.optimizer_of(self.affines)
        self.memory = Memory(self.settings.memory)

    def learn(self, obs: sb.Observation) -> Tensor:
        images = self.images(obs)
        probabilities = self.model(images).softmax(1)
        entropies = -(probabilities * (probabilities + 1e-6).log()).sum(1)
        labels, largest = probabilities.argmax(1).tolist(), largest_entropy(probabilities)
        for image, label, nats in zip(images, labels, entropies.tolist(), strict=True):
            self.memory.offer(image, label, nats / largest, probabilities.shape[1])
            if self.memory.offered % self.settings.update_every == 0:
                self._update()
        return probabilities

    def _update(self) -> None:
        items = self.memory.items()
        images = torch.stack([item.image for item in items])
        ages = torch.tensor([self.memory.age(item) for item in items], device=self.device)
        with in_mode(self.layers, training=True):
            losses = cross_entropy(
                self.model(images), self.student(augment(images, self.generator))
            )
        self.descend((losses * (-ages).sigmoid()).mean())
        move_towards(self.teachers_affines, self.affines, self.settings.teacher_momentum)
