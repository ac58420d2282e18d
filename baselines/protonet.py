"""Snell et al., "Prototypical Networks for Few-shot Learning" (2017), with a choice of norm."""

from copy import deepcopy
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

import shiftbench as sb

from .generated_affine import CALIBRATION_IMAGES, calibrate, forget, sites_of
from .lstm_affine import Memory, RecurrentAffine, RecurrentAgent, switch_memory_off
from .metaafn import InstanceAffine
from .metabn import SupportNorm, TransductiveNorm, episode_norms, store_context
from .support import mark_support

VALIDATE_EVERY = 100
VALIDATION_EPISODES = 100
PATIENCE = 200


class Episodic(sb.Recipe):
    """Trains the source model's architecture from scratch, on episodes of its classes."""

    norm: Literal["bn", "tbn", "metabn", "metaafn", "lstm-affine"] = "bn"
    hidden: int = Field(default=128, ge=1, le=4096)
    memory: Memory = "full"
    ways: int = Field(default=60, ge=2)
    """In training; all the classes if there are fewer."""
    shots: int = Field(default=5, ge=1)
    queries: int = Field(default=5, ge=1)
    episodes: int = Field(default=20_000, ge=1)
    episode_lr: float = Field(default=1e-3, gt=0)
    halve_every: int = Field(default=2000, ge=1)
    validation_classes: int = Field(default=0, ge=0)
    """The last classes are held out to choose an iterate and stop early. With 0, the last stays."""

    def make_layer(self, bn: sb.BatchNorm) -> nn.Module:
        if self.norm == "lstm-affine":
            return RecurrentAffine(bn, self.hidden, self.memory)
        if self.norm == "metaafn":
            return InstanceAffine(bn, self.hidden)
        return SupportNorm(bn) if self.norm == "metabn" else TransductiveNorm(bn)

    def build(self, model: nn.Module) -> nn.Module:
        replaced = sb.classifier_of(model)
        classifier = nn.Linear(replaced.in_features, replaced.out_features)
        model.set_submodule(sb.classifier_name(model), classifier)
        for module in model.modules():
            getattr(module, "reset_parameters", lambda: None)()
        if self.norm != "bn":
            sb.replace_batch_norms(model, self.make_layer)
        return model.requires_grad_(True)

    def freeze(self, model: nn.Module) -> None:
        switch_memory_off(model)
        for layer in episode_norms(model):
            layer.frozen = True

    def train(self, model: nn.Module, source: sb.ImageSet) -> None:
        order = np.argsort(source.labels, kind="stable")
        classes = np.split(order, np.flatnonzero(np.diff(source.labels[order])) + 1)
        boundary = max(len(classes) - self.validation_classes, 0)
        trained, held_out = classes[:boundary], classes[boundary:]
        if len(trained) < 2 or min(map(len, classes)) <= self.shots:
            raise sb.InputError(
                f"Episodes need 2 training classes or more, each with over {self.shots} images."
            )
        sample = source.select(_draw(np.concatenate(trained), CALIBRATION_IMAGES))
        calibrate(model, sites_of(model), sample, as_identity=False)
        optimizer = torch.optim.Adam(model.parameters(), self.episode_lr, fused=True)
        decay = torch.optim.lr_scheduler.StepLR(optimizer, self.halve_every, 0.5)
        best: dict[str, Any] = {"loss": np.inf, "episode": 0, "weights": None}
        episodes = range(1, self.episodes + 1)
        for episode in sb.resumable(episodes, "Episodes", model, optimizer, decay, best):
            self._loss(model.train(), source, trained, self.ways).backward()
            if self.norm in ("metaafn", "lstm-affine"):
                nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            decay.step()
            if held_out and (episode % VALIDATE_EVERY == 0 or episode == self.episodes):
                if (loss := self._validation_loss(model, source, held_out)) < best["loss"]:
                    best.update(loss=loss, episode=episode, weights=deepcopy(model.state_dict()))
                elif episode - best["episode"] >= PATIENCE * VALIDATE_EVERY:
                    break
        if best["weights"]:
            model.load_state_dict(best["weights"])
        _prepare_for_plain_streams(model.eval(), sample)

    def _loss(
        self, model: nn.Module, source: sb.ImageSet, classes: list[np.ndarray], ways: int
    ) -> Tensor:
        drawn = [classes[c] for c in torch.randperm(len(classes))[:ways].tolist()]
        each = min(self.shots + self.queries, *map(len, drawn))
        grid = np.stack([_draw(rows, each) for rows in drawn], axis=1)
        # Both sets are shuffled, or a recurrent network would read labels from positions.
        support = self.shots * len(drawn)
        order = torch.cat([torch.randperm(support), support + torch.randperm(grid.size - support)])
        device = sb.device_of(model)
        labels = (order % len(drawn)).to(device)
        forget(model)
        mark_support(model, support)
        images = sb.as_input(source.images[grid.ravel()[order.numpy()]], device)
        features, _ = sb.features_and_logits(model, images)
        logits = sb.prototype_logits(features[:support], labels[:support], features[support:])
        return F.cross_entropy(logits, labels[support:])

    @torch.no_grad()
    def _validation_loss(
        self, model: nn.Module, source: sb.ImageSet, classes: list[np.ndarray]
    ) -> float:
        with sb.seeded(0):
            losses = [
                self._loss(model.eval(), source, classes, ways=5)
                for _ in range(VALIDATION_EPISODES)
            ]
        return float(torch.stack(losses).mean())


def _draw(rows: np.ndarray, count: int) -> np.ndarray:
    return rows[torch.randperm(len(rows))[:count].numpy()]


@torch.no_grad()
def _prepare_for_plain_streams(model: nn.Module, sample: sb.ImageSet) -> None:
    """With no support, the source's statistics and the means of its classes stand in."""
    device, classifier = sb.device_of(model), sb.classifier_of(model)
    images = sb.as_input(sample.images, device)
    mark_support(model, 0)
    forget(model)
    store_context(model, images)
    features, _ = sb.features_and_logits(model, images)
    members = F.one_hot(torch.from_numpy(sample.labels), classifier.out_features).T.to(features)
    means = members @ features / members.sum(1, keepdim=True).clamp(min=1)
    classifier.load_state_dict({"weight": 2 * means, "bias": -means.square().sum(1)})


@sb.register("protonet")
class ProtoNet(RecurrentAgent):
    """The nearest class mean of an embedding trained on episodes, with the norm of your choice."""

    Recipe = Episodic
