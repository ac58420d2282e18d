"""The four-block network of few-shot learning (Vinyals et al., 2016)."""

from torch import nn

WIDTH = 64


def conv4(classes: int = 10, channels: int = 3, side: int | None = None) -> nn.Module:
    """Conv-4. Unless it is built for one `side`, it averages over positions and takes any size."""
    blocks = [
        nn.Sequential(
            nn.Conv2d(width_in, WIDTH, 3, padding=1, bias=False),
            nn.BatchNorm2d(WIDTH),
            nn.MaxPool2d(2),
            nn.ReLU(),  # the same as before the pooling, on a quarter of the values
        )
        for width_in in (channels, WIDTH, WIDTH, WIDTH)
    ]
    cells = 1 if side is None else side // 16
    classifier = nn.Linear(WIDTH * cells**2, classes)
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(cells), nn.Flatten(), classifier)
