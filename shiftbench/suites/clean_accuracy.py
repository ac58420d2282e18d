"""A source model's accuracy on its own domain, which exposes wrong weights or normalization."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from torch import nn

from shiftbench.compute import seeded
from shiftbench.data import ImageSet
from shiftbench.data.cache import cached_json
from shiftbench.errors import InputError
from shiftbench.fingerprint import fingerprint
from shiftbench.models.anatomy import as_input, model_fingerprint
from shiftbench.models.normalize import IMAGENET_MEAN, IMAGENET_STD, apply_normalization
from shiftbench.progress import notify
from shiftbench.suites.benchmark import CPU, Benchmark

MIN_IMAGE_COUNT, MAX_IMAGE_COUNT = 64, 500
MAX_PIXEL_COUNT = 2_000_000
"""Over the whole sample. It sets the number of images between those limits."""
BATCH_SIZE = 32
MIN_HINT_GAIN = 0.05
COMMON_NORMALIZATIONS = (
    (IMAGENET_MEAN, IMAGENET_STD),
    ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201)),  # CIFAR-10
    ((0.1307,), (0.3081,)),  # MNIST
    ((0.5,), (0.5,)),
)


def report_clean_accuracy(
    benchmark: Benchmark, streams: Iterable[str], device: torch.device = CPU
) -> None:
    """Print the clean accuracy of each source model that `streams` use.

    It is measured on a fixed sample, and cached in the data directory. A model whose domain has
    no images in the streams' split is skipped.
    """
    suite = benchmark.suite
    for name, stream in {suite.model_of(stream): stream for stream in streams}.items():
        spec = suite.models[name]
        try:
            image_shape = benchmark.dataset.part(spec.domain, suite.split_of(stream)).images.shape
            image_count = MAX_PIXEL_COUNT // (image_shape[2] * image_shape[3])
            image_count = min(max(image_count, MIN_IMAGE_COUNT), MAX_IMAGE_COUNT)
            images = benchmark.sample_images(stream, spec.domain, image_count)
        except InputError:
            continue
        measure = partial(_get_accuracy, benchmark, name, images, device)
        accuracy = measure()
        message = (
            f"Source model {name!r}: {accuracy:.1%} clean accuracy on {len(images):,} images "
            f"of {spec.domain!r}."
        )
        if spec.mean is None and not (spec.needs_training or spec.standard or spec.is_from_hub):
            candidates = {
                pair: measure(pair)
                for pair in COMMON_NORMALIZATIONS
                if accuracy + MIN_HINT_GAIN <= 1 and len(pair[0]) in (1, image_shape[1])
            }
            best = max(candidates, key=candidates.__getitem__, default=None)
            if best and candidates[best] >= accuracy + MIN_HINT_GAIN:
                message += (
                    f" With mean = {list(best[0])} and std = {list(best[1])} it scores "
                    f"{candidates[best]:.1%}. Set the mean and std that it was trained with in "
                    f"[models.{name}]."
                )
        notify(message)


def _get_accuracy(
    benchmark: Benchmark,
    name: str,
    images: ImageSet,
    device: torch.device,
    normalization: tuple[tuple[float, ...], tuple[float, ...]] | None = None,
) -> float:
    model = benchmark.source_model(name, train_on=device)
    if normalization:
        model = apply_normalization(model, *normalization)
    inputs = [
        model_fingerprint(model),
        images.fingerprint,
        benchmark.suite.models[name].architecture,
    ]
    measure = partial(_measure_accuracy, model, images, device)
    try:
        return cached_json(benchmark.root, f"clean-accuracy-{fingerprint(inputs)}", inputs, measure)
    except (OSError, InputError):  # The data directory may be read-only.
        return measure()


@torch.no_grad()
def _measure_accuracy(model: nn.Module, images: ImageSet, device: torch.device) -> float:
    model.to(device)
    batches = np.split(images.images, range(BATCH_SIZE, len(images), BATCH_SIZE))
    with seeded(0, device):
        predictions = torch.cat([model(as_input(batch, device)).argmax(1) for batch in batches])
    return float(np.mean(predictions.cpu().numpy() == images.labels))
