import hashlib
import io
import socket
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from PIL import Image

from shiftbench.data import open_dataset, transfer
from shiftbench.data.published import release


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch):
    resolve = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        assert host == "127.0.0.1", f"a test tried to reach {host}"
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def load(root, tmp_path):
    return lambda name, **options: open_dataset({"name": name, **options}, root, tmp_path)


@pytest.fixture(scope="session")
def factory_directory(tmp_path_factory):
    """One directory for factory files, since each new one stays on `sys.path`."""
    return tmp_path_factory.mktemp("factories")


class Make:
    """Small files. Every image is different noise unless it is given a shade."""

    def __init__(self):
        self.rng = np.random.RandomState(0)

    def pixels(self, *shape):
        return self.rng.randint(256, size=shape, dtype=np.uint8)

    def png(self, shade=None):
        pixels = self.pixels(8, 8, 3) if shade is None else np.full((8, 8, 3), shade, np.uint8)
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()

    def files(self, folder, contents):
        for name, data in contents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)

    def images(self, folder, subfolders, count=1):
        self.files(folder, {f"{s}/{n}.png": self.png() for s in subfolders for n in range(count)})

    def archive(self, name, contents):
        buffer = io.BytesIO()
        if name.endswith(".zip"):
            with zipfile.ZipFile(buffer, "w") as bundle:
                for path, data in contents.items():
                    bundle.writestr(path, data)
        else:
            with tarfile.open(fileobj=buffer, mode="w:gz" if "gz" in name else "w") as bundle:
                for path, data in contents.items():
                    member = tarfile.TarInfo(path)
                    member.size = len(data)
                    bundle.addfile(member, io.BytesIO(data))
        return buffer.getvalue()


@pytest.fixture
def make():
    return Make()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.lstrip("/")
        self.server.requests.append(name)
        if name not in self.server.files:
            return self.send_error(404)
        data, start = self.server.files[name], 0
        self.server.request_headers.append(self.headers)
        if self.server.supports_range and "Range" in self.headers:
            start = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
            if start >= len(data):
                return self.send_error(416)
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
        else:
            self.send_response(200)
        self.send_header("Content-Length", str(len(data) - start))
        self.end_headers()
        cut_at = self.server.cuts.pop(0) if self.server.cuts else self.server.cut_at
        return self.wfile.write(data[start:cut_at])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    """Serves `files` on loopback, and records `requests` and `request_headers`.

    Successive responses end at the file offsets in `cuts`, and later ones at `cut_at`.
    """
    monkeypatch.setattr(transfer, "RETRY_DELAYS_SECONDS", (0, 0, 0))
    with HTTPServer(("127.0.0.1", 0), _Handler) as mock:
        mock.files, mock.requests, mock.cut_at = {}, [], None
        mock.request_headers, mock.cuts, mock.supports_range = [], [], False
        mock.url = f"http://127.0.0.1:{mock.server_port}"
        threading.Thread(target=mock.serve_forever, args=(0.01,)).start()
        yield mock
        mock.shutdown()


@pytest.fixture
def published(server, monkeypatch):
    """Files by name, served in place of the official downloads."""
    fetch_file = release.fetch_file

    def from_mock(url, checksum, destination):
        name = url.rpartition("/")[2]
        md5 = hashlib.md5(server.files.get(name, b"")).hexdigest()
        return fetch_file(f"{server.url}/{name}", f"md5:{md5}", destination)

    monkeypatch.setattr(release, "fetch_file", from_mock)
    return server.files
