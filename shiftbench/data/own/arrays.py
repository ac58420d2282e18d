"""A user's images in NumPy files."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Literal

import numpy as np

from shiftbench.data.bit_depth import measure_peak
from shiftbench.data.cache import stamp
from shiftbench.data.dataset import Dataset
from shiftbench.data.limits import check_image_count
from shiftbench.data.names import LabelType, clean_name, name_labels
from shiftbench.data.pairs import as_pixels
from shiftbench.data.reading import reading
from shiftbench.data.splitting import Collection, LabelOptions, split_collection
from shiftbench.errors import InputError

KEYS = {
    "images": ("images", "x", "data"),
    "labels": ("labels", "y", "targets"),
    "domains": ("domains", "domain"),
    "times": ("times", "time"),
    "classes": ("classes",),
}


class ArrayOptions(LabelOptions):
    path: Path
    """An .npz file, or an .npy file of images with `labels.npy` and the others beside it."""
    layout: Literal["NHWC", "NCHW"] | None = None
    """Needed only where the shape fits both."""


def arrays(root: Path, options: ArrayOptions) -> Dataset:
    """Your .npz or .npy arrays of images and labels, and optionally domains and times."""
    file = options.path
    labels = _column(file, "labels")
    if labels is None:
        where = f"in {file}" if _is_npz(file) else f"as labels.npy beside {file}"
        raise InputError(f"Expected an array named labels {where}.")
    check_image_count(len(labels), file)
    domains, times = (_column(file, key, len(labels)) for key in ("domains", "times"))
    if times is not None and (times.dtype.kind not in "iufM" or np.isnan(times).any()):
        raise InputError(f"{file}: times must be numbers or datetime64, with none missing.")
    stored = _column(file, "classes")
    stored_classes = () if stored is None else _as_names(stored, file)
    # An option that lists the stored classes reorders them. Any other replaces them.
    if stored_classes and set(stored_classes) <= set(options.classes or stored_classes):
        fallback: LabelType = "name" if labels.dtype.kind in "SU" else "index"
        names = name_labels(
            _as_names(labels, file), stored_classes, options.label_type, fallback=fallback
        )
    else:
        names = name_labels(_as_names(labels, file), options.classes, options.label_type)
    # An .npz file cannot be mapped, so its images are loaded only if the cache must be built.
    images = cache(partial(_images, file, len(labels), options.layout))
    collection = Collection(
        file.name,
        place=f"{file} {options.layout}",
        domains=[clean_name(file.stem)] * len(names)
        if domains is None
        else _as_names(domains, file),
        labels=names,
        read=lambda row, white_level: options.reframe(as_pixels(images()[row], row, white_level)),
        measure_peak=lambda row: measure_peak(images()[row]),
        version=lambda: stamp([file]),
        classes=options.classes or stored_classes,
        times=np.arange(len(names)) if times is None else times,
    )
    return split_collection(root, collection, options)


def _is_npz(file: Path) -> bool:
    return file.suffix.lower() == ".npz"


def _load(file: Path, key: str) -> np.ndarray | None:
    if _is_npz(file):
        with reading(file), np.load(file) as bundle:
            return next((bundle[name] for name in bundle if name.lower() in KEYS[key]), None)
    beside = (file.with_name(f"{name}.npy") for name in KEYS[key])
    found = file if key == "images" else next((path for path in beside if path.exists()), None)
    if found is None:
        return None
    with reading(found):
        return np.load(found, mmap_mode="r")


def _column(file: Path, key: str, count: int | None = None) -> np.ndarray | None:
    values = _load(file, key)
    if values is None:
        return None
    if values.shape[1:] not in ((), (1,)) or not values.ndim or not values.size:
        raise InputError(f"{file}: {key} must be a list of values, not of shape {values.shape}.")
    if count is not None and len(values) != count:
        raise InputError(f"{file} has {len(values):,} {key} for {count:,} labels.")
    return np.array(values).ravel()


def _as_names(values: np.ndarray, file: Path) -> Sequence[str]:
    if values.dtype.kind == "f":
        if not (np.isfinite(values) & (values == np.rint(values))).all():
            raise InputError(f"{file}: labels and domains must be whole numbers or text.")
        values = values.astype(np.int64)
    with reading(file):
        text = np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values.astype(str)
    return [clean_name(name) for name in text.tolist()]


def _images(file: Path, count: int, layout: str | None) -> np.ndarray:
    """[N,C,H,W]."""
    images = _load(file, "images")
    if images is None:
        raise InputError(f"Expected an array named images in {file}.")
    if images.shape[:1] != (count,):
        raise InputError(f"{file} has images of shape {images.shape} for {count:,} labels.")
    if images.ndim == 3:
        return images[:, None]
    axes = {"NCHW": 1, "NHWC": 3} if images.ndim == 4 else {}
    fits = [
        name
        for name, axis in axes.items()
        if images.shape[axis] in (1, 3) and layout in (None, name)
    ]
    if len(fits) != 1:
        raise InputError(
            f"{file}: images of shape {images.shape} must be [N,H,W], or else just one of "
            "[N,H,W,C] and [N,C,H,W] with C = 1 or 3. Where both fit, set `layout`."
        )
    return images if fits == ["NCHW"] else images.transpose(0, 3, 1, 2)
