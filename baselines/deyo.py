"""Lee et al., "Entropy is not Enough for Test-Time Adaptation: From the Perspective of
Disentangled Factors" (ICLR 2024)."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

import shiftbench as sb

from .learner import AffineLearner, Steps
from .objectives import entropy, largest_entropy, mean_where

GRID = 4


def shuffle_patches(images: Tensor, generator: torch.Generator) -> Tensor:
    count, channels, height, width = images.shape
    tall, wide = height // GRID, width // GRID
    if not (tall and wide):
        raise sb.NotApplicable(f"DeYO needs images of at least {GRID}×{GRID} pixels.")
    cells = _resized(images, tall * GRID, wide * GRID).reshape(
        count, channels, GRID, tall, GRID, wide
    )
    order = torch.rand(count, GRID * GRID, generator=generator).argsort(1).to(images.device)
    order, image = order.view(count, GRID, GRID), torch.arange(count, device=images.device)
    shuffled = cells[image[:, None, None], :, order // GRID, :, order % GRID]
    joined = shuffled.permute(0, 3, 1, 4, 2, 5).reshape(count, channels, tall * GRID, wide * GRID)
    return _resized(joined, height, width)


def _resized(images: Tensor, height: int, width: int) -> Tensor:
    if images.shape[2:] == (height, width):
        return images
    return F.interpolate(images, (height, width), mode="bilinear", antialias=True)


def shuffle_pixels(images: Tensor, generator: torch.Generator) -> Tensor:
    order = torch.randperm(images[0, 0].numel(), generator=generator).to(images.device)
    return images.flatten(2)[:, :, order].view_as(images)


def hide_centre(images: Tensor, generator: torch.Generator) -> Tensor:
    rows, columns = (slice(side // 4, side // 4 + side // 2) for side in images.shape[2:])
    hidden = images.clone()
    hidden[:, :, rows, columns] = images.mean((2, 3), keepdim=True)
    return hidden


DISTORTIONS = {"patches": shuffle_patches, "pixels": shuffle_pixels, "occlusion": hide_centre}


def image_weights(entropies: Tensor, drops: Tensor, margin: float) -> Tensor:
    return (margin - entropies.detach()).exp() + drops.exp()


@sb.register("deyo")
class DeYO(AffineLearner):
    """TENT on the confident images whose prediction depends on the object's shape."""

    class Settings(Steps):
        entropy_filter: float = Field(default=0.5, gt=0, le=1)
        """The share of ln K below which an image counts as confident."""
        entropy_margin: float = Field(default=0.4, gt=0, le=1)
        """E₀ in the weights, as a share of ln K."""
        least_drop: float = Field(default=0.2, ge=-1, le=1)
        """How far the distortion must lower the predicted class's probability."""
        distortion: Literal["patches", "pixels", "occlusion"] = "patches"
        skip_top: bool = True

    def step(self, obs: sb.Observation) -> Tensor:
        images, settings = self.images(obs), self.settings
        logits = self.model(images)
        entropies, largest = entropy(logits), largest_entropy(logits)
        rows = (entropies < settings.entropy_filter * largest).nonzero()[:, 0]
        if not len(rows):
            return logits
        with torch.no_grad():
            distorted = DISTORTIONS[settings.distortion](images[rows], self.generator)
            top, classes = logits[rows].softmax(1).max(1, keepdim=True)
            drops = (top - self.model(distorted).softmax(1).gather(1, classes))[:, 0]
        if (chosen := drops > settings.least_drop).any():
            entropies = entropies[rows]
            weights = image_weights(entropies, drops, settings.entropy_margin * largest)
            self.descend(mean_where(chosen, entropies * weights))
        return logits
