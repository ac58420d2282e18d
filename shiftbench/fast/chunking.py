"""Running a frozen model on a few images at a time, so that its maps stay in the cache."""

import operator
from collections.abc import Callable

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from shiftbench.fast.tracing import is_watched
from shiftbench.models.normalize import Normalize

PIXELS_PER_THREAD = 2**14
MIN_IMAGES_PER_THREAD = 4
"""Fewer would not repay reading the weights."""
PER_IMAGE_LAYERS = (
    *(nn.Conv2d, nn.Linear, nn.ReLU, nn.Identity, Normalize),
    *(nn.AdaptiveAvgPool2d, nn.AvgPool2d, nn.MaxPool2d),
)
PER_IMAGE_FUNCTIONS = (F.relu, torch.relu, operator.add, operator.iadd)


def is_per_image(graph: fx.Graph, model: nn.Module) -> bool:
    """Return whether the graph returns one tensor, each row of which depends on one image."""
    return all(_is_node_per_image(node, model) for node in graph.nodes)


def _is_node_per_image(node: fx.Node, model: nn.Module) -> bool:
    if node.op == "call_module":
        return _is_layer_per_image(model.get_submodule(str(node.target)))
    if node.op in ("placeholder", "output"):
        return all(isinstance(argument, fx.Node) for argument in node.args)
    match node.args:
        case (_, (2, 3) | (-2, -1)) if node.target == "mean":
            return True
        case (_, 1) if node.target in (torch.flatten, "flatten"):
            return True
        case (_, (slice(start=None, stop=None, step=None), *rest)):
            return node.target is operator.getitem and all(isinstance(i, slice) for i in rest)
        case (_, (*padding,), *_) if node.target is F.pad:
            return not any(padding[6:]) and len(padding) <= 8
    return node.target in PER_IMAGE_FUNCTIONS


def _is_layer_per_image(layer: nn.Module) -> bool:
    if is_watched(layer):
        return False
    if type(layer) is nn.BatchNorm2d:
        return not layer.training and layer.running_mean is not None
    if type(layer) is nn.Flatten:
        return layer.start_dim == 1
    return type(layer) in PER_IMAGE_LAYERS


def run_in_chunks(forward: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Return `forward(images)`, for a `forward` that `is_per_image`."""
    if images.ndim != 4 or torch.is_grad_enabled():
        return forward(images)
    per_thread = max(PIXELS_PER_THREAD // images.shape[2:].numel(), MIN_IMAGES_PER_THREAD)
    chunk_count = len(images) // (per_thread * torch.get_num_threads())
    if chunk_count < 2:
        return forward(images)
    return torch.cat([forward(chunk) for chunk in images.tensor_split(chunk_count)])
