"""SHOT, over each of the normalisers that the LSTM-Affine paper compares.

Liang et al., "Do We Really Need to Access the Source Data? Source Hypothesis Transfer for
Unsupervised Domain Adaptation" (ICML 2020).
"""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

import shiftbench as sb

from . import lstm_affine, metaafn
from .generated_affine import forget
from .metabn import SupportNorm, episode_norms, store_context
from .self_training import SelfTraining, SelfTrainingSettings
from .support import mark_support

LOG_EPS = 1e-5
FEWEST_PREDICTIONS_IF_PARTIAL = 11
EVALUATION_CONTEXT = 256


def information_loss(probabilities: Tensor, diversity: bool = True) -> Tensor:
    """Low when each answer is sure and, with `diversity`, the batch uses every class."""

    def entropy(p: Tensor) -> Tensor:
        return -(p * (p + LOG_EPS).log()).sum(-1)

    return entropy(probabilities).mean() - diversity * entropy(probabilities.mean(0))


def centroid_labels(features: Tensor, probabilities: Tensor, fewest: int = 1) -> Tensor:
    """Two rounds of nearest centroid by cosine, among classes predicted `fewest` times or more."""
    features = F.normalize(F.pad(features, (0, 1), value=1.0), dim=1)
    weights, classes = probabilities, probabilities.shape[1]
    for _ in range(2):
        counts = F.one_hot(weights.argmax(1), classes).sum(0)
        similarity = features @ F.normalize(weights.T @ features, dim=1).T
        labels = similarity.masked_fill(counts < counts.max().clamp(max=fewest), -2).argmax(1)
        weights = F.one_hot(labels, classes).to(features.dtype)
    return labels


@sb.register("shot")
class Shot(SelfTraining):
    """Trains all but the classifier to give sure, diverse answers that match class centroids."""

    class Settings(SelfTrainingSettings):
        shift: float = Field(default=0, ge=0, lt=0.5)
        ce_weight: float = Field(default=0.3, ge=0)
        """λ, on the pseudo-label loss."""
        partial: bool = False
        """For targets that lack classes: no diversity term, and rare classes get no centroid."""
        clip: float | None = Field(default=None, gt=0)
        """The largest gradient norm."""

    def enter_eval(self, images: Tensor) -> None:
        super().enter_eval(images)
        forget(self.model)

    def enter_train(self) -> None:
        super().enter_train()
        forget(self.model)

    def begin_epoch(self, epoch: int, images: Tensor) -> None:
        if self.settings.ce_weight:
            fewest = FEWEST_PREDICTIONS_IF_PARTIAL if self.settings.partial else 1
            self.labels = centroid_labels(*self.outputs(images), fewest)

    def loss(self, images: Tensor, rows: Tensor) -> Tensor:
        logits = self.model(images)
        loss = information_loss(logits.softmax(1), diversity=not self.settings.partial)
        if self.settings.ce_weight:
            loss = loss + self.settings.ce_weight * F.cross_entropy(logits, self.labels[rows])
        return loss

    def before_step(self) -> None:
        if self.settings.clip:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.settings.clip, foreach=True)


@sb.register("shot-im")
class InformationMaximisation(Shot):
    """SHOT without pseudo-labels."""

    class Settings(Shot.Settings):
        ce_weight: float = Field(default=0, ge=0)


@sb.register("shot+metabn")
class ShotOverMetaBN(Shot):
    """SHOT with the statistics of each batch's first half, and of 256 target images to answer."""

    def setup(self) -> None:
        sb.replace_batch_norms(self.model, SupportNorm)
        for layer in episode_norms(self.model):
            layer.frozen = True
        super().setup()

    def enter_eval(self, images: Tensor) -> None:
        super().enter_eval(images)
        context = images[torch.randperm(len(images))[:EVALUATION_CONTEXT]]
        store_context(self.model, sb.as_input(context, self.device))

    def enter_train(self) -> None:
        super().enter_train()
        for layer in episode_norms(self.model):
            layer.frozen = False

    def loss(self, images: Tensor, rows: Tensor) -> Tensor:
        mark_support(self.model, max(len(images) // 2, 2))
        return super().loss(images, rows)


class MetaAFNTraining(metaafn.Training):
    data: Literal["drift", "iid"] = "iid"


class LSTMAffineTraining(lstm_affine.Training):
    data: Literal["drift", "iid"] = "iid"


@sb.register("shot+metaafn")
class ShotOverMetaAFN(Shot):
    """SHOT that trains MetaAFN's generators too (a reconstruction)."""

    Recipe = MetaAFNTraining
    controls = ("shot",)


@sb.register("shot+lstm-affine")
class ShotOverLSTMAffine(Shot):
    """SHOT that trains LSTM-Affine's generators too: the method of its paper's tables."""

    Recipe = LSTMAffineTraining
    controls = ("shot",)
