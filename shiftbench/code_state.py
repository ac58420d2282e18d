"""A fingerprint of the values that users' classes and modules hold in memory."""

import hashlib
import inspect
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePath
from types import CodeType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shiftbench.fingerprint import fingerprint
from shiftbench.import_graph import is_in_large_package, is_user_module

ADDRESS = re.compile(r"0x[0-9a-fA-F]+")
SCALARS = (bool, int, float, complex, str, bytes, type(None), PurePath, torch.dtype, torch.device)
MODULE_INTERNALS = frozenset(vars(nn.Module()))


class CodeState:
    """Everything that `roots` refer to: globals, class attributes, closures and their contents.

    Libraries' modules, classes and functions count by name alone.

    Attributes:
        fingerprint: The same in every process that holds equal values.
        texts: The strings and paths among those values and in the code.
    """

    def __init__(
        self,
        roots: Iterable[Any],
        packages: Collection[str] = (),
        *,
        bytecode: bool = False,
        weights: bool = True,
        excluded: Iterable[Any] = (),
    ) -> None:
        """Traverse `roots`.

        Args:
            packages: Installed or large packages to traverse, which otherwise count by name.
            bytecode: Include functions' instructions, for code that its file may not describe.
            weights: Include the values in each `nn.Module`'s state dict, not only their shapes.
            excluded: Objects whose contents do not count.
        """
        self._packages, self._bytecode, self._weights = packages, bytecode, weights
        self.texts: set[str] = set()
        digest, stack = hashlib.sha256(), list(roots)
        # It holds each item, so that no id is used twice.
        visited = {id(item): (-1, item) for item in excluded}
        while stack:
            item = stack.pop()
            if isinstance(item, SCALARS):
                token = repr(item)
                if isinstance(item, str | PurePath):
                    self.texts.add(str(item))
            elif id(item) in visited:
                token = f"reference {visited[id(item)][0]}"
            else:
                if type(item) not in (tuple, frozenset):  # the compiler shares equal ones
                    visited[id(item)] = len(visited), item
                try:
                    token, children = self._expand(item)
                except Exception:  # it cannot be pickled, as with a lock or an open file
                    token, children = _describe_opaque(item), []
                token += f" {len(children)}"
                stack += children
            digest.update(token.encode(errors="replace") + b"\0")
        self.fingerprint = digest.hexdigest()[:16]

    def _is_traversed(self, name: str, file: str | None) -> bool:
        if name.partition(".")[0] in self._packages or name == "__main__":
            return True
        is_large = bool(file) and is_in_large_package(Path(str(file)))
        return is_user_module(name, file) and not is_large

    def _expand(self, item: Any) -> tuple[str, list[Any]]:
        """Return a description of `item` itself, and the objects that it refers to."""
        kind = type(item)
        if kind in (list, tuple):
            return kind.__name__, list(item)
        if kind is dict:
            return "dict", list(item.items())
        if kind in (set, frozenset):
            return "set", sorted(item, key=_describe_opaque)
        if isinstance(item, Tensor):
            data = item.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            return f"{item.dtype} {list(item.shape)} {fingerprint(data)}", [item.__dict__ or None]
        if isinstance(item, np.ndarray | np.generic) and not item.dtype.hasobject:
            return fingerprint(np.asarray(item)), []
        if isinstance(item, ModuleType):
            name = vars(item).get("__name__", "")
            if not self._is_traversed(name, vars(item).get("__file__")):
                return name, []
            return "module", _list_members(item)
        if isinstance(item, type):
            file = getattr(sys.modules.get(item.__module__), "__file__", "")
            if not self._is_traversed(item.__module__, file):
                return item.__qualname__, []
            return item.__qualname__, [item.__bases__, *_list_members(item)]
        if isinstance(item, FunctionType):
            return item.__qualname__, self._list_function_references(item)
        if isinstance(item, CodeType):
            if self._bytecode:
                return "code", [item.co_code, item.co_names, item.co_consts]
            self.texts.update(constant for constant in item.co_consts if isinstance(constant, str))
            return "code", [constant for constant in item.co_consts if type(constant) is CodeType]
        if isinstance(item, nn.Module):
            return "layer", self._list_layer_contents(item)
        if isinstance(item, property):
            return "property", [item.fget, item.fset]
        if isinstance(item, GeneratorType) and (frame := item.gi_frame):
            return f"generator {frame.f_lasti}", list(frame.f_locals.items())
        if hasattr(kind, "cache_info"):
            return "cached function", [item.__wrapped__, item.cache_info().currsize]
        if isinstance(item, staticmethod | classmethod):
            return kind.__name__, [item.__func__]
        reduced = item.__reduce_ex__(4)
        if isinstance(reduced, str):
            return reduced, []
        # The fourth and fifth values iterate over the items of a list or dict subclass.
        return "object", [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]

    def _list_function_references(self, function: FunctionType) -> list[Any]:
        code, namespace = function.__code__, function.__globals__
        wrapped = vars(function).get("__wrapped__")
        if not self._is_traversed(str(namespace.get("__name__")), code.co_filename):
            return [wrapped]
        names = sorted(set(_list_names(code)) & namespace.keys() - {"__file__", "__name__"})
        cells = [cell for cell in function.__closure__ or () if "empty" not in repr(cell)[-7:]]
        return [
            *(code, function.__defaults__, function.__kwdefaults__, dict(vars(function))),
            *(cell.cell_contents for cell in cells),
            *((name, namespace[name]) for name in names),
        ]

    def _list_layer_contents(self, layer: nn.Module) -> list[Any]:
        tensors = [
            (name, tensor)
            if self._weights or tensor is None or name in layer._non_persistent_buffers_set
            else (name, list(tensor.shape))
            for name, tensor in (layer._parameters | layer._buffers).items()
        ]
        attributes = [pair for pair in vars(layer).items() if pair[0] not in MODULE_INTERNALS]
        hooks = [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]
        return [type(layer), *tensors, *attributes, *hooks, *layer._modules.items()]


def _list_members(owner: type | ModuleType) -> list[Any]:
    """Return its attributes, without those that Python and pydantic maintain."""
    members = dict(vars(owner))
    if isinstance(owner, type) and issubclass(owner, torch.optim.Optimizer):
        members["step"] = inspect.unwrap(owner.step)  # the first instance wraps it
    return [
        (name, value)
        for name, value in sorted(members.items())
        if not name.startswith("__") or (isinstance(value, FunctionType) and "annotate" not in name)
    ]


def _list_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_names(constant)


def _describe_opaque(item: Any) -> str:
    try:
        return ADDRESS.sub("", repr(item))
    except Exception:
        return type(item).__qualname__
