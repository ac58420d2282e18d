"""What follows a norm layer in its block."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shiftbench.fast.conditions import is_ordinary


class Tail(NamedTuple):
    """A residual sum and a ReLU, each optional. `tail(y)` applies them, and may overwrite `y`."""

    residual: Any = None
    relu: bool = False

    def __call__(self, y: Tensor) -> Tensor:
        if self.residual is None and not self.relu:
            return y  # before `_base`, at which `torch.compile` would break its graph
        # Autograd would copy the whole base of a view that is changed in place.
        own = not (y.requires_grad and y._base is not None)
        if (other := self.residual) is not None:
            alike = isinstance(other, Tensor) and (other.shape, other.dtype) == (y.shape, y.dtype)
            y, own = y.add_(other) if own and alike else y + other, True
        if not self.relu:
            return y
        return y.relu_() if own else y.relu()

    def split(self, shape: tuple[int, ...]) -> tuple["Tail", "Tail"]:
        """The part that a kernel can apply as it writes a map of this shape, and the rest."""
        if (other := self.residual) is None:
            return self, NO_TAIL
        if not (is_ordinary(other) and other.shape == shape):
            return NO_TAIL, self
        return Tail(other.contiguous(memory_format=torch.channels_last), self.relu), NO_TAIL


NO_TAIL = Tail()
