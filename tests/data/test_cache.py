import os
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shiftbench.data import ImageSet
from shiftbench.data.cache import Pile, cached_images, cached_pile
from shiftbench.errors import InputError


@pytest.fixture
def build(make):
    def build():
        build.calls += 1
        time.sleep(0.02)
        return build.images

    build.calls, build.images = 0, ImageSet(make.pixels(20, 3, 4, 4), np.arange(20) % 3)
    return build


def test_concurrent_runs_build_once(root, build):
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(lambda _: cached_images(root, "a", 1, build), range(4)))
    assert build.calls == 1
    assert {part.fingerprint for part in parts} == {build.images.fingerprint}
    assert isinstance(parts[0].images, np.memmap)


@pytest.mark.parametrize("pattern", ["*.npy", "*.json"])
@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: data[:-9] + bytes(9), lambda _: b""],
)
def test_a_damaged_cache_is_rebuilt(root, build, pattern, damage):
    cached_images(root, "a", 1, build)
    (file,) = root.rglob(pattern)
    file.write_bytes(damage(file.read_bytes()))
    os.utime(file, (0, 0))
    assert np.array_equal(cached_images(root, "a", 1, build).images, build.images.images)
    assert build.calls == 2


def test_a_copied_cache_is_kept(root, build):
    cached_images(root, "a", 1, build)
    os.utime(next(root.rglob("*.npy")), (0, 0))
    cached_images(root, "a", 1, build)
    assert build.calls == 1


def test_only_the_latest_version_is_kept(root, build):
    cached_images(root, "other", 0, build)
    for version in range(3):
        cached_images(root, "a", version, build)
    assert build.calls == 4
    assert len(list(root.rglob("*.npy"))) == 2


@pytest.mark.parametrize("threads", ["1", "3"])
def test_memory_stays_flat_and_order_is_kept(root, monkeypatch, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    pile = Pile(np.zeros(1000), lambda row: np.full((3, 100, 100), row % 251, "u1"), parallel=True)
    tracemalloc.start()
    part = cached_pile(root, "a", 1, lambda: pile, canonical=False)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < part.images.nbytes / 5
    assert np.array_equal(part.images[:, 0, 0, 0], np.arange(1000) % 251)


@pytest.mark.parametrize(
    ("count", "side", "message"),
    [(2_000_001, 1, "2,000,000 images"), (1, 2049, "2,048 pixels"), (2_000_000, 2048, "GB free")],
)
def test_limits_are_refused_before_decoding(root, count, side, message):
    def read(row):
        assert row == 0
        return np.zeros((3, side, side), np.uint8)

    with pytest.raises(InputError, match=message):
        cached_pile(root, "a", 1, lambda: Pile(np.zeros(count), read))
    assert not list(root.rglob("*.npy"))
