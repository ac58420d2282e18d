"""Image files of every ordinary kind, as uint8 pixels of one size."""

from typing import Literal, Self

import numpy as np
from PIL import Image
from pydantic import Field, model_validator

from shiftbench.data.bit_depth import WhiteLevel
from shiftbench.data.image_files import ImageSource, convert_to_8_bit, decode_image
from shiftbench.data.limits import MAX_SIDE
from shiftbench.errors import InputError
from shiftbench.settings import Settings

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".jp2"}
    # These cannot be read, but they are images, so they must not be passed over.
    | {".heic", ".heif", ".avif", ".jxl", ".dcm"}
)


class Framing(Settings):
    """How an image is brought to the dataset's size. By default it is left as it is."""

    size: int | None = Field(default=None, ge=1, le=MAX_SIDE)
    """The side of the square."""
    resize: int | None = Field(default=None, ge=1, le=2 * MAX_SIDE)
    """The shorter side before the centre crop; by default `size`."""
    stretch: bool = False
    """Bring both sides to `resize`, changing the aspect ratio."""
    interpolation: Literal["nearest", "box", "bilinear", "bicubic", "lanczos"] = "bilinear"
    channels: Literal[1, 3] | None = None

    @model_validator(mode="after")
    def _check_sides(self) -> Self:
        if self.size is None and (self.resize or self.stretch):
            raise InputError("resize and stretch have no effect without size.")
        if self.size and self.resize and self.resize < self.size:
            raise InputError(f"resize = {self.resize} is below size = {self.size}.")
        return self

    def pixels(self, image: Image.Image) -> np.ndarray:
        """uint8 [C,H,W]."""
        image = convert_to_8_bit(image)
        if self.size:
            image = self._square(image, self.size)
        if self.channels:
            image = image.convert("L" if self.channels == 1 else "RGB")
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)

    def reframe(self, pixels: np.ndarray) -> np.ndarray:
        """From uint8 [C,H,W] to the same."""
        planes = pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)
        return self.pixels(Image.fromarray(planes))

    def read(self, file: ImageSource, white_level: WhiteLevel = None) -> np.ndarray:
        """Decode `file` to uint8 [C,H,W]."""
        return self.pixels(decode_image(file, white_level))

    def _square(self, image: Image.Image, size: int) -> Image.Image:
        """torchvision's Resize then CenterCrop, computing only the pixels that are kept."""
        resize, spans = self.resize or size, []
        for length in image.size:
            scaled = resize if self.stretch else resize * length // min(image.size)
            start = round((scaled - size) / 2)
            spans.append((start * length / scaled, (start + size) * length / scaled))
        (left, right), (top, bottom) = spans
        method = Image.Resampling[self.interpolation.upper()]
        return image.resize((size, size), method, box=(left, top, right, bottom))
