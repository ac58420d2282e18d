"""The digit networks of SHOT (Liang et al., 2020). They resize other images to their own size."""

from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

from shiftbench.models.normalize import Normalize

BOTTLENECK = 256


class DigitNet(nn.Module):
    def __init__(self, side: int, backbone: nn.Sequential, width: int, classes: int) -> None:
        super().__init__()
        self.normalize = Normalize([0.5], [0.5], persistent=False)
        self.side, self.backbone = side, backbone
        self.bottleneck = nn.Linear(width, BOTTLENECK)
        self.batch_norm = nn.BatchNorm1d(BOTTLENECK)
        self.dropout = nn.Dropout(0.5)
        self.classifier = weight_norm(nn.Linear(BOTTLENECK, classes))

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2:] != (self.side, self.side):
            x = F.interpolate(x, (self.side, self.side), mode="bilinear", antialias=True)
        x = self.backbone(self.normalize(x)).flatten(1)
        return self.classifier(self.dropout(self.batch_norm(self.bottleneck(x))))


def lenet(classes: int = 10, channels: int = 1) -> nn.Module:
    """For 28×28 images. Its only BatchNorm is the bottleneck's."""
    first = nn.Conv2d(channels, 20, 5), nn.MaxPool2d(2), nn.ReLU()
    second = nn.Conv2d(20, 50, 5), nn.Dropout2d(0.5), nn.MaxPool2d(2), nn.ReLU()
    return DigitNet(28, nn.Sequential(*first, *second), 800, classes)


def dtn(classes: int = 10, channels: int = 3) -> nn.Module:
    """For 32×32 images."""
    backbone = nn.Sequential()
    for width_in, width, dropout in ((channels, 64, 0.1), (64, 128, 0.3), (128, 256, 0.5)):
        conv = nn.Conv2d(width_in, width, 5, stride=2, padding=2)
        backbone.extend([conv, nn.BatchNorm2d(width), nn.Dropout2d(dropout), nn.ReLU()])
    return DigitNet(32, backbone, 4096, classes)
