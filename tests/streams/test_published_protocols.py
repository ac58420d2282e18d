"""The suites of official corruptions, on small mocks of the official layouts."""

import random

import numpy as np
import pytest
from PIL import Image

import shiftbench as sb
from shiftbench.corruptions import NAMES, STANDARD
from shiftbench.data.published import corrupted
from shiftbench.envs import StreamEnv
from shiftbench.fingerprint import fingerprint
from shiftbench.suites import Benchmark
from shiftbench.suites.published import published_protocol

LABELS = np.array([3, 0, 2, 2, 1, 0, 3, 1, 0, 2])
FIRST_RUN = [6, 8, 9, 7, 5, 3, 0, 4, 1, 2]
"""What `random.seed(1)` and `random.shuffle` make of range(10)."""


@pytest.fixture(scope="module")
def cifar_root(tmp_path_factory):
    """An image's colour is its corruption's number, its severity and its place in the file."""
    root = tmp_path_factory.mktemp("official")
    for name in ("CIFAR-10-C", "CIFAR-100-C"):
        (root / name).mkdir()
        np.save(root / name / "labels.npy", np.tile(LABELS, 5))
        for number, corruption in enumerate(NAMES):
            colours = np.uint8([(number, s, i) for s in range(1, 6) for i in range(10)])
            images = np.broadcast_to(colours[:, None, None], (50, 32, 32, 3))
            np.save(root / name / f"{corruption}.npy", images)
    return root


def batches(suite, root, stream, seed=0, **changes):
    env = StreamEnv(stream, suite, root, **changes)
    (obs, info), done, served = env.reset(seed=seed), False, []
    while not done:
        served.append((obs["images"][:, :, 0, 0].tolist(), info["reset_agent"]))
        obs, _, _, done, info = env.step(np.ones(env.action_space.shape))
    return served


def colours(served):
    return [tuple(colour) for batch, _ in served for colour in batch]


@pytest.mark.parametrize("suite", ["cifar10-c", "cifar100-c"])
@pytest.mark.parametrize("stream", ["continual", "reset-each-shift"])
def test_every_domain_has_one_permutation_and_a_short_last_batch(cifar_root, suite, stream):
    served = batches(suite, cifar_root, stream, samples=150, batch_size=4)
    assert colours(served) == [(c, 5, image) for c in range(15) for image in FIRST_RUN]
    assert [len(batch) for batch, _ in served] == [4, 4, 2] * 15
    resets = [index for index, (_, reset) in enumerate(served) if reset]
    assert resets == (list(range(3, 45, 3)) if stream == "reset-each-shift" else [])


def test_gradual_shows_a_whole_set_at_each_of_nine_severities(cifar_root):
    served = batches("cifar10-c", cifar_root, "gradual", samples=1350)
    steps = [(c, s) for c in range(15) for s in (1, 2, 3, 4, 5, 4, 3, 2, 1)]
    assert colours(served) == [(*step, image) for step in steps for image in FIRST_RUN]
    assert len(served) == 135


def test_mixed_shuffles_the_pool_once_from_the_run_number(cifar_root):
    pool = [(c, 5, image) for c in range(15) for image in range(10)]
    random.Random(3).shuffle(pool)
    served = batches("cifar10-c", cifar_root, "mixed", seed=2, samples=150, batch_size=64)
    assert colours(served) == pool
    assert [len(batch) for batch, _ in served] == [64, 64, 22]


def test_class_sorted_keeps_the_shuffle_within_a_class(cifar_root):
    served = colours(batches("cifar10-c", cifar_root, "class-sorted", samples=150))
    assert [image for *_, image in served] == [8, 5, 1, 7, 4, 9, 3, 2, 6, 0] * 15


