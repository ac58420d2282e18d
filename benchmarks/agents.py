"""Each agent through `sb.make_agent`, beside the plain loop, on the same model and images.

On a CPU every timing has a fresh process, because earlier allocations change glibc's thresholds.
"""

import multiprocessing
import os
import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, NamedTuple
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import plain
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import shiftbench as sb
from shiftbench.agents.registry import AGENTS as REGISTRY
from shiftbench.compute import in_precision, select_kernels
from shiftbench.fast.tracing import plain_class
from shiftbench.models.catalogue import MODELS
from shiftbench.models.normalize import normalized

AGENTS = ("bn", "ptbn", "tent", "eata", "roid", "lstm-affine")
SOURCE_IMAGES = 16
"""What `eata`, `kin` and `lstm-affine` learn from them has no bearing on their speed."""


class Case(NamedTuple):
    model: str
    batch_size: int
    step_count: int
    """The median of the second half is reported. The first half warms both sides up."""
    image_size: int = 32
    training_steps: int | None = None
    """If given, the model is trained on CIFAR-10 for this many steps, and nothing is downloaded."""


CASES = {
    "ResNet-20, 200": Case("resnet20", 200, 10),
    "ResNet-20, 128": Case("resnet20", 128, 12),
    "ResNet-20, 64": Case("resnet20", 64, 24),
    "ResNet-20, 8": Case("resnet20", 8, 100),
    "ResNet-20, 1": Case("resnet20", 1, 300),
    "ResNet-50, 16": Case("resnet50.tv_in1k", 16, 6, 224),
    "ViT-Ti, 16": Case("vit_tiny_patch16_224.augreg_in21k_ft_in1k", 16, 6, 224),
}


class Inputs(NamedTuple):
    model: nn.Module
    images: Tensor
    labels: np.ndarray
    source: sb.ImageSet
    fisher: Tensor | None = None


class Timing(NamedTuple):
    step_seconds: float
    total_seconds: float
    """Of all steps, with any autotuning and graph capture."""
    predictions: np.ndarray


def call_in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["agents", "torch._dynamo"])  # which optimizers import
    with ProcessPoolExecutor(1, context) as pool:
        # Plain pickles, because multiprocessing would put tensors into shared memory.
        call = pickle.dumps((function, arguments))
        return pickle.loads(pool.submit(_call_pickled, call).result())


def _call_pickled(call: bytes) -> bytes:
    function, arguments = pickle.loads(call)
    return pickle.dumps(function(*arguments))


def _resize(images: Any, size: int, device: str) -> Tensor:
    images = torch.as_tensor(images).to(device)
    if size == images.shape[-1]:
        return images
    return F.interpolate(images.float(), size, mode="bilinear").round_().byte().contiguous()


def _train_briefly(model: nn.Module, source: sb.ImageSet, case: Case, device: str) -> None:
    """Make the model confident on some images, as the methods that select images need."""
    images, labels = torch.tensor(source.images), torch.tensor(source.labels, device=device)
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), 2e-4, fused=True)
    for rows in torch.randint(min(len(source), 512), (case.training_steps, case.batch_size)):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            logits = model(_resize(images[rows], case.image_size, device) / 255)
        plain.descend(optimizer, F.cross_entropy(logits, labels[rows]))


def _build_inputs(case: Case, device: str) -> Inputs:
    """Return corrupted CIFAR-10 images, enlarged for the ImageNet models."""
    torch.manual_seed(0)
    count = case.batch_size * case.step_count
    options = {"suite": "cifar10", "stream": "mixed", "samples": max(count, 300), "device": device}
    env = gym.make("shiftbench/DomainSequence-v0", reuse_images=True, **options).unwrapped
    env.reset(seed=0)
    source, model = env.source_data(), env.source_model()
    source = source.select(np.random.RandomState(0).permutation(len(source))[:512])
    if case.model in MODELS.names() and case.training_steps:
        model = MODELS.get(case.model)(10, 3)
    elif case.training_steps:
        model = normalized(timm.create_model(case.model, num_classes=10), [0.5] * 3, [0.25] * 3)
    elif case.model != "resnet20":
        hub = timm.create_model(case.model, pretrained=True)
        model = normalized(hub, hub.pretrained_cfg["mean"], hub.pretrained_cfg["std"])
    if case.training_steps:
        _train_briefly(model, source, case, device)
    pixels = _resize(source.images[:SOURCE_IMAGES].copy(), case.image_size, "cpu").numpy()
    return Inputs(
        model.eval(),
        _resize(env.frames.take(0, count), case.image_size, device),
        env.plan.scored["target"][:count],
        sb.ImageSet(pixels, source.labels[:SOURCE_IMAGES]),
    )


