import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shiftbench.data import DATASETS, Dataset, describe_path
from shiftbench.data.splitting import split_by_rank
from shiftbench.errors import InputError
from shiftbench.settings import Settings


@pytest.fixture
def own(tmp_path):
    return tmp_path / "own"


@pytest.fixture
def folder(load):
    return lambda **options: load("folder", **{"path": "own", "size": 8} | options)


def contents(dataset):
    return {
        key: [image.tobytes() for image in dataset.part(*key).images] for key in dataset.loaders
    }


@pytest.mark.parametrize(
    ("layout", "domains"),
    [
        (["{}"], ("own",)),
        (["images/{}"], ("own",)),
        (["day/images/{}"], ("day",)),
        (["day/{}", "night/images/{}"], ("day", "night")),
        (["wrap/wrap/day/{}", "wrap/wrap/night/{}", "__MACOSX/day/{}"], ("day", "night")),
    ],
)
def test_layouts(make, own, folder, layout, domains):
    make.images(own, [pattern.format(name) for pattern in layout for name in ("cat", "dog")])
    assert (folder().domains, folder().classes) == (domains, ("cat", "dog"))


def test_classes_match_by_name_through_mess(make, own, folder, capsys):
    shades = {"a/ant/1.png": 1, "a/café au lait/1.PNG": 2, "b/cafe\u0301 au lait/x y.Png": 3}
    make.files(own, {name: make.png(shade) for name, shade in shades.items()})
    make.files(own, dict.fromkeys(["a/ant/._1.png", "a/ant/Thumbs.db", "a/ant/notes.txt"], b"x"))
    dataset = folder()
    assert dataset.classes == ("ant", "café au lait")
    image, label = dataset.part("b", "scored")[0]
    assert (image.max(), label) == (3, 1)
    assert "notes.txt" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("layout", "options", "message"),
    [
        (["a/Dog", "a/cat", "b/dog"], {}, "'Dog' in 'a' is spelled 'dog'"),
        (["a/dog", "cat"], {}, "like a class"),
        ([f"{d}/{s}/{c}" for d in "ab" for s in ("train", "val") for c in "xy"], {}, "be a class"),
        (["cat/images", "dog/images"], {}, "only the class 'images'"),
        (["."], {}, "no images in class folders"),
        ([], {}, "Cannot list"),
        (["day/a", "dusk/b"], {"source": "dya"}, "Did you mean 'day'"),
        (["a", "b"], {"sise": 8}, "Did you mean 'size'"),
        (["a", "b"], {"size": 5000}, "2048"),
        (["a", "b"], {"resize": 4}, "below size"),
    ],
)
def test_mistakes_are_named(make, own, folder, layout, options, message):
    make.images(own, layout)
    with pytest.raises(InputError, match=message):
        folder(**options)


def test_all_unreadable_images_are_named_and_nothing_is_cached(make, own, root, folder):
    make.images(own, "ab")
    make.files(own, {"a/cut.png": make.png()[:100], "b/empty.jpg": b"", "b/phone.HEIC": b"1"})
    with pytest.raises(InputError, match=r"(?s)cut\.png.*empty\.jpg.*phone\.HEIC"):
        folder().part("own", "scored")
    assert not list(root.rglob("*.npy"))


def test_the_cache_follows_content_and_not_names(make, own, root, folder):
    make.images(own, "ab", 10)
    before = contents(folder())
    (own / "a/0.png").rename(own / "a/z.png")
    assert contents(folder()) == before
    make.files(own, {"a/1.png": make.png(7)})
    assert contents(folder()) != before
    assert len(list(root.rglob("*.npy"))) == 1


def test_splits_have_their_shares(make, own, folder):
    make.images(own, ["a/x", "a/y", "b/x"], 20)
    sizes = {" ".join(key): len(images) for key, images in contents(folder(source="a")).items()}
    assert sizes == {"a source": 28, "a tuning": 4, "a scored": 8, "b tuning": 2, "b scored": 18}
    part = folder(source="a").part("b", "tuning")
    assert part.fingerprint == part.in_canonical_order().fingerprint
    assert list(folder(tuning_share=0).loaders) == [("a", "scored"), ("b", "scored")]
    with pytest.raises(InputError, match="no recorded order"):
        folder().recorded("scored")


def test_copies_never_cross_splits(make, own, folder):
    for place, shades in {"a/x": range(30), "a/y": range(20, 50), "b/x": range(45, 75)}.items():
        make.files(own, {f"{place}/{n}-{copy}.png": make.png(n) for n in shades for copy in "123"})
    split_of, count = {}, 0
    for (_, split), images in contents(folder(source="a")).items():
        count += len(images)
        assert all(split_of.setdefault(image, split) == split for image in images)
    assert (count, len(set(split_of.values()))) == (270, 3)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=300), st.integers(0, 99))
def test_each_class_gives_its_tuning_share_and_some_source(labels, percent):
    labels = np.array(labels)
    content = np.random.RandomState(0).permutation(len(labels))
    splits = split_by_rank(labels, percent / 100, 0.8, content)
    for label in set(labels):
        source, tuning, _ = counts = np.bincount(splits[labels == label], minlength=3)
        assert tuning == counts.sum() * percent // 100
        assert source >= 1


def test_paths_are_described_by_what_they_are(make, own):
    make.files(own, dict.fromkeys(["a.CSV", "a.npz", "a.py", "a.xlsx"], b""))
    kinds = [describe_path(own / name)["name"] for name in ("", "a.CSV", "a.npz", "a.py:make")]
    assert kinds == ["folder", "manifest", "arrays", "python"]
    for name, message in {
        "a.xlsx": "save a spreadsheet",
        "a.py": "factory",
        "b": "Unknown",
    }.items():
        with pytest.raises(InputError, match=message):
            describe_path(own / name)


def test_a_registered_dataset_gets_typed_options(load, tmp_path, monkeypatch):
    class Options(Settings):
        path: Path

    def mine(root, options: Options):
        return Dataset((str(options.path),), {})

    monkeypatch.setitem(DATASETS.loaded(), "mine", mine)
    assert load("mine", path="a").classes == (str(tmp_path.resolve() / "a"),)


def test_importing_is_light():
    code = (
        "import sys, shiftbench.cli.data, shiftbench.data as d; d.DATASETS.names();"
        "sys.exit(bool({'torch', 'pandas', 'sklearn', 'pooch', 'timm'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