def test_dirichlet_restarts_its_draws_in_every_domain(cifar_root):
    served = colours(batches("cifar10-c", cifar_root, "dirichlet", samples=150))
    first = [image for *_, image in served[:10]]
    assert sorted(first) == list(range(10))
    assert first != FIRST_RUN
    assert [image for *_, image in served] == first * 15


def at_full_size(name, root, images, classes):
    """The suite over blank images, with as many as were published."""
    benchmark = sb.load_benchmark(name, root)
    part = sb.ImageSet(np.zeros((images, 3, 1, 1), np.uint8), np.arange(images) % classes)
    benchmark.dataset.loaders = dict.fromkeys(benchmark.dataset.loaders, lambda: part)
    return benchmark


def marked(benchmark, stream, **changes):
    suite = benchmark.suite.with_stream_settings(stream, changes)
    changed = Benchmark(suite, benchmark.file, benchmark.root)
    changed.dataset = benchmark.dataset
    return published_protocol(changed, stream, changed.plan(stream, 0))


@pytest.mark.parametrize(("name", "classes"), [("cifar10-c", 10), ("cifar100-c", 100)])
def test_cifar_streams_are_marked_as_published_unless_something_differs(tmp_path, name, classes):
    benchmark = at_full_size(name, tmp_path, 10_000, classes)
    assert np.diff(benchmark.plan("continual", 0).batch_bounds).tolist() == [200] * 750
    for stream in ("continual", "reset-each-shift", "mixed", "dirichlet"):
        assert marked(benchmark, stream) == stream
    assert marked(benchmark, "continual", description="mine", clean_probe={}) == "continual"
    assert marked(benchmark, "continual", batch_size=64) is None
    assert marked(benchmark, "continual", samples=15_000) is None
    assert marked(benchmark, "tune-continual") is None
    assert marked(at_full_size(name, tmp_path, 12_000, classes), "continual") is None
    benchmark.suite.models["standard"] = benchmark.suite.models["standard"].model_copy(
        update={"weights": "mine.pt"}
    )
    assert marked(benchmark, "continual") is None


def test_imagenet_is_marked_as_published_only_with_the_published_list(tmp_path, monkeypatch):
    ids = [f"n01440764/{number}.JPEG" for number in range(5000)]
    monkeypatch.setattr(corrupted, "PUBLISHED_LIST_FINGERPRINT", fingerprint(ids))
    benchmark = at_full_size("imagenet-c", tmp_path, 5000, 997)
    sizes = np.diff(benchmark.plan("continual", 0).batch_bounds).tolist()
    assert sizes == ([64] * 78 + [8]) * 15
    assert marked(benchmark, "continual") is None
    (listing := tmp_path / "imagenet-c/imagenet_test_image_ids.txt").parent.mkdir()
    listing.write_text("\r\n".join(ids))
    assert marked(benchmark, "continual") == "continual"
    listing.write_text("\n".join(reversed(ids)))
    assert marked(benchmark, "continual") is None


def test_imagenet_serves_the_list_that_it_finds_in_the_data_folder(tmp_path, capfd):
    ids = [f"{('n01443537', 'n01440764')[number % 2]}/{number}.JPEG" for number in range(11)]
    for corruption in STANDARD[:2]:
        for number, name in enumerate(ids):
            (file := tmp_path / "imagenet-c" / corruption / "5" / name).parent.mkdir(
                parents=True, exist_ok=True
            )
            Image.new("RGB", (2, 2), (0, 0, number)).save(file, "PNG")
    changes = {"samples": 20, "schedule": {"domains": STANDARD[:2]}}
    batches("imagenet-c", tmp_path, "continual", **changes)
    assert capfd.readouterr().err.count("not comparable") == 1
    (tmp_path / "imagenet-c/imagenet_test_image_ids.txt").write_text("\n".join(ids[:10]))
    served = colours(batches("imagenet-c", tmp_path, "continual", **changes))
    assert [image for *_, image in served] == FIRST_RUN * 2
    assert "not comparable" not in capfd.readouterr().err
