"""Reading data files without running code from them."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from shiftbench.errors import InputError


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame `path` for what goes wrong: parsers raise many kinds of error for a damaged file."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        raise InputError(f"Cannot read {path}: {reason.strip().rstrip('.')}.") from None


def load_plain_pickle(path: Path) -> Any:
    """Unpickle containers, strings, numbers and arrays of numbers, and refuse all else."""
    with reading(path), path.open("rb") as stream:
        # NumPy's docs prescribe latin1 for arrays that Python 2 pickled.
        return _PlainUnpickler(stream, encoding="latin1").load()


class _NumberType:
    """Stands in for `np.dtype`, whose own unpickling can make an array of raw pointers."""

    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biuf":
            raise pickle.UnpicklingError(f"it holds an array of {self.dtype}, not of numbers")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _NumberArray(np.ndarray):
    def __setstate__(self, state: Any) -> None:
        version, shape, kind, fortran, data = state
        super().__setstate__((version, shape, kind.dtype, fortran, data))


def _as_bytes(data: str | bytes, _encoding: str = "") -> bytes:
    return data.encode("latin1") if isinstance(data, str) else data


_STAND_INS: dict[str, Any] = {
    "dtype": _NumberType,
    "ndarray": None,
    "_reconstruct": lambda *_: _NumberArray(0),
    "_frombuffer": lambda data, kind, shape, order: np.frombuffer(data, kind.dtype).reshape(
        shape, order=order
    ),
    "scalar": lambda kind, data: np.frombuffer(_as_bytes(data), kind.dtype).item(),
    "encode": _as_bytes,
}


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] in ("numpy", "_codecs") and name in _STAND_INS:
            return _STAND_INS[name]
        raise pickle.UnpicklingError(f"it would run {module}.{name}, and data may not run code")
