"""LEAD's pseudo-labels and losses, from the split of feature space that the classifier defines.

Qu et al., "LEAD: Learning Decomposition for Source-free Universal Domain Adaptation" (CVPR 2024).
Features are of unit length throughout.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

CLUSTERS_PER_CLASS = (0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3)
MOST_EMBEDDED = 18_500
NEIGHBOURS = 4
STUDENT_DEGREES = 1e-4
LOG_EPS = 1e-5


class PseudoLabels(NamedTuple):
    targets: Tensor
    """One-hot for a known sample, uniform for an unknown one."""
    unknown: Tensor
    weights: Tensor


class Decomposition:
    """The span of the classifier's rows is the known space; the rest is the unknown space."""

    def __init__(self, classifier_weight: Tensor) -> None:
        self.classes = len(classifier_weight)
        self.anchors = F.normalize(classifier_weight, dim=1)
        self._basis = torch.linalg.svd(classifier_weight.T.cpu()).U.to(classifier_weight.device)

    def norms(self, features: Tensor) -> Tensor:
        """[N,2]: the length κ in the known space, and u in the unknown space."""
        known, unknown = (features @ self._basis).tensor_split([self.classes], dim=1)
        return torch.stack([known.norm(dim=1), unknown.norm(dim=1)], dim=1)

    def pseudo_labels(self, features: Tensor, probabilities: Tensor, clusters: int) -> PseudoLabels:
        u = self.norms(features)[:, 1]
        surest = probabilities.topk(max(len(features) // clusters, 1), dim=0).indices
        members = torch.zeros_like(probabilities).scatter_(0, surest, 1 / len(surest))
        prototypes = F.normalize(members.T @ features, dim=1)
        score, nearest = common_score(features @ prototypes.T, features @ self.anchors.T).max(1)
        limit = boundary((u @ members)[nearest], score, upper_mixture_mean(u))
        unknown = u >= limit
        one_hot = F.one_hot(nearest, self.classes).to(features.dtype)
        targets = torch.where(unknown[:, None], 1 / self.classes, one_hot)
        return PseudoLabels(targets, unknown, certainty(u - limit))


def common_score(to_prototype: Tensor, to_anchor: Tensor) -> Tensor:
    """How much a sample looks like a class, from its two cosine similarities."""
    return ((1 - (-to_prototype.relu()).exp()) * (to_anchor.relu() - 1).exp()).sqrt()


def boundary(class_mean: Tensor, score: Tensor, upper_mean: float) -> Tensor:
    """ρ: the u from which this sample counts as unknown."""
    return class_mean + score * (upper_mean - class_mean).relu()


def certainty(distance: Tensor) -> Tensor:
    return 1 - (1 + distance.square() / STUDENT_DEGREES) ** (-(STUDENT_DEGREES + 1) / 2)


def upper_mixture_mean(values: Tensor) -> float:
    """The larger mean of a two-component Gaussian mixture."""
    from sklearn.mixture import GaussianMixture

    column = values.double().cpu().numpy()[:, None]
    if np.ptp(column) == 0:
        return float(column[0, 0])
    return float(GaussianMixture(2, random_state=0).fit(column).means_.max())


def embed(features: Tensor) -> Tensor:
    """In two dimensions, by t-SNE. Of more than about a third of VisDA, the first so many."""
    from sklearn.manifold import TSNE

    points = features[:MOST_EMBEDDED].float().cpu().numpy()
    tsne = TSNE(perplexity=min(30, len(points) - 1), init="pca", random_state=0)
    return torch.from_numpy(tsne.fit_transform(points))


def count_clusters(features: Tensor, classes: int) -> int:
    """K̂: the number of k-means clusters with the best silhouette."""
    from sklearn.cluster import KMeans
    from sklearn.metrics import pairwise_distances, silhouette_score

    points = features.cpu().numpy()
    distinct = len(np.unique(points, axis=0))
    distances = pairwise_distances(points)

    def silhouette(count: int) -> float:
        assigned = KMeans(count, n_init=1, random_state=0).fit_predict(points)
        return silhouette_score(distances, assigned, metric="precomputed")

    counts = sorted({max(int(ratio * classes), 2) for ratio in CLUSTERS_PER_CLASS})
    return max((k for k in counts if k < distinct), key=silhouette, default=classes)


def neighbour_consensus(features: Tensor, bank: Tensor, banked: Tensor, own_rows: Tensor) -> Tensor:
    """The mean banked prediction of each sample's nearest other entries."""
    similarity = (features @ bank.T).scatter(1, own_rows[:, None], -torch.inf)
    return banked[similarity.topk(NEIGHBOURS, dim=1).indices].mean(1)


def lead_loss(
    probabilities: Tensor, norms: Tensor, labels: PseudoLabels, consensus: Tensor, ce_weight: float
) -> Tensor:
    log_p = (probabilities + LOG_EPS).log()
    cross_entropy = -labels.weights * (labels.targets * log_p).sum(1)
    in_own_space = norms.softmax(1).gather(1, labels.unknown.long()[:, None])[:, 0]
    regulariser = -labels.weights * (in_own_space + LOG_EPS).log()
    agreement = -(consensus * log_p).sum(1)
    return (ce_weight * cross_entropy + regulariser + agreement).mean()
