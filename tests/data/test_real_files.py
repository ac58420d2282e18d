"""The loaders on mirrors of the real datasets."""

import shutil

import numpy as np
from torchvision.datasets import USPS

from shiftbench.data import ImageSet
from shiftbench.data.images import Framing


def test_cifar10(shared, root, load):
    (root / "cifar10").symlink_to(shared.absolute() / "data/cifar10")
    dataset = load("cifar10")
    tuning, scored = (dataset.part("cifar10", split) for split in ("tuning", "scored"))
    assert np.bincount(tuning.labels).tolist() == [200] * 10
    assert np.bincount(scored.labels).tolist() == [800] * 10
    assert dataset.classes == tuple(np.load(root / "cifar10/test.npz")["classes"])


def test_usps_agrees_with_torchvision(shared, root, load):
    shutil.unpack_archive(shared / "data/usps.tar", root)
    theirs = USPS(root, train=False)
    images = [Framing(size=32, channels=3).reframe(image[None]) for image in theirs.data]
    expected = ImageSet(np.array(images), np.array(theirs.targets)).in_canonical_order()
    assert load("digits", tuning_share=0).part("usps", "scored").fingerprint == expected.fingerprint


def test_office31(shared, root, load):
    shutil.unpack_archive(shared / "data/office31.tar.gz", root)
    dataset = load("office31", size=8, tuning_share=0)
    assert [len(dataset.part(*key)) for key in dataset.loaders] == [2817, 498, 795]
    assert len(dataset.classes) == 31


def test_omniglot_has_the_published_split(shared, root, load):
    shutil.unpack_archive(shared / "data/omniglot.tar.xz", root)
    dataset, lists = load("omniglot"), root / "omniglot-py/splits/vinyals"
    train, val, test = ((lists / f"{n}.txt").read_text().split() for n in ("train", "val", "test"))
    assert dataset.classes == (*sorted(train), *sorted(val), *sorted(test))
    tuning = dataset.part("omniglot", "tuning")
    upright, turned = (tuning.images[tuning.labels == len(train) + turns] for turns in (0, 1))
    assert {np.rot90(i[0]).tobytes() for i in upright} == {i.tobytes() for i in turned}
    assert len(upright) == 20
