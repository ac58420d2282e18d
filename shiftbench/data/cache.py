"""Decoded images, kept on disk and memory-mapped.

An entry has a `name`, which says what it is, and `inputs` (JSON), which say what it was made from.
It is built once for each value of `inputs`, and again if damaged. Only the latest value is kept.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
from pydantic import BaseModel

from shiftbench.data.dataset import ImageSet, canonical_order, content_digest
from shiftbench.data.decoding import decode_in_order
from shiftbench.data.limits import MAX_SIDE, check_free_space, check_image_count
from shiftbench.errors import InputError
from shiftbench.files import StrPath, file_stem, lock_file, make_folder, replacing, write_text
from shiftbench.fingerprint import StreamedArray, fingerprint
from shiftbench.progress import track

# Raise this with any change to how files are decoded or split, so that caches are rebuilt.
REVISION = 1
PIXELS, INDEX = "images.npy", "index.json"


@dataclass(frozen=True)
class Pile:
    """Labelled images that are yet to be decoded."""

    labels: np.ndarray
    read: Callable[[int], np.ndarray]
    """From a row to uint8 [C,H,W]."""
    title: str | None = None
    """Shown beside a progress bar. Images that are quick to read need none."""
    parallel: bool = False


Arrange = Callable[[np.ndarray, np.ndarray], Mapping[str, np.ndarray]]
"""From a pile's labels and content digests to named parts: the rows of each, in order."""


@dataclass(frozen=True)
class Part:
    images: ImageSet
    rows: np.ndarray
    """Where each image was in the pile."""


class _PartIndex(BaseModel):
    fingerprint: str
    labels: list[int]
    rows: list[int]


class _Index(BaseModel):
    written_ns: int
    parts: dict[str, _PartIndex]


def cached_parts(
    root: Path, name: str, inputs: Any, gather: Callable[[], Pile], arrange: Arrange
) -> dict[str, Part]:
    return _entry(root, name, inputs, _open, lambda folder: _store(gather(), arrange, folder))


def cached_pile(
    root: Path, name: str, inputs: Any, gather: Callable[[], Pile], *, canonical: bool = True
) -> ImageSet:
    """A whole pile, in canonical order or in its own."""

    def arrange(labels: np.ndarray, digests: np.ndarray) -> dict[str, np.ndarray]:
        return {"all": canonical_order(labels, digests) if canonical else np.arange(len(labels))}

    return cached_parts(root, name, inputs, gather, arrange)["all"].images


def cached_images(root: Path, name: str, inputs: Any, build: Callable[[], ImageSet]) -> ImageSet:
    """Images that are built in memory, in their own order."""

    def gather() -> Pile:
        built = build()
        return Pile(built.labels, built.images.__getitem__)

    return cached_pile(root, name, inputs, gather, canonical=False)


def cached_json(root: Path, name: str, inputs: Any, build: Callable[[], Any]) -> Any:
    return _entry(
        root,
        name,
        inputs,
        lambda folder: json.loads((folder / INDEX).read_bytes()),
        lambda folder: write_text(folder / INDEX, json.dumps(build())),
    )


def stamp(paths: Iterable[StrPath]) -> str:
    """Changes when one of the files does, without reading them."""
    stats = []
    for path in map(Path, paths):
        try:
            stat = path.stat()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except ValueError as error:  # A null byte, or a character that the locale cannot encode.
            raise InputError(f"Cannot read {str(path)!a}: {error}.") from None
        stats.append(f"{path.name} {stat.st_size} {stat.st_mtime_ns}")
    return fingerprint(stats)


def _entry[T](
    root: Path, name: str, inputs: Any, load: Callable[[Path], T], store: Callable[[Path], None]
) -> T:
    home = root / "cache" / file_stem(name)
    folder = home / fingerprint(REVISION, inputs)
    # The index is written last and atomically, so reading needs neither a lock nor write access.
    with suppress(OSError, ValueError, EOFError):
        return load(folder)
    with lock_file(home / "lock"):
        with suppress(OSError, ValueError, EOFError):
            return load(folder)
        # Older versions, and whatever a killed run left. Windows keeps files that are in use.
        for leftover in [*home.glob("*/*"), *home.glob("*/")]:
            with suppress(OSError):
                leftover.rmdir() if leftover.is_dir() else leftover.unlink()
        store(make_folder(folder))
        return load(folder)


