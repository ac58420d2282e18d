"""Tools for writing and placing normalization layers."""

from collections.abc import Callable
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from shiftbench.errors import NotApplicable
from shiftbench.fast.per_image import per_channel
from shiftbench.models.anatomy import device_of

__all__ = ["BatchNorm", "affine_of", "per_channel", "replace_batch_norms"]


def affine_of(bn: BatchNorm) -> tuple[Tensor, Tensor]:
    """Copies of γ and β: ones and zeros if the layer has none."""
    if bn.affine:
        return bn.weight.detach().clone(), bn.bias.detach().clone()
    ones = torch.ones(bn.num_features, device=device_of(bn))
    return ones, torch.zeros_like(ones)


def replace_batch_norms(
    model: nn.Module,
    make_layer: Callable[[BatchNorm], nn.Module],
    where: Callable[[BatchNorm], bool] = lambda bn: True,
) -> list[nn.Module]:
    """Replace BatchNorms in place, and return the new layers in the model's order.

    What a subclass applies after normalising, such as the activation of timm's
    `BatchNormAct2d`, stays. A layer that is used in two places stays shared.
    """
    device = device_of(model)
    layers: list[nn.Module] = []
    replacements: dict[nn.Module, nn.Module] = {}
    for name, bn in list(model.named_modules(remove_duplicate=False)):
        if not (name and isinstance(bn, BatchNorm) and where(bn)):
            continue
        if bn not in replacements:
            plain, after = _split(bn, name)
            layer = make_layer(plain)
            if not isinstance(layer, nn.Module):
                raise TypeError(f"make_layer must return an nn.Module, not {layer!r:.60}.")
            for module in layer.modules():
                if isinstance(module, _DropoutNd):
                    module.eval()
            layers.append(layer.to(device))
            replacements[bn] = nn.Sequential(layer, *after) if after else layer
        model.set_submodule(name, replacements[bn])
    if not layers:
        raise NotApplicable("This agent replaces BatchNorm layers, and the model has none.")
    return layers


def _split(bn: BatchNorm, name: str) -> tuple[BatchNorm, list[nn.Module]]:
    """A layer that only normalises, and the modules that `bn` applies afterwards."""
    if type(bn).forward in (BatchNorm.forward, nn.SyncBatchNorm.forward):
        return bn, []
    vectors = isinstance(bn, nn.BatchNorm1d)
    kind = nn.BatchNorm1d if vectors else nn.BatchNorm2d
    plain = kind(bn.num_features, bn.eps, bn.momentum, bn.affine, bn.track_running_stats)
    plain.load_state_dict({key: bn.state_dict()[key] for key in plain.state_dict()})
    plain.to(device_of(bn)).train(bn.training)
    after = list(bn.children())
    probe = torch.linspace(-3, 3, 4 * bn.num_features, device=device_of(bn)).view(4, -1)
    probe = probe if vectors else probe[:, :, None, None]
    with torch.no_grad():
        expected = deepcopy(bn).eval()(probe)
        rebuilt = deepcopy(nn.Sequential(plain, *after)).eval()(probe)
    if not F.l1_loss(rebuilt, expected) <= 1e-5 * expected.abs().mean():
        raise NotApplicable(
            f"Cannot replace {name}: {type(bn).__name__} does more than normalise and then "
            "apply its child modules."
        )
    return plain, after
