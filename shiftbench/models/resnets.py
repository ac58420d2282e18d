"""ResNets (He et al., 2016): small ones with parameter-free shortcuts, and ResNet-50."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from shiftbench.models.normalize import IMAGENET_MEAN, IMAGENET_STD, Normalize, normalized


class BasicBlock(nn.Module):
    """Two 3×3 convolutions. A block that widens also halves the resolution."""

    def __init__(self, width_in: int, width: int) -> None:
        super().__init__()
        self.padding = (width - width_in) // 2
        stride = 2 if self.padding else 1
        self.conv1 = nn.Conv2d(width_in, width, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        if self.padding:
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))
        return F.relu(residual + x)


class SmallResNet(nn.Module):
    """A stem and three stages of width 16, 32 and 64."""

    def __init__(self, classes: int, channels: int, depths: Sequence[int], stride: int) -> None:
        super().__init__()
        self.normalize = Normalize(
            IMAGENET_MEAN[:channels], IMAGENET_STD[:channels], persistent=False
        )
        self.conv1 = nn.Conv2d(channels, 16, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1 = _stage(16, 16, depths[0])
        self.layer2 = _stage(16, 32, depths[1])
        self.layer3 = _stage(32, 64, depths[2])
        self.linear = nn.Linear(64, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.bn1(self.conv1(self.normalize(x))))
        x = self.layer3(self.layer2(self.layer1(x)))
        return self.linear(x.mean((2, 3)))


def _stage(width_in: int, width: int, depth: int) -> nn.Sequential:
    return nn.Sequential(*(BasicBlock(width if i else width_in, width) for i in range(depth)))


def resnet10(classes: int = 10, channels: int = 3) -> nn.Module:
    """Four blocks after a strided stem: a tenth of the arithmetic of ResNet-20."""
    return SmallResNet(classes, channels, depths=(1, 2, 1), stride=2)


def resnet20(classes: int = 10, channels: int = 3) -> nn.Module:
    """The CIFAR ResNet-20, with the key names of Yerlan Idelbayev's checkpoint."""
    return SmallResNet(classes, channels, depths=(3, 3, 3), stride=1)


def resnet50(classes: int = 1000, channels: int = 3) -> nn.Module:
    """torchvision's ResNet-50 behind ImageNet normalisation, with RobustBench's key names."""
    from torchvision.models import resnet50 as backbone

    # The normalisation broadcasts a grey image to the three channels that the stem takes.
    return normalized(backbone(num_classes=classes), IMAGENET_MEAN, IMAGENET_STD)
