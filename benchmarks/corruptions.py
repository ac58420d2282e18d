"""Time every corruption, beside a ResNet-20 forward pass as a yardstick.

    python benchmarks/corruptions.py [--device cuda]

On a CPU this uses one thread and counts process time. "ramp" gives every image its own severity.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from tabulate import tabulate

from shiftbench.corruptions import NAMES, corrupt
from shiftbench.models.resnets import resnet20

BATCH_SIZES = {32: 256, 224: 16}
REPEATS = 5


def median_seconds(work: Callable[[], object], device: torch.device) -> float:
    def clock() -> float:
        if device.type == "cpu":
            return time.process_time()
        torch.cuda.synchronize(device)
        return time.perf_counter()

    work()
    durations = []
    for _ in range(REPEATS):
        start = clock()
        work()
        durations.append(clock() - start)
    return statistics.median(durations)


def measure(images: torch.Tensor, severity: float | np.ndarray) -> dict[str, float]:
    """Milliseconds per image for each corruption, and the summary rows."""

    def milliseconds(work: Callable[[], object]) -> float:
        return 1000 * median_seconds(work, images.device) / len(images)

    times = {name: milliseconds(partial(corrupt, images, name, severity)) for name in NAMES}
    mean = statistics.mean(times.values())
    model = resnet20(classes=10, channels=3).to(images.device).eval()
    with torch.inference_mode():
        forward = milliseconds(partial(model, images / 255))
    return times | {
        "mean of the 19": mean,
        "slowest / mean": max(times.values()) / mean,
        "ResNet-20 forward": forward,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cpu")
    device = parser.parse_args().device
    torch.set_num_threads(1)
    generator = np.random.default_rng(0)
    columns = {}
    for size, count in BATCH_SIZES.items():
        pixels = generator.integers(0, 256, (count, 3, size, size), dtype=np.uint8)
        images = torch.as_tensor(pixels, device=device)
        columns[f"{size} px, severity 5"] = measure(images, 5)
        columns[f"{size} px, ramp"] = measure(images, np.linspace(0, 5, count + 1)[1:])
    labels = next(iter(columns.values()))
    rows = [[label, *(column[label] for column in columns.values())] for label in labels]
    print(tabulate(rows, ["ms per image", *columns], tablefmt="github", floatfmt=".3f"))


if __name__ == "__main__":
    main()
