"""ResNeXt-29 (Xie et al., 2017), laid out as RobustBench's AugMix checkpoint for CIFAR-100."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

GROUPS = 4
UNITS_PER_STAGE = 3


class GroupedUnit(nn.Module):
    """A bottleneck of half the output's width, whose 3×3 convolution is grouped."""

    def __init__(self, width_in: int, width: int, stride: int) -> None:
        super().__init__()
        inner = width // 2
        self.conv_reduce = nn.Conv2d(width_in, inner, 1, bias=False)
        self.bn_reduce = nn.BatchNorm2d(inner)
        self.conv_conv = nn.Conv2d(inner, inner, 3, stride, padding=1, groups=GROUPS, bias=False)
        self.bn = nn.BatchNorm2d(inner)
        self.conv_expand = nn.Conv2d(inner, width, 1, bias=False)
        self.bn_expand = nn.BatchNorm2d(width)
        self.downsample = (
            nn.Sequential(nn.Conv2d(width_in, width, 1, stride, bias=False), nn.BatchNorm2d(width))
            if width_in != width
            else None
        )

    def forward(self, x: Tensor) -> Tensor:
        residual = F.relu(self.bn_reduce(self.conv_reduce(x)))
        residual = F.relu(self.bn(self.conv_conv(residual)))
        residual = self.bn_expand(self.conv_expand(residual))
        return F.relu(residual + (x if self.downsample is None else self.downsample(x)))


class ResNeXt(nn.Module):
    mu: Tensor
    sigma: Tensor

    def __init__(self, classes: int, channels: int) -> None:
        super().__init__()
        self.register_buffer("mu", torch.full((1, channels, 1, 1), 0.5))
        self.register_buffer("sigma", torch.full((1, channels, 1, 1), 0.5))
        self.conv_1_3x3 = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
        self.bn_1 = nn.BatchNorm2d(64)
        self.stage_1 = _stage(64, 256, stride=1)
        self.stage_2 = _stage(256, 512, stride=2)
        self.stage_3 = _stage(512, 1024, stride=2)
        self.classifier = nn.Linear(1024, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.bn_1(self.conv_1_3x3((x - self.mu) / self.sigma)))
        return self.classifier(self.stage_3(self.stage_2(self.stage_1(x))).mean((2, 3)))


def _stage(width_in: int, width: int, stride: int) -> nn.Sequential:
    rest = (GroupedUnit(width, width, 1) for _ in range(UNITS_PER_STAGE - 1))
    return nn.Sequential(GroupedUnit(width_in, width, stride), *rest)


def resnext29(classes: int = 100, channels: int = 3) -> nn.Module:
    """The ResNeXt of published CIFAR-100-C tables, with RobustBench's key names."""
    return ResNeXt(classes, channels)
