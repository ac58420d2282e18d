"""Random corruptions, against their distributions or plain loops over the same draws."""

import itertools

import numpy as np
import pytest
import torch
from scipy import ndimage, stats

from shiftbench.corruptions import corrupt
from shiftbench.corruptions.draws import Draws
from shiftbench.corruptions.edges import canny, distance_to
from shiftbench.corruptions.glass import sources_of_one_pass
from shiftbench.corruptions.noise import poisson_quantile

KEY = 11


def draws_of(name):
    return Draws(np.array([KEY]), name, torch.device("cpu"))


def corrupt_one(image, name, severity):
    return corrupt(image[None], name, severity, keys=[KEY])[0]


def assert_same_pixels(result, exact):
    difference = np.abs(result - np.floor(exact.clip(0, 255) + 0.001))
    assert difference.max() <= 1
    assert difference.mean() < 0.01


def streaked(plane, taps, sigma, degrees):
    weights = np.exp(-(np.arange(taps) ** 2) / (2 * sigma**2))
    direction = np.array([np.sin(np.radians(degrees)), np.cos(np.radians(degrees))])
    return sum(
        weight * ndimage.shift(plane * 1.0, -np.ceil(k * direction - 0.5), order=0, mode="nearest")
        for k, weight in enumerate(weights / weights.sum())
    )


@pytest.mark.parametrize(
    ("name", "severity", "spread"),
    [
        ("gaussian_noise", 1.5, 0.05 * 255),
        ("speckle_noise", 5, 0.2 * 102),
        ("shot_noise", 5, 255 * np.sqrt(0.4 / 50)),
        ("shot_noise", 2.5, 255 * np.sqrt(0.4 * (1 / 250 + 1 / 100) / 2)),
    ],
)
def test_noise_has_its_spread_and_no_bias(name, severity, spread):
    result = corrupt(np.full((50, 3, 32, 32), 102, np.uint8), name, severity)
    assert result.std() == pytest.approx(spread, rel=0.01)
    assert result.mean() == pytest.approx(101.5, abs=0.25)  # Truncation costs half a level.


def test_impulse_noise_adds_salt_and_pepper_and_keeps_earlier_dots():
    images = np.full((50, 3, 32, 32), 102, np.uint8)
    mild, strong = corrupt(images, "impulse_noise", 2), corrupt(images, "impulse_noise", 5)
    values, counts = np.unique(strong, return_counts=True)
    assert values.tolist() == [0, 102, 255]
    assert counts / strong.size == pytest.approx([0.035, 0.93, 0.035], abs=0.002)
    assert np.array_equal(strong[mild != 102], mild[mild != 102])


def test_poisson_counts_match_scipy():
    uniform = (torch.arange(20_000) + 0.5) / 20_000
    rates = torch.tensor([0.01, 1, 4.99, 5, 12, 60, 500])[:, None].repeat(1, len(uniform))
    error = poisson_quantile(uniform.expand_as(rates), rates).numpy()
    error -= stats.poisson.ppf(uniform, rates)
    assert np.abs(error).max() <= 1
    assert (error != 0).mean(axis=1).max() < 0.002


def test_the_rarest_draws_give_plausible_counts():
    rates = torch.linspace(0, 8, 2000)
    for draw in (2**-24, 1 - 2**-24):
        counts = poisson_quantile(torch.full_like(rates, draw), rates).numpy()
        assert np.abs(counts - stats.poisson.ppf(draw, rates)).max() <= 2


@pytest.mark.parametrize(
    ("size", "severity", "taps", "sigma"),
    [((32, 32), 3, 13, 2), ((7, 9), 4.5, 19, 2.25), ((120, 120), 4, 31, 12)],
)
def test_motion_blur_is_a_one_sided_streak(random_images, size, severity, taps, sigma):
    image = random_images(1, *size)
    degrees = -45 + 90 * draws_of("motion_blur").uniform("angle").item()
    expected = streaked(image[0], taps, sigma, degrees)
    assert_same_pixels(corrupt_one(image, "motion_blur", severity)[0], expected)


