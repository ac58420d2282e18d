"""Manifests, arrays and torch datasets. An image's shade identifies it."""

import numpy as np
import pytest

from shiftbench.errors import InputError

CSV = """path,label,domain,time
im/3.png,cat,night,2024-02-01 10:00
im/1 b.png,dog,day,2024-01-02 09:00
im/2.png,cat,day,2024-01-13 09:00
"""
BY_TIME = [(1, "dog", "day"), (2, "cat", "day"), (3, "cat", "night")]


def replay(dataset):
    seen = []
    for domain, index in zip(*dataset.recorded("scored"), strict=True):
        image, label = dataset.part(dataset.domains[domain], "scored")[index]
        seen.append((image.max(), dataset.classes[label], dataset.domains[domain]))
    return seen


@pytest.fixture
def manifest(make, load, tmp_path):
    make.files(
        tmp_path / "im", {f"{name}.png": make.png(int(name[0])) for name in ("1 b", "2", "3")}
    )

    def read(text, **options):
        (tmp_path / "m.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return replay(load("manifest", path="m.csv", size=8, **options))

    return read


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        *(CSV.replace(",", separator) for separator in (";", "\t", "|", " , ")),
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace("path,label", "File Name,CLASS"),
        "Camera log, March\n\n" + CSV.replace("\n", "\n,,,\n\n"),
        CSV.replace("/", "\\").replace("-", "/"),
        CSV.replace("\n", ",note\n"),
        CSV.partition("\n")[2],
        CSV.replace(" 10:", "T10:").replace(" 09:", "T09:").replace(",", "  "),
    ],
)
def test_a_manifest_reads_the_same_however_saved(manifest, text):
    assert manifest(text) == BY_TIME


def test_a_list_replays_in_row_order_with_numbered_classes(manifest):
    text = "im/3.png 10.0\nim/1 b.png 2\nim/3.png 10\n"
    assert manifest(text) == [(3, "10", "m"), (1, "2", "m"), (3, "10", "m")]
    assert [label for _, label, _ in manifest(text, classes=list("abcdefghijk"))] == list("kck")


def test_columns_and_time_format_can_be_named(manifest):
    text = "pic,label,when\nim/3.png,a,01/02/2024\nim/2.png,a,02/01/2024\n"
    options = {"columns": {"path": "pic", "time": "when"}}
    assert manifest(text, time_format="%d/%m/%Y", **options)[0][0] == 2
    assert manifest(text, time_format="%m/%d/%Y", **options)[0][0] == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace("2024-02-01", "01/02/2024"), "line 2.*never guessed"),
        (CSV.replace("10:00", "10:00Z"), "line 3.*time zone"),
        ("path,label,time\nim/2.png,a,999\nim/3.png,a,1.000", "thousands"),
        (CSV.replace("dog", ""), "line 3: the label is missing"),
        (CSV.replace("dog", "dog,big"), "line 3: 5 cells"),
        (CSV.replace("dog", '"big\ndog"'), "line 3: a quote"),
        (CSV.replace("dog", "Cat"), "line 3.*spelled 'cat'"),
        (CSV.replace("dog", "ｃａｔ"), "line 3.*spelled 'cat'"),
        (CSV.replace("path", "pic"), "cannot tell the path"),
        (CSV.replace("domain", "class"), "both 'label' and 'class'"),
        (CSV.replace("2.png", "9.png"), r"9\.png"),
        (CSV.encode("utf-16"), "UTF-8"),
        ("path,label\nim/2.png,1\nim/3.png,NaN", "line 3.*missing value"),
        ("path,label\nim/2.png,1\nim/3.png,#DIV/0!", "line 3.*missing value"),
        ("path,label\n", "no images"),
        ("", "does not list images"),
    ],
)
def test_a_manifest_in_doubt_is_refused(manifest, text, message):
    with pytest.raises(InputError, match=message):
        manifest(text)


