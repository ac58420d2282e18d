import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from torchvision.transforms import functional

from shiftbench.data.images import Framing
from shiftbench.errors import InputError


def read(image, kind, **saving):
    image.save(buffer := io.BytesIO(), kind, **saving)
    return Framing(channels=3).read(buffer)


@pytest.mark.parametrize(
    ("mode", "value", "kind", "expected"),
    [
        ("L", 90, "PNG", [90] * 3),
        ("1", 1, "PNG", [255] * 3),
        ("LA", (0, 0), "PNG", [255] * 3),
        ("RGBA", (10, 20, 30, 255), "PNG", [10, 20, 30]),
        ("RGBA", (0, 0, 0, 0), "PNG", [255] * 3),
        ("P", (10, 20, 30), "GIF", [10, 20, 30]),
        ("CMYK", (255, 0, 0, 0), "JPEG", [0, 255, 255]),
        ("I;16", 257 * 100, "PNG", [100] * 3),
        ("I;16", 257 * 100, "TIFF", [100] * 3),
        ("F", 0.2, "TIFF", [51] * 3),
    ],
)
def test_every_mode_reads_as_it_looks(mode, value, kind, expected):
    assert read(Image.new(mode, (4, 4), value), kind)[:, 0, 0].tolist() == expected


def test_exif_rotation_is_applied(make):
    pixels, exif = make.pixels(4, 6, 3), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright = read(Image.fromarray(pixels), "PNG", exif=exif)
    assert np.array_equal(upright.transpose(1, 2, 0), np.rot90(pixels, -1))


@given(st.integers(5, 90), st.integers(5, 90), st.integers(4, 30), st.integers(0, 9))
def test_framing_agrees_with_torchvision(width, height, size, margin):
    image = Image.fromarray(np.random.RandomState(0).randint(256, size=(height, width), dtype="u1"))
    expected = functional.center_crop(functional.resize(image, size + margin), size)
    framed = Framing(size=size, resize=size + margin).pixels(image)[0]
    assert np.abs(framed.astype(int) - np.asarray(expected)).max() <= 2


def test_a_huge_image_is_refused():
    with pytest.raises(InputError, match="80,000,000 pixels"):
        read(Image.new("1", (9000, 9000)), "PNG")
