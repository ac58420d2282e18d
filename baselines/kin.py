"""kin: correct each image by the statistics of recent images that look like it.

Nothing is learnt and no answer feeds back into the model, so there is nothing to collapse.
"""

from collections.abc import Mapping
from copy import copy, deepcopy
from dataclasses import dataclass, field
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

import shiftbench as sb

from .kin_memory import Memory
from .kin_spectrum import Spectrum, remove_excess
from .label_filter import LabelFilter
from .learner import swap_batch_norms
from .precision import full_precision

SOURCE_BATCH = 64
STYLE_RIDGE = 0.05
PRIOR_IMAGES = (2, 20)
"""The source counts as this many kin at the first layer, and as this many more at the last."""


@dataclass
class Kinship:
    """What the agent tells its layers, and they tell it, during one forward pass."""

    within_batch: Tensor | None = None
    """[B,B] weights of the batch's own images. None between passes."""
    recalled: tuple[Tensor, ...] = ()
    """Per layer, the weighted sum of the remembered images' excess."""
    trust: tuple[Tensor, ...] = ()
    """Per layer, the [B,1] share of the kin's excess to remove."""
    measured: dict[int, Tensor] = field(default_factory=dict)


class KinNorm(nn.Module):
    """Moves the moments of each image's kin to the source's, then applies the frozen BatchNorm."""

    any_layout = True

    def __init__(self, bn: sb.BatchNorm, kinship: Kinship, slack: float) -> None:
        super().__init__()
        if bn.running_mean is None or bn.running_var is None:
            raise sb.NotApplicable("This agent needs BatchNorm layers that store statistics.")
        self.kinship, self.slack, self.eps, self.index = kinship, slack, bn.eps, 0
        weight, bias = sb.affine_of(bn)
        self.slope = weight * (bn.running_var + bn.eps).rsqrt()
        self.offset = bias - self.slope * bn.running_mean
        self.expect(bn.running_mean, bn.running_var)

    def expect(self, mean: Tensor, variance: Tensor) -> None:
        self.mean, self.variance, self.safe_variance = mean, variance, variance + self.eps
        self.centre = self.offset + self.slope * mean
        self.mean_slack = self.slack * self.safe_variance.sqrt()

    def forward(self, x: Tensor, tail: sb.Tail = sb.NO_TAIL) -> Tensor:
        kinship, index = self.kinship, self.index
        # Rows that are not the batch's images, such as tokens or added views, have no kin.
        if kinship.within_batch is None or len(x) != len(kinship.within_batch):
            return sb.scale_and_shift(x, self.slope, self.offset, tail)
        mean, variance = sb.per_image_moments(x.float())
        moved = mean - self.mean
        # The first two moments about the source's mean, less the source's own.
        excess = torch.cat([moved, torch.addcmul(variance - self.variance, moved, moved)], 1)
        kinship.measured[index] = excess
        pooled = torch.addmm(kinship.recalled[index], kinship.within_batch, excess)
        shift, widening = (pooled * kinship.trust[index]).chunk(2, 1)
        widening = torch.addcmul(widening, shift, shift, value=-1).div_(self.safe_variance)
        ratio = widening.add_(1).clamp_(min=1e-4)
        if self.slack:
            shift = shift - shift.clamp(-self.mean_slack, self.mean_slack)
            ratio = F.softshrink(ratio.log_(), 4 / 3 * self.slack).exp_()
        slope = ratio.rsqrt_().mul_(self.slope)
        offset = torch.addcmul(self.centre, slope, shift + self.mean, value=-1)
        return sb.scale_and_shift(x, slope, offset, tail)


class KinSettings(sb.Settings):
    neighbours: Annotated[int | None, sb.Search(8, 128, log=True)] = Field(default=40, ge=1)
    """The distance to this many images sets how far kin reach. With None, all images are kin."""
    half_life: Annotated[float, sb.Search(100, 3000, log=True)] = Field(default=400, gt=0)
    """In images."""
    memory: int = Field(default=1024, ge=1)
    """In images. It is less for a model so wide that they would fill 128 MiB."""
    fade: float | None = Field(default=3, gt=0)
    """A layer at depth d in [0,1] removes 1 − d**fade of the excess: deep moments say more about
    the classes than about the domain. With None, all layers are treated as the first."""
    slack: float = Field(default=0, ge=0)
    """In standard deviations: the shift that is left alone."""
    normalise: bool = True
    label_filter: bool = True


