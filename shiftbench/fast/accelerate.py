"""Giving a model a faster forward pass, while its layers and weights stay as they are."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shiftbench.fast.capture import run_captured
from shiftbench.fast.conditions import PLAIN_TYPES, has_global_hooks, is_ordinary, runs_eagerly
from shiftbench.fast.layout import with_usual_gradient
from shiftbench.fast.private_api import has_private_api
from shiftbench.fast.rewriting import Program, rewrite
from shiftbench.fast.state_guard import ReferenceSnapshot, are_identical
from shiftbench.fast.tracing import (
    HOOKS,
    MODULE_MACHINERY,
    TORCH_FUNCTIONS,
    is_transparent,
    is_watched,
    outline,
    plain_class,
    trace,
)

MOST_PROGRAMS = 64
REWRITTEN = (
    nn.Conv2d,
    nn.Dropout,
    nn.BatchNorm2d,
    nn.GroupNorm,
    nn.Linear,
    nn.ReLU,
    nn.Identity,
    nn.Flatten,
)


def accelerate[M: nn.Module](model: M) -> M:
    """Speed up `model(images)`, in place. Outputs and gradients change only by rounding.

    The model may still be edited, hooked, trained, copied and pickled. Every agent's is treated so.
    """
    if plain_class(model) is type(model) and is_transparent(model) and has_private_api():
        model.__class__ = _accelerated(cast(Any, type(model)))
    return model


@cache
def _accelerated(kind: Any) -> Any:
    def run_program(model: nn.Module, images: Any) -> Any:
        if _is_ordinary_call(images):
            engine = _engines.get(model)
            if engine is None or engine.is_stale():
                engine = _engines[model] = _Engine(model)
            if engine.run and (images.is_cpu or engine.is_channels_last):
                return engine.run(with_usual_gradient(images))
        return kind.forward(model, images)

    @wraps(kind.forward)  # `torch.fx` reads the signature
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or torch.compiler.is_compiling():
            return kind.forward(self, *args, **kwargs)
        return run_captured(self, "forward", lambda inputs: run_program(self, *inputs), args)

    def reduce(self: nn.Module, protocol: int) -> Any:
        return _blank, (kind,), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "unaccelerated": kind}
    return type(kind)(kind.__name__, (kind,), members | {"__module__": kind.__module__})


def _blank(kind: Any) -> Any:
    return kind.__new__(_accelerated(kind))


def _is_ordinary_call(images: Any) -> bool:
    if type(images) not in PLAIN_TYPES or torch.jit.is_tracing() or has_global_hooks():
        return False
    if images.is_cuda:
        return images.numel() > 0 and _has_tensor_cores_enabled()
    return (
        runs_eagerly()
        and is_ordinary(images)
        and images.numel() > 0
        and torch.backends.mkldnn.is_available()
        and torch._C._get_mkldnn_enabled()
    )


def _has_tensor_cores_enabled() -> bool:
    """cuDNN's tensor-core kernels are channels-last. Its full-precision ones are not."""
    precision = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    return precision == "tf32" or torch.is_autocast_enabled("cuda")


class _Compilation(NamedTuple):
    program: Program | None
    code: ReferenceSnapshot
    """The members of the classes and modules whose code the program stands for."""
    torch_functions: list[Any]

    def is_current(self) -> bool:
        functions = list(map(vars(torch).get, TORCH_FUNCTIONS))
        return self.code.is_current() and are_identical(functions, self.torch_functions)


def _compile(model: nn.Module) -> _Compilation:
    graph, namespaces = trace(model)
    classes = {base for module in model.modules() for base in plain_class(module).__mro__[:-1]}
    return _Compilation(
        rewrite(graph, model) if graph else None,
        ReferenceSnapshot(
            [names.values() for names in (vars(F), *namespaces, *map(vars, classes))]
        ),
        list(map(vars(torch).get, TORCH_FUNCTIONS)),
    )


class _Engine:
    """A program bound to one model, and what must not change for it to stay right."""

    def __init__(self, model: nn.Module) -> None:
        parts = list(outline(model))
        read = [module for _, module, opened in parts if opened or type(module) in REWRITTEN]
        self._state = [*map(vars, read), *(module._modules for module in read)]
        self._copy = [dict(values) for values in self._state]
        self._layers = [module for _, module, _ in parts[1:]]
        self._slots = [
            slots for _, m, opened in parts if opened for slots in (m._parameters, m._buffers)
        ]
        self._slots += [module._buffers for module in read if type(module) is nn.BatchNorm2d]
        self._hooks = [getattr(module, name) for _, module, _ in parts[1:] for name in HOOKS]
        self._traits = self._read_traits()
        structure = tuple(_describe(*part) for part in parts)
        if structure not in _compilations or not _compilations[structure].is_current():
            if len(_compilations) >= MOST_PROGRAMS:
                del _compilations[next(iter(_compilations))]
            _compilations[structure] = _compile(model)
        self._compilation = _compilations[structure]
        program = self._compilation.program if all(map(_is_float32, model.parameters())) else None
        self.run: Callable[[Tensor], Any] | None = program.bound_to(model) if program else None
        self.is_channels_last = program is not None and program.is_channels_last

    def _read_traits(self) -> list[Any]:
        return [
            *map(bool, self._hooks),
            *map(type, self._layers),
            *map(len, map(vars, self._layers)),  # a patch on an instance is a new attribute
            *[tensor is None for slots in self._slots for tensor in slots.values()],
        ]

    def is_stale(self) -> bool:
        try:
            is_edited = self._state != self._copy or self._read_traits() != self._traits
        except (RuntimeError, ValueError):  # an array was replaced, and has no single truth value
            return True
        return is_edited or not self._compilation.is_current()


def _is_float32(parameter: Tensor) -> bool:
    return type(parameter) in PLAIN_TYPES and parameter.dtype is torch.float32


def _describe(name: str, module: nn.Module, opened: bool) -> tuple[Any, ...]:
    """All that tracing and rewriting may read."""
    read = opened or type(module) in REWRITTEN
    settings = [
        (key, None if isinstance(value, Tensor) else repr(value))
        for key, value in (vars(module).items() if read else ())
        if key not in _MACHINERY
    ]
    tensors = [(key, t is None) for key, t in (module._parameters | module._buffers).items()]
    inside = [(type(m), is_watched(m)) for m in module.modules()] if name and not opened else []
    return name, plain_class(module), opened, *settings, *tensors, *inside


_MACHINERY = MODULE_MACHINERY - {"training"}
_compilations: dict[tuple[Any, ...], _Compilation] = {}
_engines: WeakKeyDictionary[nn.Module, _Engine] = WeakKeyDictionary()
