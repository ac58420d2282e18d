"""A GPU gives the pixels of a CPU, up to rounding."""

import numpy as np
import pytest
import torch

from shiftbench.corruptions import NAMES, corrupt
from shiftbench.corruptions.draws import Draws

pytestmark = pytest.mark.cuda


@pytest.fixture
def low_precision():
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    with torch.autocast("cuda"):
        yield
    torch.set_float32_matmul_precision(precision)


def test_uniform_draws_are_the_same_bits():
    keys = np.array([0, 1, 2**63 - 1])
    cpu, gpu = (Draws(keys, "fog", torch.device(d)).uniform("field", 999) for d in ("cpu", "cuda"))
    assert gpu.is_cuda
    assert torch.equal(gpu.cpu(), cpu)


@pytest.mark.usefixtures("low_precision")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "shape", [(101, 3, 32, 32), (21, 1, 28, 28), (11, 3, 50, 67), (11, 3, 224, 224), (11, 3, 2, 5)]
)
def test_pixels_match_the_cpu(random_images, name, shape):
    if name == "saturate":
        shape = (shape[0], 3, *shape[2:])
    images = torch.tensor(random_images(*shape))
    severities = np.linspace(0, 5, len(images))
    result = corrupt(images.cuda(), name, torch.tensor(severities).cuda())
    assert result.is_cuda
    difference = (result.cpu().int() - corrupt(images, name, severities)).abs()
    # Rounding can tip a value over a threshold, so a rare pixel may move further than a level.
    assert (difference > 0).sum() <= 2 + 5e-3 * difference.numel()
    assert (difference > 1).sum() <= 2e-4 * difference.numel()