@sb.register("kin-free")
class KinFree(sb.Agent):
    """`kin` from the checkpoint alone: it aims at the stored statistics, and filters no pixels."""

    class Settings(KinSettings):
        # Stored statistics describe augmented training images, so clean ones miss them too.
        slack: float = Field(default=0.15, ge=0)
        fade: float | None = Field(default=8, gt=0)

    uncaptured_state = ("memory", "filter")
    expected_moments: Mapping[int, tuple[Tensor, Tensor]] | None = None
    expected_levels: Tensor | None = None
    source_shape: torch.Size | None = None
    whitening: Tensor | None = None

    def setup(self) -> None:
        settings, self.kinship = self.settings, Kinship()
        self.layers: list[KinNorm] = []
        if settings.normalise:
            self.layers = swap_batch_norms(
                self.model, lambda bn: KinNorm(bn, self.kinship, settings.slack)
            )
        for index, layer in enumerate(self.layers):
            layer.index = index
            if self.expected_moments and index in self.expected_moments:
                layer.expect(*self.expected_moments[index])
        self.widths = [2 * len(layer.mean) for layer in self.layers]
        depths = torch.linspace(0, 1 if settings.fade else 0, len(self.layers), device=self.device)
        self.prior_images = PRIOR_IMAGES[0] + PRIOR_IMAGES[1] * depths**2
        self.removed = 1 - depths ** (settings.fade or 1)
        self.memory: Memory | None = None
        self.filter: LabelFilter | None = None

    def act(self, obs: sb.Observation) -> Tensor:
        return self._answer(obs, remember=True)

    def predict(self, obs: sb.Observation) -> Tensor:
        twin = copy(self)
        twin.memory, twin.filter = copy(self.memory), deepcopy(self.filter)
        return twin._answer(obs, remember=False)

    def probes(self) -> Mapping[str, float]:
        return {"stay_probability": self.filter.stay} if self.filter else {}

    @torch.inference_mode(False)
    @torch.no_grad()
    def _answer(self, obs: sb.Observation, remember: bool) -> Tensor:
        settings, images = self.settings, self.images(obs)
        if self.source_shape and images.shape[1] != self.source_shape[0]:
            raise sb.InputError(
                f"The source images have {self.source_shape[0]} channels, and these have "
                f"{images.shape[1]}."
            )
        with full_precision(self.device):
            coefficients, style, levels = self._describe_images(images)
            width, count = levels.shape[1] + sum(self.widths), len(images)
            self.memory = self.memory or Memory(settings.memory, settings.half_life, style, width)
            weights = self.memory.weights(style, settings.neighbours)
            recalled = weights[:, :-count] @ self.memory.excess
            neighbor_count = 1 / weights.square().sum(1, keepdim=True)
        logits, excess = self._classify_images(
            images, coefficients, levels, weights[:, -count:].contiguous(), recalled, neighbor_count
        )
        if remember:
            self.memory.add(style, excess)
        if not settings.label_filter:
            return logits.softmax(1)
        self.filter = self.filter or LabelFilter(logits.shape[1])
        return self.filter(logits)

    @sb.captured
    def _describe_images(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the images' DCT coefficients, style and spectral excess."""
        spectrum, expected = Spectrum(images), self.expected_levels
        style = spectrum.style() if self.whitening is None else spectrum.style() @ self.whitening
        levels = style[:, :0] if expected is None else spectrum.levels() - expected
        return spectrum.coefficients, style, levels

    @sb.captured
    def _classify_images(
        self,
        images: Tensor,
        coefficients: Tensor,
        levels: Tensor,
        batch_weights: Tensor,
        recalled: Tensor,
        neighbor_count: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return the logits of the corrected images, and their excess at every stage."""
        recalled_levels, *recalled_layers = recalled.split([levels.shape[1], *self.widths], 1)
        # Spectra at different resolutions are not comparable.
        if self.expected_levels is not None and images.shape[1:] == self.source_shape:
            with full_precision(self.device):
                pooled = torch.addmm(recalled_levels, batch_weights, levels)
                images = remove_excess(coefficients, pooled * neighbor_count / (neighbor_count + 1))
        trust = self.removed * neighbor_count / (neighbor_count + self.prior_images)
        kinship = self.kinship
        kinship.within_batch, kinship.recalled = batch_weights, tuple(recalled_layers)
        kinship.trust = trust.T[:, :, None].unbind()
        try:
            logits = self.model(images)
            # A layer that did not run repeats what is remembered of it.
            layers = [kinship.measured.get(i, past) for i, past in enumerate(recalled_layers)]
        finally:
            kinship.within_batch, kinship.recalled, kinship.trust = None, (), ()
            kinship.measured.clear()
        return logits, torch.cat([levels, *layers], 1)


@sb.register("kin")
class Kin(KinFree):
    """Corrects each image's spectrum and moments by those of similar images, and filters labels."""

    uncaptured_state = KinFree.uncaptured_state

    class Settings(KinSettings):
        source_images: int = Field(default=2000, ge=1)
        """Their labels are not read."""
        equalise: bool = True

    @torch.no_grad()
    def prepare(self, source: sb.ImageSet) -> None:
        rows = torch.randperm(len(source), generator=self.generator)[: self.settings.source_images]
        images = source.images[rows.sort().values.numpy()]
        self.source_shape = torch.Size(images.shape[1:])
        with full_precision(self.device):
            self._expect_spectra(torch.as_tensor(images))
        norms: list[nn.Module] = [m for m in self.model.modules() if isinstance(m, sb.BatchNorm)]
        if norms and self.settings.normalise:
            found = sb.input_moments(self.model, norms, images)
            self.expected_moments = {i: found[bn] for i, bn in enumerate(norms) if bn in found}

    def _expect_spectra(self, images: Tensor) -> None:
        spectra = (Spectrum(sb.as_input(part, self.device)) for part in images.split(SOURCE_BATCH))
        styles, levels = zip(*((s.style(), s.levels()) for s in spectra), strict=True)
        if self.settings.equalise:
            self.expected_levels = torch.cat(levels).mean(0)
        spreads, directions = torch.linalg.eigh(torch.cat(styles).T.cov(correction=0))
        self.whitening = directions * (spreads.relu() + STYLE_RIDGE).rsqrt()
