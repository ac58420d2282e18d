from urllib.error import URLError

import numpy as np
import pytest
import torch

from shiftbench.compute import seeded
from shiftbench.data import Dataset, ImageSet
from shiftbench.models import SourceModel
from shiftbench.models.source import SourceLoader
from shiftbench.user_code import load_object

NET = """
from collections import OrderedDict
from torch import nn

def make(classes, channels):
    def stage(width):
        return nn.Sequential(nn.Conv2d(width, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
    pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return nn.Sequential(
        OrderedDict(early=stage(channels), late=stage(8), pool=pool, fc=nn.Linear(8, classes))
    )
"""


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    def refuse(*args, **kwargs):
        raise URLError("no network\nhere")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(torch.hub, "download_url_to_file", refuse)
    monkeypatch.setattr("shiftbench.data.transfer.urlopen", refuse)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture
def net(tmp_path):
    """Writes the user's `net.py`, and makes its model."""
    (tmp_path / "net.py").write_text(NET)

    def make(classes=3, channels=3, seed=7):
        with seeded(seed):
            return load_object("net.py:make", tmp_path)(classes, channels).eval()

    return make


@pytest.fixture
def colours():
    """Makes noisy images in which channel k is bright for class k."""

    def make(count=48, size=8, channels=3, classes=3):
        labels = np.arange(count) % classes
        images = np.random.RandomState(0).randint(0, 60, (count, channels, size, size))
        images[np.arange(count), labels % channels] += 180
        return ImageSet(images.astype(np.uint8), labels)

    return make


@pytest.fixture
def loader(tmp_path, net, colours):
    def make(names=("red", "green", "blue"), split="source", size=8, channels=3, **table):
        images = colours(size=size, channels=channels, classes=len(names))
        dataset = Dataset(tuple(names), {("home", split): lambda: images})
        spec = SourceModel.parse({"architecture": "net.py:make", "domain": "home"} | table, "model")
        return SourceLoader(spec, dataset, tmp_path, tmp_path)

    return make


@pytest.fixture
def load(loader, tmp_path):
    """The source model of a table, over the colours."""
    return lambda **table: loader(**table).model(tmp_path / "cache", [], torch.device("cpu"))
