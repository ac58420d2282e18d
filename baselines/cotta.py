"""Wang et al., "Continual Test-Time Domain Adaptation" (CVPR 2022)."""

import torch
from pydantic import Field
from torch import Tensor

import shiftbench as sb

from .adabn import BatchStatistics
from .learner import BatchLearner, Steps, move_towards, swap_batch_norms
from .objectives import cross_entropy, symmetric_cross_entropy
from .strong_augmentation import augment


@sb.register("cotta")
class CoTTA(BatchLearner):
    """A mean teacher that averages views when unsure. A few weights go back after each step."""

    class Settings(Steps):
        gate: float = Field(default=0.92, ge=0)
        """Views are averaged if the source weights' mean confidence on the batch is below this."""
        views: int = Field(default=32, ge=1)
        restore_rate: float = Field(default=0.01, ge=0, le=1)
        teacher_momentum: float = Field(default=0.999, ge=0, le=1)
        symmetric: bool = False
        """Whether the cross-entropy runs both ways, as on ImageNet-C."""

    def setup(self) -> None:
        """`self.model` is the teacher."""
        self.layers = swap_batch_norms(self.model, BatchStatistics)
        self.predicts_per_image = not self.layers
        self.anchor = sb.copy_model(self.model.requires_grad_(False))
        self.student = sb.copy_model(self.model).requires_grad_(True)
        if not (parameters := list(self.student.parameters())):
            raise sb.NotApplicable("CoTTA needs a model with parameters to train.")
        self.optimizer = self.settings.optimizer_of(parameters)
        self.restorable = [
            (parameter, self.anchor.get_parameter(name))
            for name, parameter in self.student.named_parameters()
            if name.rpartition(".")[2] in ("weight", "bias")
        ]

    def step(self, obs: sb.Observation) -> Tensor:
        images = self.images(obs)
        target = self._teachers_logits(images)
        loss = symmetric_cross_entropy if self.settings.symmetric else cross_entropy
        self.descend(loss(target, self.student(images)).mean())
        momentum = self.settings.teacher_momentum
        move_towards(self.model.parameters(), self.student.parameters(), momentum)
        if self.settings.restore_rate:
            self._restore_some()
        return target

    @torch.no_grad()
    def _teachers_logits(self, images: Tensor) -> Tensor:
        if self.anchor(images).softmax(1).amax(1).mean() >= self.settings.gate:
            return self.model(images)
        # One view at a time, because each is normalised by its own statistics.
        views = (augment(images, self.generator) for _ in range(self.settings.views))
        return torch.stack([self.model(view) for view in views]).mean(0)

    @torch.no_grad()
    def _restore_some(self) -> None:
        for parameter, source in self.restorable:
            draws = torch.rand(parameter.shape, generator=self.generator)
            chosen = (draws < self.settings.restore_rate).to(self.device, non_blocking=True)
            parameter.copy_(source.where(chosen, parameter))
