import hashlib
import os
import pickle
import subprocess
import sys
import tarfile

import numpy as np
import pytest

import shiftbench
from shiftbench.data import fetch_file
from shiftbench.data.archives import unpack
from shiftbench.data.reading import load_plain_pickle
from shiftbench.errors import InputError

DATA = bytes(range(256)) * 40


def checksum(algorithm="sha256"):
    return f"{algorithm}:{hashlib.new(algorithm, DATA).hexdigest()}"


def kept(folder):
    return [path.name for path in folder.rglob("*") if path.suffix != ".lock"]


@pytest.mark.parametrize("algorithm", ["md5", "sha256"])
def test_a_file_is_downloaded_once_and_again_if_damaged(server, root, algorithm):
    server.files["a"] = DATA
    arguments = f"{server.url}/a", checksum(algorithm), root / "new" / "a"
    fetch_file(*arguments)
    fetch_file(*arguments).write_bytes(b"damaged")
    assert server.requests == ["a"]
    assert fetch_file(*arguments).read_bytes() == DATA


@pytest.mark.parametrize(
    ("files", "cut_at", "message"),
    [
        ({"a": DATA}, 1000, "failed|cut off"),
        ({"a": DATA[:1000]}, None, "cut off"),
        ({"a": b"\n<!DOCTYPE html><p>Sign in"}, None, "web page"),
        ({}, None, "404"),
    ],
)
def test_a_bad_download_is_explained_and_not_kept(server, root, files, cut_at, message):
    server.files, server.cut_at = files, cut_at
    with pytest.raises(InputError, match=message):
        fetch_file(f"{server.url}/a", checksum(), root / "a")
    assert kept(root) == []


def get_ranges(server):
    return [headers["Range"] for headers in server.request_headers]


def interrupt_download(server, root):
    """Leave the first 1,000 bytes of `a` in a partial file."""
    server.files["a"], server.supports_range, server.cut_at = DATA, True, 1000
    with pytest.raises(InputError, match="resumes after 1,000 bytes"):
        fetch_file(f"{server.url}/a", checksum(), root / "a")
    assert not (root / "a").exists()
    server.cut_at = None
    server.request_headers.clear()
    (partial,) = root.glob("*.partial")
    return partial


def test_user_agent_names_shiftbench(server, root):
    server.files["a"] = DATA
    fetch_file(f"{server.url}/a", checksum(), root / "a")
    assert server.request_headers[0]["User-Agent"] == f"shiftbench/{shiftbench.__version__}"


@pytest.mark.parametrize("supports_range", [True, False])
def test_interrupted_download_completes(server, root, supports_range):
    offsets = [1, 700, 701, 3000, 5000, len(DATA) - 1]
    server.files["a"], server.supports_range, server.cuts = DATA, supports_range, list(offsets)
    assert fetch_file(f"{server.url}/a", checksum(), root / "a").read_bytes() == DATA
    assert get_ranges(server) == [None, *(f"bytes={offset}-" for offset in offsets)]
    assert kept(root) == ["a"]


def test_download_resumes_in_another_process(server, root):
    interrupt_download(server, root)
    code = (
        "import pathlib, sys; from shiftbench.data import fetch_file;"
        "fetch_file(*sys.argv[1:3], pathlib.Path(sys.argv[3]))"
    )
    arguments = [f"{server.url}/a", checksum(), root / "a"]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)
    assert (root / "a").read_bytes() == DATA
    assert (get_ranges(server), kept(root)) == (["bytes=1000-"], ["a"])


@pytest.mark.parametrize(
    ("content", "restarts"), [(DATA, False), (bytes(1000), True), (DATA + b"extra", True)]
)
def test_partial_file_is_verified(server, root, content, restarts):
    interrupt_download(server, root).write_bytes(content)
    assert fetch_file(f"{server.url}/a", checksum(), root / "a").read_bytes() == DATA
    assert get_ranges(server) == [f"bytes={len(content)}-", *[None] * restarts]


def test_server_error_keeps_partial_file(server, root):
    partial = interrupt_download(server, root)
    server.files.clear()
    with pytest.raises(InputError, match="404"):
        fetch_file(f"{server.url}/a", checksum(), root / "a")
    assert partial.read_bytes() == DATA[:1000]


@pytest.mark.parametrize("name", ["a.tar", "a.zip"])
@pytest.mark.parametrize("member", ["../escaped", "b/../../escaped", "..\\escaped", "{}/escaped"])
def test_an_archive_cannot_write_outside_its_folder(make, root, name, member):
    (root / name).write_bytes(make.archive(name, {"fine": b"1", member.format(root): b"2"}))
    with pytest.raises(InputError, match="outside its folder"):
        unpack(root / name, root / "out")
    assert kept(root) == [name]


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_an_archive_with_a_link_is_refused(root, kind):
    link = tarfile.TarInfo("link")
    link.type, link.linkname = kind, "../a.tar"
    with tarfile.open(root / "a.tar", "w") as bundle:
        bundle.addfile(link)
    with pytest.raises(InputError, match="is a link"):
        unpack(root / "a.tar", root / "out")
    assert kept(root) == ["a.tar"]


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.zip"])
@pytest.mark.parametrize("page", [False, True])
def test_a_damaged_archive_leaves_nothing(make, root, name, page):
    whole = make.archive(name, {"a": make.pixels(30_000).tobytes(), "b": DATA})
    (root / name).write_bytes(b"<html>Quota exceeded" if page else whole[: len(whole) // 2])
    with pytest.raises(InputError, match="web page" if page else "Cannot unpack"):
        unpack(root / name, root / "out")
    assert kept(root) == [name]


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_plain_pickles_are_read(root, protocol):
    array = np.asfortranarray(np.arange(6, dtype=">i4").reshape(2, 3))
    (root / "p").write_bytes(pickle.dumps([array, np.int64(7), "é", b"\xff"], protocol))
    loaded, *rest = load_plain_pickle(root / "p")
    assert (loaded.tolist(), rest) == (array.tolist(), [7, "é", b"\xff"])


def test_pickles_cannot_run_code_or_hold_objects(root):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(root / "ran"),)

    for content, message in (MakesFolder(), "may not run code"), (np.array([{}]), "of object"):
        (root / "p").write_bytes(pickle.dumps(content))
        with pytest.raises(InputError, match=message):
            load_plain_pickle(root / "p")
    assert not (root / "ran").exists()
