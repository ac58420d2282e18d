"""Boudiaf et al., "Parameter-free Online Test-time Adaptation" (CVPR 2022)."""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

import shiftbench as sb

from .learner import compute_features_and_logits

MAX_PASSES = 100
PASSES_PER_READ = 10
"""Convergence is tested on the host, which waits for a GPU each time that it reads energies."""


def affinities(features: Tensor, kind: str, neighbours: int) -> Tensor:
    """[B,B], between unit vectors."""
    if kind == "linear":
        return features @ features.T
    # The shortcut by a matrix product would not give exact zeros.
    distances = torch.cdist(features, features, compute_mode="donot_use_mm_for_euclid_dist")
    if kind == "knn":
        nearest = distances.topk(min(neighbours + 1, len(features)), largest=False).indices
        return torch.zeros_like(distances).scatter_(1, nearest[:, 1:], 1)
    width = distances.kthvalue(min(neighbours, len(features))).values.mean()
    return (-distances.square() / (2 * width.square())).exp().where(width > 0, 0)


def agree_with_neighbours(probabilities: Tensor, affinity: Tensor) -> Tensor:
    """Bound optimisation of the Laplacian-regularised likelihood."""
    cost = -(probabilities + 1e-10).log()
    assignment, before = (-cost).softmax(1), 0.0
    for start in range(0, MAX_PASSES, PASSES_PER_READ):
        assignments, energies = [], []
        for _ in range(PASSES_PER_READ):
            pull = affinity @ assignment
            assignments.append(assignment := (pull - cost).softmax(1))
            logs = assignment.clamp(min=1e-20).log()
            energies.append((cost * assignment - pull * assignment + assignment * logs).sum())
        for index, energy in enumerate(torch.stack(energies).tolist()):
            if start + index >= 2 and abs(energy - before) <= 1e-8 * abs(before):
                return assignments[index]
            before = energy
    return assignment


@sb.register("lame")
class LAME(sb.Frozen):
    """Leaves the model alone, and moves each answer towards those of similar batch mates."""

    class Settings(sb.Settings):
        affinity: Annotated[
            Literal["rbf", "knn", "linear"], sb.Search(choices=("rbf", "knn", "linear"))
        ] = "rbf"
        # With neighbours=1 the rbf kernel has zero width, which disables the method.
        neighbours: Annotated[int, sb.Search(2, 20, log=True)] = Field(default=5, ge=1)
        symmetric: bool = False

    def setup(self) -> None:
        sb.classifier_of(self.model)  # not applicable without one

    @torch.no_grad()
    def act(self, obs: sb.Observation) -> Tensor:
        features, logits = compute_features_and_logits(self, self.images(obs))
        if "support_images" in obs:
            logits = self.logits(obs)
        settings = self.settings
        affinity = affinities(F.normalize(features), settings.affinity, settings.neighbours)
        if settings.symmetric:
            affinity = (affinity + affinity.T) / 2
        return agree_with_neighbours(logits.softmax(1), affinity)

    def predict(self, obs: sb.Observation) -> Tensor:
        return self.act(obs)
