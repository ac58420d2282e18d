"""The layer that MetaAFN and LSTM-Affine share: γ and β generated for each image."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import shiftbench as sb

from .precision import full_precision
from .support import SupportAware

CALIBRATION_IMAGES = 1024


class GeneratedAffine(SupportAware):
    """Replaces a BatchNorm by y = γ·x̃ + β, where [γ; β] = W·h + b and h comes from `encode`.

    x̃ is x standardised by the source statistics, which stay fixed: no moments are computed.
    W starts at zero and b at the BatchNorm's own γ and β, so a fresh layer equals the BatchNorm.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, bn: sb.BatchNorm, hidden: int) -> None:
        super().__init__()
        if bn.running_mean is None or bn.running_var is None:
            raise sb.NotApplicable("This agent needs BatchNorm layers that store statistics.")
        self.register_buffer("mean", bn.running_mean.clone())
        self.register_buffer("scale", (bn.running_var + bn.eps).rsqrt())
        self.projection = nn.Parameter(torch.zeros(2 * bn.num_features, hidden))
        self.affine = nn.Parameter(torch.cat(sb.affine_of(bn)))
        self.eps = bn.eps
        self.added = False
        """Whether it stands where the source model had no BatchNorm."""
        self.state: Any = None
        """What `encode` carries from image to image; None at the start of a stream."""
        self.generated_means: Tensor | None = None
        """If a tensor is put here, it receives the mean γ and β of each batch."""

    def encode(self, descriptors: Tensor) -> Tensor:
        """From the images' mean activations [B,C], in arrival order, to h [B,hidden]."""
        raise NotImplementedError

    def forward(self, x: Tensor, tail: sb.Tail = sb.NO_TAIL) -> Tensor:
        pooled = x.mean(tuple(range(2, x.ndim))) if x.ndim > 2 else x
        mean, scale = self.mean, self.scale
        # The state and the folded affine need full precision, whatever the backbone uses.
        with full_precision(x.device):
            generated = F.linear(self.encode((pooled - mean) * scale), self.projection, self.affine)
        if self.generated_means is not None:
            self.generated_means.copy_(generated.detach().unflatten(1, (2, -1)).mean((0, 2)))
        gamma, beta = generated.chunk(2, dim=1)
        # Folding the standardisation into the affine saves a pass over the feature map.
        slope = gamma * scale
        return sb.scale_and_shift(x, slope, torch.addcmul(beta, slope, mean, value=-1), tail)


def sites_of(model: nn.Module) -> list[GeneratedAffine]:
    return [module for module in model.modules() if isinstance(module, GeneratedAffine)]


def forget(model: nn.Module) -> None:
    for site in sites_of(model):
        site.state = None


def add_sites(model: nn.Module, make_site: Callable[[sb.BatchNorm], GeneratedAffine]) -> None:
    """Put a site after each convolution whose next layer is none. They need `calibrate`."""
    layers = [
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, GeneratedAffine) or not any(module.children())
    ]
    for (name, layer), (_, following) in pairwise(layers):
        if isinstance(layer, nn.Conv2d) and not isinstance(following, GeneratedAffine):
            site = make_site(nn.BatchNorm2d(layer.out_channels))
            site.added = True
            model.set_submodule(name, nn.Sequential(layer, site))


@torch.no_grad()
def calibrate(
    model: nn.Module, sites: Sequence[GeneratedAffine], source: sb.ImageSet, as_identity: bool
) -> None:
    """Measure the sites' fixed statistics in depth order. They then standardise, or do nothing."""
    if not sites:
        return
    images = source.images[np.random.RandomState(0).permutation(len(source))[:CALIBRATION_IMAGES]]
    model.eval()
    for site in sb.input_moments(model, sites, images[:1]):
        assert isinstance(site, GeneratedAffine)
        site.mean, variance = sb.input_moments(model, [site], images)[site]
        site.scale = (variance + site.eps).rsqrt()
        if as_identity:
            site.affine.copy_(torch.cat([1 / site.scale, site.mean]))
    forget(model)
