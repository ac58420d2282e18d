"""The largest inputs that are accepted."""

import shutil
from pathlib import Path

from shiftbench.errors import InputError, StorageError

MAX_IMAGES = 2_000_000
MAX_PIXELS = 80_000_000
"""In one image file."""
MAX_SIDE = 2048
"""Of a cached image."""


def check_image_count(count: int, where: object) -> None:
    if count > MAX_IMAGES:
        raise InputError(f"{where} holds more than {MAX_IMAGES:,} images, which is the limit.")


def check_free_space(folder: Path, needed: int, purpose: str) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise StorageError(
            f"{purpose} needs {_format_size(needed)} in {folder}, but the disk is full: it has "
            f"{_format_size(free)} free. Make room, or choose another directory with --data."
        )


def _format_size(byte_count: int) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:,.1f} MB"