@pytest.mark.parametrize("reach", [1, 2, 4])
def test_a_glass_pass_equals_the_published_loop(reach):
    height, width = 20, 27
    offsets = np.random.default_rng(reach).integers(-reach, reach, (2, height, width))
    expected = np.arange(height * width).reshape(height, width)
    for i, j in itertools.product(*(range(side - reach, reach, -1) for side in (height, width))):
        expected[i, j] = expected[i + offsets[0, i, j], j + offsets[1, i, j]]
    sources = sources_of_one_pass(torch.tensor(offsets[None]).float(), reach)
    assert np.array_equal(sources[0], expected.ravel())


def test_between_levels_glass_moves_a_share_of_the_pixels(random_images):
    images = random_images(20, 3, 32, 32)  # Up to severity 1 the blur is a single tap.
    full, partial = corrupt(images, "glass_blur", 1), corrupt(images, "glass_blur", 0.3)
    moved = (partial != images).any(axis=1)
    assert moved.sum() / (full != images).any(axis=1).sum() == pytest.approx(0.3, abs=0.02)
    assert (partial == full).all(axis=1)[moved].all()


def test_snow_adds_streaked_flakes_to_a_whitened_scene(random_images):
    image, draws = random_images(3, 32, 32), draws_of("snow")
    field = 0.3 + 0.3 * draws.normal("field", 32, 32)[0].double().numpy()
    field = ndimage.zoom(field[3:29, 3:29], 32 / 26, order=1)
    flakes = np.floor(255 * np.where(field < 0.65, 0, field).clip(0, 1) + 0.001)
    flakes = np.floor(streaked(flakes, 29, 12, -135 + 90 * draws.uniform("angle").item()) + 0.001)
    white = np.maximum(image, 1.5 * np.tensordot([0.299, 0.587, 0.114], image, 1) + 127.5)
    expected = 0.8 * image + 0.2 * white + flakes + np.rot90(flakes, 2)
    assert_same_pixels(corrupt_one(image, "snow", 5), expected)


def test_fog_is_a_diamond_square_field(random_images):
    image = random_images(3, 11, 13) // 2
    noise = 2 * draws_of("fog").uniform("field", 16, 16)[0].double().numpy() - 1
    field = np.zeros((16, 16))
    for level, half in enumerate([8, 4, 2, 1]):
        corners = half * np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]])
        sides = half * np.array([[-1, 0], [1, 0], [0, -1], [0, 1]])
        for (top, left), around in [((1, 1), corners), ((0, 1), sides), ((1, 0), sides)]:
            rows, columns = range(top * half, 16, 2 * half), range(left * half, 16, 2 * half)
            for point in itertools.product(rows, columns):
                mean = field[*((point + around) % 16).T].mean()
                field[point] = mean + noise[point] / 1.75 ** (2 * level)
    field = ((field - field.min()) / np.ptp(field))[:11, :13]
    peak = float(image.max())
    expected = (image + 1.5 * 255 * field) * peak / (peak + 1.5 * 255)
    assert_same_pixels(corrupt_one(image, "fog", 5), expected)


def test_frost_has_the_average_colour_of_its_four_looks():
    result = corrupt(np.zeros((2000, 3, 8, 8), np.uint8), "frost", 5)
    # For red: 0.2·77 + 0.4·198 + 0.2·145 + 0.2·102 = 144.
    expected = 0.45 * np.array([144, 164.8, 177]) - 0.5
    assert result.mean(axis=(0, 2, 3)) == pytest.approx(expected, abs=1.5)


