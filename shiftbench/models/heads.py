"""Changing which classes a model answers for."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.parametrize import is_parametrized

from shiftbench.errors import InputError, unknown_name
from shiftbench.models.anatomy import head_layers


class PooledLinear(nn.Module):
    """A 1×1 convolution over pooled features, as the `nn.Linear` that agents look for."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.linear = nn.Linear(conv.in_channels, conv.out_channels, bias=conv.bias is not None)
        self.linear.load_state_dict(conv.state_dict() | {"weight": conv.weight.flatten(1)})

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x.flatten(1))[:, :, None, None]


def keep_logits(model: nn.Module, logits: Sequence[int]) -> None:
    """Keep these rows of the head, in this order. The features stay as they are."""
    for name, layer in head_layers(model).items():
        if is_parametrized(layer) or not isinstance(layer.weight, nn.Parameter):
            raise InputError(f"Cannot change the classes of {name}, whose weight is computed.")
        for key, parameter in list(layer.named_parameters()):
            setattr(layer, key, nn.Parameter(parameter.detach()[list(logits)]))
        if isinstance(layer, nn.Linear):
            layer.out_features = len(logits)
        else:
            layer.out_channels = len(logits)


def renew_head(model: nn.Module, classes: int) -> None:
    """Give the model an untrained head. Draws from global torch."""
    keep_logits(model, [0] * classes)
    for layer in head_layers(model).values():
        layer.reset_parameters()


def head_keys(model: nn.Module) -> set[str]:
    return {
        f"{name}.{key}" for name, layer in head_layers(model).items() for key in layer.state_dict()
    }


def tuned_modules(model: nn.Module, first: str) -> list[nn.Module]:
    """What `fine_tune = first` trains: "all", the "head", it and the "batch-norms", or a module
    and all that follow it."""
    if first == "all":
        return [model]
    head: list[nn.Module] = list(head_layers(model).values())
    if first == "head":
        return head
    if first == "batch-norms":
        return [module for module in model.modules() if isinstance(module, _BatchNorm)] + head
    names = [name.removeprefix("model.") for name, _ in model.named_modules()]
    if first not in names[1:]:
        raise unknown_name("part to fine-tune", first, ["all", "head", "batch-norms", *names[1:]])
    return list(model.modules())[names.index(first) :] + head
