"""Detecting changes to the Python state that a recorded computation depends on."""

import dis
import inspect
import operator
import re
import sys
from collections import deque
from collections.abc import Collection, Iterator
from enum import Enum
from functools import partial
from itertools import chain
from logging import Logger
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any
from weakref import ReferenceType

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn import functional as F

LIBRARIES = {"numpy", "pydantic", "shiftbench", "timm", "torch", "torchvision"}
"""With the standard library, the packages whose global variables never affect a forward pass."""
SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.device)
CONSTANTS = (
    *SCALARS,
    *(range, slice, Enum, PurePath, re.Pattern, Logger, ModuleType),
    *(np.generic, np.dtype, torch.dtype, torch.memory_format),
    *(GetSetDescriptorType, MemberDescriptorType),
    torch.Generator,  # a draw from it is an operation, which the audit detects
)
COLLECTIONS = (list, tuple, set, frozenset, deque)
MAX_OBJECTS = 200_000
MAX_HOST_ARRAY_BYTES = 2**16


class UnguardableStateError(Exception):
    """The state holds an object whose changes cannot be detected."""


def is_library_module(name: str) -> bool:
    package = name.partition(".")[0]
    is_generated = package.startswith("namedtuple_")
    return package in LIBRARIES or package in sys.stdlib_module_names or is_generated


def is_user_function(value: Any) -> bool:
    """Return whether `value`, without its decorators, was defined outside the libraries."""
    function = inspect.unwrap(value) if isinstance(value, FunctionType | staticmethod) else value
    return isinstance(function, FunctionType) and not is_library_module(
        function.__globals__.get("__name__", "")
    )


class ReferenceSnapshot:
    """The objects that some live collections hold now."""

    def __init__(self, collections: list[Collection[Any]]) -> None:
        self._collections = collections
        self._lengths = list(map(len, collections))
        self._references = list(chain.from_iterable(collections))

    def is_current(self) -> bool:
        collections = self._collections
        return list(map(len, collections)) == self._lengths and are_identical(
            list(chain.from_iterable(collections)), self._references
        )


def are_identical(first: list[Any], second: list[Any]) -> bool:
    """Return whether the lists hold the same objects. Equal scalars count as the same."""
    return len(first) == len(second) and (
        all(map(operator.is_, first, second))
        or all(
            a is b or (type(a) is type(b) and isinstance(a, SCALARS) and a == b)
            for a, b in zip(first, second, strict=True)
        )
    )


