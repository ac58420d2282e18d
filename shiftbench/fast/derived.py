"""Values that are kept for as long as the weights behind them stay the same."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Derived[T]:
    """A value made from tensors, and made again if any is written to, even through `.data`.

    It holds copy-on-write clones of them, so any write moves a tensor to a new address.
    """

    def __init__(self) -> None:
        self._places: list[Any] | None = None

    def get(self, make: Callable[[], T], *tensors: Tensor | None) -> T:
        sources = [tensor for tensor in tensors if tensor is not None]
        if list(map(_place, sources)) != self._places:
            with torch.no_grad():
                self._value = make()
                self._places = None
                if all(map(_can_watch, sources)):
                    self._clones = [torch._lazy_clone(tensor) for tensor in sources]
                    self._places = list(map(_place, sources))
        return self._value


def _place(tensor: Tensor) -> tuple[Any, ...]:
    address = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return address, tensor.storage_offset(), tensor.stride()


def _can_watch(tensor: Tensor) -> bool:
    """Memory from a file, NumPy or another process has no allocator with which to be copied."""
    return tensor.untyped_storage().resizable() and not tensor.is_shared()
