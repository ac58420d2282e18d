"""Saving a job in mid-stream, with whatever state its agent holds.

That takes pickles, and loading a pickle can run code. So each file is signed with a secret that
stays in its user's home, and one that does not bear the signature is never unpickled.
"""

import copyreg
import hmac
import io
import pickle
import secrets
from contextlib import suppress
from pathlib import Path
from time import monotonic
from types import SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.nn.utils.parametrize import is_parametrized

from shiftbench.errors import InputError
from shiftbench.files import replacing, state_folder
from shiftbench.progress import notify

SECONDS_BETWEEN_SAVES = 60.0
LARGEST_SHARE_OF_TIME = 0.02
SECRET_BYTES = SIGNATURE_BYTES = 32


def users_secret() -> bytes:
    """Made at first use. Where it cannot be kept, snapshots serve only this run's retries."""
    path, secret = state_folder() / "snapshots.key", secrets.token_bytes(SECRET_BYTES)
    with suppress(OSError, InputError):
        if path.exists() and len(stored := path.read_bytes()) == SECRET_BYTES:
            return stored
        with replacing(path) as scratch:
            scratch.touch(0o600)
            scratch.write_bytes(secret)
    return secret


class Snapshots:
    """The latest state of one job. `secret` covers its key, so no other job's state passes."""

    def __init__(self, file: Path, secret: bytes, name: str, interval: float) -> None:
        self._file, self._secret, self.name, self._interval = file, secret, name, interval
        self._due_at = monotonic() + interval

    @property
    def due(self) -> bool:
        return monotonic() >= self._due_at

    def save(self, state: Any) -> None:
        """A job that cannot be saved goes on regardless."""
        started, content = monotonic(), io.BytesIO()
        try:
            # torch.save keeps tensors that share memory together, which pickle alone does not.
            module: Any = SimpleNamespace(__name__="pickle", Pickler=_ExactPickler)
            torch.save(state, content, module, pickle.HIGHEST_PROTOCOL - 1)
            with replacing(self._file) as scratch, scratch.open("wb") as file:
                file.write(self._signature(content.getbuffer()))
                file.write(content.getbuffer())
        except Exception as error:
            self.disable(str(error))
        else:
            now = monotonic()
            self._due_at = now + max(self._interval, (now - started) / LARGEST_SHARE_OF_TIME)

    def disable(self, reason: str) -> None:
        """Save no further state. An earlier snapshot stays valid."""
        notify(f"{self.name} cannot be saved in mid-stream, and would start again: {reason}")
        self._due_at = float("inf")

    def load(self) -> Any:
        """None unless this user saved a state for this job, and it is whole."""
        with suppress(Exception):
            stored = self._file.read_bytes()
            signature, content = stored[:SIGNATURE_BYTES], stored[SIGNATURE_BYTES:]
            if hmac.compare_digest(signature, self._signature(content)):
                return torch.load(io.BytesIO(content), _in_own_memory, weights_only=False)
        return None

    def discard(self) -> None:
        with suppress(OSError):
            self._file.unlink()

    def _signature(self, content: bytes | memoryview) -> bytes:
        return hmac.digest(self._secret, content, "sha256")


class _ExactPickler(cloudpickle.Pickler):
    """Keeps what pickling would silently drop, or else refuses."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._kinds_by_memory: dict[int, type] = {}

    def reducer_override(self, item: Any) -> Any:
        # An optimiser leaves out a subclass's attributes, and a parametrised layer refuses.
        parametrised = isinstance(item, torch.nn.Module) and is_parametrized(item)
        if parametrised or isinstance(item, torch.optim.Optimizer):
            return copyreg.__newobj__, (type(item),), vars(item)  # type: ignore[attr-defined]
        if isinstance(item, np.ndarray):
            self._claim(item, np.ndarray)
        elif isinstance(item, torch.Tensor) and item.layout == torch.strided:
            self._claim(item, torch.Tensor)
            if item._backward_hooks or (item.grad_fn and _can_go_backward(item.grad_fn)):
                raise TypeError("it keeps a tensor's autograd graph or hooks between batches.")
            if item.is_leaf and item.grad is not None:
                rebuild, arguments = item.__reduce_ex__(2)[:2]
                return rebuild, arguments, (item.grad,), None, None, _set_grad
        return super().reducer_override(item)

    def _claim(self, item: Any, kind: type) -> None:
        while isinstance(getattr(item, "base", None), np.ndarray | torch.Tensor):
            item = item.base
        is_tensor = isinstance(item, torch.Tensor)
        memory = item.untyped_storage().data_ptr() if is_tensor else item.size and item.ctypes.data
        if memory in self._kinds_by_memory and np.ndarray in (kind, self._kinds_by_memory[memory]):
            raise TypeError("it keeps NumPy arrays that share memory.")
        if memory:
            self._kinds_by_memory[memory] = kind


def _can_go_backward(node: Any) -> bool:
    """False once a backward pass has freed part of the graph, as with a loss kept for probes."""
    waiting, seen = [node], {node}
    while waiting:
        node = waiting.pop()
        try:
            for name in dir(node):
                if name.startswith("_saved_") or name == "saved_tensors":
                    getattr(node, name)
        except RuntimeError:
            return False
        earlier = {other for other, _ in node.next_functions if other is not None} - seen
        seen |= earlier
        waiting += earlier
    return True


def _in_own_memory(storage: Any, location: str) -> Any:
    """Storage that torch.load reads has no allocator, so it can neither grow nor copy on write."""
    return storage.clone() if location == "cpu" else None


def _set_grad(tensor: torch.Tensor, state: tuple[torch.Tensor]) -> None:
    tensor.grad = state[0]
