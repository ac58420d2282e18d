"""The usual eager loop: float32, NCHW, all cores, and images that are already in memory.

Each method is written here as its authors' code runs it, with none of shiftbench's agent code but
the augmentation. A method takes a model, which it changes, and returns its step.
"""

import math
from collections.abc import Callable

import torch
from shiftbench.baselines.strong_augmentation import augment
from torch import Tensor, nn
from torch.nn import functional as F

Step = Callable[[Tensor], Tensor]


def autotune(step: Step) -> Step:
    """Use the toolbox's GPU settings: PyTorch's TF32 convolutions, and `cudnn.benchmark`.

    Only the first step is autotuned. Otherwise each new size of ROID's second pass would be, at a
    cost that a longer stream amortizes.
    """
    is_first = True

    def run_step(images: Tensor) -> Tensor:
        nonlocal is_first
        torch.backends.cudnn.benchmark, is_first = is_first, False
        return step(images)

    return run_step


def entropy(logits: Tensor) -> Tensor:
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


def norm_parameters(model: nn.Module) -> list[Tensor]:
    """Switch to batch statistics, and train γ and β alone."""
    model.eval().requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean = layer.running_var = None
        if isinstance(layer, nn.BatchNorm2d | nn.LayerNorm):
            layer.requires_grad_(True)
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def bn(model: nn.Module) -> Step:
    return torch.no_grad()(model.eval())


def ptbn(model: nn.Module) -> Step:
    norm_parameters(model)
    return torch.no_grad()(model)


