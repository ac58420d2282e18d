"""A pretrained ResNet for photographs, whole or with its first blocks frozen and cached."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from shiftbench.compute import seeded
from shiftbench.data import ImageSet
from shiftbench.models.anatomy import as_input, mark_code
from shiftbench.models.catalogue import find_architecture
from shiftbench.papers.experiment import Precision
from shiftbench.progress import track
from shiftbench.settings import Settings

LARGEST_ACTIVATION = 8.0
BATCH = 32


class RandomCrop(nn.Module):
    """A random crop and flip in train mode; the centre in eval mode."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, x: Tensor) -> Tensor:
        side, margin = self.side, x.shape[-1] - self.side
        if not self.training:
            return x[..., margin // 2 : margin // 2 + side, margin // 2 : margin // 2 + side]
        corners = torch.randint(margin + 1, (len(x), 2)).tolist()
        crops = torch.stack(
            [x[i, :, r : r + side, c : c + side] for i, (r, c) in enumerate(corners)]
        )
        flipped = (torch.rand(len(x), 1, 1, 1) < 0.5).to(x.device)
        return torch.where(flipped, crops.flip(3), crops)


class Expand(nn.Module):
    """Undoes `compress`."""

    def forward(self, x: Tensor) -> Tensor:
        return LARGEST_ACTIVATION * x.square()


def compress(activations: Tensor) -> Tensor:
    """As bytes, so that agents take them for images. The root gives small values finer steps."""
    return (255 * (activations / LARGEST_ACTIVATION).clamp(0, 1).sqrt()).round().byte()


class Body(nn.Sequential):
    """Runs its layers in the given precision, and answers in float32."""

    precision: Precision = "float32"

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        if self.precision == "bfloat16":
            x = x.bfloat16()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.precision == "bfloat16"):
            return super().forward(x).float()


class Backbone(Settings):
    architecture: str = "timm:resnet50.tv_in1k"
    pretrained: bool = True
    size: int = 256
    """Images are stretched to this square."""
    crop: int = 224
    frozen_blocks: int = Field(default=0, ge=0, multiple_of=2)
    """Even, so that the trained blocks keep their parity."""
    precision: Precision = "float32"

    def model(self, classes: int) -> nn.Module:
        """It takes what `inputs` returns. Copy it before changing it."""
        stem, blocks, width = _parts(self.architecture, self.pretrained)
        front: nn.Module
        if self.frozen_blocks:
            front, layers = Expand(), blocks[self.frozen_blocks :]
        else:
            front, layers = nn.Sequential(RandomCrop(self.crop), stem[0]), stem[1:] + blocks
        with seeded(0):
            classifier = nn.Linear(width, classes)
        pool = nn.AdaptiveAvgPool2d(1), nn.Flatten()
        model = nn.Sequential(front, self._body(layers), *pool, classifier).eval()
        mark_code(model, self.model_dump_json())
        return model

    @torch.no_grad()
    def inputs(self, photos: ImageSet, device: torch.device) -> ImageSet:
        """The outputs of the frozen blocks."""
        stem, blocks, _ = _parts(self.architecture, self.pretrained)
        body = self._body(stem[1:] + blocks[: self.frozen_blocks])
        trunk = nn.Sequential(RandomCrop(self.crop), stem[0], body).to(device).eval()
        outputs = [
            compress(trunk(as_input(photos.images[start : start + BATCH], device))).cpu().numpy()
            for start in track(range(0, len(photos), BATCH), "Frozen blocks")
        ]
        return ImageSet(np.ascontiguousarray(np.concatenate(outputs)), photos.labels)

    def _body(self, layers: list[nn.Module]) -> nn.Module:
        body = Body(*layers)
        body.precision = self.precision
        return body


@cache
def _parts(architecture: str, pretrained: bool) -> tuple[list[nn.Module], list[nn.Module], int]:
    """A timm or torchvision ResNet's normalisation and stem, its blocks, and its feature width."""
    with seeded(0):
        model: Any = find_architecture(architecture, Path()).build(1000, 3, pretrained)
    resnet = model.model.to(memory_format=torch.channels_last)
    stages = resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4
    stem = [model.normalize, *list(resnet.children())[:4]]
    return stem, [block for stage in stages for block in stage], resnet.fc.in_features
