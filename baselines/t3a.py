"""Iwasawa and Matsuo, "Test-Time Classifier Adjustment Module for Model-Agnostic Domain
Generalization" (NeurIPS 2021)."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

import shiftbench as sb

from .learner import compute_features_and_logits
from .objectives import entropy


@sb.register("t3a")
class T3A(sb.Frozen):
    """Replaces the classifier by the mean direction of each class's most confident features."""

    predicts_per_image = True

    class Settings(sb.Settings):
        supports: Annotated[int, sb.Search(5, 500, log=True)] = Field(default=100, ge=1)
        """M: the features that are kept per class."""

    @torch.no_grad()
    def setup(self) -> None:
        classifier = sb.classifier_of(self.model)
        weight = classifier.weight
        classes, width = weight.shape
        # An empty place holds a zero vector of infinite entropy.
        self.supports = weight.new_zeros(classes, self.settings.supports, width)
        self.entropies = weight.new_full(self.supports.shape[:2], torch.inf)
        self.directions = torch.zeros_like(weight)
        for rows in weight.split(64):
            self._add(rows, classifier(rows))

    @torch.no_grad()
    def act(self, obs: sb.Observation) -> Tensor:
        return self._answer(obs, adapt=True)

    @torch.no_grad()
    def predict(self, obs: sb.Observation) -> Tensor:
        return self._answer(obs, adapt=False)

    def _answer(self, obs: sb.Observation, adapt: bool) -> Tensor:
        if "support_images" in obs:
            # Prototypes replace the classifier, so there is nothing to adjust.
            return super().act(obs)
        features, logits = compute_features_and_logits(self, self.images(obs))
        if adapt:
            self._add(features, logits)
        return (features @ self.directions.T).softmax(1)

    def _add(self, features: Tensor, logits: Tensor) -> None:
        """Only the classes that are predicted here are touched."""
        labels, places = logits.argmax(1), self.settings.supports
        touched = labels.unique()
        offered = entropy(logits).where(labels == touched[:, None], torch.inf)
        entropies, order = torch.cat([self.entropies[touched], offered], 1).sort(stable=True)
        order = order[:, :places]
        old = self.supports[touched[:, None], order.clamp(max=places - 1)]
        new = F.normalize(features)[(order - places).clamp(min=0)]
        kept = old.where(order[:, :, None] < places, new)
        self.supports[touched], self.entropies[touched] = kept, entropies[:, :places]
        self.directions[touched] = F.normalize(kept.sum(1))