def _mark_time(is_cuda: bool) -> Any:
    if not is_cuda:
        return perf_counter()
    (event := torch.cuda.Event(enable_timing=True)).record()
    return event


def _time_steps(step: Callable[[Tensor], Tensor], images: Tensor, case: Case) -> Timing:
    marks, outputs = [_mark_time(images.is_cuda)], []
    for batch in images.split(case.batch_size):
        outputs.append(step(batch).argmax(1))
        marks.append(_mark_time(images.is_cuda))
    predictions = torch.cat(outputs).cpu().numpy()
    seconds = [a.elapsed_time(b) / 1000 if images.is_cuda else b - a for a, b in pairwise(marks)]
    return Timing(median(seconds[len(seconds) // 2 :]), sum(seconds), predictions)


@contextmanager
def _use_temporary_data_directory() -> Iterator[None]:
    with TemporaryDirectory() as directory, patch.dict(os.environ, SHIFTBENCH_DATA=directory):
        yield


def _time_ours(
    name: str, inputs: Inputs, case: Case, precision: str
) -> tuple[Timing, Inputs] | None:
    """Also return what the agent learned from the source, which the plain loop starts from."""
    settings, device = {"chunks": 1} if name == "lstm-affine" else {}, inputs.images.device
    try:
        with _use_temporary_data_directory():
            agent = sb.make_agent(name, inputs.model, source=inputs.source, **settings)
    except sb.NotApplicable:
        return None
    model = sb.copy_model(agent.model if settings else inputs.model)
    model.__class__ = plain_class(model)
    # The kernels are those that `shiftbench run` selects.
    with select_kernels(device, "cudnn", deterministic=True), in_precision(precision, device):
        timing = _time_steps(lambda images: agent.act({"images": images}), inputs.images, case)
    return timing, inputs._replace(model=model, fisher=getattr(agent, "fisher", None))


def _time_plain(name: str, inputs: Inputs, case: Case) -> Timing:
    model, images = inputs.model, inputs.images / 255
    if name == "eata":
        sizes = [len(parameter) for parameter in plain.norm_parameters(model)]
        step = plain.eta(model, fishers=list(inputs.fisher.split(sizes)))
    elif name == "kin":  # it has no other implementation
        eager = type("EagerKin", (REGISTRY.get(name),), {"accelerated": False})
        agent, images = sb.make_agent(eager, model, source=inputs.source), inputs.images

        def step(batch: Tensor) -> Tensor:
            return agent.act({"images": batch})
    else:
        step = getattr(plain, name.replace("-", "_"))(model)
    return _time_steps(plain.autotune(step), images, case)


def measure_case(
    case: Case, names: list[str], device: str, precision: str = "float32", isolate: bool = True
) -> list[dict[str, Any]]:
    """Return a row for each agent that applies to the case's model.

    With `isolate`, each timing has a fresh process.
    """
    call = call_in_fresh_process if isolate else lambda function, *args: function(*args)
    inputs, rows = call(_build_inputs, case, device), []
    for name in names:
        if not (measured := call(_time_ours, name, inputs, case, precision)):
            continue
        ours, baseline = measured[0], call(_time_plain, name, measured[1], case)
        errors = [100 * np.mean(t.predictions != inputs.labels) for t in (baseline, ours)]
        rows.append(
            {
                "agent": name,
                "plain ms": 1000 * baseline.step_seconds,
                "our ms": 1000 * ours.step_seconds,
                "ratio": baseline.step_seconds / ours.step_seconds,
                "ratio with warm-up": baseline.total_seconds / ours.total_seconds,
                "same predictions": float(np.mean(baseline.predictions == ours.predictions)),
                "plain error": errors[0],
                "error change": errors[1] - errors[0],
            }
        )
    return rows
