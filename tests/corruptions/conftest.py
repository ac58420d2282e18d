import numpy as np
import pytest


@pytest.fixture(scope="session")
def random_images():
    def make(*shape, seed=0):
        return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)

    return make
