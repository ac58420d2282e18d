"""Reading a model's forward pass as a graph, wherever the graph is sure to mean the same."""

import dis
import gc
import operator
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from random import Random
from types import BuiltinFunctionType, CodeType, FrameType
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from shiftbench.fast.state_guard import ReferenceSnapshot, is_user_function

TRACEABLE_PACKAGES = ("shiftbench.models.", "torchvision.", "timm.")
"""Their forward passes keep no state, and take either memory layout."""
PLAIN_NAMES = frozenset(
    """adaptive_avg_pool2d add avg_pool2d cat contiguous dropout flatten functional gelu leaky_relu
    max_pool2d mean pad relu relu6 reshape shape sigmoid silu size squeeze training view""".split()  # noqa: SIM905
)
CONSTANTS = (bool, int, float, str, tuple, type(None))
MODULE_MACHINERY = frozenset(vars(nn.Module()))
FORWARD_METHODS = ("forward", "_conv_forward", "__call__", "_call_impl")
REPLACED_FUNCTIONS = ("batch_norm", "conv2d", "dropout", "group_norm", "linear", "pad", "relu")
REPLACED_TORCH_FUNCTIONS = ("add", "batch_norm", "relu", "relu_")
TORCH_FUNCTIONS = (*REPLACED_TORCH_FUNCTIONS, *PLAIN_NAMES, "matmul", "softmax", "stack", "tanh")
"""Those in the `torch` namespace that a graph may hold. Watching them all would slow each call."""
TRACEABLE_CALLEES = (
    *TRACEABLE_PACKAGES,
    *("collections.", "torch._jit_internal.", "torch.functional.", "torch.fx.", "torch.jit."),
    *("torch.nn.", "torch.overrides.", "typing.", __name__),
)
"""What a forward pass may call. A graph would drop checkpointing and `torch.no_grad`, say."""
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def plain_class(module: nn.Module) -> type[nn.Module]:
    """Its class before `accelerate`."""
    return vars(type(module)).get("unaccelerated", type(module))


def is_watched(module: nn.Module) -> bool:
    """Whether hooks or a patch add to what its class was written to do."""
    cls = plain_class(module)
    has_hooks = any(getattr(module, hooks) for hooks in HOOKS)
    own_names = vars(module).keys() - MODULE_MACHINERY
    has_own_method = any(callable(getattr(cls, name, None)) for name in own_names)
    return has_hooks or has_own_method or _is_patched(cls)


def _is_patched(cls: type[nn.Module]) -> bool:
    """Return whether a library class among `cls` and its bases has a method from elsewhere."""
    return any(
        _has_foreign_method(base)
        for base in cls.__mro__
        if base.__module__.startswith(("torch.nn.", *TRACEABLE_PACKAGES))
    )


def _has_foreign_method(cls: type) -> bool:
    members, verdict = _verdicts.get(cls, (None, False))
    if members is None or not members.is_current():
        verdict = any(
            is_user_function(member)
            or (name in FORWARD_METHODS and _get_module_name(member) != cls.__module__)
            for name, member in vars(cls).items()
        )
        _verdicts[cls] = ReferenceSnapshot([vars(cls).values()]), verdict
    return verdict


_verdicts: dict[type, tuple[ReferenceSnapshot, bool]] = {}


def _get_module_name(function: Any) -> str | None:
    return getattr(function, "__globals__", {}).get("__name__")


def are_functions_original() -> bool:
    """Return whether the functions that rewriting replaces or moves are PyTorch's own."""
    functions = [(name, getattr(F, name)) for name in REPLACED_FUNCTIONS]
    functions += [(name, getattr(torch, name)) for name in REPLACED_TORCH_FUNCTIONS]
    return all(
        getattr(function, "__name__", None) == name
        and (isinstance(function, BuiltinFunctionType) or _get_module_name(function) == F.__name__)
        for name, function in functions
    )


def is_transparent(module: nn.Module) -> bool:
    """Whether its forward pass is only a fixed arrangement of its children."""
    kind = plain_class(module)
    if not module._modules or isinstance(module, _BatchNorm) or _is_patched(kind):
        return False
    if kind in (nn.Sequential, nn.ModuleList, nn.ModuleDict):
        return True
    if kind.__module__.startswith(TRACEABLE_PACKAGES):
        return True
    names = _own_names(kind.forward)
    return (
        names is not None
        and kind.__call__ is nn.Module.__call__
        and all(_is_fixed(module, name) for name in names)
    )


def _is_fixed(module: nn.Module, name: str) -> bool:
    if name in module._modules or name in module._parameters or name in module._buffers:
        return True
    return name in vars(module) and isinstance(vars(module)[name], CONSTANTS)


