"""Adapting any classifier to one contract: float32 images in, [B,K] float32 logits out."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shiftbench.compute import seeded
from shiftbench.models.anatomy import device_of
from shiftbench.models.copying import Copier
from shiftbench.models.logits import LogitsHook

STANDARDIZED_FLAG = "_has_standard_output"
PROBE_IMAGE_SIZES = (32, 224)


def standardize_model[M: nn.Module](
    model: M, image_shape: Sequence[int] | None = None, class_counts: Collection[int] = ()
) -> M:
    """Make `model` map float32 images to [B,K] float32 logits, in place. Return it in eval mode.

    Its class, module names and state dict keys stay the same. A model that already conforms gets
    no hook. The check runs on a copy, and once: a repeated call, on a copy too, skips it.

    Args:
        image_shape: The [C,H,W] of the images to check it with. By default, common sizes.
        class_counts: The widths that the logits may have, to find them among several outputs.
    """
    for name, arguments in {"train": (False,), "eval": ()}.items():
        if getattr(model, name)(*arguments) is not model:
            vars(model)[name] = partial(_call_and_return_self, model, name)
    _convert_to_float32(model)
    if not vars(model).get(STANDARDIZED_FLAG):
        if not _has_standard_output(model, image_shape):
            model.register_forward_hook(LogitsHook(tuple(class_counts)))
            for module in model.modules():
                if isinstance(module, nn.Linear | nn.BatchNorm1d):
                    module.register_forward_pre_hook(_restore_batch_dimension)
        vars(model)[STANDARDIZED_FLAG] = True
    return model


def _call_and_return_self(model: nn.Module, name: str, *args: Any, **kwargs: Any) -> nn.Module:
    getattr(type(model), name)(model, *args, **kwargs)
    return model


def _convert_to_float32(model: nn.Module) -> None:
    if not any(map(_needs_conversion, model.parameters())):
        return
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv2d) and _needs_conversion(module.weight):
            # The model's `forward` may cast to the old dtype by name, as in `x.half()`.
            module.register_forward_pre_hook(_cast_input)
        attributes = vars(module)
        attributes |= {k: v.float() for k, v in attributes.items() if _needs_conversion(v)}
    model.float()


def _needs_conversion(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float32


def _cast_input(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(value.float() if _needs_conversion(value) else value for value in inputs)


def _restore_batch_dimension(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Undo a `squeeze()` that also removed a batch dimension of size 1."""
    return (inputs[0].unsqueeze(0), *inputs[1:]) if inputs and inputs[0].ndim == 1 else None


def _has_standard_output(model: nn.Module, image_shape: Sequence[int] | None) -> bool:
    """Check batches of 2 and 1 images in eval mode, and a batch of 2 in train mode."""
    device = device_of(model)
    convolutions = (module for module in model.modules() if isinstance(module, nn.Conv2d))
    channel_count = next((convolution.in_channels for convolution in convolutions), 3)
    shapes = [image_shape] if image_shape else [(channel_count, s, s) for s in PROBE_IMAGE_SIZES]
    for shape in shapes:
        try:
            probe = Copier(copies_captured_variables=True).copy(model)
            with seeded(0, device), torch.no_grad(), torch.autocast(device.type, enabled=False):
                return all(
                    _returns_logits(probe.train(training), torch.zeros(size, *shape, device=device))
                    for size, training in ((2, False), (1, False), (2, True))
                )
        # A model that cannot take these images may raise anything. Hooks are then the safe choice.
        except Exception:
            continue
    return False


def _returns_logits(model: nn.Module, images: Tensor) -> bool:
    output = model(images)
    return (
        isinstance(output, Tensor)
        and output.dtype == torch.float32
        and output.shape[:-1] == (len(images),)
    )
