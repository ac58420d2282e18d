"""Tiny datasets of noise in the official layouts, and the paper tier cut down to fit them."""

import bz2
import io
import pickle
import struct

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat
from shiftbench.baselines import lead_offline, protonet

from shiftbench.data.images import Framing
from shiftbench.data.published import few_shot, release
from shiftbench.papers import lstm_affine, reproduction
from shiftbench.papers.label_splits import OFFICE31_ORDER
from shiftbench.papers.tiers import Tier, read_tier


class Writer:
    def __init__(self, root):
        self.root, self.rng = root, np.random.RandomState(0)

    def pixels(self, *shape):
        return self.rng.randint(256, size=shape, dtype=np.uint8)

    def png(self):
        Image.fromarray(self.pixels(8, 8, 3)).save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()

    def file(self, name, content):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes(content)

    def folders(self, pattern, outer, classes, count):
        for folder in (pattern.format(a, b) for a in outer for b in classes):
            for number in range(count):
                self.file(f"{folder}/{number}.png", self.png())

    def digits(self, count=20):
        labels = np.arange(count, dtype=np.uint8) % 10
        for mnist, usps, svhn in (("train", "usps", "train"), ("t10k", "usps.t", "test")):
            images = struct.pack(">4I", 2051, count, 28, 28) + self.pixels(count, 784).tobytes()
            self.file(f"mnist/{mnist}-images-idx3-ubyte", images)
            header = struct.pack(">2I", 2049, count)
            self.file(f"mnist/{mnist}-labels-idx1-ubyte", header + labels.tobytes())
            lines = "".join(f"{label + 1} {row + 1}:1\n" for row, label in enumerate(labels))
            self.file(f"{usps}.bz2", bz2.compress(lines.encode()))
            arrays = {"X": self.pixels(32, 32, 3, count), "y": labels[:, None] + 1}
            savemat(self.root / f"{svhn}_32x32.mat", arrays)

    def episodes(self):
        characters = ["character01", "character02"]
        self.folders("omniglot/images_background/{}/{}", ["Greek", "Hebrew"], characters, 6)
        self.folders("omniglot/images_evaluation/{}/{}", ["Tibetan"], characters, 20)
        for split, each in (("train", 6), ("val", 6), ("test", 20)):
            rows = np.arange(5 * each)
            classes = {f"{split}{c}": rows[c::5].tolist() for c in range(5)}
            mini = {"image_data": self.pixels(len(rows), 8, 8, 3), "class_dict": classes}
            self.file(f"mini-imagenet/mini-imagenet-cache-{split}.pkl", pickle.dumps(mini))
            labels, images = {"label_specific": rows % 5}, [self.png() for _ in rows]
            self.file(f"tiered-imagenet/{split}_labels.pkl", pickle.dumps(labels))
            self.file(f"tiered-imagenet/{split}_images_png.pkl", pickle.dumps(images))

    def photos(self):
        self.folders("office31/{}/images/{}", ["amazon", "dslr", "webcam"], OFFICE31_ORDER, 2)
        domains = ["Art", "Clipart", "Product", "Real World"]
        self.folders("office-home/{}/{}", domains, [f"c{n:02d}" for n in range(65)], 1)
        self.folders("visda/{}/{}", ["train", "validation"], "abcdefghijkl", 2)


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    writer = Writer(tmp_path_factory.mktemp("tiny"))
    writer.digits()
    writer.episodes()
    writer.photos()
    return writer.root


@pytest.fixture
def tiny_tier(monkeypatch):
    """The paper tier with one seed, the least training and a tiny ResNet. Edit it as a dict."""
    values = read_tier("paper", "float32").model_dump() | {"seeds": 1}
    values["timed"] = {"lenet": (28, 2)}
    for part in values["few_shot"].values():
        part["training"] |= {"episodes": 1, "hidden": 8}
        part.update(episodes=2, diagnostic_episodes=2)
    backbone = {"architecture": "timm:test_resnet", "pretrained": False, "size": 40, "crop": 36}
    for name, part in [*values["shot"].items(), *values["lead"].items()]:
        part["most_images"] = {"source": 1, "generator": 1, "target": 1}
        part["unknown_classes"] = part["unknown_classes"][:1]
        if name != "digits":
            part.update(tasks=part["tasks"][:1], backbone=backbone)
    monkeypatch.setattr(reproduction, "read_tier", lambda *_: Tier.parse(values, "The tiny tier"))
    monkeypatch.setattr(release, "fetch_file", lambda url, *_: pytest.fail(f"fetched {url}"))
    monkeypatch.setattr(few_shot, "FRAMING", Framing(size=32, stretch=True, channels=3))
    monkeypatch.setattr(protonet, "VALIDATION_EPISODES", 1)
    monkeypatch.setattr(lead_offline, "embed", lambda features: features[:, :2])
    monkeypatch.setattr(lstm_affine, "DRIFTING_STREAMS", ("imbalanced",))
    return values
