"""The recent images that `kin` remembers, and how closely each is related to a new one."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

MOST_BYTES = 2**27
ONE_DOMAIN = 2.5
"""The variance of style, in units of the source's, that still counts as a single domain."""
LEAST_WEIGHT = 0.2
"""Of a direction of style along which the stream varies no more than that."""
REFRESH_EVERY = 16
"""In images."""


def telling_directions(styles: Tensor, weights: Tensor) -> Tensor:
    """A map that stresses the directions in which the stream varies more than one domain would.

    Along the others, images differ by their content, and kin chosen there would share a class.
    """
    centred = styles - weights @ styles
    spreads, directions = torch.linalg.eigh((centred.T * weights) @ centred)
    return directions * (1 - ONE_DOMAIN / spreads.clamp(min=1e-3)).clamp(min=LEAST_WEIGHT).sqrt()


class Memory:
    """A ring of the latest images' styles, and of their excess over the source at every stage."""

    def __init__(self, capacity: int, half_life: float, style: Tensor, width: int) -> None:
        capacity = max(1, min(capacity, MOST_BYTES // (4 * max(width, 1))))
        self._styles = style.new_zeros(capacity, style.shape[1])
        self._excess = style.new_zeros(capacity, width)
        self._arrivals = style.new_zeros(capacity, dtype=torch.int64)
        self._fading, self._seen = math.log(2) / half_life, 0
        self._metric: Tensor | None = None
        self._metric_from = 0

    @property
    def excess(self) -> Tensor:
        return self._excess[: self._seen]

    def weights(self, style: Tensor, neighbours: int | None) -> Tensor:
        """For each new image, weights over the remembered images and then over its own batch."""
        count, seen = len(style), self._seen
        recency = F.pad((self._arrivals[:seen] - seen) * self._fading, (0, count))
        if neighbours is None:
            return recency.softmax(0).expand(count, -1)
        styles = torch.cat([self._styles[:seen], style])
        if self._metric is None or seen + count >= self._metric_from + REFRESH_EVERY:
            self._metric = telling_directions(styles, recency.softmax(0))
            self._metric_from = seen + count
        styles = styles @ self._metric
        distances = torch.cdist(styles[-count:], styles).square_()
        nearest = distances.topk(min(neighbours, len(styles)), largest=False, sorted=False)
        reach = nearest.values.amax(1, keepdim=True) + 1
        return torch.addcdiv(recency, distances, reach, value=-1).softmax(1)

    def add(self, styles: Tensor, excess: Tensor) -> None:
        capacity = len(self._styles)
        self._seen += len(styles)
        first = self._seen - min(len(styles), capacity)
        arrivals = torch.arange(first, self._seen, device=styles.device)
        places = arrivals % capacity
        self._styles.index_copy_(0, places, styles[-capacity:])
        self._excess.index_copy_(0, places, excess[-capacity:])
        self._arrivals.index_copy_(0, places, arrivals)
