"""Decoding of image files without loss of bit depth."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from shiftbench.data.bit_depth import (
    Peak,
    WhiteLevel,
    get_white_level,
    measure_peak,
    scale_to_uint8,
)
from shiftbench.data.limits import MAX_PIXELS
from shiftbench.errors import InputError
from shiftbench.files import StrPath

ImageSource = StrPath | IO[bytes]

# Pillow knows more, but it hands some of those, such as EPS, to other programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000")
_COLOR_16_BIT_RAW_MODE = re.compile(r"(R|G|B|A|RGB|RGBA|RGBX);16[LBN]")
_SWAPPED_BYTE_ORDER = {"L": "B", "B": "L", "N": "B" if sys.byteorder == "little" else "L"}


def decode_image(file: ImageSource, white_level: WhiteLevel = None) -> Image.Image:
    """Return the upright image in mode L or RGB.

    Args:
        file: A path or a binary stream.
        white_level: For an image of more than 8 bits whose header does not declare one.

    Raises:
        InputError: The file cannot be decoded.
    """
    with _open_image(file) as image:
        if _is_16_bit_color(image):
            samples = _read_16_bit_color(image, file)
            white_level = get_white_level(samples[..., :3], white_level)
            # At 65535, Pillow's truncation to the high byte is the right conversion.
            if white_level != 65535:
                alpha = samples[..., 3:]
                np.minimum(alpha, int(white_level), out=alpha)
                return remove_transparency(Image.fromarray(scale_to_uint8(samples, white_level)))
        else:
            white_level = _get_declared_white_level(image) or white_level
        ImageOps.exif_transpose(image, in_place=True)
        return convert_to_8_bit(image, white_level)


def measure_file_peak(file: ImageSource) -> Peak | None:
    """Return the largest sample, or None if the white level is known or the file is invalid.

    Only the header of an 8-bit file is read. `decode_image` reports invalid files.
    """
    try:
        with _open_image(file) as image:
            if _is_16_bit_color(image):
                return measure_peak(_read_16_bit_color(image, file)[..., :3])
            if is_high_depth(image) and not _get_declared_white_level(image):
                return measure_peak(np.asarray(image))
    except InputError:
        return None
    return None


def is_high_depth(image: Image.Image) -> bool:
    """Return whether Pillow holds more than 8 bits for each sample of `image`."""
    return image.mode == "F" or image.mode.startswith("I")


def convert_to_8_bit(image: Image.Image, white_level: WhiteLevel = None) -> Image.Image:
    """Return `image` in mode L or RGB."""
    if is_high_depth(image):
        # Pillow's own conversion clips at 255.
        return Image.fromarray(scale_to_uint8(np.asarray(image), white_level))
    return remove_transparency(image)


def remove_transparency(image: Image.Image) -> Image.Image:
    """Return an 8-bit `image` in mode L or RGB, composited over white."""
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


@contextmanager
def _open_image(file: ImageSource) -> Iterator[ImageFile.ImageFile]:
    try:
        with Image.open(file, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
            return
    except Image.DecompressionBombError:
        reason = f"it has more than {MAX_PIXELS:,} pixels, which is the limit"
    except UnidentifiedImageError:
        reason = f"it is damaged, or none of {', '.join(FORMATS)}"
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file.
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
    raise InputError(f"Cannot read the image {file}: {reason}.")


def _get_declared_white_level(image: ImageFile.ImageFile) -> int | None:
    """Return the white level of a file whose header gives less than its container's depth."""
    if image.format == "TIFF" and image.getexif().get(ExifTags.Base.BitsPerSample) in (12, (12,)):
        return 4095
    if image.format == "PPM" and image.mode == "I" and image.tile[0].codec_name != "raw":
        return 65535  # Pillow rescales from the header's maxval.
    return None


def _get_decoder_arguments(arguments: object) -> tuple[str | int, ...]:
    return arguments if isinstance(arguments, tuple) else (str(arguments),)


def _is_16_bit_color(image: ImageFile.ImageFile) -> bool:
    raw_modes = (_get_decoder_arguments(tile.args)[0] for tile in image.tile)
    return image.format in ("PNG", "TIFF") and any(
        _COLOR_16_BIT_RAW_MODE.fullmatch(str(raw_mode)) for raw_mode in raw_modes
    )


def _read_16_bit_color(image: ImageFile.ImageFile, file: ImageSource) -> np.ndarray:
    """Return upright uint16 [H,W,C] samples. `image` is `file`, opened but not yet loaded.

    Pillow keeps only the high byte of each sample. Decoding with the opposite byte order gives the
    low byte.
    """
    ImageOps.exif_transpose(image, in_place=True)
    with Image.open(file, formats=FORMATS) as low_bytes:
        for index, tile in enumerate(low_bytes.tile):
            raw_mode, *rest = _get_decoder_arguments(tile.args)
            swapped = str(raw_mode)[:-1] + _SWAPPED_BYTE_ORDER[str(raw_mode)[-1]]
            low_bytes.tile[index] = tile._replace(args=(swapped, *rest))
        ImageOps.exif_transpose(low_bytes, in_place=True)
        return np.asarray(image).astype(np.uint16) << 8 | np.asarray(low_bytes)
