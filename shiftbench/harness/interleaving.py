"""Running several jobs at once on one GPU, each on a CUDA stream of its own.

One thread advances the jobs in turn. It only enqueues their kernels, which the GPU then overlaps.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from shiftbench.compute import RandomStates, select_kernels
from shiftbench.envs import StreamEnv
from shiftbench.harness.jobs import MEMORY_ADVICE, Job, Outcome, Slices, Workbench
from shiftbench.harness.loop import Playback
from shiftbench.store import Cell

MAX_ACTIVE_JOBS = 12
TIMED_SLICE_PERIOD = 16
"""One slice in this many has the GPU to itself, and the job's cost is scaled from those."""
MIN_FREE_FRACTION = 0.5
"""Of the GPU's memory, for another job to start."""
MAX_FRAMES_FRACTION = 0.25
"""Of the free memory, for a plan's frames to be kept on the GPU."""


class Gpu:
    """The CUDA calls that interleaving needs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._idle_streams = [torch.cuda.Stream(device) for _ in range(MAX_ACTIVE_JOBS)]
        self._streams: dict[int, torch.cuda.Stream] = {}

    @contextmanager
    def use_stream(self, key: int) -> Iterator[None]:
        if key not in self._streams:
            self._streams[key] = self._idle_streams.pop()
        with torch.cuda.stream(self._streams[key]):
            yield

    def release_stream(self, key: int) -> None:
        self._idle_streams.append(self._streams.pop(key))

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._device)

    def get_allocated_bytes(self) -> int:
        return torch.cuda.memory_stats_as_nested_dict(self._device)["allocated_bytes"]["all"][
            "current"
        ]

    def get_free_and_total_bytes(self) -> tuple[int, int]:
        return torch.cuda.mem_get_info(self._device)


DEVICE_CLASSES = {"cuda": Gpu}
"""The device types on which jobs are interleaved."""


@dataclass(eq=False)
class _ActiveJob:
    job: Job
    slices: Slices[Outcome]
    random_states: RandomStates
    playback: Playback | None = None
    slice_count: int = 0
    allocated_bytes: int = 0


class Interleaver:
    """Runs jobs of shipped code. Their scores are those that each would have alone."""

    def __init__(self, bench: Workbench) -> None:
        self._bench, self._gpu = bench, DEVICE_CLASSES[bench.device.type](bench.device)
        self._frames: WeakValueDictionary[Cell, Tensor] = WeakValueDictionary()
        self._latest_frames: Tensor | None = None

    def run_jobs(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Outcome]]:
        """Yield each job as it ends. One that runs out of memory is repeated alone."""
        cells = list(dict.fromkeys(job.cell for job in jobs))
        pending = deque(sorted(jobs, key=lambda job: cells.index(job.cell)))
        active: list[_ActiveJob] = []
        bench, initial_states, out_of_memory = self._bench, RandomStates(self._bench.device), []
        try:
            with select_kernels(bench.device, bench.numerics.tf32, bench.numerics.deterministic):
                while pending or active:
                    if pending and (not active or self._has_capacity(len(active))):
                        active.append(self._start_job(pending.popleft(), initial_states))
                    for entry in list(active):
                        if not (outcome := self._advance_job(entry)):
                            continue
                        active.remove(entry)
                        entry.playback = None
                        bench.free_gpu()
                        if (outcome.error or "").startswith(MEMORY_ADVICE):
                            out_of_memory.append(entry.job)
                        else:
                            yield entry.job, outcome
        finally:
            for entry in active:
                entry.slices.close()
            initial_states.restore()
        self._latest_frames = None
        yield from ((job, bench.run(job)) for job in out_of_memory)

    def _has_capacity(self, active_count: int) -> bool:
        free_bytes, total_bytes = self._gpu.get_free_and_total_bytes()
        return active_count < MAX_ACTIVE_JOBS and free_bytes >= MIN_FREE_FRACTION * total_bytes

    def _start_job(self, job: Job, random_states: RandomStates) -> _ActiveJob:
        frames = self._get_frames(job.cell)
        return _ActiveJob(job, self._bench.run_in_slices(job, frames), random_states)

    def _get_frames(self, cell: Cell) -> Tensor | None:
        """Return all the frames of a plan, rendered once, or None if they would not fit."""
        if (images := self._frames.get(cell)) is None:
            self._gpu.synchronize()  # no stream may still be reading frames that are freed here
            self._latest_frames = None
            env = StreamEnv(cell[0], self._bench.benchmark, device=self._bench.device)
            env.reset(seed=cell[1])
            if (
                env.frames.byte_count
                > MAX_FRAMES_FRACTION * self._gpu.get_free_and_total_bytes()[0]
            ):
                return None
            images = self._frames[cell] = self._latest_frames = env.frames.render_all()
            self._gpu.synchronize()
        return images

    def _advance_job(self, entry: _ActiveJob) -> Outcome | None:
        """Run one slice of a job, and return its outcome if it has ended."""
        gpu, playback = self._gpu, entry.playback
        is_exclusive = (
            playback is None
            or playback.needs_exclusive_device
            or entry.slice_count % TIMED_SLICE_PERIOD == TIMED_SLICE_PERIOD // 4
        )
        if is_exclusive:
            gpu.synchronize()
        foreign_bytes = gpu.get_allocated_bytes() - entry.allocated_bytes
        if playback:
            playback.meter.is_device_shared = not is_exclusive
            playback.meter.foreign_bytes = foreign_bytes
        del playback  # if the job goes on to another stream, its memory is freed in this slice
        entry.random_states.restore()
        try:
            with gpu.use_stream(id(entry)):
                entry.playback = next(entry.slices)
        except StopIteration as stop:
            gpu.release_stream(id(entry))
            return stop.value
        entry.random_states = RandomStates(self._bench.device)
        entry.allocated_bytes = gpu.get_allocated_bytes() - foreign_bytes
        entry.slice_count += 1
        if is_exclusive:
            gpu.synchronize()
        return None
