"""The few-shot classifier of Snell et al., "Prototypical Networks" (2017)."""

from torch import Tensor
from torch.nn import functional as F


def prototype_logits(support: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    """Minus the squared distance from each query to each class's mean support feature."""
    members = F.one_hot(labels).T.to(support.dtype)
    prototypes = members @ support / members.sum(1, keepdim=True)
    return -(queries[:, None] - prototypes).square().sum(2)
