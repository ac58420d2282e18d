"""Per-image losses that the self-training methods share. All take logits."""

import math

from torch import Tensor


def entropy(logits: Tensor) -> Tensor:
    return cross_entropy(logits, logits)


def largest_entropy(logits: Tensor) -> float:
    """ln K. A single class counts as two, so that it is safe to divide by this."""
    return math.log(max(logits.shape[1], 2))


def cross_entropy(target: Tensor, logits: Tensor) -> Tensor:
    return -(target.softmax(1) * logits.log_softmax(1)).sum(1)


def symmetric_cross_entropy(first: Tensor, second: Tensor) -> Tensor:
    return (cross_entropy(first, second) + cross_entropy(second, first)) / 2


def mean_where(chosen: Tensor, values: Tensor) -> Tensor:
    """Zero if none is chosen. Unlike indexing by a mask, it does not wait for a GPU."""
    return values.where(chosen, 0).sum() / chosen.sum().clamp(min=1)
