"""Extracting [B,K] float32 logits from whatever a classifier returns."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from torch import Tensor, nn

from shiftbench.errors import InputError
from shiftbench.models.anatomy import head_layers

LOGIT_NAMES = ("logits", "logit")


@dataclass(frozen=True)
class LogitsHook:
    """A forward hook that replaces a model's output by its logits."""

    class_counts: tuple[int, ...] = ()
    """The widths that the logits may have, if they are known."""

    def __call__(self, model: nn.Module, inputs: tuple[Any, ...], output: Any) -> Tensor:
        logits = output if isinstance(output, Tensor) else self._select_logits(model, output)
        if logits.ndim == 1 and inputs and len(inputs[0]) == 1:
            logits = logits.unsqueeze(0)
        if logits.ndim > 2 and logits.shape[2:].numel() == 1:
            logits = logits.flatten(1)
        return logits.float()

    def _select_logits(self, model: nn.Module, output: Any) -> Tensor:
        for name in LOGIT_NAMES:
            value = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
            if isinstance(value, Tensor):
                return value
        tensors = [value for value in _list_values(output) if _may_be_logits(value)]
        if len(tensors) == 1:
            return tensors[0]
        heads = head_layers(model).values()
        feature_counts = {head.weight.shape[1] for head in heads}
        widths = {_get_width(tensor) for tensor in tensors} - feature_counts
        if self.class_counts:
            widths &= set(self.class_counts)
        if len(widths) != 1:
            raise InputError(
                f"Cannot identify the logits in the {type(output).__name__} that the model "
                f"returns, whose candidates have shapes {[list(t.shape) for t in tensors]}. "
                'Return the logits alone, or in a dict under "logits".'
            )
        # By convention, auxiliary logits follow the main ones.
        return next(tensor for tensor in tensors if _get_width(tensor) in widths)


def _list_values(output: Any) -> list[Any]:
    if isinstance(output, Mapping):
        return list(output.values())
    if is_dataclass(output):
        return [getattr(output, field.name) for field in fields(output)]
    return list(output) if isinstance(output, tuple | list) else []


def _may_be_logits(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.is_floating_point()
        and value.ndim > 0
        and value.shape[2:].numel() == 1
    )


def _get_width(tensor: Tensor) -> int:
    return tensor.shape[min(1, tensor.ndim - 1)]
