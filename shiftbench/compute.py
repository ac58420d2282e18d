"""Choosing a device, and making what runs on it repeatable."""

import os
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from time import perf_counter, process_time
from typing import Any, Literal

import numpy as np
import torch

from shiftbench.errors import InputError, unknown_name

Device = str | torch.device
Tf32 = bool | Literal["cudnn"]
"""Which GPU operations may use TF32. "cudnn" is PyTorch's default: convolutions and RNNs alone."""


def resolve_device(device: Device) -> torch.device:
    """Turn `auto`, `cpu`, `cuda` or `cuda:N` into a device that exists."""
    if isinstance(device, torch.device):
        return device
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = device.partition(":")
    if kind not in ("cpu", "cuda") or (device != kind and not index.isdecimal()):
        raise unknown_name("device", device, ["auto", "cpu", "cuda"])
    if kind == "cuda" and int(index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(f"Cannot use device {device!r}: PyTorch sees {count} GPUs. Use 'cpu'.")
    return torch.device(device)


class RandomStates:
    """The global generators of Python, NumPy and PyTorch, as they are now."""

    def __init__(self, device: torch.device | None) -> None:
        self.gpu = device if device is not None and device.type == "cuda" else None
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self._torch = torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state(self.gpu) if self.gpu else None

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        if self.gpu and self._cuda is not None:
            torch.cuda.set_rng_state(self._cuda, self.gpu)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and PyTorch, and put them back afterwards."""
    before = RandomStates(device)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if before.gpu:
        with torch.cuda.device(before.gpu):
            torch.cuda.manual_seed(seed)
    try:
        yield
    finally:
        before.restore()


@contextmanager
def repeatable(
    seed: int, device: torch.device, *, tf32: Tf32 = False, deterministic: bool = True
) -> Iterator[None]:
    """`seeded`, by default with deterministic cuDNN and no TF32, so that a GPU matches a CPU."""
    with seeded(seed, device), select_kernels(device, tf32, deterministic):
        yield


@contextmanager
def select_kernels(device: torch.device, tf32: Tf32, deterministic: bool) -> Iterator[None]:
    """Set PyTorch's flags for GPU kernels, and restore them afterwards. A CPU needs none."""
    cudnn: Any = torch.backends.cudnn
    cudnn_precision = "tf32" if tf32 else "ieee"
    flags = [
        (cudnn, "benchmark", not deterministic),
        (cudnn, "deterministic", deterministic),
        (cudnn.conv, "fp32_precision", cudnn_precision),
        (cudnn.rnn, "fp32_precision", cudnn_precision),
        (torch.backends.cuda.matmul, "fp32_precision", "tf32" if tf32 is True else "ieee"),
    ]
    with ExitStack() as stack:
        for owner, name, value in flags if device.type == "cuda" else ():
            if (previous := getattr(owner, name)) != value:
                stack.callback(setattr, owner, name, previous)
                setattr(owner, name, value)
        yield


def in_precision(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    """Autocast to `bfloat16`, or nothing for `float32`."""
    if precision == "float32":
        return nullcontext()
    # Cached casts of the weights would hide every optimiser step.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


def work_clock() -> Callable[[], float]:
    """The clock for work on the processor.

    With one thread the two agree on an idle machine, and a busy one stretches only the wall's.
    Windows counts processor time too coarsely.
    """
    return process_time if torch.get_num_threads() == 1 and os.name == "posix" else perf_counter