def restated(model: nn.Module, update: Callable[[nn.Module, Tensor, Tensor, int], None]) -> Step:
    """Each BatchNorm's statistics are first updated from the batch's mean, variance and size."""

    def hook(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        x = inputs[0]
        mean = x.mean((0, 2, 3))
        update(layer, mean, (x - mean[:, None, None]).square().mean((0, 2, 3)), len(x))

    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.seen, layer.source = 0, (layer.running_mean, layer.running_var)
            layer.register_forward_pre_hook(hook)
    return bn(model)


def mix_in(layer: nn.Module, mean: Tensor, variance: Tensor, weight: float) -> None:
    between = weight * (1 - weight) * (mean - layer.running_mean) ** 2
    layer.running_var.lerp_(variance, weight).add_(between)
    layer.running_mean.lerp_(mean, weight)


def adabn(model: nn.Module) -> Step:
    def update(layer: nn.Module, mean: Tensor, variance: Tensor, size: int) -> None:
        layer.seen += size
        mix_in(layer, mean, variance, size / layer.seen)

    return restated(model, update)


def adabn_ema(model: nn.Module, momentum: float) -> Step:
    def update(layer: nn.Module, mean: Tensor, variance: Tensor, size: int) -> None:
        mix_in(layer, mean, variance, 1 - (1 - momentum) ** (size / 64))

    return restated(model, update)


def adabn_prior(model: nn.Module, prior: float) -> Step:
    def update(layer: nn.Module, mean: Tensor, variance: Tensor, size: int) -> None:
        layer.running_mean = layer.source[0].lerp(mean, size / (prior + size))
        layer.running_var = layer.source[1].lerp(variance, size / (prior + size))

    return restated(model, update)


def tent(model: nn.Module, lr: float = 1e-3) -> Step:
    optimizer = torch.optim.Adam(norm_parameters(model), lr)

    def step(images: Tensor) -> Tensor:
        logits = model(images)
        descend(optimizer, entropy(logits).mean())
        return logits.detach()

    return step


def fisher_information(model: nn.Module, batches: list[Tensor]) -> list[Tensor]:
    parameters = norm_parameters(model)
    totals = [torch.zeros_like(parameter) for parameter in parameters]
    for images in batches:
        logits = model(images)
        gradients = torch.autograd.grad(F.cross_entropy(logits, logits.argmax(1)), parameters)
        for total, gradient in zip(totals, gradients, strict=True):
            total += gradient**2 / len(batches)
    return totals


def eta(model: nn.Module, lr: float = 1e-3, fishers: list[Tensor] | None = None) -> Step:
    """With `fishers`, this is EATA."""
    parameters = norm_parameters(model)
    sources = [parameter.detach().clone() for parameter in parameters]
    optimizer, running = torch.optim.Adam(parameters, lr), None

    def step(images: Tensor) -> Tensor:
        nonlocal running
        logits = model(images)
        classes, entropies = logits.shape[1], entropy(logits)
        margin = 0.4 * math.log(classes)
        reliable = entropies < margin
        entropies, probabilities = entropies[reliable], logits[reliable].detach().softmax(1)
        if running is not None:
            novel = F.cosine_similarity(running[None], probabilities) < 0.4 * (10 / classes) ** 0.5
            entropies, probabilities = entropies[novel], probabilities[novel]
        if len(entropies):
            mean = probabilities.mean(0)
            running = mean if running is None else 0.9 * running + 0.1 * mean
            loss = (entropies * (margin - entropies.detach()).exp()).mean()
            for parameter, source, fisher in zip(parameters, sources, fishers or (), strict=False):
                loss = loss + (fisher * (parameter - source) ** 2).sum()
            descend(optimizer, loss)
        return logits.detach()

    return step


def rdumb(model: nn.Module, lr: float, period: int) -> Step:
    parameters, batches, adapt = norm_parameters(model), 0, eta(model, lr)
    sources = [parameter.detach().clone() for parameter in parameters]

    def step(images: Tensor) -> Tensor:
        nonlocal batches, adapt
        logits, batches = adapt(images), batches + 1
        if batches % period == 0:
            for parameter, source in zip(parameters, sources, strict=True):
                parameter.data.copy_(source)
            adapt = eta(model, lr)
        return logits

    return step


def roid(model: nn.Module, lr: float = 1e-3) -> Step:
    parameters = norm_parameters(model)
    sources = [parameter.detach().clone() for parameter in parameters]
    optimizer, running = torch.optim.Adam(parameters, lr), None
    generator, largest = torch.Generator().manual_seed(0), 0

    def stretched(values: Tensor) -> Tensor:
        return (values - values.min()) / (values.max() - values.min())

    def step(images: Tensor) -> Tensor:
        nonlocal running, largest
        logits = model(images)
        size, classes = logits.shape
        largest = max(largest, size)
        with torch.no_grad():
            p = logits.softmax(1)
            running = torch.full_like(p[0], 1 / classes) if running is None else running
            diversity = stretched(1 - F.cosine_similarity(running[None], p))
            weights = (3 * diversity * stretched(-entropy(logits))).exp()
            kept = (diversity >= diversity.mean()) & ~weights.isnan()
            running = 0.9 * running + 0.1 * p.mean(0)
        if kept.any():
            own, view = logits[kept], model(augment(images[kept], generator, sharp=True))
            q = own.softmax(1).clamp(max=0.99)
            losses = -(q * (q / (1 - q) + 1e-5).log()).sum(1)
            both_ways = own.softmax(1) * view.log_softmax(1) + view.softmax(1) * own.log_softmax(1)
            descend(optimizer, (weights[kept] * (losses - both_ways.sum(1) / 2)).sum() / largest)
        with torch.no_grad():
            for parameter, source in zip(parameters, sources, strict=True):
                parameter.copy_(0.99 * parameter + 0.01 * source)
            prior = p.mean(0)
            smoothing = max(1 / size, 1 / classes) / prior.max()
            return logits * (prior + smoothing) / (1 + smoothing * classes)

    return step


class GeneratedSite(nn.Module):
    """A trained site of LSTM-Affine. The LSTM takes the batch in one fused call."""

    def __init__(self, trained: nn.Module) -> None:
        super().__init__()
        self.trained, self.state = trained, None

    def forward(self, x: Tensor) -> Tensor:
        site = self.trained
        x = (x - site.mean[:, None, None]) * site.scale[:, None, None]
        hidden, self.state = site.lstm(x.mean((2, 3)), self.state)
        gamma, beta = F.linear(hidden, site.projection, site.affine)[:, :, None, None].chunk(2, 1)
        return gamma * x + beta


def lstm_affine(trained: nn.Module) -> Step:
    for name, layer in list(trained.named_modules()):
        if hasattr(layer, "lstm"):
            trained.set_submodule(name, GeneratedSite(layer))
    return bn(trained)
