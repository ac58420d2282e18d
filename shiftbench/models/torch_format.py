"""A reader for both formats of `torch.save` that imports and calls nothing that the file names.

`torch.load(weights_only=True)` refuses the format from before PyTorch 1.6, and any file with an
object that is not on its allowlist. Here every such object becomes an inert `PickledObject`.
"""

import pickle
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple
from zipfile import ZipFile

import torch
from torch import Tensor

LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
STORAGE_DTYPES = {
    "BFloat16Storage": torch.bfloat16,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "ShortStorage": torch.int16,
    "UntypedStorage": torch.uint8,
}
DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class PickledObject:
    """Records the arguments, state and items from which pickle would have built an object."""

    qualified_name: ClassVar[str] = "object"
    """Of the class or function that the file names."""
    arguments: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]

    def __new__(cls, *arguments: Any, **_: Any) -> "PickledObject":
        instance = super().__new__(cls)
        instance.arguments, instance.state, instance.items = arguments, None, {}
        return instance

    def __call__(self, *arguments: Any) -> "PickledObject":
        return type(self)(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, values: Iterable[Any]) -> None:
        self.items.update(enumerate(values, len(self.items)))


class StorageReference(NamedTuple):
    key: str
    dtype: torch.dtype | None
    """None for a quantized storage."""
    offset: int


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        # Latin-1 decodes any Python 2 string, including the bytes of a NumPy value.
        super().__init__(file, encoding="latin1")
        self.dtypes: dict[str, torch.dtype | None] = {}

    def find_class(self, module: str, name: str) -> type:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return type("PickledObject", (PickledObject,), {"qualified_name": f"{module}.{name}"})

    def persistent_load(self, identifier: Any) -> Any:
        kind, pickled_class, key, *rest = identifier
        if kind == "module":
            return pickled_class
        dtype = STORAGE_DTYPES.get(pickled_class.qualified_name.rpartition(".")[2])
        self.dtypes.setdefault(key, dtype)
        # The legacy format appends None or (key, offset, size) for a view of the storage.
        view = rest[2] if len(rest) > 2 else None
        return StorageReference(key, dtype, view[1] if view else 0)


class TorchFile(NamedTuple):
    content: Any
    """Built-in containers and scalars, and a `PickledObject` for each tensor or other object."""
    storages: dict[str, bytearray]

    def build_tensor(self, value: Any) -> Tensor | None:
        """Return the dense CPU tensor that `value` describes, or None if it describes none."""
        if not isinstance(value, PickledObject):
            return None
        arguments = value.arguments
        match value.qualified_name:
            case "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2":
                return self._build_view(arguments[0].dtype, *arguments[:4])
            case "torch._utils._rebuild_tensor_v3":
                return self._build_view(DTYPES[arguments[6].qualified_name], *arguments[:4])
            case "torch._tensor._rebuild_from_type_v2" | "torch._tensor._rebuild_from_type":
                return self.build_tensor(arguments[0](*arguments[2]))
            case (
                "torch._utils._rebuild_parameter"
                | "torch._utils._rebuild_parameter_with_state"
                | "torch.nn.parameter.Parameter"
            ):
                return self.build_tensor((arguments or value.state)[0])
        return None

    def _build_view(
        self,
        dtype: torch.dtype,
        storage: StorageReference,
        offset: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
    ) -> Tensor:
        data = self.storages[storage.key]
        elements = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        return elements.as_strided(shape, strides, storage.offset + offset)


def read_torch_file(path: Path) -> TorchFile:
    """Parse a little-endian file of `torch.save`. A malformed file may raise any exception."""
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"
        file.seek(0)
        return _read_zip(file) if is_zip else _read_legacy(file)


def _read_zip(file: IO[bytes]) -> TorchFile:
    with ZipFile(file) as archive:
        names = {name.partition("/")[2]: name for name in archive.namelist()}
        if "byteorder" in names and archive.read(names["byteorder"]) != b"little":
            raise pickle.UnpicklingError("byteorder is not little-endian")
        with archive.open(names["data.pkl"]) as member:
            unpickler = _InertUnpickler(member)
            content = unpickler.load()
        storages = {key: bytearray(archive.read(names[f"data/{key}"])) for key in unpickler.dtypes}
    return TorchFile(content, storages)


def _read_legacy(file: IO[bytes]) -> TorchFile:
    """Read five pickles, and then each storage as an int64 element count and its bytes."""
    if _InertUnpickler(file).load() != LEGACY_MAGIC_NUMBER:
        raise pickle.UnpicklingError("invalid magic number")
    for _ in ("protocol version", "system information"):
        _InertUnpickler(file).load()
    unpickler = _InertUnpickler(file)
    content, storages = unpickler.load(), {}
    for key in _InertUnpickler(file).load():
        if (dtype := unpickler.dtypes[key]) is None:
            raise pickle.UnpicklingError("quantized storages are not supported")
        byte_count = int.from_bytes(file.read(8), "little") * dtype.itemsize
        storages[key] = bytearray(file.read(byte_count))
        if len(storages[key]) != byte_count:
            raise pickle.UnpicklingError(f"storage {key} is truncated")
    return TorchFile(content, storages)
