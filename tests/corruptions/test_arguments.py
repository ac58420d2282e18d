"""What `corrupt` accepts, returns and refuses."""

import numpy as np
import pytest
import torch

from shiftbench.corruptions import HELD_OUT, NAMES, STANDARD, check_corruption, corrupt
from shiftbench.errors import InputError

BLACK = np.zeros((2, 3, 8, 8), np.uint8)


def test_names_are_in_the_standard_order():
    assert " ".join(STANDARD) == (
        "gaussian_noise shot_noise impulse_noise defocus_blur glass_blur motion_blur zoom_blur "
        "snow frost fog brightness contrast elastic_transform pixelate jpeg_compression"
    )
    assert HELD_OUT == ("speckle_noise", "gaussian_blur", "spatter", "saturate")
    assert NAMES == STANDARD + HELD_OUT


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
@pytest.mark.parametrize("severity", [0, 3])
def test_the_result_is_a_fresh_copy_of_the_same_kind(random_images, kind, severity):
    images = kind(random_images(2, 3, 8, 8))
    result = corrupt(images, "fog", severity)
    assert (type(result), result.dtype, result.shape) == (type(images), images.dtype, images.shape)
    result[:] = 0
    assert np.array_equal(images, random_images(2, 3, 8, 8))


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor])
def test_severities_and_keys_may_be_any_sequence(random_images, kind):
    images = random_images(2, 3, 8, 8)
    expected = [
        corrupt(images[:1], "snow", 1.5, keys=[7]),
        corrupt(images[1:], "snow", 4, keys=[2**63 - 1]),
    ]
    result = corrupt(images, "snow", kind([1.5, 4]), keys=kind([7, 2**63 - 1]))
    assert np.array_equal(result, np.concatenate(expected))


@pytest.mark.filterwarnings("error")
def test_memory_layout_does_not_matter(random_images):
    view = random_images(2, 8, 9, 3).transpose(0, 3, 1, 2)[..., ::-1]
    view.flags.writeable = False
    expected = corrupt(view.copy(), "pixelate", 4)
    channels_last = torch.tensor(view.copy()).contiguous(memory_format=torch.channels_last)
    assert np.array_equal(corrupt(view, "pixelate", 4), expected)
    assert np.array_equal(corrupt(channels_last, "pixelate", 4), expected)


@pytest.mark.parametrize("keys", [None, []])
def test_an_empty_batch_stays_empty(keys):
    assert corrupt(BLACK[:0], "snow", [], keys=keys).shape == (0, 3, 8, 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": BLACK.tolist()}, "tensor or NumPy array, not list"),
        ({"images": BLACK / 255}, "uint8.*float64"),
        ({"images": torch.zeros(2, 3, 8, 8)}, "uint8.*float32"),
        ({"images": BLACK[0]}, "4 dimensions"),
        ({"images": BLACK.transpose(0, 2, 3, 1)}, "NHWC"),
        ({"images": BLACK[:, :2]}, "1 or 3 channels, not 2"),
        ({"images": BLACK[:, :, :0]}, "at least 1 pixel"),
        ({"images": BLACK[:, :1], "name": "saturate"}, "needs colour"),
        ({"name": "gausian_noise"}, "Did you mean 'gaussian_noise'"),
        ({"name": None}, "Unknown corruption"),
        ({"severity": 5.01}, r"\[0, 5\], not 5.01"),
        ({"severity": [1, -1]}, r"\[0, 5\], not -1"),
        ({"severity": float("nan")}, "not nan"),
        ({"severity": [1, 2, 3]}, r"one per image \(2\)"),
        ({"severity": "3"}, "must be a number"),
        ({"severity": [1, [2, 3]]}, "must be a number"),
        ({"keys": [1]}, r"one per image \(2\)"),
        ({"keys": 1}, r"one per image \(2\)"),
        ({"keys": [1, -1]}, "keys must be integers"),
        ({"keys": [1.0, 2.0]}, "keys must be integers"),
        ({"keys": np.array([1, 2**63], np.uint64)}, "keys must be integers"),
        ({"seed": -1}, "seed must be an integer"),
        ({"seed": 0.5}, "seed must be an integer"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(change, message):
    with pytest.raises(InputError, match=message) as error:
        corrupt(**{"images": BLACK, "name": "fog", "severity": 1} | change)
    assert "\n" not in str(error.value)


def test_a_corruption_can_be_checked_without_images():
    check_corruption("saturate", 3)
    check_corruption("fog", 1)
    with pytest.raises(InputError, match="grey"):
        check_corruption("saturate", 1)
    with pytest.raises(InputError, match="Unknown corruption 'rain'"):
        check_corruption("rain", 3)