@pytest.mark.parametrize("suffix", ["npz", "npy"])
@pytest.mark.parametrize(
    "arrange",
    [lambda x: x, lambda x: x.transpose(0, 2, 3, 1), lambda x: x[:, 0], lambda x: x / 255],
)
def test_arrays_of_every_layout(load, tmp_path, arrange, suffix):
    images = np.array([3, 1, 2], np.uint8).reshape(3, 1, 1, 1) * np.ones((3, 4, 5), np.uint8)
    arrays = {"images": arrange(images), "labels": [0, 1, 0], "classes": ["cat", "dog"]}
    arrays |= {"domains": ["night", "day", "day"], "times": [30, 4, 20]}
    np.savez(tmp_path / "images.npz", **arrays)
    for name, values in arrays.items():
        np.save(tmp_path / f"{name}.npy", values)
    dataset = load("arrays", path=f"images.{suffix}")
    assert replay(dataset) == BY_TIME
    assert dataset.part("day", "scored").images.shape[2:] == (4, 5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": np.array([{}, {}])}, "Cannot read"),
        ({"labels": [0, 1, 1]}, "for 3 labels"),
        ({"labels": np.eye(2)}, "list of values"),
        ({"labels": [0.5, 1]}, "whole numbers"),
        ({"classes": ["a"]}, "only 1 class names"),
        ({"images": np.zeros((2, 3, 4, 3), np.uint8)}, "set `layout`"),
        ({"images": np.full((2, 4, 4), 200.0)}, r"float in \[0,1\]"),
    ],
)
def test_arrays_in_doubt_are_refused(load, tmp_path, changes, message):
    np.savez(tmp_path / "a.npz", **{"images": np.zeros((2, 4, 4)), "labels": [0, 1]} | changes)
    with pytest.raises(InputError, match=message):
        load("arrays", path="a.npz").part("a", "scored")


FACTORIES = """
import torch
from torch.utils.data import TensorDataset, random_split

def pairs(*classes):
    made = TensorDataset(torch.full((1, 3, 4, 4), 0.2), torch.tensor([0]))
    made.classes = classes
    return made

def domains():
    return {"day": pairs("cat", "dog"), "night": pairs("dog", "fox")}

def numbered():
    return pairs("1", "0")

def shuffled():
    return random_split(TensorDataset(torch.rand(9, 1, 4, 4), torch.arange(9) % 2), [6, 3])[0]

class Augmented(TensorDataset):
    def __getitem__(self, index):
        return torch.rand(3, 4, 4), 0

def augmented():
    return Augmented(torch.zeros(2))

def loader():
    return torch.utils.data.DataLoader(pairs())
"""


def test_torch_datasets(load, tmp_path):
    (tmp_path / "own_pairs.py").write_text(FACTORIES)
    dataset = load("python", path="own_pairs.py:domains")
    assert dataset.classes == ("cat", "dog", "fox")
    image, label = dataset.part("night", "scored")[0]
    assert (image.max(), label) == (51, 1)
    numbered = load("python", path="own_pairs.py:numbered")
    assert numbered.classes[numbered.part("own_pairs", "scored")[0][1]] == "1"
    parts = [load("python", path="own_pairs.py:shuffled").part("own_pairs", "scored") for _ in "12"]
    assert parts[0].fingerprint == parts[1].fingerprint
    for name, message in {"augmented": "random transforms", "loader": "not a loader"}.items():
        with pytest.raises(InputError, match=message):
            load("python", path=f"own_pairs.py:{name}")


def test_a_torch_dataset_is_read_again_when_any_one_item_changes(load, tmp_path):
    (tmp_path / "from_files.py").write_text(
        "import pathlib, numpy\n"
        "def pairs():\n"
        "    return list(zip(*numpy.load(pathlib.Path(__file__).with_name('a.npz')).values()))\n"
    )
    images, labels = np.arange(100, dtype=np.uint8).reshape(100, 1, 1, 1), np.arange(100) % 2

    def stored():
        np.savez(tmp_path / "a.npz", images, labels)
        part = load("python", path="from_files.py:pairs", tuning_share=0).part(
            "from_files", "scored"
        )
        return int(part.images.max()), int(part.labels.sum())

    assert stored() == (99, 50)
    labels[2] = 1
    assert stored() == (99, 51)
    images[3] = 200
    assert stored() == (200, 51)


def test_a_wrapper_that_may_change_labels_does_not_inherit_class_names(load, tmp_path):
    (tmp_path / "wrapped.py").write_text(
        "import numpy, types\n"
        "class Shifted(list):\n"
        "    dataset = types.SimpleNamespace(classes=['dropped', 'cat', 'dog'])\n"
        "def pairs():\n"
        "    return Shifted((numpy.full((1, 2, 2), y, 'uint8'), y) for y in (0, 1))\n"
        "def needy(root): ...\n"
    )
    assert load("python", path="wrapped.py:pairs").classes == ("0", "1")
    with pytest.raises(InputError, match="called with no arguments"):
        load("python", path="wrapped.py:needy")
