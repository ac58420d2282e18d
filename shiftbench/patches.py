"""Finding and undoing the changes that users' code makes to libraries in this process.

Worker processes isolate jobs. This protects the calling process, which has to import agent
files and, with `workers=0`, runs their jobs.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, partialmethod
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.nn.modules import module as torch_modules
from torch.optim import optimizer as torch_optimizers

from shiftbench.import_graph import is_user_module

PACKAGES = {"torch", "torchvision", "timm", "numpy", "shiftbench", "builtins", "random", "copy"}
CONFIGURABLE_MODULES = (
    *("torch.nn.", "torch.optim.", "timm.", "torchvision."),
    *("shiftbench.baselines", "shiftbench.agents.", "shiftbench.models."),
)
"""Prefixes of the modules in which any changed public value is a patch."""
COMPILER_MODULES = (
    *("torch._compile", "torch._dynamo", "torch._export", "torch._inductor", "torch._ops"),
    *("torch.distributed", "torch.fx"),
)
"""Prefixes of the modules that patch themselves and PyTorch as part of their work."""
MISSING: Any = object()

Setting = tuple[Callable[[], Any], Callable[[Any], Any]]


def _bind_attribute(owner: Any, name: str) -> Setting:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _set_default_device(device: torch.device) -> None:
    torch.set_default_device(None if device.type == "cpu" else device)


SETTINGS: list[Setting] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_default_device, _set_default_device),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    _bind_attribute(torch.backends.mkldnn, "enabled"),
    _bind_attribute(torch.backends, "fp32_precision"),
    _bind_attribute(torch.backends.mkldnn.matmul, "fp32_precision"),  # type: ignore[attr-defined]
    _bind_attribute(torch.backends.mkldnn.conv, "fp32_precision"),  # type: ignore[attr-defined]
    (Path.cwd, os.chdir),
]


class LibrarySnapshot:
    """The attributes of libraries' modules and classes, and PyTorch's global settings, now."""

    def __init__(self) -> None:
        self._namespaces = [(owner, name, dict(vars(owner))) for owner, name in _list_namespaces()]
        self._containers = [(table, table.copy()) for table in _list_containers()]
        self._settings = [get_value() for get_value, _ in SETTINGS]

    def has_changed(self) -> bool:
        return any(True for _ in self._find_undo_steps())

    def restore(self) -> None:
        for undo in list(self._find_undo_steps()):
            with suppress(AttributeError, TypeError):  # a read-only attribute
                undo()

    def _find_undo_steps(self) -> Iterator[Callable[[], Any]]:
        for owner, module_name, saved in self._namespaces:
            current = vars(owner)
            names = [
                name for name, value in current.items() if saved.get(name, MISSING) is not value
            ]
            for name in [*names, *(saved.keys() - current.keys())]:
                old, new = saved.get(name, MISSING), current.get(name, MISSING)
                if _is_patch(owner, module_name, name, old, new):
                    is_added = old is MISSING
                    yield (
                        partial(delattr, owner, name)
                        if is_added
                        else partial(setattr, owner, name, old)
                    )
        for table, saved in self._containers:
            if table.keys() != saved.keys() or any(table[key] is not saved[key] for key in saved):
                yield table.clear
                yield partial(table.update, saved)
        for (get_value, set_value), value in zip(SETTINGS, self._settings, strict=True):
            if get_value() != value:
                yield partial(set_value, value)


def find_patching_files() -> set[Path]:
    """Return the users' files whose functions are installed in libraries or as global hooks."""
    owners = (owner for owner, name in _list_namespaces() if _can_affect_models(name))
    namespaces = [*map(vars, owners), *_list_containers()]
    files = (_find_user_file(value) for table in namespaces for value in list(table.values()))
    return {Path(file).absolute() for file in files if file}


def _can_affect_models(module_name: str) -> bool:
    return module_name.startswith(("torch", *CONFIGURABLE_MODULES))


def _is_patch(owner: Any, module_name: str, name: str, old: Any, new: Any) -> bool:
    if _find_user_file(new):
        return True
    is_function = type(new) is FunctionType
    if is_function and "hooked" in vars(new):  # an optimizer class wraps its `step` at first use
        return False
    if is_function and str(new.__globals__.get("__name__")).startswith(COMPILER_MODULES):
        return False
    if isinstance(owner, type) and old is MISSING:
        old = getattr(super(owner, owner), name, MISSING)
    if callable(old) and new is not None:
        return not (name.startswith("__") and not callable(new))
    is_lazy_attribute = old is None or (old is MISSING and isinstance(owner, ModuleType))
    is_public = not name.startswith("_") and module_name.startswith(CONFIGURABLE_MODULES)
    return is_public and not is_lazy_attribute


def _find_user_file(value: Any) -> str | None:
    """Return the file that defines `value`, if it is a user's function, layer class or wrapper."""
    kind = type(value)  # isinstance would trigger the deprecation warnings of proxy objects
    if kind is FunctionType:
        name, file = value.__globals__.get("__name__"), value.__code__.co_filename
        if name and is_user_module(name, file):
            return file
        return _find_user_file(value.__dict__.get("__wrapped__"))
    if kind in (partial, partialmethod):
        return _find_user_file(value.func)
    if kind in (staticmethod, classmethod):
        return _find_user_file(value.__func__)
    if kind is type and issubclass(value, torch.nn.Module):
        return next(filter(None, map(_find_user_file, vars(value).values())), None)
    return None


def _list_namespaces() -> Iterator[tuple[Any, str]]:
    """Yield each watched module and class, with the name of its module."""
    for name, module in list(sys.modules.items()):
        is_watched = name.partition(".")[0] in PACKAGES and not name.startswith(COMPILER_MODULES)
        if is_watched and issubclass(type(module), ModuleType):
            yield module, name
            for value in list(vars(module).values()):
                if issubclass(type(value), type) and vars(value).get("__module__") == name:
                    yield value, name


def _list_containers() -> Iterator[dict[Any, Any]]:
    """Yield PyTorch's tables of global hooks."""
    for module in (torch_modules, torch_optimizers):
        for name, value in vars(module).items():
            if name.startswith("_global_") and isinstance(value, dict):
                yield value
