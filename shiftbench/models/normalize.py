"""Input normalisation, kept inside the model so that agents see raw pixels."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shiftbench.models.resnext import ResNeXt

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Normalize(nn.Module):
    """Per-channel scaling. If `persistent`, it is part of the model's state and fingerprint."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], persistent: bool) -> None:
        super().__init__()
        for name, values in {"mean": mean, "std": std}.items():
            buffer = torch.tensor(values, dtype=torch.float32).view(1, -1, 1, 1)
            self.register_buffer(name, buffer, persistent=persistent)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


def normalized(model: nn.Module, mean: Sequence[float], std: Sequence[float]) -> nn.Sequential:
    """`normalize` and then `model`, as RobustBench wraps its ImageNet models."""
    return nn.Sequential(OrderedDict(normalize=Normalize(mean, std, persistent=True), model=model))


def apply_normalization(model: nn.Module, mean: Sequence[float], std: Sequence[float]) -> nn.Module:
    """Replace the normalization of a built-in or hub model in place, or else prepend one."""
    if isinstance(model, ResNeXt):
        model.mu, model.sigma = Normalize(mean, std, persistent=True).buffers()
        return model
    for name, module in model.named_modules():
        if isinstance(module, Normalize):
            model.set_submodule(name, Normalize(mean, std, persistent=True))
            return model
    return normalized(model, mean, std)