def test_elastic_transform_warps_then_displaces(random_images):
    image, draws = random_images(1, 30, 41), draws_of("elastic_transform")
    points = np.array([[30, 25], [30, 5], [10, 5]])  # (column, row): centre (20, 15) ± 10.
    moved = points + 32 * 0.06 * (2 * draws.host_uniform("affine", 3, 2)[0] - 1)
    forward = np.vstack([moved.T, np.ones(3)]) @ np.linalg.inv(np.vstack([points.T, np.ones(3)]))
    warped = ndimage.affine_transform(
        image[0].T * 1.0, np.linalg.inv(forward)[:2], order=1, mode="mirror"
    ).T
    field = 2 * draws.host_uniform("field", 2, 30, 41)[0, ::-1] - 1
    shift = 32 * 0.08 * ndimage.gaussian_filter(field, 32 * 0.06, axes=(1, 2), truncate=3)
    expected = ndimage.map_coordinates(warped, np.mgrid[:30, :41] + shift, order=1, mode="reflect")
    assert_same_pixels(corrupt_one(image, "elastic_transform", 3)[0], expected)


def liquid(mean, spread, sigma, threshold):
    field = mean + spread * draws_of("spatter").normal("field", 32, 32)[0].double().numpy()
    field = ndimage.gaussian_filter(field, sigma, mode="nearest")
    return np.where(field < threshold, 0, field)


def test_mud_covers_the_thick_of_each_splash(random_images):
    image = random_images(3, 32, 32)
    cover = ndimage.gaussian_filter(np.sign(liquid(0.65, 0.1, 0.5, 0.68)), 0.6, mode="nearest")
    cover[cover < 0.8] = 0
    expected = (1 - cover) * image + cover * np.reshape([63, 42, 20], (3, 1, 1))
    assert_same_pixels(corrupt_one(image, "spatter", 5), expected)


def test_water_shines_by_the_relief_of_its_drops(random_images):
    def box_mean(field):
        return ndimage.correlate(field, np.ones((3, 3)), mode="mirror") / 9

    image = random_images(3, 32, 32)
    drops = np.floor(255 * liquid(0.65, 0.3, 1, 0.69) + 0.001).clip(0, 255)
    edges = canny(torch.tensor(drops)[None, None], low=50, high=150)[0, 0].numpy()
    distance = np.floor(box_mean(ndimage.distance_transform_edt(~edges).clip(0, 20)) + 0.001)
    rank = stats.rankdata(distance, "max").reshape(32, 32)
    relief = np.floor(255 * (rank - rank.min()) / np.ptp(rank) + 0.5)
    embossed = ndimage.correlate(relief, [[-2, -1, 0], [-1, 1, 1], [0, 1, 2]], mode="mirror")
    shine = drops * np.round(box_mean(embossed.clip(0, 255)))
    expected = image + 0.5 * shine / shine.max() * np.reshape([175, 238, 238], (3, 1, 1))
    assert_same_pixels(corrupt_one(image, "spatter", 3), expected)


@pytest.mark.parametrize("turn", [False, True])
def test_canny_keeps_a_weak_edge_only_beside_a_strong_one(turn):
    # A step of height h has gradient 4h on both its sides, and the first side wins the tie.
    weak = torch.zeros(1, 1, 40, 8)
    weak[..., 4:] = 20
    fading = weak.clone()
    fading[0, 0, :20, 4:] = torch.arange(40, 20, -1)[:, None]
    fields = torch.cat([weak, fading])
    edges = canny(fields.mT if turn else fields, low=50, high=150)
    edges = edges.mT if turn else edges
    assert not edges[0].any()
    assert (edges[1, 0].sum(dim=1) == 1).all()
    assert edges[1, 0, 22:, 3].all()


def test_distances_are_euclidean_up_to_the_limit():
    marked = np.zeros((50, 70), bool)
    marked[[3, 40, 41], [5, 30, 69]] = True
    result = distance_to(torch.tensor(marked)[None, None], 20)[0, 0]
    np.testing.assert_allclose(result, ndimage.distance_transform_edt(~marked).clip(0, 20), 1e-6)