class StateGuard:
    """A snapshot of everything reachable from `owner`, except the values in device tensors.

    It covers attributes, containers, closures, class attributes, and the global variables that
    users' functions name. It holds no reference to `owner` itself.

    Raises:
        UnguardableStateError: If an object keeps state that Python cannot read.
    """

    def __init__(self, owner: Any, device: torch.device, ignored: Collection[str] = ()) -> None:
        self._attributes, self._ignored, self._device = vars(owner), ignored, device
        self._collections: list[Collection[Any]] = [vars(F).values()]
        self._variables: list[tuple[dict[str, Any], str]] = []
        self._cells: list[CellType] = []
        self._host_arrays: list[Any] = []
        self.instances: list[Any] = []
        self.tensors: list[Tensor] = []
        self.has_user_code = False
        pending, visited = [type(owner), *self._get_roots()], {id(owner): owner}
        while pending:
            if id(value := pending.pop()) not in visited and not isinstance(value, CONSTANTS):
                visited[id(value)] = value
                pending += self._visit(value)
            if len(visited) > MAX_OBJECTS:
                raise UnguardableStateError(f"its state has over {MAX_OBJECTS:,} objects")
        # A module's forward pass does not read the gradients that its optimizer manages.
        self._leaves = [t for t in self.tensors if t.requires_grad and t.is_leaf]
        if isinstance(owner, nn.Module):
            self._leaves = []
        self._snapshot = ReferenceSnapshot(self._collections)
        self._references, self._values = self._read_references(), self._read_values()

    def is_current(self) -> bool:
        """Return whether the state is the same as at construction."""
        return (
            self._snapshot.is_current()
            and are_identical(self._read_references(), self._references)
            and self._read_values() == self._values
        )

    def _get_roots(self) -> list[Any]:
        return [value for name, value in self._attributes.items() if name not in self._ignored]

    def _read_references(self) -> list[Any]:
        return [
            *self._get_roots(),
            *map(type, self.instances),
            *[namespace.get(name) for namespace, name in self._variables],
            *[cell.cell_contents for cell in self._cells],
            *[tensor.grad for tensor in self._leaves],
        ]

    def _read_values(self) -> list[Any]:
        return [
            *map(Tensor.data_ptr, self.tensors),
            *map(operator.attrgetter("requires_grad", "_backward_hooks"), self.tensors),
            *[array.tobytes() for array in self._host_arrays],
        ]

    def _visit(self, value: Any) -> Iterator[Any]:
        """Start to watch `value`, and yield the objects that it refers to."""
        if isinstance(value, Tensor):
            yield from self._visit_tensor(value)
        elif isinstance(value, np.ndarray):
            self._watch_host_array(value)
        elif isinstance(value, type):
            yield from self._visit_class(value)
        elif isinstance(value, FunctionType):
            yield from self._visit_function(value)
        elif isinstance(value, MethodType | BuiltinFunctionType):
            yield from (value.__self__, getattr(value, "__func__", None))
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, property):
            yield from (value.fget, value.fset)
        elif isinstance(value, partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, ReferenceType):
            yield value()
        elif isinstance(value, BaseModel | SimpleNamespace):
            yield vars(value)
        else:
            yield from self._visit_instance(value)

    def _visit_instance(self, value: Any) -> Iterator[Any]:
        if isinstance(value, dict):
            self._collections.append(dict.values(value))
            yield from chain(value, dict.values(value))
        elif isinstance(value, COLLECTIONS):
            if not isinstance(value, tuple | frozenset):
                self._collections.append(value)
            yield from value
        elif type(value).__basicsize__ > object.__basicsize__:  # slots, or fields in C
            raise UnguardableStateError(f"it holds an object of type {type(value).__name__}")
        if type(value).__module__ not in ("builtins", "collections"):
            self.instances.append(value)
            yield from (type(value), getattr(value, "__dict__", None))

    def _visit_tensor(self, tensor: Tensor) -> Iterator[Any]:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            raise UnguardableStateError("it holds a sparse tensor or a tensor subclass")
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            raise UnguardableStateError("it holds a tensor with gradient hooks")
        self.tensors.append(tensor)
        if tensor.device.type != self._device.type:
            self._watch_host_array(tensor.detach().cpu().flatten().view(torch.uint8).numpy())
        if vars(tensor):
            yield vars(tensor)

    def _watch_host_array(self, array: np.ndarray) -> None:
        if array.nbytes > MAX_HOST_ARRAY_BYTES or array.dtype.hasobject:
            raise UnguardableStateError(f"it holds a host array of {array.nbytes:,} bytes")
        self._host_arrays.append(array)

    def _visit_class(self, cls: type) -> Iterator[Any]:
        if cls.__module__ == "builtins" or issubclass(cls, BaseModel):
            return
        self._collections.append(vars(cls).values())
        yield from cls.__bases__
        is_library = is_library_module(cls.__module__)
        for name, member in vars(cls).items():
            is_machinery = name == "_abc_impl" or (name.startswith("__") and name.endswith("__"))
            if is_user_function(member) or not (is_library or is_machinery):
                yield member

    def _visit_function(self, function: FunctionType) -> Iterator[Any]:
        for cell in function.__closure__ or ():
            if cell != CellType():  # an unassigned variable has no contents
                self._cells.append(cell)
                yield cell.cell_contents
        yield from (function.__defaults__, function.__kwdefaults__)
        if is_library_module(function.__globals__.get("__name__", "")):
            return
        self.has_user_code = True
        yield vars(function)
        instructions = list(get_instructions(function.__code__))
        global_names, module_names, attribute_names = (
            {step.argval for step in instructions if step.opname.endswith(suffixes)}
            for suffixes in ("_GLOBAL", "IMPORT_NAME", ("_ATTR", "IMPORT_FROM"))
        )
        pending = [(function.__globals__, global_names), (sys.modules, module_names)]
        visited_modules = set()
        while pending:
            namespace, names = pending.pop()
            for name in names:
                self._variables.append((namespace, name))
                yield (value := namespace.get(name))
                is_user_module = isinstance(value, ModuleType) and not is_library_module(
                    value.__name__
                )
                if is_user_module and value not in visited_modules:
                    visited_modules.add(value)
                    pending.append((vars(value), attribute_names))


def get_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of `code` and of the functions nested in it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from get_instructions(constant)
