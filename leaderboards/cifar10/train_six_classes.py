"""Trains the ResNet-20 that knows six of CIFAR-10's classes, for the streams with unknowns.

    python leaderboards/cifar10/train_six_classes.py OUT.safetensors [EPOCHS]

It uses whatever training images the data folder holds. The shipped weights saw a mirror with
15,000 of them, and their file records its fingerprint.
"""

import sys

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as F

import shiftbench as sb
from shiftbench.models.resnets import resnet20

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog")
EPOCHS, BATCH_SIZE, PEAK_RATE, WEIGHT_DECAY, MOST_SHIFT, SEED = 40, 128, 0.2, 1e-3, 4, 0


def of_six_classes(dataset: sb.Dataset, split: str) -> sb.ImageSet:
    assert dataset.classes[: len(CLASSES)] == CLASSES
    part = dataset.part("cifar10", split)
    return part.select(part.labels < len(CLASSES))


def shifted_and_mirrored(images: Tensor) -> Tensor:
    padded, side = F.pad(images, [MOST_SHIFT] * 4, "reflect"), images.shape[-1]
    corners = torch.randint(2 * MOST_SHIFT + 1, (len(images), 2)).tolist()
    crops = torch.stack(
        [
            image[:, y : y + side, x : x + side]
            for image, (y, x) in zip(padded, corners, strict=True)
        ]
    )
    return torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, crops.flip(3), crops)


def train(source: sb.ImageSet, epochs: int) -> nn.Module:
    """One cycle of Nesterov SGD in bfloat16. The last iterate is kept."""
    torch.manual_seed(SEED)
    model = resnet20(len(CLASSES)).to(memory_format=torch.channels_last)
    images, labels = sb.as_input(source.images, "cpu"), torch.from_numpy(source.labels)
    steps = len(source) // BATCH_SIZE
    optimizer = torch.optim.SGD(
        model.parameters(), PEAK_RATE, momentum=0.9, weight_decay=WEIGHT_DECAY, nesterov=True
    )
    cycle = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, PEAK_RATE, epochs * steps, pct_start=0.15, anneal_strategy="linear"
    )
    for _ in range(epochs):
        for rows in torch.randperm(len(source))[: steps * BATCH_SIZE].view(steps, -1):
            batch = shifted_and_mirrored(images[rows]).contiguous(memory_format=torch.channels_last)
            with torch.autocast("cpu", torch.bfloat16):
                loss = F.cross_entropy(model(batch), labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            cycle.step()
    return model.eval()


@torch.no_grad()
def accuracy(model: nn.Module, part: sb.ImageSet) -> float:
    batches = np.array_split(part.images, len(part) // BATCH_SIZE)
    answers = torch.cat([model(sb.as_input(batch, "cpu")).argmax(1) for batch in batches])
    return float(np.mean(answers.numpy() == part.labels))


def main(out: str, epochs: str | int = EPOCHS) -> None:
    dataset = sb.load_benchmark("cifar10").dataset
    source = of_six_classes(dataset, "source")
    model = train(source, int(epochs))
    tensors = {key: tensor.contiguous() for key, tensor in model.state_dict().items()}
    made_from = {"data": source.fingerprint, "images": len(source), "epochs": epochs}
    save_file(tensors, out, metadata={key: str(value) for key, value in made_from.items()})
    print(f"Accuracy on scored images: {accuracy(model, of_six_classes(dataset, 'scored')):.2%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
