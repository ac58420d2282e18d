"""What training stores on a model beyond new values for the tensors of its state dict."""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from shiftbench.code_state import MODULE_INTERNALS, CodeState
from shiftbench.errors import InputError

TENSOR_PREFIX = "assigned/"
SEQUENCES: dict[str, Any] = {
    kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)
}
MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}

Kind = Literal["attribute", "parameter", "buffer", "non-persistent buffer", "deleted"]


class Assignment(BaseModel):
    path: str
    """Dotted, from the model."""
    kind: Kind
    value: Any = None
    """As `_encode` returns it."""


class ModelOutline:
    """A model's layers, hooks and attributes before training."""

    def __init__(self, model: nn.Module) -> None:
        self._layers, self._members = _describe_layers(model), _describe_members(model)

    def collect_assignments(self, model: nn.Module) -> tuple[list[Assignment], dict[str, Tensor]]:
        """Return what has been assigned since, and the tensors that its values refer to.

        Raises:
            InputError: If a change cannot be stored without storing code.
        """
        layers = _describe_layers(model)
        for path in layers | self._layers:
            if layers.get(path) != self._layers.get(path):
                raise InputError(
                    f"Recipe.train added, removed, replaced or hooked {path or 'the model'!r}. "
                    "A checkpoint stores no code: make that change in Recipe.build, or undo it "
                    "before train returns."
                )
        members = _describe_members(model)
        tensors: dict[str, Tensor] = {}
        assignments = [
            Assignment(path=path, kind=kind, value=_encode(value, path, tensors))
            for path, kind, value in _list_members(model)
            if members[path] != self._members.get(path)
        ]
        deleted = sorted(self._members.keys() - members.keys())
        return assignments + [Assignment(path=path, kind="deleted") for path in deleted], tensors


def apply_assignment(
    model: nn.Module, assignment: Assignment, tensors: Mapping[str, Tensor]
) -> None:
    owner_path, _, name = assignment.path.rpartition(".")
    owner, value = model.get_submodule(owner_path), _decode(assignment.value, tensors)
    if name in MODULE_INTERNALS:
        raise AttributeError(f"{assignment.path} is internal to nn.Module.")
    for table in (vars(owner), owner._parameters, owner._buffers):
        table.pop(name, None)
    if assignment.kind == "attribute":
        vars(owner)[name] = value
    elif assignment.kind == "parameter":
        parameter = None if value is None else nn.Parameter(value, value.is_floating_point())
        owner.register_parameter(name, parameter)
    elif assignment.kind != "deleted":
        owner.register_buffer(name, value, persistent=assignment.kind == "buffer")


def _describe_layers(model: nn.Module) -> dict[str, tuple[Any, ...]]:
    return {
        path: (type(layer).__name__, len(layer._forward_pre_hooks), len(layer._forward_hooks))
        for path, layer in model.named_modules()
    }


def _describe_members(model: nn.Module) -> dict[str, tuple[Any, ...]]:
    registered = [*model.modules(), *model.parameters(), *model.buffers()]
    descriptions: dict[str, tuple[Any, ...]] = {}
    for path, kind, value in _list_members(model):
        if kind in ("parameter", "buffer") and value is not None:
            descriptions[path] = kind, value.shape, value.dtype
        else:
            excluded = registered if kind == "attribute" else ()
            descriptions[path] = kind, CodeState([value], excluded=excluded).fingerprint
    return descriptions


def _list_members(model: nn.Module) -> Iterator[tuple[str, Kind, Any]]:
    for path, layer in model.named_modules():
        prefix = f"{path}." if path else ""
        for name, value in vars(layer).items():
            is_cache = type(value).__module__.startswith("shiftbench.fast.")
            if name not in MODULE_INTERNALS and not is_cache:
                yield prefix + name, "attribute", value
        for name, value in layer._parameters.items():
            yield prefix + name, "parameter", value
        for name, value in layer._buffers.items():
            is_persistent = name not in layer._non_persistent_buffers_set
            yield prefix + name, "buffer" if is_persistent else "non-persistent buffer", value


def _encode(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """Return `value` as JSON: itself, or a pair of type name and content. Adds to `tensors`."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return ["float", value.hex()]
    if kind in SEQUENCES.values():
        return [kind.__name__, [_encode(item, path, tensors) for item in value]]
    if kind in MAPPINGS.values():
        return [kind.__name__, [_encode(item, path, tensors) for item in value.items()]]
    key = f"{TENSOR_PREFIX}{len(tensors)}"
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biuf":
        tensors[key] = torch.from_numpy(np.array(value, order="C"))
        return ["array" if kind is np.ndarray else "scalar", key]
    if kind in (Tensor, nn.Parameter) and value.layout == torch.strided:
        tensors[key] = value.detach().cpu().contiguous().clone()
        return ["tensor", key]
    raise InputError(
        f"Recipe.train stored a {kind.__name__} in the attribute {path!r}, which a checkpoint "
        "cannot hold. Store tensors, arrays, numbers and strings, or lists and dicts of them."
    )


def _decode(encoded: Any, tensors: Mapping[str, Tensor]) -> Any:
    if not isinstance(encoded, list):
        return encoded
    kind, content = encoded
    if kind == "float":
        return float.fromhex(content)
    if kind in SEQUENCES:
        return SEQUENCES[kind]([_decode(item, tensors) for item in content])
    if kind in MAPPINGS:
        return MAPPINGS[kind](dict(_decode(item, tensors) for item in content))
    tensor = tensors[content].clone()
    return tensor if kind == "tensor" else tensor.numpy()[() if kind == "scalar" else ...]
