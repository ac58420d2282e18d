"""WRN-28-10 (Zagoruyko and Komodakis, 2016), laid out as RobustBench's `Standard` checkpoint."""

from collections import OrderedDict

from torch import Tensor, nn
from torch.nn import functional as F

UNITS_PER_STAGE = 4


class WideUnit(nn.Module):
    """Pre-activation: the projecting shortcut sees the activated input, the identity does not."""

    def __init__(self, width_in: int, width: int, stride: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(width_in)
        self.conv1 = nn.Conv2d(width_in, width, 3, stride, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.convShortcut = (
            nn.Conv2d(width_in, width, 1, stride, bias=False) if width_in != width else None
        )

    def forward(self, x: Tensor) -> Tensor:
        activated = F.relu(self.bn1(x))
        residual = self.conv2(F.relu(self.bn2(self.conv1(activated))))
        return residual + (x if self.convShortcut is None else self.convShortcut(activated))


class WideResNet(nn.Module):
    """It takes pixels as they are: the checkpoint was trained without input normalisation."""

    def __init__(self, classes: int, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, 16, 3, padding=1, bias=False)
        self.block1 = _stage(16, 160, stride=1)
        self.block2 = _stage(160, 320, stride=2)
        self.block3 = _stage(320, 640, stride=2)
        self.bn1 = nn.BatchNorm2d(640)
        self.fc = nn.Linear(640, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.block3(self.block2(self.block1(self.conv1(x))))
        return self.fc(F.relu(self.bn1(x)).mean((2, 3)))


def _stage(width_in: int, width: int, stride: int) -> nn.Sequential:
    rest = (WideUnit(width, width, 1) for _ in range(UNITS_PER_STAGE - 1))
    return nn.Sequential(OrderedDict(layer=nn.Sequential(WideUnit(width_in, width, stride), *rest)))


def wrn_28_10(classes: int = 10, channels: int = 3) -> nn.Module:
    """The wide ResNet of published CIFAR-10-C tables, with RobustBench's key names."""
    return WideResNet(classes, channels)
