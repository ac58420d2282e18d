"""What SHOT and LEAD share: epochs over the unlabelled target, under a frozen classifier."""

from collections.abc import Iterator
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

import shiftbench as sb

from .generated_affine import sites_of
from .lead import head_of


class SelfTrainingSettings(sb.Augmentation):
    target_epochs: int = Field(default=15, ge=1)
    lr: float = Field(default=0.01, ge=0)
    """For the head, at the first step."""
    backbone_rate: float = Field(default=0.1, ge=0)
    """The share of that which the rest gets."""
    target_batch: int = Field(default=64, ge=2)


class SelfTraining(sb.Frozen):
    """Subclasses label the target before each epoch, and give each batch's loss."""

    fewest_images = 2
    drops_short_batch = False

    def setup(self) -> None:
        self.model.requires_grad_(True)
        sb.classifier_of(self.model).requires_grad_(False)
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise sb.NotApplicable("This agent trains the layers below the classifier: none exist.")
        self.notes: dict[str, Any] = {}
        """What lasts from one epoch to the next, other than weights."""

    def begin_epoch(self, epoch: int, images: Tensor) -> None:
        """Runs in eval mode, without gradients."""
        raise NotImplementedError

    def loss(self, images: Tensor, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def enter_eval(self, images: Tensor) -> None:
        self.model.eval()

    def enter_train(self) -> None:
        self.model.train()

    def before_step(self) -> None:
        """Runs between the backward pass and the update."""

    def outputs(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Features and probabilities of all the uint8 images, which pass in a fresh order."""
        order = torch.randperm(len(images))
        features, logits = zip(
            *(
                sb.features_and_logits(self.model, sb.as_input(images[rows], self.device))
                for rows in order.split(self.settings.target_batch)
            ),
            strict=True,
        )
        restored = order.argsort().to(self.device)
        return torch.cat(features)[restored], torch.cat(logits).softmax(1)[restored]

    @torch.inference_mode(False)
    @torch.enable_grad()
    def fit(self, images: Tensor) -> None:
        if len(images) < self.fewest_images:
            raise sb.NotApplicable(f"This agent needs {self.fewest_images} target images or more.")
        images, settings = torch.as_tensor(images), self.settings
        affines: list[nn.Parameter] = [site.affine for site in sites_of(self.model)]
        optimizer = sb.source_optimizer(
            self.model, settings.lr, head_of(self.model), settings.backbone_rate, affines
        )
        epochs = range(settings.target_epochs)
        with sb.seeded(self.seed, self.device):
            decay = sb.rate_decay(optimizer, len(epochs) * len(list(self._batches(len(images)))))
            for epoch in sb.resumable(epochs, "Epochs", self.model, optimizer, decay, self.notes):
                with torch.no_grad():
                    self.enter_eval(images)
                    self.begin_epoch(epoch, images)
                self.enter_train()
                for rows in self._batches(len(images)):
                    batch = settings.augment(sb.as_input(images[rows], self.device))
                    self.loss(batch, rows.to(self.device)).backward()
                    self.before_step()
                    optimizer.step()
                    optimizer.zero_grad()
                    decay.step()
            self.enter_eval(images)

    def _batches(self, count: int) -> Iterator[Tensor]:
        size = min(self.settings.target_batch, count)
        smallest = size if self.drops_short_batch else 2
        return (rows for rows in torch.randperm(count).split(size) if len(rows) >= smallest)