@cache
def _own_names(forward: Any) -> frozenset[str] | None:
    """The attributes that it reads, beyond plain operations. None if it does anything else."""
    if not hasattr(forward, "__code__") or forward.__closure__:
        return None
    names = set()
    for step in dis.get_instructions(forward):
        kind, name = step.opname, step.argval
        if kind == "LOAD_GLOBAL":
            if not any(forward.__globals__.get(name) is known for known in (torch, nn, F)):
                return None
        elif kind in ("LOAD_ATTR", "LOAD_METHOD"):
            names.add(name)
        elif kind.startswith(("STORE", "DELETE", "IMPORT", "MAKE_FUNCTION")):
            if "FAST" not in kind:
                return None
        elif kind == "BINARY_OP" and step.argrepr.endswith("=") and step.argrepr != "+=":
            return None
    return frozenset(names - PLAIN_NAMES - {"nn"})


def outline(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module, bool]]:
    """The modules that a graph would name or pass through, and whether it passes through."""
    opened = is_transparent(module) and not (name and is_watched(module))
    yield name, module, opened
    for key, child in module._modules.items() if opened else ():
        if child is not None:
            yield from outline(child, f"{name}.{key}" if name else key)


class _Proxy(fx.Proxy):
    def __iadd__(self, other: Any) -> fx.Proxy:
        # fx would record a sum, and lose the change to any other name for this tensor.
        return self.tracer.create_proxy("call_function", operator.iadd, (self, other), {})


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, leaves: set[nn.Module]) -> None:
        super().__init__()
        self._leaves = leaves

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return module in self._leaves

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)


class _OnImagesAlone(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Any) -> Any:
        return plain_class(self.model).forward(self.model, images)


class _CallChecker:
    """A profile function that stops a trace before it enters code that is not the libraries'.

    Attributes:
        namespaces: The global variables of all the model's code that has run.
    """

    def __init__(self, forward_methods: set[CodeType]) -> None:
        self._forward_methods = forward_methods
        self.namespaces: dict[int, dict[str, Any]] = {}
        self.has_failed = False

    def __call__(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and self._is_model_code(frame):
            reads_mode = function.__name__.startswith("is_") and function.__name__.endswith(
                "enabled"
            )
            self.has_failed = reads_mode or isinstance(function.__self__, Random)
        elif event == "call" and self._is_model_code(frame):
            self.namespaces[id(frame.f_globals)] = frame.f_globals
        elif event == "call" and frame.f_back and self._is_model_code(frame.f_back):
            module_name = frame.f_globals.get("__name__")
            is_torch = module_name == "torch"
            self.has_failed = not (is_torch or f"{module_name}.".startswith(TRACEABLE_CALLEES))
        if self.has_failed:
            raise fx.proxy.TraceError("The forward pass runs code that a graph cannot represent.")

    def _is_model_code(self, frame: FrameType) -> bool:
        module_name = frame.f_globals.get("__name__", "")
        return frame.f_code in self._forward_methods or module_name.startswith(TRACEABLE_PACKAGES)


@contextmanager
def _check_calls(checker: _CallChecker) -> Iterator[None]:
    previous, was_collecting = sys.getprofile(), gc.isenabled()
    gc.disable()  # a finalizer would look like a call by the model
    sys.setprofile(checker)
    try:
        yield
    finally:
        sys.setprofile(previous)
        if was_collecting:
            gc.enable()


def trace(model: nn.Module) -> tuple[fx.Graph | None, list[dict[str, Any]]]:
    """Return the graph, with targets named from the model, and the namespaces that it depends on.

    The graph is None if the forward pass is not one graph of unmodified library code.
    """
    parts = list(outline(model))
    leaves = {module for _, module, opened in parts if not opened}
    if model in leaves or not are_functions_original():
        return None, []
    methods = [plain_class(module).forward for _, module, opened in parts if opened]
    checker = _CallChecker({method.__code__ for method in methods if is_user_function(method)})
    # Tracing may leave its placeholders in a module's cache, so it runs on a skeleton.
    shared = [*leaves, *model.parameters(), *model.buffers()]
    try:
        skeleton = _OnImagesAlone(deepcopy(model, {id(item): item for item in shared}))
        with _check_calls(checker):
            graph = _Tracer(leaves).trace(skeleton)
    except Exception:  # a branch on a shape or a value can raise anything
        graph = None
    # A user's forward method names no global variable but PyTorch's modules.
    namespaces = [
        namespace
        for namespace in checker.namespaces.values()
        if namespace.get("__name__", "").startswith(TRACEABLE_PACKAGES)
    ]
    if graph is None or checker.has_failed:
        return None, namespaces
    named = [node for node in graph.nodes if node.op in ("call_module", "get_attr")]
    if not all(node.target.startswith("model.") for node in named):
        return None, namespaces  # it holds a tensor that was made while tracing
    for node in named:
        node.target = node.target.removeprefix("model.")
    return graph, namespaces
