"""LEAD (Qu et al., CVPR 2024), in an online form of our own: one pass, over a bank of features."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

import shiftbench as sb

from .decomposition import (
    Decomposition,
    PseudoLabels,
    count_clusters,
    lead_loss,
    neighbour_consensus,
)

BOTTLENECK = 256
UPDATE_EVERY = 64
SMALLEST_BANK = 256
LARGEST_BANK = 1024


class Head(nn.Sequential):
    """A bottleneck, its norms and a weight-normalised classifier, with no activation."""

    def __init__(self, replaced: nn.Linear, width: int, norms: Mapping[str, nn.Module]) -> None:
        bottleneck = nn.Linear(replaced.in_features, width)
        classifier = weight_norm(nn.Linear(width, replaced.out_features))
        super().__init__(OrderedDict(bottleneck=bottleneck, **norms, classifier=classifier))


def head_of(model: nn.Module) -> nn.Module:
    """The part that was not pretrained: the `Head`, or else the classifier."""
    heads = (module for module in model.modules() if isinstance(module, Head))
    return next(heads, None) or sb.classifier_of(model)


class Training(sb.Recipe, sb.Training):
    """Gives the source model LEAD's head, and trains it as a pretrained backbone."""

    def feature_norms(self, width: int) -> dict[str, nn.Module]:
        return {"batch_norm": nn.BatchNorm1d(width)}

    def build(self, model: nn.Module) -> nn.Module:
        replaced = sb.classifier_of(model)
        # The unknown space needs dimensions that the classes do not span.
        width = max(BOTTLENECK, 2 * replaced.out_features)
        head = Head(replaced, width, self.feature_norms(width))
        model.set_submodule(sb.classifier_name(model), head)
        return model.requires_grad_(True)

    def train(self, model: nn.Module, source: sb.ImageSet) -> None:
        sb.train_classifier(model, source, self, new=head_of(model))


@sb.register("lead")
class Lead(sb.Frozen):
    """Self-training that tells unknown from known by decomposing features. ESBN's control."""

    Recipe: ClassVar[type[Training]] = Training

    class Settings(sb.Settings):
        lr: Annotated[float, sb.Search(1e-5, 1e-2, log=True)] = Field(default=1e-3, ge=0)
        """For the head; the backbone gets a tenth."""
        ce_weight: float = Field(default=1.0, ge=0)
        """λ, on the pseudo-label loss."""

    def setup(self) -> None:
        classifier = sb.classifier_of(self.model).requires_grad_(False)
        self.decomposition = Decomposition(classifier.weight.detach())
        self.optimizer = sb.source_optimizer(self.model, self.settings.lr, head_of(self.model))
        self.features = torch.empty(0, classifier.in_features, device=self.device)
        self.probabilities = torch.empty(0, classifier.out_features, device=self.device)
        self.pending: list[Tensor] = []
        self.seen = 0
        self.clusters = classifier.out_features

    def probes(self) -> Mapping[str, float]:
        return {"estimated_classes": self.clusters}

    @torch.inference_mode(False)
    @torch.no_grad()
    def act(self, obs: sb.Observation) -> Tensor:
        if "support_images" in obs:
            # Prototypes replace the classifier, so there is nothing to decompose.
            return super().act(obs)
        images = self.images(obs)
        # Cutting at the update points makes the answers independent of the batch size.
        cuts = range(UPDATE_EVERY - self.seen % UPDATE_EVERY, len(images), UPDATE_EVERY)
        return torch.cat([self._answer(part) for part in images.tensor_split(list(cuts))])

    def _forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features, logits = sb.features_and_logits(self.model, images)
        return F.normalize(features, dim=1), logits.softmax(1)

    def _answer(self, images: Tensor) -> Tensor:
        features, probabilities = self._forward(images)
        self.features = torch.cat([self.features, features])[-LARGEST_BANK:]
        self.probabilities = torch.cat([self.probabilities, probabilities])[-LARGEST_BANK:]
        self.pending.append(images)
        self.seen += len(images)
        if self.seen % LARGEST_BANK == 0:
            self.clusters = count_clusters(self.features, self.decomposition.classes)
        if self.seen % UPDATE_EVERY == 0:
            if len(self.features) >= SMALLEST_BANK:
                self._update(torch.cat(self.pending))
            self.pending.clear()
        return probabilities

    @torch.enable_grad()
    def _update(self, images: Tensor) -> None:
        rows = torch.arange(len(self.features), device=self.device)[-len(images) :]
        banked = self.decomposition.pseudo_labels(self.features, self.probabilities, self.clusters)
        labels = PseudoLabels(*(column[rows] for column in banked))
        for module in self.model.modules():
            if isinstance(module, sb.BatchNorm):
                module.train()
        features, probabilities = self._forward(images)
        self.model.eval()
        consensus = neighbour_consensus(features.detach(), self.features, self.probabilities, rows)
        norms = self.decomposition.norms(features)
        lead_loss(probabilities, norms, labels, consensus, self.settings.ce_weight).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.features[rows], self.probabilities[rows] = features.detach(), probabilities.detach()
