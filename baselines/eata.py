"""Niu et al., "Efficient Test-Time Model Adaptation without Forgetting" (ICML 2022)."""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

import shiftbench as sb

from .adabn import BatchStatistics
from .learner import AffineLearner, Steps, train_only_affines
from .objectives import entropy, largest_entropy, mean_where


@sb.register("eta")
class ETA(AffineLearner):
    """TENT on the images that are confident and unlike the recent predictions."""

    class Settings(Steps):
        entropy_margin: float = Field(default=0.4, gt=0, le=1)
        """E₀, as a share of ln K."""
        redundancy_margin: float | None = Field(default=None, gt=0)
        """d: an image is used if its cosine with the mean prediction is below this.

        A sure answer has cosine 1/√K with a uniform mean, so the default is 0.4·√(10/K).
        """

    def setup(self) -> None:
        super().setup()
        self.mean_prediction: Tensor | None = None
        """Zeros until an image is selected. Every prediction has cosine 0 with them."""

    def forget(self) -> None:
        super().forget()
        if self.mean_prediction is not None:
            self.mean_prediction.zero_()

    def penalty(self) -> Tensor | float:
        return 0.0

    @sb.captured
    def step(self, obs: sb.Observation) -> Tensor:
        logits = self.logits(obs)
        entropies, probabilities = entropy(logits), logits.detach().softmax(1)
        if self.mean_prediction is None:
            self.mean_prediction = torch.zeros_like(probabilities[0])
        previous = self.mean_prediction
        margin = self.settings.entropy_margin * largest_entropy(logits)
        max_similarity = self.settings.redundancy_margin or 0.4 * (10 / logits.shape[1]) ** 0.5
        similarity = F.cosine_similarity(previous[None], probabilities)
        chosen = (entropies < margin) & (similarity < max_similarity)
        if sb.is_possibly_true(is_any_chosen := chosen.any()):
            mean = (probabilities * chosen[:, None]).sum(0) / chosen.sum()
            mean = previous.lerp(mean, 0.1).where(previous.any(), mean)
            previous.copy_(mean.where(is_any_chosen, previous))
            weights = (margin - entropies.detach()).exp()
            self.descend(mean_where(chosen, entropies * weights) + self.penalty(), is_any_chosen)
        return logits.detach()


@sb.register("eata")
class EATA(ETA):
    """ETA, with a Fisher penalty that holds the weights that matter on source images."""

    class Settings(ETA.Settings):
        fisher_weight: float = Field(default=1.0, ge=0)
        """β."""
        fisher_images: int = Field(default=2000, ge=1)
        fisher_batch_size: int = Field(default=200, ge=1)
        """F squares the gradient of a batch, so its scale depends on this."""

    @torch.inference_mode(False)
    @torch.enable_grad()
    def prepare(self, source: sb.ImageSet) -> None:
        model = sb.copy_model(self.model)
        _, affines = train_only_affines(model, BatchStatistics)
        squares = []
        for rows in self._fisher_rows(source).split(self.settings.fisher_batch_size):
            logits = model(sb.as_input(source.images[rows.numpy()], self.device))
            loss = F.cross_entropy(logits, logits.argmax(1))
            gradients = torch.autograd.grad(loss, affines, materialize_grads=True)
            squares.append(parameters_to_vector(gradients).square())
        self.fisher = torch.stack(squares).mean(0)

    def _fisher_rows(self, source: sb.ImageSet) -> Tensor:
        """A set that is small enough, and not sorted by class, keeps the caller's order."""
        rises = np.diff(source.labels)
        sorted_by_class = rises.any() and (rises >= 0).all()
        if len(source) <= self.settings.fisher_images and not sorted_by_class:
            return torch.arange(len(source))
        return torch.randperm(len(source), generator=self.generator)[: self.settings.fisher_images]

    def penalty(self) -> Tensor:
        moved = parameters_to_vector(self.affines) - parameters_to_vector(self.source_affines)
        return self.settings.fisher_weight * (self.fisher * moved.square()).sum()
