"""Supervised training on source images, by the recipe of SHOT (Liang et al., 2020)."""

from collections.abc import Collection, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import nn
from torch.nn import functional as F

from shiftbench.data import ImageSet
from shiftbench.errors import InputError
from shiftbench.models.anatomy import as_input, device_of
from shiftbench.models.augmentation import Augmentation
from shiftbench.resume import resumable

LABEL_SMOOTHING = 0.1
PRETRAINED_RATE = 0.1
VALIDATIONS = 10


class Training(Augmentation):
    epochs: int = Field(default=50, ge=1)
    source_lr: float = Field(default=0.01, gt=0)
    batch_size: int = Field(default=64, ge=2)
    validation_share: float = Field(default=0, ge=0, le=0.5)
    """Of the source images, held out to choose among ten iterates. With 0, the last is kept."""


def source_optimizer(
    model: nn.Module,
    lr: float,
    new: nn.Module | None,
    pretrained_rate: float = PRETRAINED_RATE,
    undecayed: Collection[nn.Parameter] = (),
) -> torch.optim.SGD:
    """Nesterov SGD. If only the part `new` is untrained, the rest gets a share of the rate."""
    trained = [p for p in model.parameters() if p.requires_grad]
    fresh, exempt = set((model if new is None else new).parameters()), set(undecayed)
    groups = [
        {
            "params": [p for p in trained if (p in fresh, p in exempt) == (is_fresh, is_exempt)],
            "lr": lr if is_fresh else lr * pretrained_rate,
            "weight_decay": 0 if is_exempt else 1e-3,
        }
        for is_exempt in (False, True)
        for is_fresh in (True, False)
    ]
    groups = [group for group in groups if group["params"]]
    return torch.optim.SGD(groups, momentum=0.9, nesterov=True, fused=True)


def rate_decay(optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LambdaLR:
    """The schedule that goes with `source_optimizer`. Step it after every batch."""
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: (1 + 10 * i / steps) ** -0.75)


def train_classifier(
    model: nn.Module,
    source: ImageSet,
    training: Training,
    new: nn.Module | None = None,
    only: Sequence[nn.Module] | None = None,
    validation: ImageSet | None = None,
) -> None:
    """Train in place with label smoothing. Draws from global torch.

    Args:
        new: The untrained part of a pretrained model.
        only: The parts to train. The rest stays in eval mode, so its statistics stay too.
        validation: Source-side images to use instead of `training.validation_share`.
    """
    if validation is None and (held_out := round(training.validation_share * len(source))):
        rows = torch.randperm(len(source)).numpy()
        validation, source = source.select(rows[:held_out]), source.select(rows[held_out:])
    if len(source) < 2:
        raise InputError(f"Training needs at least 2 source images, not {len(source)}.")
    device = device_of(model)
    batch_size = min(training.batch_size, len(source))
    steps_per_epoch = len(source) // batch_size
    if only is not None:
        model.requires_grad_(False)
        for module in only:
            module.requires_grad_(True)
    optimizer = source_optimizer(model, training.source_lr, new)
    decay = rate_decay(optimizer, training.epochs * steps_per_epoch)
    best: dict[str, Any] = {"accuracy": 0.0, "weights": None}
    for epoch in resumable(range(1, training.epochs + 1), "Epochs", model, optimizer, decay, best):
        model.eval()
        for module in [model] if only is None else only:
            module.train()
        order = torch.randperm(len(source))[: steps_per_epoch * batch_size].numpy()
        for rows in np.split(order, steps_per_epoch):
            images = training.augment(as_input(source.images[rows], device))
            labels = torch.from_numpy(source.labels[rows]).to(device)
            loss = F.cross_entropy(model(images), labels, label_smoothing=LABEL_SMOOTHING)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            decay.step()
        if validation is not None and epoch * VALIDATIONS % training.epochs < VALIDATIONS:
            accuracy = _accuracy(model.eval(), validation, training.batch_size)
            if accuracy >= best["accuracy"]:
                best.update(accuracy=accuracy, weights=deepcopy(model.state_dict()))
    if best["weights"]:
        model.load_state_dict(best["weights"])
    model.eval()


@torch.no_grad()
def _accuracy(model: nn.Module, images: ImageSet, batch_size: int) -> float:
    device, starts = device_of(model), range(0, len(images), batch_size)
    logits = [model(as_input(images.images[i : i + batch_size], device)) for i in starts]
    return float(np.mean(torch.cat(logits).argmax(1).cpu().numpy() == images.labels))
