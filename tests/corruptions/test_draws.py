"""The random draws. Stored results were made with them, so they must never change."""

import zlib

import numpy as np
import pytest
import torch
from scipy import stats

from shiftbench.corruptions import corrupt
from shiftbench.corruptions.draws import Draws, splitmix64

CPU = torch.device("cpu")

# Recorded from this package, to notice change: the mean absolute change in each sixth of an image.
# Other tests show that these pixels are right. If this one fails, stored results are out of date.
RECORDED = {
    "gaussian_noise": [16.81, 17.24, 16.75, 17.55, 17.61, 17.31],
    "shot_noise": [14.44, 13.71, 14.54, 15.02, 14.97, 15.62],
    "impulse_noise": [6.92, 5.37, 6.34, 3.86, 3.97, 3.79],
    "speckle_noise": [13.06, 13.29, 13.9, 12.38, 13.93, 13.82],
    "glass_blur": [31.52, 36.11, 32.78, 35.41, 29.18, 37.22],
    "motion_blur": [40.04, 39.87, 40.11, 39.88, 39.96, 40.09],
    "snow": [33.69, 33.9, 33.79, 33.41, 33.99, 33.91],
    "frost": [41.2, 41.55, 46.6, 47.06, 51.84, 51.93],
    "fog": [34.55, 32.92, 34.7, 33.1, 34.23, 33.59],
    "elastic_transform": [44.88, 72.06, 45.12, 71.4, 45.64, 72.3],
    "spatter": [3.04, 3.03, 3.46, 4.62, 4.38, 4.17],
}


def word(state, position=0):
    """SplitMix64 in Python's own integers."""
    z = (state + (position + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def test_the_generator_gives_the_known_splitmix64_sequence():
    words = splitmix64(torch.tensor([1234567]), 3).numpy().view(np.uint64)
    assert words.tolist() == [[6457827717110365317, 3203168211198807973, 9817491932198370423]]


@pytest.mark.parametrize("key", [0, 1, 2**63 - 1])
def test_uniform_draws_are_23_bits_of_each_half_word(key):
    state = word(word(key) ^ zlib.crc32(b"fog/field"))
    expected = [((word(state, n // 2) >> 32 * (n % 2)) % 2**23 + 0.5) / 2**23 for n in range(99)]
    assert Draws(np.array([key]), "fog", CPU).uniform("field", 99)[0].tolist() == expected


def test_default_keys_follow_from_seed_and_position(random_images):
    images, keys = random_images(3, 1, 8, 8), [word(5, n) % 2**63 for n in range(3)]
    expected = corrupt(images, "gaussian_noise", 5, keys=keys)
    assert np.array_equal(corrupt(images, "gaussian_noise", 5, seed=5), expected)
    assert not np.array_equal(corrupt(images, "gaussian_noise", 5), expected)


def test_neighbouring_keys_and_purposes_give_independent_normal_draws():
    draws = Draws(np.arange(10), "snow", CPU)
    values = torch.cat([draws.normal("one", 10_000), draws.normal("two", 10_000)]).numpy()
    assert stats.kstest(values.ravel(), "norm").pvalue > 0.001
    assert np.abs(np.corrcoef(values) - np.eye(20)).max() < 0.045  # 4.5 standard errors.


@pytest.mark.parametrize("name", RECORDED)
def test_a_key_keeps_its_pixels(name):
    image = (np.arange(3 * 32 * 32) * 37 % 200 + 20).astype(np.uint8).reshape(1, 3, 32, 32)
    change = np.abs(corrupt(image, name, 3.5, keys=[2019]).astype(int) - image)
    assert change.reshape(6, -1).mean(axis=1) == pytest.approx(RECORDED[name], abs=0.02)
