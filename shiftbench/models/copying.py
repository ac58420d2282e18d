"""Deep copies that also cover what `copy.deepcopy` refuses or shares.

`deepcopy` refuses non-leaf tensors. It treats functions, built-in methods and weak references as
atomic, so a hook on the copy would still read and write the original. Since Python 3.14 it returns
those without consulting its memo, so they are replaced in a second pass over the copied objects.
"""

import gc
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import deepcopy
from functools import partial
from io import IOBase
from logging import Logger
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

from torch import Tensor, nn

SHARED_TYPES = (type, ModuleType, Logger, IOBase)


def copy_model[M: nn.Module](model: M) -> M:
    """Return a deep copy of `model`, which may have non-leaf tensors, as `weight_norm` leaves.

    A hook or patched method that captured a part of `model` refers to that part of the copy. Any
    other captured variable stays shared, as with `deepcopy`.
    """
    return Copier(copies_captured_variables=False).copy(model)


class Copier:
    """Makes one deep copy. The objects in `shared` are not copied."""

    def __init__(self, copies_captured_variables: bool, shared: Iterable[Any] = ()) -> None:
        self._copies_captured_variables = copies_captured_variables
        self._memo: dict[int, Any] = {id(item): item for item in shared}
        self._replacements = dict(self._memo)
        """By the id of an atomic object or of a closure's cell."""

    def copy[T](self, original: T) -> T:
        # This list also keeps the originals alive, so that no id in a memo is reused.
        reachable = list(_find_reachable(original, set(self._memo)))
        for item in reachable:
            if isinstance(item, SHARED_TYPES):
                self._memo[id(item)] = item
            elif isinstance(item, Tensor) and not item.is_leaf:
                self._memo[id(item)] = item.detach().clone()
        result = deepcopy(original, self._memo)
        if self._copies_captured_variables:
            for function in filter(_is_local_function, reachable):
                for value in _list_captured_values(function):
                    deepcopy(value, self._memo)
        # Under its own id, the memo holds the originals that `deepcopy` keeps alive.
        for key, copied in list(self._memo.items()):
            if key not in (id(copied), id(self._memo)):
                self._update_references(copied)
        return result

    def _update_references(self, copied: Any) -> None:
        """Replace, in place, the atomic objects that `copied` refers to directly."""
        if isinstance(copied, dict | list | deque):
            items = copied.items() if isinstance(copied, dict) else enumerate(copied)
            for key, value in list(items):
                if (replacement := self._replace(value)) is not value:
                    copied[key] = replacement
        elif isinstance(copied, set):
            if (members := set(map(self._replace, copied))) != copied:
                copied.clear()
                copied.update(members)
        elif isinstance(copied, partial):
            function, arguments = self._replace(copied.func), self._replace(copied.args)
            copied.__setstate__((function, arguments, copied.keywords, vars(copied)))  # type: ignore[attr-defined]
        elif hasattr(type(copied), "__slots__"):
            self._update_slots(copied)
        if type(copied).__dictoffset__:
            self._update_references(vars(copied))

    def _update_slots(self, copied: Any) -> None:
        for slot in (value for cls in type(copied).__mro__ for value in vars(cls).values()):
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):  # The slot is empty or read-only.
                    slot.__set__(copied, self._replace(slot.__get__(copied)))

    def _replace(self, value: Any) -> Any:
        """Return what the copy must refer to instead of `value`, which may be `value` itself."""
        if id(value) in self._replacements:
            return self._replacements[id(value)]
        if _is_local_function(value):
            return self._copy_function(value)
        if isinstance(value, MethodType):
            return MethodType(self._replace(value.__func__), self._get_copy(value.__self__))
        if isinstance(value, BuiltinMethodType) and self._is_copied(value.__self__):
            return getattr(self._get_copy(value.__self__), value.__name__)
        if type(value) is weakref.ref and self._is_copied(value()):
            return weakref.ref(self._get_copy(value()))
        if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
            items = [self._replace(item) for item in value]
            if any(new is not old for new, old in zip(items, value, strict=True)):
                return tuple.__new__(type(value), items)
        return value

    def _copy_function(self, function: FunctionType) -> FunctionType:
        closure, new_cells = [], []
        for cell in function.__closure__ or ():
            if id(cell) not in self._replacements and self._needs_new_cell(cell):
                self._replacements[id(cell)] = CellType()
                new_cells.append(cell)
            closure.append(self._replacements.get(id(cell), cell))
        copied = FunctionType(function.__code__, function.__globals__, closure=tuple(closure))
        # Registered before it is filled, because a captured variable may refer back to it.
        self._replacements[id(function)] = self._replacements[id(copied)] = copied
        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(copied, name, getattr(function, name))
        copied.__defaults__ = tuple(map(self._rebind, function.__defaults__ or ())) or None
        for name in ("__kwdefaults__", "__dict__"):
            if values := getattr(function, name):
                setattr(copied, name, {key: self._rebind(value) for key, value in values.items()})
        for cell in new_cells:
            for value in _list_cell_contents([cell]):
                self._replacements[id(cell)].cell_contents = self._rebind(value)
        return copied

    def _needs_new_cell(self, cell: CellType) -> bool:
        return self._copies_captured_variables or any(
            self._is_copied(value) or isinstance(value, MethodType) or _is_local_function(value)
            for value in _list_cell_contents([cell])
        )

    def _rebind(self, captured: Any) -> Any:
        return self._replace(self._get_copy(captured))

    def _get_copy(self, original: Any) -> Any:
        return self._memo.get(id(original), original)

    def _is_copied(self, original: Any) -> bool:
        return self._get_copy(original) is not original


def _find_reachable(root: Any, visited: set[int]) -> Iterator[Any]:
    stack = [root]
    while stack:
        if id(item := stack.pop()) in visited:
            continue
        visited.add(id(item))
        yield item
        if _is_local_function(item):
            stack += _list_captured_values(item)
        elif not isinstance(item, (Tensor, FunctionType, *SHARED_TYPES)):
            stack += gc.get_referents(item)


def _list_captured_values(function: FunctionType) -> list[Any]:
    values = [
        *_list_cell_contents(function.__closure__ or ()),
        *(function.__defaults__ or ()),
        *(function.__kwdefaults__ or {}).values(),
        *vars(function).values(),
    ]
    # A captured `features.append` captures `features`.
    return values + [value.__self__ for value in values if isinstance(value, BuiltinMethodType)]


def _list_cell_contents(cells: Iterable[CellType]) -> list[Any]:
    values = []
    for cell in cells:
        with suppress(ValueError):  # The variable is not assigned yet.
            values.append(cell.cell_contents)
    return values


def _is_local_function(item: Any) -> bool:
    return isinstance(item, FunctionType) and "<locals>" in item.__code__.co_qualname
