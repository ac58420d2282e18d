"""Worker processes on this machine.

Each worker is a pool of its own, so a process that dies takes only its current item with it.
"""

import os
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from threading import Thread
from time import sleep

import torch
from loky import BrokenProcessPool, ProcessPoolExecutor, cpu_count

from shiftbench.executors.executor import WORKER_ENVIRONMENT, Executor, R, T

MOST_WORKERS = 8
"""By default. Each worker holds its own copy of PyTorch."""
# Loky would take a loaded model or a CUDA context for a leak, and restart the worker.
NO_RESTARTS = {"LOKY_MAX_MEMORY_LEAK_SIZE": str(2**60)}


def default_workers(device: torch.device) -> int:
    """One per GPU, because processes only time-slice it and would distort each other's cost."""
    on_gpus = max(1, len(_shared_gpus(device)))
    return min(cpu_count(), on_gpus if device.type == "cuda" else MOST_WORKERS)


def worker_environment(slot: int, device: torch.device) -> dict[str, str]:
    """Workers take the GPUs in turn, and each sees its own alone."""
    gpus = _shared_gpus(device)
    own = {"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]} if gpus else {}
    return WORKER_ENVIRONMENT | NO_RESTARTS | own


class Local(Executor):
    """With no workers, items run in this process."""

    def map(
        self,
        function: Callable[[T], R],
        items: Sequence[T],
        workers: int | None,
        device: torch.device,
        abandoned: Callable[[], None] | None = None,
    ) -> Generator[tuple[T, R | str], None, None]:
        if workers == 0:
            yield from ((item, function(item)) for item in items)
            return

        def start(slot: int) -> ProcessPoolExecutor:
            env = worker_environment(slot, device)
            return ProcessPoolExecutor(
                1, env=env, initializer=watch_parent, initargs=(os.getpid(), abandoned)
            )

        pools = [start(slot) for slot in range(min(workers or default_workers(device), len(items)))]
        waiting, idle = list(reversed(range(len(items)))), list(reversed(range(len(pools))))
        running: dict[Future[R], tuple[int, int]] = {}
        deaths: Counter[int] = Counter()
        try:
            while waiting or running:
                while waiting and idle:
                    try:
                        future = pools[idle[-1]].submit(function, items[waiting[-1]])
                    except BrokenProcessPool as error:  # it died between two items
                        (future := Future()).set_exception(error)
                    running[future] = waiting.pop(), idle.pop()
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    index, slot = running.pop(future)
                    idle.append(slot)
                    try:
                        result: R | str = future.result()
                    except BrokenProcessPool as error:
                        result = " ".join(str(error).split())
                        pools[slot].shutdown()
                        pools[slot] = start(slot)
                        deaths[index] += 1
                        if deaths[index] <= self.retries:
                            waiting.append(index)
                            continue
                    yield items[index], result
        finally:
            stopped = bool(waiting or running)
            with ThreadPoolExecutor() as together:
                list(together.map(lambda pool: pool.shutdown(kill_workers=stopped), pools))


def _shared_gpus(device: torch.device) -> list[str]:
    """All of them for `cuda`, as CUDA_VISIBLE_DEVICES names them. `cuda:1` means that one alone."""
    if device.type != "cuda" or device.index is not None:
        return []
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


def watch_parent(parent: int, abandoned: Callable[[], None] | None) -> None:
    """Call `abandoned` and exit when the process with id `parent` has ended."""

    def exit_when_orphaned() -> None:
        while os.getppid() == parent:
            sleep(0.2)
        try:
            if abandoned:
                abandoned()
        finally:
            os._exit(1)

    if os.name == "posix":  # on Windows a launcher may stand between the two
        Thread(target=exit_when_orphaned, daemon=True).start()
