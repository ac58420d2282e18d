"""Each loader, on small files in the official layout."""

import bz2
import gzip
import io
import pickle
import struct

import numpy as np
import pytest
import typer
from scipy.io import savemat
from typer.testing import CliRunner

from shiftbench import corruptions
from shiftbench.cli.data import data
from shiftbench.data import ImageSet
from shiftbench.data.published.corrupted import SPLIT_OF_CORRUPTION
from shiftbench.errors import InputError

TENCH, GOLDFISH = "n01440764", "n01443537"


def saved(save, content):
    save(buffer := io.BytesIO(), content)
    return buffer.getvalue()


def canonical(images, labels):
    return ImageSet(images, np.array(labels, np.int64)).in_canonical_order().fingerprint


@pytest.fixture
def command(root):
    app = typer.Typer()
    app.command()(data)
    return lambda *words: CliRunner().invoke(
        app, [*words, "--data", str(root)], catch_exceptions=False
    )


def test_cifar10_is_downloaded_on_first_use(make, published, server, load, command):
    images, labels = make.pixels(20, 3, 32, 32), [0, 9] * 10
    batch = pickle.dumps({"data": images.reshape(20, -1), "labels": labels}, 2)
    names = ["test_batch", *(f"data_batch_{n}" for n in range(1, 6))]
    files = {f"cifar-10-batches-py/{name}": batch for name in names}
    published["cifar-10-python.tar.gz"] = make.archive(".tar.gz", files)
    dataset = load("cifar10")
    assert (command("check", "cifar10").exit_code, server.requests) == (1, [])
    assert [len(dataset.part(*key)) for key in dataset.loaders] == [100, 4, 16, 20]
    assert dataset.part("cifar10-all", "scored").fingerprint == canonical(images, labels)
    assert canonical(images, labels) in command("check", "cifar10").output
    assert ["cifar10", "present"] in [line.split() for line in command("list").output.splitlines()]


@pytest.mark.parametrize("count", [10, 100])
def test_cifar_c_is_downloaded_only_on_request(make, published, server, load, command, count):
    images, labels = make.pixels(15, 32, 32, 3), np.array([count - 1, 0, 4] * 5, np.uint8)
    arrays = dict.fromkeys(corruptions.NAMES, images) | {"labels": labels}
    files = {f"CIFAR-{count}-C/{name}.npy": saved(np.save, a) for name, a in arrays.items()}
    published[f"CIFAR-{count}-C.tar"] = make.archive(".tar", files)
    batch = {"data": images.reshape(15, -1), "fine_labels" if count == 100 else "labels": labels}
    names = ["train", "test", "test_batch", *(f"data_batch_{n}" for n in range(1, 6))]
    clean = {f"cifar/{name}": pickle.dumps(batch) for name in names}
    published[f"cifar-{count}-python.tar.gz"] = make.archive(".tar.gz", clean)
    dataset = load(f"cifar{count}-c")
    with pytest.raises(InputError, match=f"shiftbench data fetch cifar{count}-c"):
        dataset.part("fog-2", "scored")
    assert not server.requests
    command("fetch", f"cifar{count}-c")
    part = dataset.part("fog-2", "scored")
    assert np.array_equal(part.images, images[3:6].transpose(0, 3, 1, 2))
    assert part.labels.tolist() == [count - 1, 0, 4]
    assert dataset.part("clean", "source").labels.max() == len(set(dataset.classes)) - 1


def test_the_held_out_corruptions_are_for_tuning():
    expected = dict.fromkeys(corruptions.STANDARD, "scored")
    assert expected | dict.fromkeys(corruptions.HELD_OUT, "tuning") == SPLIT_OF_CORRUPTION


def test_imagenet_c(make, published, root, load, command, tmp_path):
    shades = {f"{TENCH}/b.JPEG": 2, f"{TENCH}/a.JPEG": 1, f"{GOLDFISH}/c.JPEG": 3}
    kinds = ("snow", "frost", "fog", "brightness")
    files = {f"{kind}/5/{name}": make.png(n) for name, n in shades.items() for kind in kinds}
    published["weather.tar"] = make.archive(".tar", files)
    with pytest.raises(InputError, match=r"(?s)noise\.tar.*extra\.tar"):
        command("fetch", "imagenet-c")
    (tmp_path / "ids.txt").write_text(f"{GOLDFISH}/c.JPEG\n{TENCH}/b.JPEG\n")
    for options, expected in (
        ({}, [(1, 0), (2, 0), (3, 1)]),
        ({"image_ids": "ids.txt"}, [(3, 1), (2, 0)]),
    ):
        part = load("imagenet-c", **options).part("fog-5", "scored")
        assert list(zip(part.images[:, 0, 0, 0], part.labels, strict=True)) == expected
    make.images(root / "imagenet/train", [TENCH, GOLDFISH], 3)
    source = load("imagenet-c", source_per_class=2).part("clean", "source")
    assert source.labels.tolist() == [0, 0, 1, 1]


