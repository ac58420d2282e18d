"""`mean` and `std`, and the clean accuracy that shows when they are missing."""

import numpy as np
import pytest
import torch

import shiftbench as sb
from shiftbench.errors import InputError
from shiftbench.models import MODELS, SourceModel
from shiftbench.models.anatomy import model_fingerprint
from shiftbench.suites import clean_accuracy

IMAGES = torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
SUITE = """
dataset = { name = "arrays", path = "images.npz" }
streams.main = { samples = 8, schedule = { kind = "sequence", domains = ["fog"] } }
[models.source]
architecture = "sign.py:make"
domain = "images"
pretrained = true
"""
SIGN_CLASSIFIER = """
import torch
from torch import nn

def make():
    head = nn.Linear(3, 2, bias=False)
    head.weight.data = torch.tensor([[-1.0] * 3, [1.0] * 3])
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
"""


def test_images_are_normalized_before_a_users_model(net, load, tmp_path):
    torch.save(net().state_dict(), tmp_path / "w.pt")
    model = load(weights="w.pt", mean=[0.1, 0.2, 0.3], std=0.5)
    mean = torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)
    torch.testing.assert_close(model(IMAGES), net()((IMAGES - mean) / 0.5))
    assert model_fingerprint(model) != model_fingerprint(load(weights="w.pt", mean=0.1, std=0.5))


@pytest.mark.parametrize(
    ("architecture", "mean", "std"),
    [
        ("resnet10", [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ("dtn", 0.5, 0.5),
        ("resnext29", 0.5, 0.5),
    ],
)
def test_built_in_normalization_is_replaced(architecture, mean, std, load, tmp_path):
    torch.save(MODELS.get(architecture)(3, 3).state_dict(), tmp_path / "w.pt")
    table = {"architecture": architecture, "weights": "w.pt", "size": 32}
    default, unnormalized = load(**table), load(**table, mean=0, std=1)
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (mean, std))
    torch.testing.assert_close(unnormalized((IMAGES[:1] - mean) / std), default(IMAGES[:1]))
    assert model_fingerprint(unnormalized) != model_fingerprint(default)


def test_normalization_identifies_a_trained_checkpoint(load):
    models = [load(training={"epochs": 1}, mean=mean, std=0.25) for mean in (0.25, 0.5)]
    assert [model.normalize.mean.item() for model in models] == [0.25, 0.5]
    assert not torch.equal(models[0].model.fc.weight, models[1].model.fc.weight)


def test_unset_normalization_is_not_serialized():
    assert "mean" not in SourceModel(architecture="lenet", domain="home").model_dump_json()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"mean": 0.5}, "given together"),
        ({"mean": 0.5, "std": 0}, "greater than 0"),
        ({"mean": [0.5, 0.5], "std": 1}, r"1 per channel \(3\), got 2 and 1"),
        ({"mean": [125, 123, 114], "std": [63, 62, 67]}, "Divide both by 255"),
    ],
)
def test_invalid_normalization_is_refused(table, message, load):
    with pytest.raises(InputError, match=message):
        load(**table)


@pytest.fixture
def report_accuracy(tmp_path, capsys):
    """Report on a model that separates dark from bright images only if they are centered."""
    labels = np.arange(200) % 2
    noise = np.random.default_rng(0).integers(1, 50, (200, 8, 8, 3))
    images = (noise + 200 * labels[:, None, None, None]).astype(np.uint8)
    np.savez(tmp_path / "images.npz", images=images, labels=labels)
    (tmp_path / "sign.py").write_text(SIGN_CLASSIFIER)

    def report(extra_lines=""):
        (tmp_path / "suite.toml").write_text(SUITE + extra_lines)
        benchmark = sb.load_benchmark(tmp_path / "suite.toml", tmp_path / "data")
        clean_accuracy.report_clean_accuracy(benchmark, ["main"])
        return capsys.readouterr().err

    return report


def test_missing_normalization_gets_a_hint(report_accuracy):
    message = report_accuracy()
    assert "50.0% clean accuracy" in message
    assert "it scores 100.0%. Set the mean and std" in message
    message = report_accuracy("mean = 0.5\nstd = 0.5")
    assert "100.0% clean accuracy" in message
    assert "std" not in message


def test_clean_accuracy_is_cached(report_accuracy, monkeypatch):
    expected = report_accuracy().splitlines()[-1]
    monkeypatch.setattr(clean_accuracy, "_measure_accuracy", lambda *_: pytest.fail("not cached"))
    assert report_accuracy().splitlines() == [expected]


def test_clean_accuracy_needs_no_writable_cache(report_accuracy, monkeypatch):
    def raise_permission_error(_):
        raise PermissionError

    expected = report_accuracy("mean = 0.5\nstd = 0.5").splitlines()[-1]
    monkeypatch.setattr("shiftbench.data.cache.lock_file", raise_permission_error)
    assert report_accuracy("mean = 0.4\nstd = 0.5").splitlines() == [expected]
