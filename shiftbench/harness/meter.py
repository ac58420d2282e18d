"""What an agent's answers cost, in time and memory."""

from collections.abc import Callable
from typing import Any

import torch

from shiftbench.agents.agent import Observation
from shiftbench.compute import work_clock
from shiftbench.envs.actions import own_scores
from shiftbench.fast.capture import STEP_WARM_UP_CALLS, get_preparation_count
from shiftbench.fast.compiling import Loop


class Meter:
    """Adds up the cost of the calls that pass through it, and of nothing between them.

    Memory is measured on a GPU alone. On a CPU, a process's size depends on its earlier jobs.

    Attributes:
        is_device_shared: Whether other jobs' kernels may be running. Such calls are not timed.
        foreign_bytes: GPU memory that belongs to other jobs or to shared frames.
    """

    def __init__(self, device: torch.device, choices: int) -> None:
        self._gpu, self._choices = device if device.type == "cuda" else None, choices
        self._seconds = self._steady_seconds = 0.0
        self._call_count = self._image_count = self._steady_image_count = 0
        self._unread: list[tuple[torch.cuda.Event, torch.cuda.Event, bool]] = []
        self.is_device_shared, self.foreign_bytes = False, 0
        self.peak_memory: int | None = None

    @property
    def has_steady_timing(self) -> bool:
        return self._steady_image_count > 0

    def ask(self, answer: Callable[[Observation], Any], obs: Observation) -> torch.Tensor:
        """The scores that `answer` gives, without waiting for a GPU to compute them."""
        size = len(obs["images"])
        self._call_count, self._image_count = self._call_count + 1, self._image_count + size
        if not self._gpu:
            clock, compiling = work_clock(), Loop.seconds_compiling
            started = clock()
            action = answer(obs)
            self._seconds += clock() - started - (Loop.seconds_compiling - compiling)
        elif self.is_device_shared:
            action = answer(obs)
        else:
            action = self._time_on_gpu(answer, obs)
        return own_scores(action, size, self._choices)

    def _time_on_gpu(self, answer: Callable[[Observation], Any], obs: Observation) -> Any:
        torch.cuda.reset_peak_memory_stats(self._gpu)
        preparation_count, start = get_preparation_count(), self._mark()
        action = answer(obs)
        is_ordinary = get_preparation_count() == preparation_count
        is_steady = is_ordinary and self._call_count > STEP_WARM_UP_CALLS
        self._unread.append((start, self._mark(), is_steady))
        self._steady_image_count += len(obs["images"]) if is_steady else 0
        if is_ordinary:
            statistics = torch.cuda.memory_stats_as_nested_dict(self._gpu)
            peak = statistics["allocated_bytes"]["all"]["peak"] - self.foreign_bytes
            self.peak_memory = max(self.peak_memory or 0, peak)
        return action

    def read(self) -> float:
        """The seconds of the timed calls so far. This waits for a GPU."""
        for start, end, is_steady in self._unread:
            end.synchronize()
            seconds = start.elapsed_time(end) / 1000
            self._seconds += seconds
            self._steady_seconds += seconds if is_steady else 0
        self._unread.clear()
        return self._seconds

    def estimate_seconds(self) -> float:
        """Return the seconds of all calls so far.

        On a GPU they are scaled from the calls that had the device to themselves, and that
        neither warmed it up nor prepared a CUDA graph.
        """
        seconds = self.read()
        if not self._steady_image_count:
            return seconds
        return self._steady_seconds * self._image_count / self._steady_image_count

    def _mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._gpu))
        return event