def _open(folder: Path) -> dict[str, Part]:
    index = _Index.model_validate_json((folder / INDEX).read_bytes())
    labels = [np.array(part.labels, dtype=np.int64) for part in index.parts.values()]
    ends = np.cumsum([len(part) for part in labels])
    blocks = np.split(np.load(folder / PIXELS, mmap_mode="r"), ends[:-1])
    # Hashing gigabytes at every start is too slow, so do it only for a file that was touched.
    touched = (folder / PIXELS).stat().st_mtime_ns != index.written_ns
    expected = [part.fingerprint for part in index.parts.values()]
    if touched and _fingerprints(folder / PIXELS, labels) != expected:
        raise ValueError(f"{folder / PIXELS} is damaged")
    return {
        name: Part(ImageSet(images, own, part.fingerprint), np.array(part.rows, dtype=np.int64))
        for (name, part), images, own in zip(index.parts.items(), blocks, labels, strict=True)
    }


def _fingerprints(pixels: Path, labels_by_part: list[np.ndarray]) -> list[str]:
    """Each part's `ImageSet.fingerprint`, without making the whole file resident in memory."""
    mapped, found = np.load(pixels, mmap_mode="r"), []
    shape = mapped.shape[1:]
    with pixels.open("rb") as stream:
        stream.seek(mapped.offset)
        for labels in labels_by_part:
            chunks = (stream.read(prod(shape)) for _ in labels)
            images = StreamedArray(mapped.dtype, (len(labels), *shape), chunks)
            found.append(fingerprint(images, labels))
    return found


def _store(pile: Pile, arrange: Arrange, folder: Path) -> None:
    # The order is known only once every image is decoded, so they wait in a file.
    with replacing(folder / PIXELS) as scratch, TemporaryFile(dir=folder) as waiting:
        first, digests = _decode(pile, waiting, folder)
        parts = arrange(pile.labels, digests)
        order = np.concatenate(list(parts.values()))
        header = {"descr": "|u1", "fortran_order": False, "shape": (len(order), *first.shape)}
        with scratch.open("wb") as output:
            np.lib.format.write_array_header_1_0(output, header)
            for row in order.tolist():
                waiting.seek(row * first.nbytes)
                output.write(waiting.read(first.nbytes))
    index = _Index(written_ns=(folder / PIXELS).stat().st_mtime_ns, parts={})
    labels = [pile.labels[rows].astype(np.int64) for rows in parts.values()]
    found = _fingerprints(folder / PIXELS, labels)
    for (name, rows), own, digest in zip(parts.items(), labels, found, strict=True):
        index.parts[name] = _PartIndex(fingerprint=digest, labels=own.tolist(), rows=rows.tolist())
    write_text(folder / INDEX, index.model_dump_json())


def _decode(pile: Pile, output: IO[bytes], folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Write the pile's pixels to `output`. Return its first image, and every image's digest."""
    count, title = len(pile.labels), pile.title or "The dataset"
    if not count:
        raise InputError(f"{title} holds no images.")
    check_image_count(count, title)
    images = decode_in_order(pile.read, count, pile.parallel)
    digests = np.empty(count, dtype="S64")
    for row, image in enumerate(track(images, f"Reading {title}", count) if pile.title else images):
        if row == 0:
            first = image
            if max(first.shape) > MAX_SIDE:
                raise InputError(f"{title} has images over {MAX_SIDE:,} pixels a side. Set `size`.")
            check_free_space(
                folder, 2 * count * first.nbytes, f"Caching {pile.title or 'the dataset'}"
            )
        if image.shape != first.shape:
            raise InputError(
                f"In {title}, image {row} has shape {image.shape}, but image 0 has {first.shape}. "
                "Set `size` and `channels`."
            )
        output.write(image.tobytes())
        digests[row] = content_digest(image)
    return first, digests
