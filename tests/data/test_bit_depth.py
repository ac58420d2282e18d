"""Images of more than 8 bits keep their brightness in every kind of dataset."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from shiftbench.data import as_image_set, splitting
from shiftbench.data.images import Framing
from shiftbench.errors import InputError

SHADES = [3, 51, 255]
FACTORY = """
import numpy as np, torch
from PIL import Image

def build():
    images = np.load({arrays!r})["images"]
    return [({image}, index % 2) for index, image in enumerate(images)]
"""
FACTORY_IMAGES = {"tensor": "torch.from_numpy(image)[None]", "pil": "Image.fromarray(image)"}


def create_images(dtype, white_level):
    values = np.array(SHADES) * (white_level / 255)
    values = values if np.dtype(dtype).kind == "f" else np.rint(values)
    return values.astype(dtype).reshape(-1, 1, 1) * np.ones((4, 4), dtype)


def get_shades(dataset):
    return sorted(int(image.max()) for key in dataset.loaders for image, _ in dataset.part(*key))


def encode_color_png(samples):
    def encode_chunk(kind, data):
        return struct.pack(">I4s", len(data), kind) + data + zlib.crc32(kind + data).to_bytes(4)

    height, width, channels = samples.shape
    header = struct.pack(">IIBB3x", width, height, 16, {3: 2, 4: 6}[channels])
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    chunks = map(encode_chunk, [b"IHDR", b"IDAT", b"IEND"], [header, rows, b""])
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def encode_tiff(data, *, bits, channels=1, deflate=False):
    """Return a little-endian TIFF file of 2×1 pixels."""
    data = zlib.compress(data) if deflate else data
    tags = {256: 2, 257: 1, 258: bits, 259: 8 if deflate else 1, 262: 2 if channels == 3 else 1}
    tags |= {273: 8, 277: channels, 278: 1, 279: len(data)}
    entries = b"".join(struct.pack("<HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 8 + len(data))
    return header + data + struct.pack("<H", len(tags)) + entries + bytes(4)


@pytest.fixture(params=["folder", "manifest", "arrays", *FACTORY_IMAGES])
def load_images(request, load, tmp_path, factory_directory):
    def load_images(images, **options):
        if request.param in ("folder", "manifest"):
            paths = [f"photos/{index % 2}/{index}.tif" for index in range(len(images))]
            for path, image in zip(paths, images, strict=True):
                (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(tmp_path / path)
            (tmp_path / "a.txt").write_text("".join(f"{path} 0\n" for path in paths))
            path = "photos" if request.param == "folder" else "a.txt"
            return load(request.param, path=path, size=4, **options)
        np.savez(tmp_path / "a.npz", images=images, labels=np.arange(len(images)) % 2)
        if request.param == "arrays":
            return load("arrays", path="a.npz", **options)
        file, image = factory_directory / "deep.py", FACTORY_IMAGES[request.param]
        file.write_text(FACTORY.format(image=image, arrays=str(tmp_path / "a.npz")))
        return load("python", path=f"{file}:build", **options)

    return load_images


@pytest.mark.parametrize(
    ("dtype", "white_level"),
    [
        *(("uint16", level) for level in (255, 1023, 4095, 16383, 65535)),
        *(("int32", level) for level in (255, 4095, 65535, 2**31 - 1)),
        ("float32", 1),
    ],
)
def test_white_level_is_inferred_from_all_images(load_images, dtype, white_level):
    assert get_shades(load_images(create_images(dtype, white_level))) == SHADES


@pytest.mark.parametrize(("dtype", "white_level"), [("float32", 255), ("uint16", 3000)])
def test_white_level_option(load_images, dtype, white_level):
    images = create_images(dtype, white_level)
    assert get_shades(load_images(images, white_level=white_level)) == SHADES


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (create_images("float32", 255), {}, r"float in \[0,1\].*white_level"),
        (create_images("int32", 255) - 100, {}, "from -97 to -97"),
        (create_images("float32", np.nan), {}, "nan"),
        (create_images("int32", 1), {}, "Cannot infer the bit depth"),
        (create_images("uint16", 4095), {"white_level": 1023}, r"uint16 in \[0,1023\]"),
    ],
)
def test_out_of_range_samples_are_refused(load_images, images, options, message):
    with pytest.raises(InputError, match=message):
        get_shades(load_images(images, **options))


def test_domains_of_different_depths_need_white_levels(load, tmp_path):
    images = np.concatenate([create_images("uint16", 4095), create_images("uint16", 65535)])
    np.savez(tmp_path / "a.npz", images=images, labels=[0] * 6, domains=list("aaabbb"))
    with pytest.raises(InputError, match=r"domain 'a'.*bit depths may differ"):
        get_shades(load("arrays", path="a.npz"))
    assert get_shades(load("arrays", path="a.npz", white_level={"a": 4095})) == sorted(2 * SHADES)
    assert get_shades(load("arrays", path="a.npz", white_level=65535)) == [0, 3, 3, 16, 51, 255]
    with pytest.raises(InputError, match="Unknown white_level domain 'c'"):
        load("arrays", path="a.npz", white_level={"c": 4095})


COLORS = np.array([[[4095, 819, 48], [0, 2457, 1638]]])


@pytest.mark.parametrize(
    "content",
    [
        encode_color_png(COLORS),
        encode_color_png(COLORS * 16 + COLORS // 256),
        encode_color_png(np.dstack([COLORS, [[65535, 65535]]])),
        encode_tiff(COLORS.astype("<u2").tobytes(), bits=16, channels=3),
        encode_tiff(COLORS.astype("<u2").tobytes(), bits=16, channels=3, deflate=True),
    ],
    ids=["png", "16-bit png", "png with alpha", "tiff", "compressed tiff"],
)
def test_color_files_keep_brightness(content):
    pixels = Framing().read(io.BytesIO(content))
    assert pixels.transpose(1, 2, 0).tolist() == [[[255, 51, 3], [0, 153, 102]]]


@pytest.mark.parametrize(
    "content",
    [encode_tiff(bytes.fromhex("030333"), bits=12), b"P5 2 1 4095 " + bytes.fromhex("00300333")],
    ids=["tiff", "pgm"],
)
def test_declared_depth_takes_precedence(content):
    assert Framing().read(io.BytesIO(content)).tolist() == [[[3, 51]]]


def test_source_images_share_one_white_level():
    images = as_image_set([(image[None], 0) for image in create_images("uint16", 4095)]).images
    assert images.max((1, 2, 3)).tolist() == SHADES


def test_cache_of_earlier_revision_is_replaced(load, root, tmp_path, monkeypatch):
    np.savez(tmp_path / "a.npz", images=create_images("uint16", 4095), labels=[0, 1, 0])
    with monkeypatch.context() as patch:
        patch.setattr(splitting, "REVISION", splitting.REVISION - 1)
        patch.setattr(splitting, "infer_white_levels", lambda *_: {"uint16": 65535})
        assert get_shades(load("arrays", path="a.npz")) == [0, 3, 16]
    assert get_shades(load("arrays", path="a.npz")) == SHADES
    assert len(list(root.rglob("*.npy"))) == 1
