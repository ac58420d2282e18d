"""CoTTA's augmentation, which RoTTA, COMET and ROID borrow.

One call draws one set of parameters for the whole batch. The draws come from a CPU generator, in
the published order and shapes, so that a seed gives the published views on any device.
"""

import torch
from torch import Tensor

import shiftbench as sb

BLUR_RADIUS = 2


def augment(images: Tensor, generator: torch.Generator, *, sharp: bool = False) -> Tensor:
    """`sharp` is ROID's form: it pads by reflection, and adds neither blur nor noise."""
    # Imported here because it takes a second, and every command loads the baselines.
    from torchvision.transforms import functional as T

    def uniform(low: float, high: float) -> float:
        return torch.empty(1).uniform_(low, high, generator=generator).item()

    _, channels, height, width = images.shape
    if channels not in (1, 3) or min(height, width) < 2:
        raise sb.NotApplicable("This agent augments grey or RGB images of at least 2×2 pixels.")
    colour_changes = [
        lambda x: T.adjust_brightness(x, uniform(0.6, 1.4)),
        lambda x: T.adjust_contrast(x, uniform(0.7, 1.3)),
        lambda x: T.adjust_saturation(x, uniform(0.5, 1.5)),
        lambda x: T.adjust_hue(x, uniform(-0.06, 0.06)),
        lambda x: T.adjust_gamma(x.clamp(1e-8, 1), uniform(0.7, 1.3)),
    ]
    for index in torch.randperm(len(colour_changes), generator=generator).tolist():
        images = colour_changes[index](images)

    images = T.pad(images, [width // 2, height // 2], padding_mode="reflect" if sharp else "edge")
    angle = uniform(-15, 15)
    shift = [round(uniform(-side / 16, side / 16)) for side in (images.shape[3], images.shape[2])]
    scale, bilinear = uniform(0.9, 1.1), T.InterpolationMode.BILINEAR
    images = T.affine(images, angle, shift, scale, [0.0, 0.0], bilinear, fill=[0.0])
    if not sharp:
        # Only what the blur can carry into the final crop.
        margins = [side + 2 * min(BLUR_RADIUS, side // 2) for side in (height, width)]
        images = T.center_crop(images, margins)
        images = T.gaussian_blur(images, [2 * BLUR_RADIUS + 1] * 2, [uniform(0.001, 0.5)])
    images = T.center_crop(images, [height, width])

    if torch.rand(1, generator=generator) < 0.5:
        images = images.flip(3)
    if not sharp:
        images = images + 0.005 * torch.randn(images.shape, generator=generator).to(images.device)
    return images.clamp(0, 1)
