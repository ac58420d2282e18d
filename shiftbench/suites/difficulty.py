"""How hard a pair of corruptions is for a source model, which steers a drift schedule."""

from itertools import product
from pathlib import Path

import numpy as np
import torch
from torch import nn

from shiftbench.compute import repeatable
from shiftbench.corruptions import corrupt
from shiftbench.data import ImageSet
from shiftbench.data.cache import cached_json
from shiftbench.fingerprint import fingerprint
from shiftbench.models.anatomy import as_input, device_of, model_fingerprint
from shiftbench.progress import track
from shiftbench.streams.domains import MAX_SEVERITY

BATCH_SIZE = 50


def accuracy_table(
    model: nn.Module, images: ImageSet, pair: tuple[str, str], grid: int, root: Path
) -> np.ndarray:
    """Accuracy by the severity of the first and of the second corruption, evenly from 0 to 5.

    It is measured once for a data folder, so that all of a run's processes follow one path.
    """
    inputs = [model_fingerprint(model), images.fingerprint, pair, grid]
    name = f"difficulty-{fingerprint(inputs)}"
    return np.array(cached_json(root, name, inputs, lambda: _measure(model, images, pair, grid)))


@torch.no_grad()
def _measure(
    model: nn.Module, images: ImageSet, pair: tuple[str, str], grid: int
) -> list[list[float]]:
    device, severities = device_of(model), np.linspace(0, MAX_SEVERITY, grid)
    right = np.zeros((grid, grid))
    batches = np.split(np.arange(len(images)), range(BATCH_SIZE, len(images), BATCH_SIZE))
    with repeatable(0, device):
        for rows, first in track(list(product(batches, range(grid))), " and ".join(pair)):
            clean = torch.from_numpy(images.images[rows]).to(device)
            once = corrupt(clean, pair[0], severities[first], keys=rows)
            for second, severity in enumerate(severities):
                logits = model(as_input(corrupt(once, pair[1], severity, keys=rows), device))
                right[first, second] += np.sum(
                    logits.argmax(1).cpu().numpy() == images.labels[rows]
                )
    return (right / len(images)).tolist()
