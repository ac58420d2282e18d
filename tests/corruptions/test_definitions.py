"""Corruptions without random draws, against hand calculations and independent libraries."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from shiftbench.corruptions import corrupt
from shiftbench.corruptions.filters import fold, gaussian_filter


def row_of(*colours):
    return np.array(colours, np.uint8).T[None, :, None]


def through_pillow(image, change):
    return np.asarray(change(Image.fromarray(image.transpose(1, 2, 0)))).transpose(2, 0, 1)


def assert_truncates(result, exact):
    assert np.abs(result + 0.5 - exact.clip(0, 255)).max() <= 0.51


def test_brightness_raises_the_value_and_keeps_the_hue():
    # Severity 4 adds 0.2 · 255 = 51 to the largest channel.
    result = corrupt(row_of((100, 50, 0), (0, 0, 0), (250, 100, 50)), "brightness", 4)
    assert np.array_equal(result, row_of((151, 75, 0), (51, 51, 51), (255, 102, 51)))


def test_contrast_pulls_each_channel_to_its_own_mean():
    # Severity 1.5 is halfway from 0.75 to 0.5: a gain of 0.625.
    result = corrupt(row_of((0, 10, 200), (160, 10, 40)), "contrast", 1.5)
    assert np.array_equal(result, row_of((30, 10, 170), (130, 10, 70)))


def test_saturate_scales_saturation_and_tints_neutral_pixels_red():
    # Severity 4 makes S into 2S + 0.1: 0.25 → 0.6, 0 → 0.1, and 0.5 → 1 by clipping.
    colours = row_of((200, 175, 150), (100, 100, 100), (50, 100, 75), (0, 0, 0))
    expected = row_of((200, 140, 80), (100, 90, 90), (0, 100, 50), (0, 0, 0))
    assert np.array_equal(corrupt(colours, "saturate", 4), expected)


@pytest.mark.parametrize(("size", "level"), [((45, 200), 76), ((200, 45), 76), ((46, 46), 127)])
def test_brightness_follows_the_shorter_side(size, level):
    assert (corrupt(np.zeros((1, 1, *size), np.uint8), "brightness", 5) == level).all()


@pytest.mark.parametrize(
    ("size", "severity", "sigma"),
    [((32, 32), 0.5, 0.2), ((3, 45), 5, 1), ((46, 119), 2.5, 0.875), ((120, 130), 5, 6)],
)
def test_gaussian_blur_matches_scipy(random_images, size, severity, sigma):
    images = random_images(1, 3, *size)
    exact = ndimage.gaussian_filter(images.astype(float), sigma, axes=(2, 3), mode="nearest")
    assert_truncates(corrupt(images, "gaussian_blur", severity), exact)


def test_a_gaussian_may_be_wider_than_the_image(random_images):
    images, sigmas = random_images(2, 1, 5, 8).astype(np.float32), np.array([0.9, 7.0])
    result = gaussian_filter(torch.tensor(images), sigmas, cutoff=3, border="symmetric")
    for image, sigma, blurred in zip(images, sigmas, result, strict=True):
        expected = ndimage.gaussian_filter(image, sigma, axes=(1, 2), truncate=3, mode="reflect")
        np.testing.assert_allclose(blurred, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("border", "expected"),
    [("replicate", "aaaaaabcccccc"), ("mirror", "babcbabcbabcb"), ("symmetric", "bccbaabccbaab")],
)
def test_borders_fold_repeatedly(border, expected):
    assert "".join("abc"[i] for i in fold(np.arange(-5, 8), 3, border)) == expected


@pytest.mark.parametrize("size", [(9, 12), (2, 2)])
def test_defocus_fades_from_a_cross_to_a_square(random_images, size):
    # The discs of radius 1 and 1.5, whose smoothing is negligible.
    cross, square = np.array([[0, 1, 0], [1, 1, 1], [0, 1, 0]]) / 5, np.ones((3, 3)) / 9
    images = random_images(1, 1, *size)
    exact = ndimage.correlate(images[0, 0] * 1.0, 0.75 * cross + 0.25 * square, mode="mirror")
    assert_truncates(corrupt(images, "defocus_blur", 4.25)[0, 0], exact)


def test_wide_defocus_kernels_keep_their_published_gain():
    flat = np.full((3, 1, 120, 120), 200, np.uint8)
    result = corrupt(flat, "defocus_blur", [3, 4, 5])  # Sums of 1, 1.013 and 1.011.
    assert [np.unique(image).tolist() for image in result] == [[200], [202], [202]]


def test_zoom_blur_averages_centred_zooms(random_images):
    images = random_images(1, 1, 32, 32)
    image = images[0, 0].astype(float)
    # (crop, enlarged) for the factors 1.01 to 1.06. Factor 1 and the image itself add two more.
    total = 2 * image
    for crop, enlarged in [(32, 32), (32, 33), (32, 33), (31, 32), (31, 33), (31, 33)]:
        total += ndimage.zoom(image[:crop, :crop], enlarged / crop, order=1)[:32, :32]
    assert_truncates(corrupt(images, "zoom_blur", 1)[0, 0], total / 8)
    assert_truncates(corrupt(images, "zoom_blur", 0.25)[0, 0], 0.75 * image + 0.25 * total / 8)


@pytest.mark.parametrize(
    ("size", "severity", "small"),
    [((32, 32), 3, (27, 27)), ((64, 64), 2, (51, 51)), ((28, 40), 5, (17, 25))],
)
def test_pixelate_matches_pillow(random_images, size, severity, small):
    images = random_images(1, 3, *size)
    box = Image.Resampling.BOX
    expected = through_pillow(images[0], lambda x: x.resize(small[::-1], box).resize(x.size, box))
    assert np.array_equal(corrupt(images, "pixelate", severity)[0], expected)


@pytest.mark.parametrize(
    ("size", "severity", "quality"), [((32, 32), 1, 80), ((31, 45), 4.5, 45), ((64, 64), 5, 25)]
)
def test_jpeg_is_close_to_pillow(random_images, size, severity, quality):
    def round_trip(image):
        image.save(file := io.BytesIO(), "JPEG", quality=quality)
        return Image.open(file)

    images = corrupt(random_images(1, 3, *size), "gaussian_blur", 3)
    expected = through_pillow(images[0], round_trip).astype(int)
    assert np.abs(corrupt(images, "jpeg_compression", severity)[0] - expected).mean() <= 1.5


def test_jpeg_moves_a_flat_block_to_the_nearest_step():
    # At quality 40 the DC step is 20, or 2.5 levels: 128 ± 4 goes to 128 ± 5.
    flat = np.array([132, 124], np.uint8).repeat(64).reshape(2, 1, 8, 8)
    assert [np.unique(x).tolist() for x in corrupt(flat, "jpeg_compression", 5)] == [[133], [123]]


@pytest.mark.parametrize(
    ("name", "low", "middle", "high"),
    [
        ("snow", 0, 0.25, 1),
        ("jpeg_compression", 0, 0.25, 1),
        ("spatter", 0, 0.25, 1),
        ("spatter", 3, 3.25, 4),
        ("zoom_blur", 2, 2.25, 3),
        ("pixelate", 2, 2.25, 3),
    ],
)
def test_a_fade_mixes_the_neighbouring_outputs(random_images, name, low, middle, high):
    images = random_images(1, 3, 32, 32).repeat(3, axis=0)
    first, faded, last = corrupt(images, name, [low, middle, high], keys=[5, 5, 5])
    assert np.abs(faded - (0.75 * first + 0.25 * last)).max() <= 1
