"""Recording a function's kernels as a CUDA graph."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, Protocol

import torch


class Recorder(Protocol):
    """Records functions that may pass tensors to each other, and that replay in the same order."""

    def __init__(self, device: torch.device) -> None: ...

    def record(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Return a function that replays `function`, and the result that each replay overwrites."""

    def get_free_bytes(self) -> int:
        """Return the device memory that is available for a recording."""


class CudaRecorder:
    """A `Recorder` whose graphs share one private memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()

    def record(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        graph, stream = torch.cuda.CUDAGraph(), _get_capture_stream(self._device)
        torch.cuda.synchronize(self._device)
        # `torch.cuda.graph` would also empty the allocator's cache, which slows later eager calls.
        with torch.cuda.device(self._device), torch.cuda.stream(stream), _isolate_capture():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = function()
            finally:
                self._end_capture(graph)
        stream.synchronize()
        return graph.replay, result

    def get_free_bytes(self) -> int:
        """A quarter of the device's memory stays available to eager code."""
        free_bytes, total_bytes = torch.cuda.mem_get_info(self._device)
        return free_bytes - total_bytes // 4

    def _end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # An invalidated capture leaves the allocator and the random generator in capture mode.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
            valid_graph = torch.cuda.CUDAGraph()
            valid_graph.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self._device)
            valid_graph.capture_end()
            raise


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _isolate_capture() -> Iterator[None]:
    """Keep other graphs out of a capture.

    PyTorch caches a cuBLAS workspace per stream, on which graphs that replay concurrently would
    race. The garbage collector could destroy an older graph, which CUDA forbids during a capture.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
        if was_collecting:
            gc.enable()
