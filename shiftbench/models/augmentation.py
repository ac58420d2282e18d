"""Random changes to training images. They draw from global torch."""

import math
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from shiftbench.settings import Settings


class Augmentation(Settings):
    shift: float = Field(default=0.0625, ge=0, lt=0.5)
    """The largest random translation, as a share of the image's side."""
    fill: Literal["border", "black"] = "border"
    """What a translation uncovers."""
    flip: bool = False
    rotate: float = Field(default=0, ge=0, le=180)
    """The largest random rotation, in degrees."""

    def augment(self, images: Tensor) -> Tensor:
        if self.shift or self.flip:
            images = self._translate_and_flip(images)
        return self._turn(images) if self.rotate else images

    def _translate_and_flip(self, images: Tensor) -> Tensor:
        count, channels, height, width = images.shape

        def shifted(length: int) -> Tensor:
            reach = round(self.shift * length)
            return torch.arange(length) + torch.randint(-reach, reach + 1, (count, 1))

        rows, columns = shifted(height), shifted(width)
        if self.flip:
            columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
        rows, columns = rows[:, :, None].to(images.device), columns[:, None].to(images.device)
        near_rows, near_columns = rows.clamp(0, height - 1), columns.clamp(0, width - 1)
        pixels = (near_rows * width + near_columns).view(count, 1, -1).expand(-1, channels, -1)
        moved = images.flatten(2).gather(2, pixels).view(images.shape)
        if self.fill == "black":
            moved = moved * ((rows == near_rows) & (columns == near_columns))[:, None]
        return moved

    def _turn(self, images: Tensor) -> Tensor:
        angle = (2 * torch.rand(len(images)) - 1) * math.radians(self.rotate)
        cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
        aspect = images.shape[2] / images.shape[3]
        theta = torch.stack([cos, -sin * aspect, zero, sin / aspect, cos, zero], 1).view(-1, 2, 3)
        grid = F.affine_grid(theta.to(images.device), list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, align_corners=False)
