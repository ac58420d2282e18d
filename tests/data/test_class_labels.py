"""Each image gets the class that its directory or label states. Its shade identifies it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shiftbench.data.names import sort_classes
from shiftbench.errors import InputError

FACTORY = """
import numpy as np

class Pairs(list):
    pass

def build():
    shades, domains = iter(range(256)), {{}}
    for name, labels in {labels!r}.items():
        domains[name] = Pairs((np.full((1, 2, 2), next(shades), "uint8"), y) for y in labels)
        vars(domains[name]).update({attributes!r})
    return domains
"""


def get_class_names(dataset):
    """Return the class of each image, in the order of the shades."""
    parts = [dataset.part(*key) for key in dataset.loaders]
    pairs = [(image.max(), dataset.classes[label]) for part in parts for image, label in part]
    return [name for _, name in sorted(pairs)]


@pytest.fixture
def load_directories(make, load, tmp_path):
    def load_directories(directories, **options):
        files = {f"{name}/{shade}.png": make.png(shade) for shade, name in enumerate(directories)}
        make.files(tmp_path / "photos", files)
        return load("folder", path="photos", size=8, **options)

    return load_directories


@pytest.fixture
def load_factory(load, factory_directory):
    def load_factory(labels, attributes, **options):
        file = factory_directory / "labeled.py"
        file.write_text(FACTORY.format(labels=labels, attributes=attributes))
        return load("python", path=f"{file}:build", **options)

    return load_factory


@pytest.fixture(params=["manifest", "arrays", "python"])
def load_labels(request, make, load, load_factory, tmp_path):
    def load_labels(labels, **options):
        if request.param == "python":
            return load_factory({"day": labels}, {}, **options)
        if request.param == "arrays":
            images = np.arange(len(labels), dtype=np.uint8).reshape(-1, 1, 1)
            np.savez(tmp_path / "a.npz", images=images, labels=labels)
            return load("arrays", path="a.npz", **options)
        make.files(tmp_path, {f"{shade}.png": make.png(shade) for shade in range(len(labels))})
        rows = [f"{shade}.png,{label}" for shade, label in enumerate(labels)]
        (tmp_path / "a.csv").write_text("\n".join(["path,label", *rows]))
        return load("manifest", path="a.csv", size=8, **options)

    return load_labels


@given(
    st.sets(st.integers(-200, 200), min_size=1), st.sampled_from(["{}", "{:04}", "{}.0", "{:.18e}"])
)
def test_integer_classes_sort_by_value(numbers, spelling):
    expected = [spelling.format(number) for number in sorted(numbers)]
    assert sort_classes(["other", *reversed(expected)]) == [*expected, "other"]


@pytest.mark.parametrize(
    ("directories", "classes", "expected"),
    [
        (["10", "2", "0"], "0 2 10", "10 2 0"),
        (["10", "02", "00"], "00 02 10", "10 02 00"),
        (["10", "2", "other"], "2 10 other", "10 2 other"),
        (["a/01", "a/02", "a/10", "b/1", "b/10"], "1 2 10", "1 2 10 1 10"),
        (["01", "1", "2"], "1 2", "1 1 2"),
    ],
)
def test_numeric_class_directories(load_directories, directories, classes, expected):
    dataset = load_directories(directories)
    assert (list(dataset.classes), get_class_names(dataset)) == (classes.split(), expected.split())


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["night/cat/cam1", "night/cat/cam2"], "cat cat"),
        (["night/cat/cam1"], "cat"),
        (["night/cat", "night/cat/extra"], "cat cat"),
        (["night/images/cat/cam1", "night/images/cat/cam2"], "cat cat"),
        (["night/cat/2024/may", "night/cat/2024/june"], "cat cat"),
        (["night/fox/cam1"], "fox"),
        (["night/export/cat", "night/export/fox"], "cat fox"),
        (["night/images/fox", "night/images/owl"], "fox owl"),
        (["night/night/fox"], "fox"),
    ],
)
def test_sole_subdirectory_is_class_or_wrapper(load_directories, directories, expected):
    dataset = load_directories(["day/cat", "day/dog", *directories])
    assert get_class_names(dataset) == ["cat", "dog", *expected.split()]


def test_unselected_domain_identifies_classes(load_directories):
    directories = ["day/cat", "day/dog", "dusk/dog/a", "dusk/dog/b", "night/cat/a", "night/cat/b"]
    dataset = load_directories(directories, domains=["dusk", "night"])
    assert get_class_names(dataset) == ["dog", "dog", "cat", "cat"]


def test_classes_with_images_and_subdirectories_are_not_domains(load_directories):
    dataset = load_directories(["cat", "cat", "cat/a", "dog", "dog", "dog/b"])
    assert get_class_names(dataset) == ["cat"] * 3 + ["dog"] * 3


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (["day/cat/a", "day/cat/b", "night/dog/a", "night/dog/b"], "Cannot tell whether"),
        (["day/cat", "day/dog", "night/fox/a", "night/fox/b"], "fox should be a class"),
        (["cat", "cat", "cat/a", "cat/b"], "only the class 'cat'"),
    ],
)
def test_ambiguous_layout_is_refused(load_directories, directories, message):
    with pytest.raises(InputError, match=message):
        load_directories(directories)


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        ([1, 2], {"classes": ["1", "2", "3"]}, "1 2"),
        ([3, 1, 2], {"classes": [1, 2, 3]}, "3 1 2"),
        ([20, 10], {"classes": ["10", "20"]}, "20 10"),
        ([1, 2], {"classes": ["01", "02", "other"]}, "01 02"),
        ([-1, 1], {"classes": ["-1", "1"]}, "-1 1"),
        ([0, 1, 2], {"classes": ["1", "2", "3"]}, "1 2 3"),
        ([1, 2], {"classes": ["a", "b", "c"]}, "b c"),
        ([1, 2], {"classes": ["1", "2", "3"], "label_type": "index"}, "2 3"),
        ([0, 1], {"classes": ["1", "0"], "label_type": "index"}, "1 0"),
        ([0, 1], {"classes": ["1", "0"], "label_type": "name"}, "0 1"),
        (["01", "1", "other"], {}, "1 1 other"),
        (["01", "other"], {"classes": ["other", "1"]}, "1 other"),
        (["01", "1"], {"classes": ["1", "01", "001"]}, "01 1"),
    ],
)
def test_integer_labels_against_classes(load_labels, labels, options, expected):
    assert get_class_names(load_labels(labels, **options)) == expected.split()


def test_negative_labels_sort_by_value(load_labels):
    assert load_labels([10, -1, 2]).classes == ("-1", "2", "10")


@pytest.mark.parametrize(
    ("labels", "classes", "message"),
    [
        ([0, 1], ["1", "0"], "label 0 is ambiguous.*label_type"),
        ([1, 4], ["1", "2", "3"], "label 4, but only 3"),
        ([-1, 0], ["a", "b"], "label -1"),
    ],
)
def test_unresolvable_labels_are_refused(load_labels, labels, classes, message):
    with pytest.raises(InputError, match=message):
        load_labels(labels, classes=classes)


@pytest.mark.parametrize(
    ("labels", "stored", "options", "expected"),
    [
        ([1, 2], ["1", "2", "3"], {}, "1 2"),
        ([0, 1], ["1", "0"], {}, "1 0"),
        (["0", "1"], ["1", "0"], {}, "0 1"),
        ([0, 1], ["cat", "dog"], {"classes": ["dog", "cat"]}, "cat dog"),
        ([0, 1], ["cat", "dog"], {"classes": ["a", "b"]}, "a b"),
    ],
)
def test_classes_stored_with_arrays(load, tmp_path, labels, stored, options, expected):
    images = np.arange(2, dtype=np.uint8).reshape(2, 1, 1)
    np.savez(tmp_path / "a.npz", images=images, labels=labels, classes=stored)
    assert get_class_names(load("arrays", path="a.npz", **options)) == expected.split()


@pytest.mark.parametrize(
    ("labels", "attributes", "expected"),
    [
        ({"day": [1, 2]}, {}, "1 2"),
        ({"day": [0, 1], "night": [1, 2]}, {}, "1 2 2 3"),
        ({"day": [1, 2]}, {"class_to_idx": {"1": 0, "2": 1, "3": 2}}, "2 3"),
    ],
)
def test_classes_attribute_of_factory(load_factory, labels, attributes, expected):
    dataset = load_factory(labels, attributes | {"classes": ["1", "2", "3"]})
    assert get_class_names(dataset) == expected.split()
