"""Agreement with outputs of the published generators, within the tolerances that come with them."""

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from shiftbench.corruptions import NAMES, corrupt
from shiftbench.models.resnets import resnet20

# The greatest (maximum, mean) absolute difference, in levels.
EXACT_TOLERANCES = {
    "defocus_blur": (1, 0.25),
    "gaussian_blur": (1, 0.25),
    "zoom_blur": (1, 0.25),
    "brightness": (1, 0.25),
    "contrast": (1, 0.25),
    "saturate": (1, 0.25),
    "pixelate": (0, 0),
    "jpeg_compression": (255, 1.5),
}
# What a statistic may be off by, on top of four standard deviations between seeds.
SLACK = {"psnr_db": 0.1, "mean_pixel": 0.25, "mean_abs_dx": 0.1, "error_pct": 1}


def channels_first(images):
    return np.moveaxis(images, -1, -3)


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "reference" / "corruptions"


@pytest.fixture(scope="module")
def cifar(shared):
    with np.load(shared / "data" / "cifar10" / "test.npz") as data:
        return channels_first(data["images"][:1000]), data["labels"][:1000]


@pytest.fixture(scope="module")
def inputs(folder, cifar):
    with np.load(folder / "inputs-224.npz") as data:
        return {32: cifar[0][:500], 224: channels_first(data["images"])}


@pytest.fixture(scope="module")
def model(shared):
    model = resnet20(classes=10, channels=3)
    weights = load_file(shared / "data" / "models" / "cifar10-resnet20.safetensors")
    model.load_state_dict(weights, strict=False)
    return model.eval().to(memory_format=torch.channels_last)


def reference_rows(folder, size, name):
    table = pd.read_csv(folder / f"stats-{size}.csv")
    table = table.fillna({column: 0 for column in table if column.endswith("_sd")})
    return table[table.corruption == name]


def render(images, row):
    return images if row["corruption"] == "clean" else corrupt(images, *row.iloc[:2])


def assert_within_tolerance(row, **measured):
    for statistic, value in measured.items():
        expected = pytest.approx(row[statistic], abs=4 * row[f"{statistic}_sd"] + SLACK[statistic])
        assert value == expected, f"{statistic} at severity {row['severity']}"


@pytest.mark.parametrize("size", [32, 224])
@pytest.mark.parametrize("name", EXACT_TOLERANCES)
def test_deterministic_corruptions_give_the_reference_pixels(folder, name, size):
    largest, mean = EXACT_TOLERANCES[name]
    with np.load(folder / f"exact-{size}.npz") as data:
        images, severities, outputs = data["images"], data["severities"], data[name]
    for severity, expected in zip(severities, channels_first(outputs), strict=True):
        difference = np.abs(corrupt(channels_first(images), name, severity).astype(int) - expected)
        assert difference.max() <= largest, f"severity {severity}"
        assert difference.mean() <= mean, f"severity {severity}"


@pytest.mark.parametrize(("size", "severities"), [(32, [1, 2, 3, 4, 5]), (224, [1, 3, 5])])
@pytest.mark.parametrize("name", ["clean", *NAMES])
def test_pixel_statistics_match_the_reference(folder, inputs, name, size, severities):
    rows = reference_rows(folder, size, name)
    assert list(rows.severity) == ([0] if name == "clean" else severities)
    for _, row in rows.iterrows():
        output = render(inputs[size], row).astype(float)
        assert_within_tolerance(
            row, mean_pixel=output.mean(), mean_abs_dx=np.abs(np.diff(output)).mean()
        )
        if name != "clean":
            error = ((output - inputs[size]) ** 2).mean(axis=(1, 2, 3)) / 255**2
            assert_within_tolerance(row, psnr_db=-10 * np.log10(error.clip(min=1e-6)).mean())


@pytest.mark.parametrize("name", ["clean", *NAMES])
def test_a_trained_model_errs_as_often_as_on_the_reference(folder, cifar, model, name):
    images, labels = cifar
    rows = reference_rows(folder, 32, name).dropna(subset="error_pct")
    assert list(rows.severity) == ([0] if name == "clean" else [3, 5])
    for _, row in rows.iterrows():
        with torch.inference_mode():
            chunks = torch.from_numpy(render(images, row)).split(50)
            predicted = torch.cat([model(chunk / 255).argmax(dim=1) for chunk in chunks])
        assert_within_tolerance(row, error_pct=100 * (predicted.numpy() != labels).mean())
