"""Marsden et al., "Universal Test-time Adaptation through Weight Ensembling, Diversity Weighting,
and Prior Correction" (WACV 2024)."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

import shiftbench as sb

from .learner import AffineLearner, Steps, move_towards
from .objectives import entropy, symmetric_cross_entropy
from .strong_augmentation import augment


def soft_likelihood_ratio(logits: Tensor) -> Tensor:
    p = logits.softmax(1).clamp(max=0.99)
    return -(p * (p / (1 - p) + 1e-5).log()).sum(1)


def weigh(logits: Tensor, mean_prediction: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Return a mask of the rows that are more diverse than average, and each row's weight."""
    diversity = _spread(1 - F.cosine_similarity(mean_prediction[None], logits.softmax(1)))
    weights = (diversity * _spread(-entropy(logits)) / temperature).exp()
    return (diversity >= diversity.mean()) & ~weights.isnan(), weights


def _spread(values: Tensor) -> Tensor:
    """Stretched over [0,1]; NaN if they are all equal."""
    return (values - values.min()) / (values.max() - values.min())


def smoothed_prior(probabilities: Tensor) -> Tensor:
    images, classes = probabilities.shape
    prior = probabilities.mean(0)
    smoothing = max(1 / images, 1 / classes) / prior.max()
    return (prior + smoothing) / (1 + smoothing * classes)


@sb.register("roid")
class ROID(AffineLearner):
    """Weighted self-training, a pull back to the source weights, and a class-prior correction."""

    uncaptured_state: ClassVar[tuple[str, ...]] = ("uncorrected_logits",)

    class Settings(Steps):
        temperature: float = Field(default=1 / 3, ge=0.02)
        """τ. Weights reach exp(1/τ), which must fit in a float."""
        source_momentum: float = Field(default=0.99, ge=0, le=1)
        """The share of its distance from the source that a weight keeps after each batch."""
        weighting: bool = True
        consistency: bool = True
        prior_correction: bool = True
        rescale: bool = False
        """Multiply the corrected logits by K: the same classes, at the model's own confidence."""

    def setup(self) -> None:
        super().setup()
        self.mean_prediction: Tensor | None = None
        self.batch_size = 0
        """The largest so far: a short batch takes a smaller step."""
        self.uncorrected_logits: Tensor | None = None

    def step(self, obs: sb.Observation) -> Tensor:
        images, settings = self.images(obs), self.settings
        logits = self.model(images)
        self.uncorrected_logits = logits.detach()
        self.batch_size = max(self.batch_size, len(images))
        chosen, weights, corrected_logits = self._weigh_and_correct(self.uncorrected_logits)
        # The step's only host read: the second pass normalizes by the chosen images alone.
        if len(rows := chosen.nonzero()[:, 0]):
            chosen_logits = logits.index_select(0, rows)
            losses = soft_likelihood_ratio(chosen_logits)
            if settings.consistency:
                views = augment(images[rows], self.generator, sharp=True)
                losses = losses + symmetric_cross_entropy(chosen_logits, self.model(views))
            self.descend((weights[rows] * losses).sum() / self.batch_size)
        move_towards(self.affines, self.source_affines, settings.source_momentum)
        return corrected_logits

    @sb.captured
    def _weigh_and_correct(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mask of images to learn from, their weights, and the corrected logits."""
        settings, probabilities = self.settings, logits.softmax(1)
        if settings.weighting:
            if self.mean_prediction is None:
                self.mean_prediction = torch.full_like(probabilities[0], 1 / logits.shape[1])
            chosen, weights = weigh(logits, self.mean_prediction, settings.temperature)
            self.mean_prediction.lerp_(probabilities.mean(0), 0.1)
        else:
            weights = logits.new_ones(len(logits))
            chosen = weights.bool()
        if settings.prior_correction:
            scale = logits.shape[1] if settings.rescale else 1
            logits = logits * smoothed_prior(probabilities) * scale
        return chosen, weights, logits
