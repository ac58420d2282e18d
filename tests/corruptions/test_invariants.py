"""Properties that hold for every corruption, at any size and severity."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shiftbench.corruptions import NAMES, api, corrupt

pytestmark = pytest.mark.filterwarnings("error")

NOISES = [name for name in NAMES if name.endswith("_noise")]
WEATHER = ["snow", "frost", "fog", "spatter"]
RANDOM = [*NOISES, *WEATHER, "glass_blur", "motion_blur", "elastic_transform"]
SEVERITIES = st.integers(0, 5) | st.floats(0, 5)
KEYS = st.integers(0, 2**63 - 1)
SIDES = st.integers(1, 50)


def largest_difference(first, second):
    return np.abs(first.astype(int) - second).max()


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=20)
@given(
    rows=st.lists(st.tuples(SEVERITIES, KEYS), min_size=2, max_size=5),
    size=st.tuples(SIDES, SIDES),
    grey=st.booleans(),
)
def test_an_image_does_not_depend_on_its_batch(random_images, name, rows, size, grey):
    severities, keys = zip(*rows, strict=True)
    images = random_images(len(rows), 1 if grey and name != "saturate" else 3, *size)
    together = corrupt(images, name, severities, keys=keys)
    assert together.shape == images.shape
    for image, result, (severity, key) in zip(images, together, rows, strict=True):
        assert np.array_equal(corrupt(image[None], name, severity, keys=[key])[0], result)


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=10)
@given(size=st.tuples(SIDES, SIDES), tiny=st.floats(0, 1e-9, exclude_min=True))
def test_severity_starts_from_the_input(random_images, name, size, tiny):
    images = random_images(2, 3, *size)
    result = corrupt(images, name, [0, tiny])
    assert np.array_equal(result[0], images[0])
    assert largest_difference(result[1], images[1]) <= 1


# The zoom of snow crops whole pixels, so its flakes move in steps.
@pytest.mark.parametrize("name", [name for name in NAMES if name != "snow"])
def test_a_sweep_has_no_jump_at_the_published_levels(random_images, name):
    images = random_images(1, 3, 32, 32).repeat(3, axis=0)
    for level in range(1, 6):
        severities = np.minimum([level - 1e-5, level, level + 1e-5], 5)
        sweep = corrupt(images, name, severities, keys=[3, 3, 3]).astype(int)
        assert np.abs(np.diff(sweep, axis=0)).mean() < 0.5


@pytest.mark.parametrize("name", NAMES)
def test_keys_change_the_random_corruptions_only(random_images, name):
    images = random_images(1, 3, 32, 32).repeat(3, axis=0)
    first, again, other = corrupt(images, name, 5, keys=[1, 1, 2])
    assert np.array_equal(first, again)
    assert np.array_equal(first, other) == (name not in RANDOM)
    assert not np.array_equal(first, images[0])


@pytest.mark.parametrize("name", [name for name in NAMES if name not in [*NOISES, "saturate"]])
@pytest.mark.parametrize("severity", [0.5, 3.5, 5])
def test_grey_is_the_luma_of_the_colour_result(random_images, name, severity):
    grey = random_images(2, 1, 28, 28)
    colour = corrupt(grey.repeat(3, axis=1), name, severity)
    luma = np.einsum("bchw,c->bhw", colour, [0.299, 0.587, 0.114])
    assert np.abs(corrupt(grey, name, severity)[:, 0] - luma).max() < 1


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("size", [(1, 1), (1, 130), (32, 32), (64, 47), (120, 123)])
def test_flat_images_and_odd_sizes_give_finite_pixels(monkeypatch, name, size):
    finite = []

    def spy(pixels):
        finite.append(bool(pixels.isfinite().all()))
        return pixels.to(torch.uint8)

    monkeypatch.setattr(api, "to_bytes", spy)
    images = np.zeros((4, 3, *size), np.uint8)
    images[1::2] = 255
    corrupt(images, name, [0.5, 2.5, 3.5, 5])
    assert set(finite) == {True}


@contextmanager
def unusual_torch_settings():
    threads, precision = torch.get_num_threads(), torch.get_float32_matmul_precision()
    deterministic = torch.are_deterministic_algorithms_enabled()
    torch.set_num_threads(threads % 2 + 1)
    torch.set_float32_matmul_precision("medium")
    torch.use_deterministic_algorithms(True)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"), torch.inference_mode():
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_float32_matmul_precision(precision)
        torch.use_deterministic_algorithms(deterministic)
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", NAMES)
def test_global_settings_and_random_state_play_no_part(random_images, name):
    images, severities = random_images(24, 3, 32, 32), np.linspace(0, 5, 24)
    state = torch.get_rng_state()
    expected = corrupt(images, name, severities)
    assert torch.equal(torch.get_rng_state(), state)
    with unusual_torch_settings():
        assert np.array_equal(corrupt(images, name, severities), expected)


def test_large_batches_are_worked_on_in_chunks(monkeypatch, random_images):
    images, severities = random_images(7, 3, 16, 16), [5, 0, 1, 4, 2, 0.5, 3]
    whole = corrupt(images, "fog", severities)
    sizes, fog = [], api.CORRUPTIONS["fog"]
    monkeypatch.setattr(api, "CPU_CHUNK_PIXELS", 4 * 16 * 16)
    monkeypatch.setitem(api.CORRUPTIONS, "fog", lambda b: sizes.append(len(b.pixels)) or fog(b))
    assert np.array_equal(corrupt(images, "fog", severities), whole)
    assert sizes == [4, 2]
