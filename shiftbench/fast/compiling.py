"""Compiling loops with Numba, and running them on PyTorch's threads."""

import math
import multiprocessing
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pickle import UnpicklingError
from types import FunctionType
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from shiftbench.compute import work_clock

# Not all of fastmath: an agent that has diverged must still give NaN.
OPTIONS: dict[str, Any] = {
    "fastmath": {"contract"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}
PRANGE_ALONE = dict.fromkeys(["comprehension", "reduction", "setitem", "numpy", "fusion"], False)
CACHE_FAILURES = (RuntimeError, OSError, EOFError, UnpicklingError)
"""No folder can be written, the disk is full, or a file is cut short."""

step = numba.njit(no_cpython_wrapper=True, **OPTIONS)
"""Decorates a function that only loops call."""


class Loop:
    """Compiled at its first call, and kept on disk. Its `prange` runs on PyTorch's threads."""

    seconds_compiling = 0.0
    """For all loops in this process. No agent is charged for them."""

    def __init__(self, function: Any, variant: str = "") -> None:
        """`variant` tells apart the closures of one function."""
        self._function, self._variant = function, variant
        self._forms: dict[bool, Callable[..., Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        """The first argument has an entry for each image."""
        threads = torch.get_num_threads() if len(arguments[0]) > 1 else 1
        form = self._forms.get(threads > 1) or self._compile(threads > 1, arguments)
        if threads == 1 or threads == (before := numba.get_num_threads()):
            return form(*arguments)
        numba.set_num_threads(threads)
        try:
            return form(*arguments)
        finally:
            numba.set_num_threads(before)

    def _compile(self, parallel: bool, arguments: tuple[Any, ...]) -> Callable[..., Any]:
        clock, source = work_clock(), self._function
        started = clock()
        copy = FunctionType(source.__code__, source.__globals__, closure=source.__closure__)
        # Numba names its cache files after the function, whatever the options.
        copy.__qualname__ = f"{source.__name__}{self._variant}{'_parallel' * parallel}"
        jit = numba.njit(parallel=parallel and dict(PRANGE_ALONE), nogil=True, **OPTIONS)
        signature = tuple(map(numba.typeof, arguments))
        try:
            (form := jit(copy)).enable_caching()
            form.compile(signature)
        except CACHE_FAILURES:
            (form := jit(copy)).compile(signature)
        form.disable_compile()
        self._forms[parallel] = form
        Loop.seconds_compiling += clock() - started
        return form


@cache
def _shared_threads() -> int:
    """On Linux, Numba's OpenMP is PyTorch's. A second pool would fight the first for the cores."""
    if sys.platform != "linux" or numba.config.THREADING_LAYER not in ("default", "omp"):
        return 1
    threads, start_method = torch.get_num_threads(), multiprocessing.get_start_method(True)
    numba.get_num_threads()  # starts the pool, and changes both of those
    torch.set_num_threads(threads)
    multiprocessing.set_start_method(start_method, force=True)
    return numba.config.NUMBA_NUM_THREADS if numba.threading_layer() == "omp" else 1


def can_run_loops(images: int) -> bool:
    """They share out whole images, and must keep most of PyTorch's threads busy."""
    threads = torch.get_num_threads()
    fits = threads == 1 or (threads <= 2 * images and threads <= _shared_threads())
    return fits and not numba.config.DISABLE_JIT


MIN_HUGE_PAGE_VALUES = 2**20
"""NumPy's own threshold is 4 MiB."""
ABSENT = np.empty((0, 0, 0, 0), np.float32)


def pixels(x: Tensor | None) -> np.ndarray:
    """A channels-last map as [image, row, column, channel], in the same memory.

    None gives an empty one, so that one compiled form serves.
    """
    return ABSENT if x is None else x.numpy(force=True).transpose(0, 2, 3, 1)


def allocate_map(shape: Sequence[int]) -> Tensor:
    """Return an uninitialized float32 channels-last map.

    glibc returns large blocks to the kernel, which then faults them in again page by page. NumPy
    asks for huge pages, so a large map is allocated through it.
    """
    images, channels, height, width = shape
    if (size := math.prod(shape)) < MIN_HUGE_PAGE_VALUES:
        layout = torch.channels_last
        return torch.empty(shape, dtype=torch.float32, device="cpu", memory_format=layout)
    block = np.empty(size + 16, np.float32)
    values = block[-block.ctypes.data % 64 // 4 :][:size]  # aligned to a cache line
    return torch.from_numpy(values.reshape(images, height, width, channels).transpose(0, 3, 1, 2))


@step
def scratch(rows: int, length: int) -> np.ndarray:
    """Unset values that start on a cache line, which Numba's own arrays do only half the time."""
    room = np.empty(rows * length + 16, np.float32)
    start = (64 - np.intp(room.ctypes.data) % 64) // 4
    return room[start : start + rows * length].reshape(rows, length)


@step
def zeros(rows: int, length: int) -> np.ndarray:
    values = scratch(rows, length)
    values.fill(0)
    return values