def test_digits(make, published, load):
    images = struct.pack(">4I", 2051, 2, 28, 28) + bytes([0] * 784 + [200] * 784)
    published["t10k-images-idx3-ubyte.gz"] = gzip.compress(images)
    published["t10k-labels-idx1-ubyte.gz"] = gzip.compress(struct.pack(">2I", 2049, 2) + b"\7\3")
    published["usps.bz2"] = bz2.compress(b"10" + b"".join(b" %d:1" % n for n in range(1, 257)))
    house = make.pixels(1, 3, 32, 32)
    published["test_32x32.mat"] = saved(savemat, {"X": house.transpose(2, 3, 1, 0), "y": [[10]]})
    dataset = load("digits")
    for key, expected in {("mnist", "scored"): (200, 3), ("usps", "source"): (255, 9)}.items():
        image, label = dataset.part(*key)[0]
        assert (image.shape, image.min(), label) == ((3, 32, 32), *expected)
    assert dataset.part("svhn", "scored").fingerprint == canonical(house, [0])


def test_omniglot(make, published, load):
    sets = {"images_background": ["Greek/character01", "Hebrew/character01"]}
    sets["images_evaluation"] = ["Gurmukhi/character41", "Gurmukhi/character42"]
    for name, characters in sets.items():
        files = {f"{name}/{character}/1.png": make.png(255) for character in characters}
        published[f"{name}.zip"] = make.archive(".zip", files)
    dataset = load("omniglot")
    assert [len(dataset.part(*key)) for key in dataset.loaders] == [8, 4, 4]
    image, label = dataset.part("omniglot", "scored")[1]
    assert (image.max(), dataset.classes[label]) == (0, "Gurmukhi/character42/rot090")


@pytest.mark.parametrize(
    ("name", "pattern", "folders"),
    [
        ("office31", "{}/images", "amazon,dslr,webcam"),
        ("office31", "Office-31/Original_images/{}/images", "amazon,dslr,webcam"),
        ("office-home", "OfficeHomeDataset_10072016/{}", "Art,Clipart,Product,Real World"),
        ("office-home", "office_home/OfficeHome/{}", "Art,Clipart,Product,Real_World"),
        ("visda", "VisDA-2017/{0}/{0}", "train,validation"),
        ("pacs", "PACS/kfold/{}", "art_painting,cartoon,photo,sketch"),
    ],
)
def test_class_folders_however_unpacked(make, root, load, name, pattern, folders):
    with pytest.raises(InputError, match=f"Fetch .* from .* put it.*{name}"):
        load(name)
    make.images(
        root, [f"{pattern.format(f)}/{c}" for f in folders.split(",") for c in ("Table", "TV")]
    )
    dataset = load(name, size=4)
    assert dataset.domains == tuple(folders.lower().replace(" ", "_").split(","))
    assert dataset.classes == ("TV", "Table")
    assert dataset.part(dataset.domains[-1], "scored").images.shape == (2, 3, 4, 4)


def test_domainnet_takes_classes_from_its_lists_and_unpacks_archives(make, root, load):
    files = {f"real/{name}/1.jpg": make.png(n) for n, name in enumerate(["ant", "bee", "unlisted"])}
    listing = b"real/ant/1.jpg 1\nreal/bee/1.jpg 0\n"
    make.files(
        root / "DomainNet", {"real.zip": make.archive(".zip", files), "real_list.txt": listing}
    )
    dataset = load("domainnet126", domains="real", size=4)
    assert dataset.classes == ("bee", "ant")
    assert dataset.part("real", "scored").images[:, 0, 0, 0].tolist() == [1, 0]


@pytest.mark.parametrize("layout", ["pickles", "lists", "tiered"])
def test_few_shot_imagenets(make, root, load, layout):
    name, files = "tiered-imagenet" if layout == "tiered" else "mini-imagenet", {}
    for shade, split in enumerate(["train", "val", "test"]):
        if layout == "pickles":
            images = np.full((1, 84, 84, 3), shade, np.uint8)
            content = {"image_data": images, "class_dict": {f"n{-shade}": [0]}}
            files[f"mini-imagenet-cache-{split}.pkl"] = pickle.dumps(content, 2)
        elif layout == "lists":
            files[f"{split}.csv"] = f"filename,label\n{split}.jpg,n{-shade}\n".encode()
            files[f"images/{split}.jpg"] = make.png(shade)
        else:
            encoded = np.frombuffer(make.png(shade), np.uint8)[:, None]
            files[f"{split}_images_png.pkl"] = pickle.dumps([encoded], 2)
            files[f"{split}_labels.pkl"] = pickle.dumps({"label_specific": np.array([0])}, 2)
    make.files(root / name / name, files)
    dataset = load(name)
    for number, key in enumerate(dataset.loaders):
        image, label = dataset.part(*key)[0]
        assert (image.shape, image.max(), label) == ((3, 84, 84), number, number)


def test_an_archive_put_there_by_hand_is_checked(make, root, load):
    make.files(root, {"mini-imagenet.tar.gz": b"<html>Too large to scan for viruses"})
    with pytest.raises(InputError, match="is a web page"):
        load("mini-imagenet")
