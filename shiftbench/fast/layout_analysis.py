"""Deciding whether a layer may be given channels-last maps."""

import builtins
import re
from itertools import pairwise
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from shiftbench.fast.state_guard import get_instructions
from shiftbench.fast.tracing import CONSTANTS, MODULE_MACHINERY, TRACEABLE_PACKAGES, is_watched

LIBRARY_LAYERS = ("torch.nn.", *TRACEABLE_PACKAGES)
LIBRARY_FUNCTIONS = ("torch", "math", "shiftbench")
PLAIN_BUILTINS = {"abs", "float", "int", "len", "max", "min", "range", "super", "tuple", "zip"}
LAYOUT_DEPENDENT = re.compile(
    r"view|strid|contiguous|storage|data_ptr|numpy|resize|hook|apply|^_|set_$"
    r"|rand|dropout|bernoulli|normal_|uniform_|flatten|reshape|ravel"
)
"""Names that expose memory order: by failing, by the order of draws, or by returning a copy."""
PER_CHANNEL_TENSORS = ("weight", "bias", "running_mean", "running_var")


def takes_any_layout(module: nn.Module) -> bool:
    """Return whether `module` declares that, is library code, or provably ignores the layout."""
    if is_watched(module):
        return type(module) is nn.Linear
    if (declared := get_declared_layout(module)) is not None:
        return declared
    return all(map(takes_any_layout, module.children())) and (
        type(module).__module__.startswith(LIBRARY_LAYERS) or _is_layout_independent(module)
    )


def get_declared_layout(module: nn.Module) -> bool | None:
    """Return `module.any_layout`. A subclass from another package has declared nothing."""
    for parent in type(module).__mro__:
        if "any_layout" in vars(parent) and _get_package(parent) == _get_package(type(module)):
            return bool(module.any_layout)
    return None


def _get_package(value: Any) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return (name or "").partition(".")[0]


def _is_layout_independent(module: nn.Module) -> bool:
    """Return whether a user's layer only computes with tensors, and keeps no map."""
    attributes = [value for name, value in vars(module).items() if name not in MODULE_MACHINERY]
    members = [
        member
        for cls in type(module).__mro__[:-1]
        if not cls.__module__.startswith(LIBRARY_LAYERS)
        for name, member in vars(cls).items()
        if name == "__call__" or not name.startswith("__")
    ]
    if any(_get_package(cls) == "shiftbench" for cls in type(module).__mro__):
        return False  # shipped layers call methods that a subclass overrides
    return all(isinstance(value, (Tensor, *CONSTANTS)) for value in attributes) and all(
        _is_plain_value(member, set()) for member in members
    )


def _is_plain_value(value: Any, visited: set[FunctionType]) -> bool:
    if isinstance(value, CONSTANTS):
        return True
    if _get_package(value) in LIBRARY_FUNCTIONS:
        return not LAYOUT_DEPENDENT.search(getattr(value, "__name__", ""))
    if not isinstance(value, FunctionType) or set(value.__code__.co_freevars) - {"__class__"}:
        return False
    if value in visited:
        return True
    visited.add(value)
    for previous, step in pairwise(get_instructions(value.__code__)):
        name = step.argval
        if step.opname == "LOAD_GLOBAL":
            found = value.__globals__.get(name, getattr(builtins, name, None))
            is_builtin = name in PLAIN_BUILTINS and found is getattr(builtins, name)
            if not (is_builtin or _is_plain_value(found, visited)):
                return False
        elif step.opname.startswith("LOAD") and step.opname.endswith("_ATTR"):
            is_vector = previous.opname == "LOAD_ATTR" and previous.argval in PER_CHANNEL_TENSORS
            if LAYOUT_DEPENDENT.search(name) and not (is_vector and name in ("view", "reshape")):
                return False
        elif step.opname in ("STORE_ATTR", "STORE_GLOBAL", "IMPORT_NAME"):
            return False
    return True
