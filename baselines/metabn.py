"""MetaBN and transductive BN, as defined by Bronskill et al., "TaskNorm: Rethinking Batch
Normalization for Meta-Learning" (ICML 2020). Variances are biased.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import shiftbench as sb

from .adabn import Moments, moments_of, values_per_channel
from .support import MarksSupport, SupportAware

STREAM_CONTEXT = 64


class EpisodeNorm(SupportAware):
    """A BatchNorm's γ and β. While `frozen`, it uses its stored statistics."""

    mean: Tensor
    variance: Tensor

    def __init__(self, bn: sb.BatchNorm) -> None:
        super().__init__()
        if bn.running_mean is None or bn.running_var is None:
            raise sb.NotApplicable("This agent needs BatchNorm layers that store statistics.")
        self.weight, self.bias = map(nn.Parameter, sb.affine_of(bn))
        self.register_buffer("mean", bn.running_mean.clone())
        self.register_buffer("variance", bn.running_var.clone())
        self.eps, self.frozen = bn.eps, False

    def with_moments(self, x: Tensor, moments: Moments) -> Tensor:
        """Unlike F.batch_norm, this passes gradients to the moments and takes one row per image."""
        slope = self.weight * (moments.variance + self.eps).rsqrt()
        return sb.scale_and_shift(x, slope, self.bias - slope * moments.mean)

    def with_stored(self, x: Tensor) -> Tensor:
        return F.batch_norm(x, self.mean, self.variance, self.weight, self.bias, eps=self.eps)

    def adapted(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self.with_stored(x) if self.frozen else self.adapted(x)


class SupportNorm(EpisodeNorm):
    """Everything gets the support's moments. With no support, those of the previous 64 images."""

    def __init__(self, bn: sb.BatchNorm) -> None:
        super().__init__(bn)
        self.recent: Tensor | None = None

    def adapted(self, x: Tensor) -> Tensor:
        moments = moments_of(x[: self.support].float()) if self.support else self._previous(x)
        return self.with_moments(x, moments)

    def _previous(self, x: Tensor) -> Moments:
        values = x.detach().reshape(*x.shape[:2], -1).float()
        means = values.mean(2)
        own = torch.stack([means, (values - means[:, :, None]).square().mean(2)])
        seen = own if self.recent is None else torch.cat([self.recent, own], dim=1)
        self.recent = seen[:, -STREAM_CONTEXT:]
        moments = torch.stack([self.mean, self.variance])[:, None].repeat(1, len(x), 1)
        if (ready := seen.shape[1] - STREAM_CONTEXT) > 0:
            means, variances = seen[:, :-1].unfold(1, STREAM_CONTEXT, 1)
            moments[0, -ready:] = means.mean(2)
            moments[1, -ready:] = variances.mean(2) + means.var(2, correction=0)
        return Moments(*moments)


class TransductiveNorm(EpisodeNorm):
    """The support and the queries each get their own moments."""

    def adapted(self, x: Tensor) -> Tensor:
        parts = x.split([self.support, len(x) - self.support])
        return torch.cat([self._with_own(part) for part in parts if len(part)])

    def _with_own(self, x: Tensor) -> Tensor:
        if values_per_channel(x) < 2:
            return self.with_stored(x)
        return F.batch_norm(x, None, None, self.weight, self.bias, training=True, eps=self.eps)


def episode_norms(model: nn.Module) -> list[EpisodeNorm]:
    return [module for module in model.modules() if isinstance(module, EpisodeNorm)]


@torch.no_grad()
def store_context(model: nn.Module, images: Tensor) -> None:
    """Store in every layer the moments that `images` have as one support."""

    def store(layer: EpisodeNorm, inputs: tuple[Tensor, ...]) -> None:
        layer.mean, layer.variance = moments_of(inputs[0].float())

    if layers := episode_norms(model):
        hooks = [layer.register_forward_pre_hook(store) for layer in layers]
        for layer in layers:
            layer.frozen = True
        model(images)
        for hook in hooks:
            hook.remove()


@sb.register("metabn")
class MetaBN(MarksSupport, sb.NormAgent):
    """The statistics of an episode's support; on other streams, of the previous 64 images."""

    def make_layer(self, bn: sb.BatchNorm) -> nn.Module:
        return SupportNorm(bn)


@sb.register("tbn")
class TransductiveBN(MarksSupport, sb.NormAgent):
    """Support and queries are each normalised by their own statistics. Elsewhere it is ptbn."""

    def make_layer(self, bn: sb.BatchNorm) -> nn.Module:
        return TransductiveNorm(bn)
