"""LEAD as published (Qu et al., CVPR 2024), except that the last epoch is kept.

Its authors' code reports the epoch that is best by target labels.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

import shiftbench as sb

from . import lead
from .decomposition import (
    NEIGHBOURS,
    Decomposition,
    PseudoLabels,
    count_clusters,
    embed,
    lead_loss,
    neighbour_consensus,
)
from .self_training import SelfTraining, SelfTrainingSettings

RECOUNT_EVERY = 10


@sb.register("lead-offline")
class OfflineLead(SelfTraining):
    """LEAD as published: many passes over the whole target set. ESBN's control."""

    Recipe: ClassVar[Any] = lead.Training
    fewest_images = NEIGHBOURS + 1
    drops_short_batch = True

    class Settings(SelfTrainingSettings):
        target_epochs: int = Field(default=50, ge=1)
        lr: float = Field(default=1e-3, ge=0)
        ce_weight: float = Field(default=0.3, ge=0)
        """λ, on the pseudo-label loss."""

    def setup(self) -> None:
        super().setup()
        self.decomposition = Decomposition(sb.classifier_of(self.model).weight.detach())

    def probes(self) -> Mapping[str, float]:
        return {"estimated_classes": self.notes.get("clusters", self.decomposition.classes)}

    def begin_epoch(self, epoch: int, images: Tensor) -> None:
        features, self.probabilities = self.outputs(images)
        self.features = F.normalize(features, dim=1)
        if epoch % RECOUNT_EVERY == 0:
            self.notes["clusters"] = count_clusters(
                embed(self.features), self.decomposition.classes
            )
        self.labels = self.decomposition.pseudo_labels(
            self.features, self.probabilities, self.notes["clusters"]
        )

    def loss(self, images: Tensor, rows: Tensor) -> Tensor:
        features, logits = sb.features_and_logits(self.model, images)
        features, probabilities = F.normalize(features, dim=1), logits.softmax(1)
        fresh = features.detach()
        # The most similar entry is taken to be the sample itself.
        nearest = (fresh @ self.features.T).argmax(1)
        consensus = neighbour_consensus(fresh, self.features, self.probabilities, nearest)
        self.features[rows], self.probabilities[rows] = fresh, probabilities.detach()
        labels = PseudoLabels(*(column[rows] for column in self.labels))
        norms = self.decomposition.norms(features)
        return lead_loss(probabilities, norms, labels, consensus, self.settings.ce_weight)
