"""Reaching into any image classifier: its device, input, last layer and features."""

import re
from collections.abc import Collection
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from shiftbench.errors import NotApplicable
from shiftbench.fingerprint import fingerprint

AUXILIARY = re.compile(r"(^|[._])aux", re.IGNORECASE)
_verified_classifiers: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
"""By model, the id of the layer whose output is known to equal its logits."""


def device_of(model: nn.Module) -> torch.device:
    tensors = [*model.parameters(), *model.buffers()]
    return tensors[0].device if tensors else torch.device("cpu")


def model_fingerprint(model: nn.Module, without: Collection[str] = ()) -> str:
    """Identifies the weights and buffers, wherever they are, and any code from `mark_code`."""
    state = sorted(item for item in model.state_dict().items() if item[0] not in without)
    arrays = (tensor.detach().cpu().float().numpy() for _, tensor in state)
    return fingerprint([name for name, _ in state], *arrays, *getattr(model, "_user_code", ()))


def mark_code(model: nn.Module, code: str | None) -> None:
    """Under edited code, the same weights are another model. Copies keep the mark."""
    if code:
        vars(model)["_user_code"] = (code,)


def as_input(images: Any, device: torch.device) -> Tensor:
    """Observed uint8 images as the floats in [0,1] that models take."""
    if isinstance(images, np.ndarray):
        images = torch.from_numpy(images.copy())
    if not isinstance(images, Tensor):
        raise TypeError(f"Observed images are one array or tensor, not a {type(images).__name__}.")
    if images.dtype != torch.uint8 or images.ndim != 4:
        raise TypeError(
            f"Observed images are uint8 [B,C,H,W], not {images.dtype} {list(images.shape)}."
        )
    return images.to(device).float().div_(255)


def head_layers(model: nn.Module) -> dict[str, nn.Linear | nn.Conv2d]:
    """The layer that produces the logits, by dotted name. Distilled models, for one, have two."""
    heads: dict[str, nn.Linear | nn.Conv2d] = {}
    for name in _head_names(model):
        layers = [
            (key, module)
            for key, module in model.get_submodule(name).named_modules(prefix=name)
            if isinstance(module, nn.Linear | nn.Conv2d)
            and not AUXILIARY.search(key.removeprefix(name))
        ]
        linears = [(key, layer) for key, layer in layers if isinstance(layer, nn.Linear)]
        heads |= dict((linears or layers)[-1:])
    if not heads:
        raise NotApplicable("This needs the model's classifier, but it has no such layer.")
    return heads


def _head_names(model: nn.Module) -> list[str]:
    """Where to look for heads. timm's models say; in others, it is the whole model."""
    prefix, owner = "", model
    # Only the last of a sequence: a backbone's own classifier is not the head.
    if isinstance(model, nn.Sequential) and len(model):
        key, owner = list(model.named_children())[-1]
        prefix = f"{key}."
    declared = getattr(owner, "pretrained_cfg", {}).get("classifier") or ()
    names = [declared] if isinstance(declared, str) else declared
    present = dict(owner.named_modules())
    return [prefix + name for name in names if name in present] or [""]


def classifier_name(model: nn.Module) -> str:
    """The dotted name of the `nn.Linear` that produces the model's logits."""
    (name, layer), *others = head_layers(model).items()
    if others:
        raise NotApplicable("This needs features, but the model combines several classifiers.")
    if not isinstance(layer, nn.Linear):
        raise NotApplicable("This needs features, but the model does not end in an nn.Linear.")
    return name


def classifier_of(model: nn.Module) -> nn.Linear:
    classifier = model.get_submodule(classifier_name(model))
    assert isinstance(classifier, nn.Linear)
    # These hooks leave `weight` stale from a load or a move until the next forward pass.
    for hook in classifier._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm):
            setattr(classifier, hook.name, hook.compute_weight(classifier))
        elif isinstance(hook, SpectralNorm):
            weight = hook.compute_weight(classifier, do_power_iteration=False)
            setattr(classifier, hook.name, weight)
    return classifier


def features_and_logits(model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """Run one forward pass, and return the classifier's input and the model's output.

    Raises:
        NotApplicable: If the classifier's output is not the model's logits. The values are
            compared once per model, because that waits for the device.
    """
    classifier = classifier_of(model)
    is_verified = _verified_classifiers.get(model) == id(classifier)
    calls: list[tuple[Tensor, Tensor]] = []

    def record_call(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        # Cloned, because the model may go on to modify it in place.
        calls.append((inputs[0], output if is_verified else output.detach().clone()))

    with classifier.register_forward_hook(record_call):
        logits = model(images)
    if not (
        calls
        and calls[-1][1].shape == logits.shape
        and (is_verified or _have_equal_softmax(calls[-1][1], logits.detach()))
    ):
        raise NotApplicable(
            f"This needs features, but the model's last nn.Linear ({classifier_name(model)}) "
            "does not produce its logits."
        )
    features, output = calls[-1]
    # An output that is constant across classes, or NaN, proves nothing.
    if not is_verified and bool((output.amax(-1) > output.amin(-1)).any()):
        _verified_classifiers[model] = id(classifier)
    return features, logits


def _have_equal_softmax(output: Tensor, logits: Tensor) -> bool:
    """Check that each row differs only by a constant, as after `log_softmax`, and by rounding."""
    epsilon = max(torch.finfo(output.dtype).eps, torch.finfo(logits.dtype).eps)
    difference = logits.float() - output.float()
    tolerance = 8 * epsilon * (1 + output.float().abs().amax(-1))
    return not bool((difference.amax(-1) - difference.amin(-1) > tolerance).any())
